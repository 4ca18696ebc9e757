"""A matrix of bin numbers, laid out for histograms and for partitioning."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gradwood.matrix.batches import not_repeated
from gradwood.matrix.dense import flat_cells
from gradwood.matrix.forms import (
    AnyMatrix,
    Matrix,
    blocks,
    cells_of,
    form_of,
    is_sparse,
    stored_values,
    to_sparse,
)
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array, U
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.jit import kernel
from gradwood.runtime.threads import run_blocks
from gradwood.runtime.workers import Workers, current
from gradwood.trees.binning.bundles import Bundles, find_bundles
from gradwood.trees.binning.edges import BYTE_BINS, Cuts, find_cuts

__all__ = ["BinnedMatrix", "Cells", "Columns", "Cuts", "bin_columns", "find_cuts", "lay_out"]

STRIPE_WORDS = 8  # one cache line: 64 bytes
_BATCH = 256
_MIN_DENSITY = 0.15  # below it, a sparse column is cheaper listed than as bytes
_MAX_INDEX = 2**32 - 1

#: `start` is where a feature's bins begin in a histogram, and `size` is how many it has.
#: `place` counts among the features stored in the same way: `listed`, or else as bytes.
FEATURE = np.dtype(
    [(name, np.int64) for name in ("start", "size", "place", "listed", "categorical")], align=True
)


class Cells(NamedTuple):
    """What kernels see of a binned matrix.

    Most features take a byte for each cell, stored twice: histograms read rows and partitioning
    reads columns. Sparse features, and those with more than 256 bins, are listed instead.

    features     (n_features,) FEATURE
    edges        (n_bins,) float32, as in Cuts
    bundles      which byte of a row holds each feature that is not listed
    by_row       (n_stripes, n_rows * words + 8) uint64: eight bytes in a word, the first lowest
    by_column    (n_byte_features, n_rows) uint8
    row_starts   (n_rows + 1,) int64 into `entries`, or empty if no feature is listed
    entries      (n_entries,) uint32: histogram positions, ascending within a row
    """

    features: Array
    edges: Array
    bundles: Bundles
    by_row: Array
    by_column: Array
    row_starts: Array
    entries: Array


class Columns(NamedTuple):
    """Every cell's bin, stored once. The parts are as in Cells."""

    features: Array
    edges: Array
    by_column: Array
    row_starts: Array
    entries: Array


class BinnedMatrix:
    """This worker's rows reduced to the bins of `cuts`, laid out as on every other worker."""

    def __init__(self, x: AnyMatrix, cuts: Cuts, threads: int = 1) -> None:
        self.cuts, self.shape = cuts, (x.shape[0], x.shape[1])
        self.columns = bin_columns(x, cuts, threads, current())
        features, _, by_column, row_starts, entries = self.columns
        as_bytes, n_rows = features[features["listed"] == 0], x.shape[0]
        bundles = find_bundles(by_column, as_bytes["start"], as_bytes["size"], len(cuts.edges))
        n_words = -(-len(bundles.sizes) // 8)
        n_stripes, words = max(1, -(-n_words // STRIPE_WORDS)), min(n_words, STRIPE_WORDS)
        by_row = _zeros_for(x, (n_stripes, n_rows * words + STRIPE_WORDS), np.uint64)
        transpose = partial(_transpose, by_column, bundles.digits, by_row, words)
        _over_rows(transpose, n_rows, len(by_column) // 8, threads)
        self.cells = Cells(features, cuts.edges, bundles, by_row, by_column, row_starts, entries)


def bin_columns(
    x: AnyMatrix,
    cuts: Cuts,
    threads: int,
    workers: Workers,
    watch: Callable[[Matrix, int], None] | None = None,
) -> Columns:
    """Find every cell's bin, block by block. `watch` is shown each block and its first row."""
    features, n_entries = _plan_features(x, cuts, workers)
    listed, n_rows = features["listed"] > 0, x.shape[0]
    by_column = _zeros_for(x, (int(np.count_nonzero(~listed)), n_rows), np.uint8)
    row_starts = _zeros_for(x, n_rows + 1 if listed.any() else 0, np.int64)
    entries, used = _zeros_for(x, n_entries, np.uint32), 0
    for rows, block in blocks(x):
        if watch:
            watch(block, rows.start)
        starts, size = _row_starts(block, listed), block.shape[0]
        own = entries[used:]
        if len(starts):
            row_starts[rows.start : rows.stop + 1] = used + starts
            used += starts[-1]
            if used > n_entries:
                raise not_repeated()
        part = by_column if size == n_rows else np.zeros((len(by_column), size), np.uint8)
        _bin_block(block, Columns(features, cuts.edges, part, starts, own), threads)
        if part is not by_column:
            by_column[:, rows] = part
    return Columns(features, cuts.edges, by_column, row_starts, entries)


def _zeros_for(x: AnyMatrix, shape: int | tuple[int, ...], dtype: type) -> Array:
    return scratch.zeros(shape, dtype, folder=form_of(x).folder)


def _bin_block(x: Matrix, out: Columns, threads: int) -> None:
    def find_bins(start: int, stop: int) -> None:
        if isinstance(x, SparseRows):
            values, starts, columns = cells_of(x)[:3]
            _bin_sparse(starts, columns, values, *out, start, stop)
        else:
            buffers = np.empty(_BATCH, np.float32), np.empty(_BATCH, np.uint32)
            _bin_dense(*flat_cells(x), *out, start, stop, *buffers)

    n_rows = x.shape[0]
    _over_rows(find_bins, n_rows, stored_values(x).size // max(n_rows, 1), threads)


def lay_out(x: Matrix, cuts: Cuts) -> tuple[Array, Array]:
    """Return `features` and `row_starts`, as in Cells, for binning a whole matrix elsewhere."""
    features, _ = _plan_features(x, cuts, Workers())
    return features, _row_starts(x, features["listed"] > 0)


def _plan_features(x: AnyMatrix, cuts: Cuts, workers: Workers) -> tuple[Array, int]:
    """Decide how each feature is stored. Return `features`, and how many entries are listed."""
    n_rows, n_features = x.shape
    if max(n_rows, len(cuts.edges)) > _MAX_INDEX:
        raise GradwoodError(
            f"The table has {n_rows:,} rows and {len(cuts.edges):,} bins, and the limit for "
            f"each is {_MAX_INDEX:,}. Train on fewer rows or more workers, or lower max_bin."
        )
    listed, stored = np.diff(cuts.starts) > BYTE_BINS, np.full(n_features, n_rows)
    if is_sparse(x):
        stored[:] = 0
        for _, block in blocks(x):
            stored += np.bincount(to_sparse(block).columns, minlength=n_features)
        overall = np.append(stored, n_rows)
        workers.add_up(overall)
        listed |= overall[:-1] < _MIN_DENSITY * overall[-1]
    features = np.empty(n_features, FEATURE)
    features["start"], features["size"] = cuts.starts[:-1], np.diff(cuts.starts)
    features["place"] = np.where(listed, np.cumsum(listed), np.cumsum(~listed)) - 1
    features["listed"], features["categorical"] = listed, cuts.categorical
    return features, int(stored[listed].sum())


def _row_starts(x: Matrix, listed: Array) -> Array:
    if not listed.any():
        return np.empty(0, np.int64)
    if isinstance(x, SparseRows):
        return np.concatenate([[0], np.cumsum(listed[x.columns])])[x.starts]
    return np.arange(len(x) + 1) * np.count_nonzero(listed)


def _over_rows(job: Callable[[int, int], None], n_rows: int, row_cost: int, threads: int) -> None:
    run_blocks(job, n_rows, _BATCH * max(1, 1024 // max(row_cost, 1)), threads)


@kernel
def _bin_dense(
    x: Array,
    row_step: int,
    column_step: int,
    features: Array,
    all_edges: Array,
    by_column: Array,
    row_starts: Array,
    entries: Array,
    start: int,
    stop: int,
    values: Array,
    bins: Array,
) -> None:
    """Search the edges for many rows in step, which leaves no branch to mispredict."""
    for first in range(start, stop, _BATCH):
        size = U(_BATCH if first + _BATCH < stop else stop - first)
        for j in range(len(features)):
            feature = features[j]
            edges, at = all_edges[feature.start :], U(first * row_step + j * column_step)
            for i in range(size):
                values[i], bins[i] = x[at + i * U(row_step)], 0
            candidates = feature.size - 1
            while candidates > 1:
                half = np.uint32(candidates // 2)
                candidates -= half
                for i in range(size):
                    bins[i] += half * np.uint32(edges[bins[i] + half] <= values[i])
            for i in range(size):
                bins[i] = bins[i] + candidates if values[i] == values[i] else 0
            if feature.listed:
                for i in range(size):
                    entry = row_starts[U(first) + i] + feature.place
                    entries[U(entry)] = feature.start + bins[i]
            else:
                column = by_column[feature.place]
                for i in range(size):
                    column[U(first) + i] = bins[i]


@kernel
def _bin_sparse(
    starts: Array,
    columns: Array,
    values: Array,
    features: Array,
    all_edges: Array,
    by_column: Array,
    row_starts: Array,
    entries: Array,
    start: int,
    stop: int,
) -> None:
    for row in range(start, stop):
        entry = row_starts[row] if len(row_starts) else 0
        for at in range(starts[row], starts[row + 1]):
            feature, value = features[columns[at]], values[at]
            below, candidates = 0, feature.size - 1
            while candidates > 1:
                half = candidates // 2
                candidates -= half
                below += half * (all_edges[feature.start + below + half] <= value)
            number = below + candidates if value == value else 0
            if feature.listed:
                entries[entry] = feature.start + number
                entry += 1
            else:
                by_column[feature.place, row] = number


@kernel
def _transpose(
    by_column: Array, digits: Array, by_row: Array, words: int, start: int, stop: int
) -> None:
    for first in range(start, stop, _BATCH):
        last = first + _BATCH if first + _BATCH < stop else stop
        for place in range(len(by_column)):
            byte, lowest = digits[place, 0], digits[place, 1]
            column, stripe = by_column[place], by_row[byte // 8 // STRIPE_WORDS]
            word, unit = U(byte // 8 % STRIPE_WORDS), U(digits[place, 2]) << U(byte % 8 * 8)
            for row in range(U(first), U(last)):
                stripe[row * U(words) + word] += U(column[row] - lowest) * unit
