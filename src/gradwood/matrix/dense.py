"""The dense matrix. It is passed around as a plain array, and wrapped only to be dispatched on."""

from collections.abc import Iterator

import numpy as np

from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array, read_only


class DenseRows:
    """A float32 array, contiguous by rows or by columns, with NaN for missing."""

    sparse, folder = False, None

    def __init__(self, array: Array) -> None:
        self.array = array
        self.shape: tuple[int, int] = array.shape

    def blocks(self) -> Iterator[tuple[slice, Array]]:
        yield slice(0, self.shape[0]), self.array

    def take(self, rows: Array) -> Array:
        x = self.array
        if x.flags.f_contiguous:
            return np.take(x.T, rows, axis=1).T
        return np.take(x, rows, axis=0) if x.flags.c_contiguous else x[rows]

    def column(self, index: int) -> Array:
        return self.array[:, index]

    def to_host(self) -> Array:
        return self.array

    def to_dense(self) -> Array:
        return self.array

    def to_sparse(self) -> SparseRows:
        present = ~np.isnan(self.array)
        return SparseRows.frozen(
            np.concatenate([[0], np.cumsum(present.sum(axis=1))]),
            np.nonzero(present)[1],
            self.array[present],
            self.shape,
        )


def flat_cells(x: Array) -> tuple[Array, int, int]:
    """Return (cells, row_step, column_step): x[i, j] is cells[i * row_step + j * column_step].

    One compiled kernel then serves both layouts.
    """
    if x.flags.f_contiguous and not x.flags.c_contiguous:
        return read_only(x.T, np.float32).reshape(-1), 1, x.shape[0]
    return read_only(x, np.float32).reshape(-1), x.shape[1], 1
