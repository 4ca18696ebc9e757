"""The forms of feature matrix that the tree code takes: dense or sparse, whole or in batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import Self

import numpy as np

from gradwood.matrix.sparse import SparseRows
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath

__all__ = ["SparseRows"]

NO_STARTS, NO_COLUMNS = read_only((), np.int64), read_only((), np.int32)

#: Dense matrices are float32, contiguous by rows or by columns, with NaN for missing.
Matrix = Array | SparseRows


class Batches:
    """A matrix that is never held whole. Each call of `read` gives the same blocks of rows.

    Blocks may be of any size, and SparseRows only if `sparse`. With a `folder`, what is made from
    the batches is kept in scratch files there, whatever the memory limit.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        read: Callable[[], Iterable[Matrix]],
        sparse: bool = False,
        folder: StrPath | None = None,
    ) -> None:
        self.shape, self.sparse, self.folder = (int(shape[0]), int(shape[1])), sparse, folder
        self._read: Callable[[], Iterable[Matrix]] | None = read

    def close(self) -> None:
        """Let go of the source. A DMatrix that has its bins lives on without it."""
        self._read = None

    def mapped(
        self, change: Callable[[Matrix, int], Matrix], width: int = 0, sparse: bool = False
    ) -> Self:
        """Return batches of `change(block, its first row)`, which may be wider or sparse."""

        def read() -> Iterator[Matrix]:
            return (change(block, rows.start) for rows, block in blocks(self))

        shape = self.shape[0], width or self.shape[1]
        return type(self)(shape, read, sparse or self.sparse, self.folder)

    def __iter__(self) -> Iterator[Matrix]:
        """Yield the blocks that have rows, checked so that kernels can trust their shapes."""
        if self._read is None:
            raise GradwoodError(
                "This needs the values of a matrix that was made from batches, and only its bins "
                "are left. Make the matrix again."
            )
        rows, columns = self.shape
        for block in self._read():
            rows -= block.shape[0]
            if rows < 0 or block.shape[1] != columns or is_sparse(block) > self.sparse:
                raise not_repeated()
            if not isinstance(block, SparseRows):
                block = np.require(block, np.float32, ["A"] if block.flags.forc else ["A", "C"])
            if block.shape[0]:
                yield as_sparse(block) if self.sparse else block
        if rows:
            raise not_repeated()


def not_repeated() -> GradwoodError:
    """Return the error for a source that changed between two passes."""
    return GradwoodError(
        "The source gave other batches on a later pass than on its first. It must repeat itself: "
        "leave its data unchanged, and make an iterator's `reset` go back to the start."
    )


def is_sparse(x: Matrix | Batches) -> bool:
    """Return whether the rows come as SparseRows."""
    return x.sparse if isinstance(x, Batches) else isinstance(x, SparseRows)


def blocks(x: Matrix | Batches) -> Iterator[tuple[slice, Matrix]]:
    """Yield each block with the rows that it holds. A matrix in memory is one block."""
    first = 0
    for block in x if isinstance(x, Batches) else [x]:
        yield slice(first, first + block.shape[0]), block
        first += block.shape[0]


def as_sparse(x: Matrix) -> SparseRows:
    """Return the cells that are present."""
    if isinstance(x, SparseRows):
        return x
    present = ~np.isnan(x)
    return SparseRows(
        read_only(np.concatenate([[0], np.cumsum(present.sum(axis=1))]), np.int64),
        read_only(np.nonzero(present)[1], np.int32),
        read_only(x[present], np.float32),
        (x.shape[0], x.shape[1]),
    )


def whole(x: Matrix | Batches) -> Matrix:
    """Return the batches as one matrix, in scratch space."""
    if not isinstance(x, Batches):
        return x
    if not x.sparse:
        cells = scratch.zeros(x.shape, np.float32, folder=x.folder)
        for rows, block in blocks(x):
            cells[rows] = block
        return cells
    size = sum(len(as_sparse(block).values) for block in x)
    starts = scratch.zeros(x.shape[0] + 1, np.int64, folder=x.folder)
    columns, values = (scratch.zeros(size, t, folder=x.folder) for t in (np.int32, np.float32))
    for rows, block in blocks(x):
        part, first = as_sparse(block), starts[rows.start]
        last = first + len(part.values)
        if last > size:
            raise not_repeated()
        starts[rows.start : rows.stop + 1] = first + part.starts
        columns[first:last], values[first:last] = part.columns, part.values
    if starts[-1] < size:
        raise not_repeated()
    return SparseRows(
        read_only(starts, np.int64),
        read_only(columns, np.int32),
        read_only(values, np.float32),
        x.shape,
    )


def flat_cells(x: Array) -> tuple[Array, int, int]:
    """Return (cells, row_step, column_step): x[i, j] is cells[i * row_step + j * column_step].

    One compiled kernel then serves both layouts.
    """
    if x.flags.f_contiguous and not x.flags.c_contiguous:
        return read_only(x.T, np.float32).reshape(-1), 1, x.shape[0]
    return read_only(x, np.float32).reshape(-1), x.shape[1], 1


def cells_of(x: Matrix) -> tuple[Array, Array, Array, int, int, int]:
    """Return (cells, starts, columns, row_step, column_step, n_columns) for either form."""
    if isinstance(x, SparseRows):
        index = read_only(x.starts, np.int64), read_only(x.columns, np.int32)
        return read_only(x.values, np.float32), *index, 1, 0, int(x.shape[1])
    cells, row_step, column_step = flat_cells(x)
    return cells, NO_STARTS, NO_COLUMNS, row_step, column_step, x.shape[1]
