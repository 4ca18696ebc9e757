"""The protocol that every form of feature matrix implements, and functions that take any form.

Dense matrices stay plain arrays, as users and kernels have them, so call the functions: they wrap
an array in `DenseRows`. The other forms are `SparseRows`, `Batches`, `RowView`, the engine's
`BatchedRows` and the GPU's `DeviceMatrix`.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from gradwood.matrix.dense import DenseRows, flat_cells
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.files import StrPath

NO_STARTS, NO_COLUMNS = read_only((), np.int64), read_only((), np.int32)

#: A matrix that the CPU's kernels can index: all of its rows are addressable on the host.
Matrix = Array | SparseRows


class MatrixForm(Protocol):
    """Rows of float32 features. The functions below say what each method returns."""

    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def sparse(self) -> bool: ...
    @property
    def folder(self) -> StrPath | None: ...
    def blocks(self) -> Iterator[tuple[slice, Matrix]]: ...
    def take(self, rows: Array) -> Matrix: ...
    def column(self, index: int) -> Array: ...
    def to_host(self) -> Matrix: ...
    def to_dense(self) -> Array: ...
    def to_sparse(self) -> SparseRows: ...


AnyMatrix = Array | MatrixForm


def form_of(x: AnyMatrix) -> MatrixForm:
    return DenseRows(x) if isinstance(x, np.ndarray) else x


def is_sparse(x: AnyMatrix) -> bool:
    """Return whether the blocks are SparseRows."""
    return form_of(x).sparse


def blocks(x: AnyMatrix) -> Iterator[tuple[slice, Matrix]]:
    """Yield each block with the rows that it holds. A matrix in memory is one block."""
    return form_of(x).blocks()


def take_rows(x: AnyMatrix, rows: Array) -> Matrix:
    """Return the rows at these indices, in memory."""
    return form_of(x).take(rows)


def feature_values(x: AnyMatrix, index: int) -> Array:
    """Return one column, with NaN where it is missing."""
    return form_of(x).column(index)


def to_host(x: AnyMatrix) -> Matrix:
    """Return all the rows as one block. A matrix that is one already is not copied."""
    return form_of(x).to_host()


def to_dense(x: AnyMatrix) -> Array:
    """Return all the rows as an array, with NaN for missing."""
    return form_of(x).to_dense()


def to_sparse(x: AnyMatrix) -> SparseRows:
    """Return the cells that are present."""
    return form_of(x).to_sparse()


def concatenate(parts: Sequence[AnyMatrix]) -> Matrix:
    """Return the parts' rows in order, in memory: sparse if the first part is."""
    if is_sparse(parts[0]):
        return SparseRows.stack([to_sparse(part) for part in parts])
    return np.concatenate([to_dense(part) for part in parts])


def stored_values(x: Matrix) -> Array:
    """Return a dense matrix itself, or the values of a sparse one's entries."""
    return x.values if isinstance(x, SparseRows) else x


def cells_of(x: Matrix) -> tuple[Array, Array, Array, int, int, int]:
    """Return (cells, starts, columns, row_step, column_step, n_columns) for either form."""
    if isinstance(x, SparseRows):
        index = read_only(x.starts, np.int64), read_only(x.columns, np.int32)
        return read_only(x.values, np.float32), *index, 1, 0, int(x.shape[1])
    cells, row_step, column_step = flat_cells(x)
    return cells, NO_STARTS, NO_COLUMNS, row_step, column_step, x.shape[1]
