"""Rows that have been read and not yet given a meaning."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from gradwood.matrix.shard import UNSHARDED, Sharded
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array
from gradwood.tables.store.column_scan import Scan
from gradwood.tables.store.spool import allowance
from gradwood.tables.values.arrow import Arrow, Cells

if TYPE_CHECKING:
    from gradwood.tables.store.source import Source

#: A column's decimal mark or order of day and month, by ("decimal" or "date_order", its name).
Settled = dict[tuple[str, str], str | None]


class ShardedTable(Sharded):
    """A table that is read a piece of a column at a time."""

    shard = UNSHARDED
    source: "Source"
    names: list[str]
    settled: Settled

    @abstractmethod
    def dtype_sample(self, name: str) -> Cells:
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
        if self.large and np.prod(shape) * np.dtype(dtype).itemsize > allowance():
            return scratch.zeros(shape, dtype, folder=scratch.folder())
        return np.empty(shape, dtype)

    def faults(self, wrong: Callable[[slice], Array]) -> tuple[str, int] | None:
        """Return the place of the first of all workers' rows that is wrong, and their number."""
        found = [
            (int(self.positions(span)[marks.argmax()]), int(np.count_nonzero(marks)))
            for span in self.spans()
            if (marks := wrong(span)).any()
        ]
        found = [pair for own in self.workers.gather(found) for pair in own]
        return (self.source.where(found[0][0]), sum(n for _, n in found)) if found else None

    def scan(self, name: str, flag: str = "") -> Scan:
        return Scan(self, self.source.find(name, flag))


class Table(ShardedTable):
    """Rows in memory: a whole source, a batch of it, or a piece of one column."""

    def __init__(
        self,
        source: "Source",
        columns: dict[str, Cells],
        rows: Array | range,
        sparse: SparseRows | None = None,
        settled: Settled | None = None,
    ) -> None:
        self.source, self.sparse = source, sparse
        self.names = list(columns)
        self.settled = {} if settled is None else settled
        self._cells = columns
        self._rows = rows  # each row's position in the source

    def __len__(self) -> int:
        return len(self._rows)

    def cells(self, name: str) -> Cells:
        return self._cells[name if name in self._cells else self.source.find(name)]

    def dtype_sample(self, name: str) -> Cells:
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

    def take(self, rows: npt.ArrayLike) -> "Table":
        """Return the rows at these positions, or under this mask."""
        every = np.arange(len(self))
        chosen = every[np.asarray(rows)] if np.size(rows) else every[:0]
        if np.array_equal(chosen, every):
            return self
        indices = pa.array(chosen)
        columns = {name: Cells(cells.values.take(indices)) for name, cells in self._cells.items()}
        sparse = None if self.sparse is None else self.sparse.take(chosen)
        return Table(self.source, columns, self.positions(slice(None))[chosen], sparse)

    def where(self, row: int) -> str:
        """Return a row's place for a message, such as "line 12 of a.csv". It may read the file."""
        return self.source.where(int(self._rows[row]))
