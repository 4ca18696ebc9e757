"""Rows as they were read, before a schema is applied."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from itertools import chain
from typing import TypeVar

import numpy as np
import pyarrow as pa

from gradwood.matrix.shard import UNSHARDED, Sharded
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array
from gradwood.tables.store.ranges import MapPieces
from gradwood.tables.store.source import Source
from gradwood.tables.store.spool import memory_allowance
from gradwood.tables.values.arrow import Arrow, RawColumn

T = TypeVar("T")

#: A column's decimal mark or order of day and month, by ("decimal" or "date_order", its name).
Locales = dict[tuple[str, str], str | None]


class ShardedTable(Sharded):
    """A table that is read a piece of a column at a time."""

    shard = UNSHARDED
    source: Source
    names: list[str]
    locales: Locales

    @abstractmethod
    def dtype_sample(self, name: str) -> RawColumn:
        """Return some cells of a column's type."""

    @abstractmethod
    def pieces(self, name: str) -> Iterator["Table"]:
        """Yield consecutive rows that have at least this column."""

    @abstractmethod
    def sparse_blocks(self) -> Iterator[SparseRows]:
        """Yield LibSVM's features, whose names are `f<index>`, for consecutive rows."""

    @abstractmethod
    def positions(self, rows: slice) -> Array:
        """Return the positions of these rows in the whole source."""

    @abstractmethod
    def take(self, rows: Array) -> "ShardedTable":
        """Return the rows under a mask."""

    def allocate(self, shape: int | tuple[int, int], dtype: type) -> Array:
        """Return an array to fill with something that grows with the rows: on disk, if large."""
        if self.large and np.prod(shape) * np.dtype(dtype).itemsize > memory_allowance():
            return scratch.zeros(shape, dtype, folder=scratch.folder())
        return np.empty(shape, dtype)

    def over(self, values: Array) -> MapPieces:
        """Return what maps a function over a value for each row, on all workers."""
        return lambda job: self._gather([job(values[span]) for span in self.spans()])

    def position(self, row: int) -> int:
        return int(self.positions(slice(row, row + 1))[0])

    def faults(self, is_wrong: Callable[[slice], Array]) -> tuple[str, int] | None:
        """Return the place of the first wrong row on any worker, and the number of such rows."""
        local = [
            (self.position(span.start + int(mask.argmax())), int(np.count_nonzero(mask)))
            for span in self.spans()
            if (mask := is_wrong(span)).any()
        ]
        faults = self._gather(local)
        return (self.source.where(faults[0][0]), sum(n for _, n in faults)) if faults else None

    def _gather(self, items: list[T]) -> list[T]:
        return list(chain.from_iterable(self.workers.gather(items)))


class Table(ShardedTable):
    """Rows in memory: a whole source, a batch of it, or a piece of one column."""

    def __init__(
        self,
        source: Source,
        columns: dict[str, RawColumn],
        rows: Array | range,
        sparse: SparseRows | None = None,
        locales: Locales | None = None,
    ) -> None:
        self.source, self.sparse = source, sparse
        self.names = list(columns)
        self.locales = {} if locales is None else locales
        self._cells = columns
        self._rows = rows  # each row's position in the source

    def __len__(self) -> int:
        return len(self._rows)

    def cells(self, name: str) -> RawColumn:
        return self._cells[name if name in self._cells else self.source.find(name)]

    def dtype_sample(self, name: str) -> RawColumn:
        return self.cells(name)

    def column(self, name: str) -> Arrow:
        """Return a column as it was read."""
        return self.cells(name).values

    def pieces(self, name: str) -> Iterator["Table"]:
        yield self

    def sparse_blocks(self) -> Iterator[SparseRows]:
        if self.sparse is not None:
            yield self.sparse

    def positions(self, rows: slice) -> Array:
        chosen = self._rows[rows]
        return np.arange(chosen.start, chosen.stop) if isinstance(chosen, range) else chosen

    def take(self, rows: Array) -> "Table":
        if len(chosen := np.flatnonzero(rows)) == len(self):
            return self
        indices = pa.array(chosen)
        columns = {
            name: RawColumn(cells.values.take(indices)) for name, cells in self._cells.items()
        }
        sparse = None if self.sparse is None else self.sparse.take(chosen)
        return Table(self.source, columns, self.positions(slice(None))[chosen], sparse)
