"""A matrix of bin numbers, laid out for histograms and for partitioning."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gradwood.matrix.batches import not_repeated
from gradwood.matrix.dense import flat_cells
from gradwood.matrix.forms import AnyMatrix, Matrix, blocks, cells_of, form_of, is_sparse, to_sparse
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array, S, U
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.intrinsics import choose, last_not_above, stack_array
from gradwood.runtime.kernels.jit import inline, kernel, record_dtype
from gradwood.runtime.kernels.vectors import count, load
from gradwood.runtime.threads import run_blocks
from gradwood.runtime.workers import Workers, current
from gradwood.trees.binning.bundles import Bundles, find_bundles
from gradwood.trees.binning.edges import BYTE_BINS, Cuts, find_cuts

__all__ = ["BinnedMatrix", "Cuts", "find_cuts"]

STRIPE_WORDS = 8  # one cache line: 64 bytes
_BATCH = 256
_MIN_DENSITY = 0.15  # below it, a sparse column is cheaper in CSR form than as bytes
_MAX_INDEX = 2**32 - 1


class FeatureBins:
    """Where a feature's bins are. Bin 0 is for missing values."""

    start: int  # of its bins in a histogram
    size: int
    position: int  # among the features that are stored in the same way
    in_csr: bool
    categorical: bool


class BinColumns(NamedTuple):
    """Every cell's bin: a byte, or a CSR entry if its feature is sparse or has over 256 bins."""

    features: Array  # (n_features,) FeatureBins
    edges: Array  # (n_bins,) float32, as in Cuts
    by_column: Array  # (n_byte_features, n_rows) uint8
    row_starts: Array  # (n_rows + 1,) int64 into `entries`, or empty if no feature is in CSR form
    entries: Array  # (n_entries,) uint32: histogram positions, ascending within a row


class BinnedCells(NamedTuple):
    """BinColumns, and its bytes again by row: partitioning reads columns, and histograms rows."""

    features: Array
    edges: Array
    by_column: Array
    row_starts: Array
    entries: Array
    bundles: Bundles
    by_row: Array  # (n_stripes, n_rows * words) uint64: eight bytes a word, the first lowest


class BinnedMatrix:
    """This worker's rows as the bins of `cuts`, laid out as on every other worker."""

    def __init__(self, x: AnyMatrix, cuts: Cuts, threads: int = 1) -> None:
        self.cuts, self.shape = cuts, (x.shape[0], x.shape[1])
        self.columns = bin_columns(x, cuts, threads, current())
        features, by_column = self.columns.features, self.columns.by_column
        as_bytes, n_rows = features[features["in_csr"] == 0], x.shape[0]
        bundles = find_bundles(by_column, as_bytes["start"], as_bytes["size"], len(cuts.edges))
        n_words = -(-len(bundles.sizes) // 8)
        n_stripes, words = max(1, -(-n_words // STRIPE_WORDS)), min(n_words, STRIPE_WORDS)
        by_row = _zeros_for(x, (n_stripes, n_rows * words), np.uint64)
        transpose = partial(_transpose, by_column, bundles.digits, by_row, words)
        _over_rows(transpose, n_rows, len(by_column) // 8, threads)
        self.cells = BinnedCells(*self.columns, bundles, by_row)


def bin_columns(
    x: AnyMatrix,
    cuts: Cuts,
    threads: int,
    workers: Workers,
    on_block: Callable[[Matrix, int], None] | None = None,
) -> BinColumns:
    """Find every cell's bin, block by block. `on_block` gets each block and its first row."""
    features, n_entries = plan_features(x, cuts, workers)
    in_csr, n_rows = features["in_csr"] > 0, x.shape[0]
    by_column = _zeros_for(x, (int(np.count_nonzero(~in_csr)), n_rows), np.uint8)
    row_starts = _zeros_for(x, n_rows + 1 if in_csr.any() else 0, np.int64)
    entries, used = _zeros_for(x, n_entries, np.uint32), 0
    for rows, block in blocks(x):
        if on_block:
            on_block(block, rows.start)
        starts, size = csr_row_starts(block, in_csr), block.shape[0]
        block_entries = entries[used:]
        if len(starts):
            row_starts[rows.start : rows.stop + 1] = used + starts
            used += starts[-1]
            if used > n_entries:
                raise not_repeated()
        part = by_column if size == n_rows else np.zeros((len(by_column), size), np.uint8)
        _bin_block(block, BinColumns(features, cuts.edges, part, starts, block_entries), threads)
        if part is not by_column:
            by_column[:, rows] = part
    return BinColumns(features, cuts.edges, by_column, row_starts, entries)


def _zeros_for(x: AnyMatrix, shape: int | tuple[int, ...], dtype: type) -> Array:
    return scratch.zeros(shape, dtype, folder=form_of(x).folder)


def _bin_block(x: Matrix, out: BinColumns, threads: int) -> None:
    def find_bins(start: int, stop: int) -> None:
        if isinstance(x, SparseRows):
            bin_sparse_rows(cells_of(x)[:3], out, start, stop)
        else:
            _bin_dense(flat_cells(x), out, start, stop)

    n_cells = len(x.values) if isinstance(x, SparseRows) else x.size
    _over_rows(find_bins, x.shape[0], n_cells // max(x.shape[0], 1), threads)


def plan_features(x: AnyMatrix, cuts: Cuts, workers: Workers) -> tuple[Array, int]:
    """Decide how each feature is stored. Return `features`, and the number of CSR entries."""
    n_rows, n_features = x.shape
    if max(n_rows, len(cuts.edges)) > _MAX_INDEX:
        raise GradwoodError(
            f"The table has {n_rows:,} rows and {len(cuts.edges):,} bins, and the limit for "
            f"each is {_MAX_INDEX:,}. Train on fewer rows or more workers, or lower max_bin."
        )
    in_csr, stored = np.diff(cuts.starts) > BYTE_BINS, np.full(n_features, n_rows)
    if is_sparse(x):
        stored[:] = 0
        for _, block in blocks(x):
            stored += np.bincount(to_sparse(block).columns, minlength=n_features)
        totals = np.append(stored, n_rows)
        workers.add_up(totals)
        in_csr |= totals[:-1] < _MIN_DENSITY * totals[-1]
    features = np.empty(n_features, record_dtype(FeatureBins))
    features["start"], features["size"] = cuts.starts[:-1], np.diff(cuts.starts)
    features["position"] = np.where(in_csr, np.cumsum(in_csr), np.cumsum(~in_csr)) - 1
    features["in_csr"], features["categorical"] = in_csr, cuts.categorical
    return features, int(stored[in_csr].sum())


def csr_row_starts(x: Matrix, in_csr: Array) -> Array:
    """Return `row_starts`, as in BinColumns, for the features that `in_csr` marks."""
    if not in_csr.any():
        return np.empty(0, np.int64)
    if isinstance(x, SparseRows):
        return np.concatenate([[0], np.cumsum(in_csr[x.columns])])[x.starts]
    return np.arange(len(x) + 1) * np.count_nonzero(in_csr)


def _over_rows(job: Callable[[int, int], None], n_rows: int, row_cost: int, threads: int) -> None:
    run_blocks(job, n_rows, _BATCH * max(1, 1024 // max(row_cost, 1)), threads)


@kernel
def _bin_dense(x: tuple[Array, int, int], out: BinColumns, start: int, stop: int) -> None:
    """Bin rows [start, stop) of `flat_cells`."""
    (cells, row_step, column_step), bins = x, stack_array(_BATCH, np.uint32)
    for first in range(start, stop, _BATCH):
        size = _BATCH if first + _BATCH < stop else stop - first
        for j in range(len(out.features)):
            feature, values = out.features[j], cells[first * row_step + j * column_step :]
            edges = out.edges[feature.start : feature.start + feature.size]
            if feature.in_csr:
                _search_many_edges(edges, values, U(row_step), bins[:size])
                for i in range(size):
                    entry = out.row_starts[U(first + i)] + feature.position
                    out.entries[U(entry)] = feature.start + bins[i]
            else:
                column = out.by_column[feature.position, first : first + size]
                _search_few_edges(edges, values, U(row_step), column)


@inline
def _search_few_edges(edges: Array, values: Array, step: int, bins: Array) -> None:
    """Bin values[::step] by SIMD comparison with every 16th edge, then with the 16 in its range."""
    fine, coarse = stack_array(BYTE_BINS, np.float32), stack_array(16, np.float32)
    fine[:] = np.nan  # which no value reaches
    for b in range(len(edges) - 2):
        fine[b] = edges[b + 1]
    for b in range(16):
        coarse[b] = fine[16 * b + 15]
    for i in range(U(len(bins))):
        value = values[i * step]
        below = 16 * count(load(coarse, 0, 16) <= value)
        below += count(load(fine, below, 16) <= value)
        bins[i] = below + ((value == value) & (len(edges) > 1))


@inline
def _search_many_edges(edges: Array, values: Array, step: int, bins: Array) -> None:
    """Bin values[::step] by binary searches that run in step, with no branch to mispredict."""
    bins[:], candidates = 0, len(edges) - 1
    while candidates > 1:
        half = candidates // 2
        candidates -= half
        for i in range(U(len(bins))):
            above = np.uint32(bins[i] + half)
            bins[i] = choose(edges[above] <= values[i * step], above, bins[i])
    for i in range(U(len(bins))):
        bins[i] = bins[i] + candidates if values[i * step] == values[i * step] else 0


@kernel
def bin_sparse_rows(x: tuple[Array, ...], out: BinColumns, start: int, stop: int) -> None:
    """Bin rows [start, stop) of (values, starts, columns). `out.by_column` must start as zeros."""
    values, starts, columns = x
    for row in range(start, stop):
        entry = out.row_starts[row] if len(out.row_starts) else 0
        for at in range(starts[row], starts[row + 1]):
            store_bin(out, out.features[columns[at]], row, entry, values[at])
            entry += out.features[columns[at]].in_csr


@inline
def store_bin(out: BinColumns, feature: FeatureBins, row: int, entry: int, value: float) -> None:
    """Write a value's bin to its row's byte, or to `entry` if the feature is in CSR form."""
    below = last_not_above(out.edges, feature.start, feature.size - 1, value) - feature.start
    number = below + (feature.size > 1) if value == value else 0
    if feature.in_csr:
        out.entries[entry] = feature.start + number
    else:
        out.by_column[feature.position, row] = number


@inline
def csr_bin(cells: BinColumns | BinnedCells, start: int, size: int, position: int, row: int) -> int:
    """Return a row's bin of the CSR feature with these FeatureBins' fields."""
    at = cells.row_starts[U(row)]
    stored = cells.row_starts[U(row + 1)] - at
    if stored == len(cells.features) - len(cells.by_column):  # the row has every entry
        at, stored = at + position, 1
    at = last_not_above(cells.entries, at, stored, start + size - 1)
    number = S(cells.entries[U(at)]) - start if stored else 0
    return number if (number >= 0) & (number < size) else 0


@kernel
def _transpose(
    by_column: Array, digits: Array, by_row: Array, words: int, start: int, stop: int
) -> None:
    """Add each feature's digit to its bundle's byte in `by_row`, which starts as zeros."""
    for first in range(start, stop, _BATCH):
        last = first + _BATCH if first + _BATCH < stop else stop
        for position in range(len(by_column)):
            byte, lowest = digits[position, 0], digits[position, 1]
            column, stripe = by_column[position], by_row[byte // 8 // STRIPE_WORDS]
            word, unit = U(byte // 8 % STRIPE_WORDS), U(digits[position, 2]) << U(byte % 8 * 8)
            for row in range(U(first), U(last)):
                stripe[row * U(words) + word] += U(column[row] - lowest) * unit
