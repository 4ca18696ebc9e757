"""Map-reduce over a column's pieces, on all workers.

A table in memory is one piece. No result may depend on where the pieces begin and end.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.tables.store.distinct_count import DistinctSketch, of_text
from gradwood.tables.store.ranges import MapPieces
from gradwood.tables.store.source import Source
from gradwood.tables.store.table import ShardedTable, Table
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow, RawColumn, flags
from gradwood.tables.values.wording import quoted

T = TypeVar("T")

#: Returns a mask over a piece's distinct cells.
CellMask = Callable[[RawColumn], Array]
#: Returns a value for each of a piece's distinct cells, or for some of them.
CellValues = Callable[[RawColumn], Arrow]
#: Returns a float64 for each row of a piece.
RowValues = Callable[[RawColumn], Array]
Transform = Callable[[RawColumn], RawColumn]

_MIN_STEP = 2**16
_SKETCH_SLOTS = 2**22


def extend_distinct(seen: Arrow, more: Arrow, limit: int) -> Arrow:
    """Append the values that are new and not null, until there are `limit`."""
    step = max(_MIN_STEP, 2 * limit)
    for start in range(0, len(more), step):
        if len(seen) < limit:
            new = pc.unique(more[start : start + step]).drop_null()
            seen = pc.unique(pa.chunked_array([seen, new])) if len(seen) else new
    return pa.concat_arrays([seen[:limit]])  # a copy, which frees the rest


class LocatedCell(NamedTuple):
    """A cell that a message names. Finding its place may read the file again."""

    text: str
    position: int
    source: Source

    def place(self) -> str:
        return self.source.where(self.position)

    def __str__(self) -> str:
        return f"{quoted(self.text)} on {self.place()}"


class ColumnScan:
    """One column, with `transform` applied to each piece. Each reduction is a collective call."""

    def __init__(
        self, table: ShardedTable, name: str, transform: Transform = lambda cells: cells
    ) -> None:
        self.table, self.name, self.source, self._transform = table, name, table.source, transform
        #: The column of a table in memory. Of a spilled table, an empty one of the same type.
        self.cells = transform(table.dtype_sample(name))
        self.form, self.stored_type = self.cells.form, self.cells.stored_type

    @classmethod
    def flat(cls, table: ShardedTable, name: str, purpose: str | Option = "") -> "ColumnScan":
        """Find a column as `Source.find` does, and refuse one of lists or the like."""
        scan = cls(table, table.source.find(name, purpose))
        if scan.form == "nested":
            raise scan.error(
                f"of {scan.source.name} holds {scan.cells.values.type}, not single numbers, dates "
                "or text. Give each value a column of its own."
            )
        return scan

    def error(self, *parts: str | Option) -> GradwoodError:
        return GradwoodError(f"Column {self.name!r} ", *parts)

    def cell_at(self, row: int) -> LocatedCell:
        """Return a cell of a table in memory, as it is stored."""
        return LocatedCell(self.cells.values[row].as_py(), self.table.position(row), self.source)

    def fold(
        self,
        job: Callable[[RawColumn], T],
        merge: Callable[[T, T], T],
        is_final: Callable[[T], bool] = lambda _: False,
    ) -> T:
        """Merge the pieces' results in order, stopping early at one that `is_final`."""
        return self._fold(lambda piece: job(self._cells(piece)), merge, is_final)

    def each(self, job: Callable[[RawColumn], T]) -> list[T]:
        return self.fold(lambda cells: [job(cells)], operator.iadd)

    def over(self, read: RowValues) -> MapPieces:
        return lambda job: self.each(lambda cells: job(read(cells)))

    def any(self, test: Callable[[RawColumn], Array | bool]) -> bool:
        return self.fold(lambda cells: bool(np.any(test(cells))), operator.or_, bool)

    def has_only_integers(self) -> bool:
        """Tell whether the column is text, in which every value is a plain integer."""
        return not self.any(lambda cells: cells.integers is None)

    def count(self, mask: CellMask) -> int:
        """Return the number of rows whose cell is under the mask."""
        return sum(self.each(lambda cells: int(cells.distinct.counts()[mask(cells)].sum())))

    def count_each(self, values: CellValues, known: Arrow) -> Array:
        """Return the number of rows that have each known value."""

        def count(cells: RawColumn) -> Array:
            places = pc.index_in(values(cells), known).fill_null(len(known)).to_numpy()
            counts = np.bincount(places, cells.distinct.counts(), len(known) + 1)
            return counts[:-1].astype(np.int64)

        return self.fold(count, np.add)

    def first(self, mask: CellMask) -> LocatedCell | None:
        """Return the first row's cell that is under the mask."""

        def find(piece: Table) -> tuple[str, int] | None:
            cells = self._cells(piece)
            if not (chosen := mask(cells)).any():
                return None
            row = int(np.argmax(chosen[cells.distinct.rows]))
            return cells.text[cells.distinct.rows[row]].as_py(), piece.position(row)

        cell = self._fold(find, lambda first, second: first or second, bool)
        return None if cell is None else LocatedCell(*cell, self.source)

    def distinct(self, limit: int, values: CellValues = lambda cells: cells.text) -> Arrow:
        """Return the first `limit` distinct values that are not null, in order of appearance."""
        merge = partial(extend_distinct, limit=limit)

        def of_piece(cells: RawColumn) -> Arrow:
            piece = values(cells)
            return merge(pa.array([], piece.type), piece)

        return self.fold(of_piece, merge, lambda seen: len(seen) >= limit)

    def sketch(self, hashes: Callable[[RawColumn], Array]) -> DistinctSketch:
        return self.fold(lambda cells: DistinctSketch.of(hashes(cells)), DistinctSketch.merge)

    def commonest(self, keys: CellValues, limit: int) -> Arrow:
        """Return about the commonest `limit` categories, by a count-min sketch with two hashes."""
        counts = np.zeros(_SKETCH_SLOTS, np.int64)

        def slots(hashes: Array) -> list[Array]:
            return [(half % _SKETCH_SLOTS).astype(np.intp) for half in (hashes, hashes >> 32)]

        def top(*candidates: Arrow) -> Arrow:
            levels = pc.unique(pa.chunked_array(candidates))
            hashes = of_text(levels)
            estimates = np.minimum(*(counts[slot] for slot in slots(hashes)))
            return levels.take(np.lexsort((hashes, -estimates))[:limit])

        for cells in map(self._cells, self.table.pieces(self.name)):
            rows = cells.distinct.counts()[flags(pc.is_valid(keys(cells)))]
            for slot in slots(of_text(keys(cells).drop_null())):
                np.add.at(counts, slot, rows)
        self.table.workers.add_up(counts)
        return self.fold(lambda cells: top(keys(cells).drop_null()), top)

    def fill(self, out: Array, write: Callable[["ColumnScan", Array], None]) -> None:
        """Call `write` with each of this worker's pieces, and its rows of `out`."""
        start = 0
        for piece in self.table.pieces(self.name):
            write(ColumnScan(piece, self.name), out[start : start + len(piece)])
            start += len(piece)

    def values(self, read: Callable[["ColumnScan"], Array], dtype: type = np.float64) -> Array:
        """Return what `read` gives for this worker's pieces, in one array."""
        if not self.table.large:
            return read(self)
        out = self.table.allocate(len(self.table), dtype)
        self.table.workers.on_each(
            lambda: self.fill(out, lambda piece, rows: np.copyto(rows, read(piece)))
        )
        return out

    def _cells(self, piece: Table) -> RawColumn:
        return self._transform(piece.cells(self.name))

    def _fold(
        self, job: Callable[[Table], T], merge: Callable[[T, T], T], is_final: Callable[[T], bool]
    ) -> T:
        def local() -> list[T]:
            so_far: list[T] = []  # stays empty on a worker that has no rows
            for piece in self.table.pieces(self.name):
                so_far = [reduce(merge, [*so_far, job(piece)])]
                if is_final(so_far[0]):
                    break
            return so_far

        return reduce(merge, chain.from_iterable(self.table.workers.on_each(local)))
