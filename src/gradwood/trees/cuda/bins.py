"""Reduce a matrix to bins on the GPU."""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from gradwood.matrix.sparse import SparseRows
from gradwood.runtime import workers
from gradwood.runtime.arrays import Array, U
from gradwood.trees.binning import binned_matrix
from gradwood.trees.binning import edges as cuts
from gradwood.trees.binning.binned_matrix import BinnedMatrix, Cells, Cuts, lay_out
from gradwood.trees.binning.bundles import find_bundles
from gradwood.trees.cuda.compiling import Kernel, from_cpu
from gradwood.trees.cuda.matrix import DeviceMatrix
from gradwood.trees.cuda.memory import DeviceArray, empty, upload

_bin_sparse_rows = from_cpu(binned_matrix._bin_sparse)


class Columns(NamedTuple):
    """What finds one cell's bin. Each is on the device, and otherwise as in Cells."""

    features: DeviceArray
    by_column: DeviceArray
    row_starts: DeviceArray
    entries: DeviceArray


class DeviceBins:
    """A BinnedMatrix on the GPU, with no bundles.

    by_row     (n_rows, n_words) uint64: eight features' bins in a word, the first lowest
    stretches  (n_byte_features, 2) int64: where each one's bins start in a histogram, and how many
    cells      on the host, for planning: the features and edges, but no rows
    """

    def __init__(self, x: Any, cuts: Cuts, threads: int = 1) -> None:
        """Bin a matrix, or take the bins of a BinnedMatrix, whose values may be gone."""
        self.cuts, self.shape = cuts, (x.shape[0], x.shape[1])
        if isinstance(x, BinnedMatrix):
            features = x.cells.features
            self.columns = Columns(*(upload(getattr(x.cells, name)) for name in Columns._fields))
        else:
            features, row_starts = lay_out(x, cuts)
            self.columns = _find_bins(x, cuts.edges, features, row_starts)
        as_bytes = features[features["listed"] == 0]
        self.by_row = empty((self.shape[0], max(1, -(-len(as_bytes) // 8))), np.uint64)
        _transpose.over(self.shape[0], self.columns.by_column, self.by_row)
        self.stretches = upload(np.stack([as_bytes["start"], as_bytes["size"]], axis=1))

        no_bytes, none = np.empty((0, 0), np.uint8), np.empty(0, np.int64)
        bundles, no_words = find_bundles(no_bytes, none, none, 0), np.empty((0, 0), np.uint64)
        no_entries = np.empty(0, np.uint32)
        self.cells = Cells(features, cuts.edges, bundles, no_words, no_bytes, none, no_entries)


def _find_bins(x: Any, edges: Array, features: Array, row_starts: Array) -> Columns:
    n_rows, sparse = x.shape[0], isinstance(x, SparseRows)
    shape = int(np.count_nonzero(features["listed"] == 0)), n_rows
    columns = Columns(
        upload(features),
        upload(np.zeros(shape, np.uint8)) if sparse else empty(shape, np.uint8),
        upload(row_starts),
        empty((row_starts[-1] if len(row_starts) else 0,), np.uint32),
    )
    if sparse:
        _bin_sparse.over(n_rows, *map(upload, x[:3]), upload(edges), *columns)
    else:
        values = x.cells if isinstance(x, DeviceMatrix) else upload(x)
        _bin_dense.over(n_rows, values, upload(edges), *columns)
    return columns


def find_cuts(
    x: DeviceMatrix, max_bin: int, categorical: Array, weights: Array | None, threads: int
) -> Cuts:
    """Return the CPU's cuts, from its sample of rows and what the device finds in the others."""
    if workers.current().size > 1:  # they train on the CPU, and must agree
        return cuts.find_cuts(np.asarray(x), max_bin, categorical, weights, threads)
    rows, limits = cuts.plan_cuts(len(x), max_bin, categorical)
    sample = x.take_on_device(rows, 0, x.shape[1])
    sample_weights = None if weights is None else weights[rows]
    found = cuts.find_cuts(sample, max_bin, categorical, sample_weights, threads)
    if len(rows) == len(x):
        return found
    parts = []
    for j, edges in enumerate(np.split(found.edges, found.starts[1:-1])):
        seen = np.sort(sample[:, j])
        column = x.distinct(j) if cuts.may_all_fit(seen, limits[j]) else seen
        parts.append(cuts.complete_edges(edges, seen, column, limits[j], x.ranges[:, j]))
    starts = np.cumsum([0, *map(len, parts)], dtype=np.int64)
    return Cuts(np.concatenate(parts), starts, found.categorical)


@Kernel
def _bin_dense(
    x: Array, edges: Array, features: Array, by_column: Array, row_starts: Array, entries: Array
) -> None:
    for row in range(cuda.grid(1), len(x), cuda.gridsize(1)):
        for j in range(len(features)):
            feature, value = features[j], x[row, j]
            below, candidates = 0, feature.size - 1
            while candidates > 1:
                half = candidates >> 1
                candidates -= half
                below += half if edges[feature.start + below + half] <= value else 0
            number = below + candidates if value == value else 0
            if feature.listed:
                entries[row_starts[row] + feature.place] = feature.start + number
            else:
                by_column[feature.place, row] = number


@Kernel
def _bin_sparse(
    starts: Array,
    columns: Array,
    values: Array,
    edges: Array,
    features: Array,
    by_column: Array,
    row_starts: Array,
    entries: Array,
) -> None:
    for row in range(cuda.grid(1), len(starts) - 1, cuda.gridsize(1)):
        _bin_sparse_rows(
            starts, columns, values, features, edges, by_column, row_starts, entries, row, row + 1
        )


@Kernel
def _transpose(by_column: Array, by_row: Array) -> None:
    for row in range(cuda.grid(1), len(by_row), cuda.gridsize(1)):
        for word in range(by_row.shape[1]):
            joined = U(0)
            for byte in range(min(8, len(by_column) - 8 * word)):
                joined |= U(by_column[8 * word + byte, row]) << U(8 * byte)
            by_row[row, word] = joined
