"""A matrix that is read a block of rows at a time, and never held in memory at once."""

from collections.abc import Callable, Iterable, Iterator
from typing import Self

import numpy as np

from gradwood.matrix.forms import Matrix, feature_values, is_sparse, take_rows, to_dense, to_sparse
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath


class Batches:
    """Each call of `read` must give the same blocks of rows.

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
        self.read = read

    def mapped(
        self, change: Callable[[Matrix, int], Matrix], width: int = 0, sparse: bool = False
    ) -> Self:
        """Return batches of `change(block, its first row)`, which may be wider or sparse."""

        def read() -> Iterator[Matrix]:
            return (change(block, rows.start) for rows, block in self.blocks())

        shape = self.shape[0], width or self.shape[1]
        return type(self)(shape, read, sparse or self.sparse, self.folder)

    def __iter__(self) -> Iterator[Matrix]:
        """Yield the blocks that have rows, checked so that kernels can trust their shapes."""
        rows, columns = self.shape
        for block in self.read():
            rows -= block.shape[0]
            if rows < 0 or block.shape[1] != columns or is_sparse(block) > self.sparse:
                raise not_repeated()
            if not isinstance(block, SparseRows):
                block = np.require(block, np.float32, ["A"] if block.flags.forc else ["A", "C"])
            if block.shape[0]:
                yield to_sparse(block) if self.sparse else block
        if rows:
            raise not_repeated()

    def blocks(self) -> Iterator[tuple[slice, Matrix]]:
        first = 0
        for block in self:
            yield slice(first, first + block.shape[0]), block
            first += block.shape[0]

    def take(self, rows: Array) -> Matrix:
        return take_rows(self.to_host(), rows)

    def column(self, index: int) -> Array:
        return feature_values(self.to_host(), index)

    def to_host(self) -> Matrix:
        """Join the blocks in scratch space."""
        if self.sparse:
            return self._join_sparse()
        cells = scratch.zeros(self.shape, np.float32, folder=self.folder)
        for rows, block in self.blocks():
            cells[rows] = block
        return cells

    def to_dense(self) -> Array:
        return to_dense(self.to_host())

    def to_sparse(self) -> SparseRows:
        return to_sparse(self.to_host())

    def _join_sparse(self) -> SparseRows:
        size = sum(len(to_sparse(block).values) for block in self)
        starts = scratch.zeros(self.shape[0] + 1, np.int64, folder=self.folder)
        columns = scratch.zeros(size, np.int32, folder=self.folder)
        values = scratch.zeros(size, np.float32, folder=self.folder)
        for rows, block in self.blocks():
            part, first = to_sparse(block), starts[rows.start]
            last = first + len(part.values)
            if last > size:
                raise not_repeated()
            starts[rows.start : rows.stop + 1] = first + part.starts
            columns[first:last], values[first:last] = part.columns, part.values
        if starts[-1] < size:
            raise not_repeated()
        return SparseRows.frozen(starts, columns, values, self.shape)


def not_repeated() -> GradwoodError:
    """Return the error for a source that changed between two passes."""
    return GradwoodError(
        "The source gave other batches on a later pass than on its first. It must repeat itself: "
        "leave its data unchanged, and make an iterator's `reset` go back to the start."
    )
