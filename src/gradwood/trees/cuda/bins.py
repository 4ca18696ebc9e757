"""Reduce a matrix to bins on the GPU."""

from functools import partial
from typing import Any

import numpy as np
from numba import cuda

from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array, U
from gradwood.runtime.workers import Workers
from gradwood.trees.binning import binned_matrix, edges
from gradwood.trees.binning.binned_matrix import BinColumns, BinnedCells, BinnedMatrix, Cuts
from gradwood.trees.binning.bundles import find_bundles
from gradwood.trees.binning.sample import DenseSample
from gradwood.trees.cuda.compiling import Kernel, from_cpu
from gradwood.trees.cuda.matrix import DeviceMatrix
from gradwood.trees.cuda.memory import empty, upload

_bin_sparse_rows = from_cpu(binned_matrix.bin_sparse_rows)
_store_bin = from_cpu(binned_matrix.store_bin)


class DeviceBins:
    """A BinnedMatrix on the GPU, with no bundles.

    columns     BinColumns on the device
    by_row      (n_rows, n_words) uint64: eight features' bins in a word, the first lowest
    bin_ranges  (n_byte_features, 2) int64: the start and size of each one's bins in a histogram
    cells       on the host, for planning: the features and edges, but no rows
    """

    def __init__(self, x: Any, cuts: Cuts, threads: int = 1) -> None:
        """Bin a matrix, or take the bins of a BinnedMatrix, whose values may be gone."""
        self.cuts, self.shape = cuts, (x.shape[0], x.shape[1])
        if isinstance(x, BinnedMatrix):
            features, self.columns = x.columns.features, BinColumns(*map(upload, x.columns))
        else:
            features, n_entries = binned_matrix.plan_features(x, cuts, Workers())
            self.columns = _find_bins(x, cuts.edges, features, n_entries)
        as_bytes = features[features["in_csr"] == 0]
        self.by_row = empty((self.shape[0], max(1, -(-len(as_bytes) // 8))), np.uint64)
        _transpose.over(self.shape[0], self.columns.by_column, self.by_row)
        self.bin_ranges = upload(np.stack([as_bytes["start"], as_bytes["size"]], axis=1))

        no_bytes, none = np.empty((0, 0), np.uint8), np.empty(0, np.int64)
        no_rows = BinColumns(features, cuts.edges, no_bytes, none, np.empty(0, np.uint32))
        bundles = find_bundles(no_bytes, none, none, 0)
        self.cells = BinnedCells(*no_rows, bundles, np.empty((0, 0), np.uint64))


def _find_bins(x: Any, bin_edges: Array, features: Array, n_entries: int) -> BinColumns:
    n_rows, sparse, in_csr = x.shape[0], isinstance(x, SparseRows), features["in_csr"] > 0
    shape = int(np.count_nonzero(~in_csr)), n_rows
    by_column = upload(np.zeros(shape, np.uint8)) if sparse else empty(shape, np.uint8)
    csr = upload(binned_matrix.csr_row_starts(x, in_csr)), empty((n_entries,), np.uint32)
    columns = BinColumns(upload(features), upload(bin_edges), by_column, *csr)
    if sparse:
        _bin_sparse.over(n_rows, tuple(map(upload, (x.values, x.starts, x.columns))), columns)
    else:
        _bin_dense.over(n_rows, x.cells if isinstance(x, DeviceMatrix) else upload(x), columns)
    return columns


class _DeviceSample(DenseSample):
    """Copies only the sampled rows to the host. The device summarises the others."""

    def _local_sample(self) -> tuple[Array, Array]:
        self._threads = 1  # launches take turns anyway
        return self._x.take_on_device(self._rows, 0, self._x.shape[1]), np.arange(len(self._rows))

    def _local_ranges(self) -> Array:
        return self._x.ranges

    def _local_distinct(self, column: int) -> Array:
        return self._x.distinct(column)


find_cuts = partial(edges.find_cuts, sampler=_DeviceSample)


@Kernel
def _bin_dense(x: Array, out: BinColumns) -> None:
    for row in range(cuda.grid(1), len(x), cuda.gridsize(1)):
        first = out.row_starts[row] if len(out.row_starts) else 0
        for j in range(len(out.features)):
            _store_bin(out, out.features[j], row, first + out.features[j].position, x[row, j])


@Kernel
def _bin_sparse(x: tuple[Array, ...], out: BinColumns) -> None:
    for row in range(cuda.grid(1), len(x[1]) - 1, cuda.gridsize(1)):
        _bin_sparse_rows(x, out, row, row + 1)


@Kernel
def _transpose(by_column: Array, by_row: Array) -> None:
    for row in range(cuda.grid(1), len(by_row), cuda.gridsize(1)):
        for word in range(by_row.shape[1]):
            joined = U(0)
            for byte in range(min(8, len(by_column) - 8 * word)):
                joined |= U(by_column[8 * word + byte, row]) << U(8 * byte)
            by_row[row, word] = joined
