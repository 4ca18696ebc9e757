"""Questions about a whole column, answered piece by piece and agreed by all workers.

A table in memory is one piece. No answer may depend on where the pieces begin and end.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.tables.store.distinct_count import Tally, of_text
from gradwood.tables.values.arrow import Arrow, Cells, flags

if TYPE_CHECKING:
    from gradwood.tables.store.table import ShardedTable, Table

T = TypeVar("T")

_MIN_STEP = 2**16
_SLOTS = 2**22


def first_distinct(found: Arrow, more: Arrow, most: int) -> Arrow:
    """Add values to those found, if they are new and not null, until there are `most`."""
    step = max(_MIN_STEP, 2 * most)
    for start in range(0, len(more), step):
        if len(found) < most:
            new = pc.unique(more[start : start + step]).drop_null()
            found = pc.unique(pa.chunked_array([found, new])) if len(found) else new
    return pa.concat_arrays([found[:most]])  # a copy, which frees the rest


class Found(NamedTuple):
    """A cell, and its row's position in the source."""

    text: str
    position: int


class Scan:
    """One column, with its cells as `change` leaves them. Each question is a collective call."""

    def __init__(
        self,
        table: "ShardedTable",
        name: str,
        change: Callable[[Cells], Cells] = lambda cells: cells,
    ) -> None:
        self.table, self.name, self.source, self._change = table, name, table.source, change
        self.like = change(table.dtype_sample(name))  # cells of the column's type

    def _cells(self, piece: "Table") -> Cells:
        return self._change(piece.cells(self.name))

    def fold(
        self,
        ask: Callable[[Cells], T],
        merge: Callable[[T, T], T],
        enough: Callable[[T], bool] = lambda _: False,
    ) -> T:
        """Merge the pieces' answers in order. Once there is `enough`, no more can change it."""
        return self._fold(lambda piece: ask(self._cells(piece)), merge, enough)

    def each(self, ask: Callable[[Cells], T]) -> list[T]:
        return self.fold(lambda cells: [ask(cells)], operator.iadd)

    def any(self, ask: Callable[[Cells], object]) -> bool:
        """Tell whether `ask` gives a true value, or an array that has one, for any piece."""
        return self.fold(lambda cells: bool(np.any(ask(cells))), operator.or_, bool)  # type: ignore[call-overload]

    def count(self, chosen: Callable[[Cells], Array]) -> int:
        """Return the number of rows whose cell is among the chosen distinct ones."""
        return sum(self.each(lambda cells: int(cells.distinct.counts()[chosen(cells)].sum())))

    def count_each(self, values: Callable[[Cells], Arrow], known: Arrow) -> Array:
        """Return the number of rows that have each known value, given those of distinct cells."""

        def ask(cells: Cells) -> Array:
            places = pc.index_in(values(cells), known).fill_null(len(known)).to_numpy()
            counts = np.bincount(places, cells.distinct.counts(), len(known) + 1)
            return counts[:-1].astype(np.int64)

        return self.fold(ask, np.add)

    def first(self, chosen: Callable[[Cells], Array]) -> Found | None:
        """Return the first row whose cell is among the chosen distinct ones."""

        def ask(piece: "Table") -> Found | None:
            cells = self._cells(piece)
            if not (mask := chosen(cells)).any():
                return None
            row, text = cells.distinct.first_row(mask)
            return Found(text, int(piece.positions(slice(row, row + 1))[0]))

        return self._fold(ask, lambda first, second: first or second, bool)

    def where(self, found: Found) -> str:
        return self.source.where(found.position)

    def distinct(self, values: Callable[[Cells], Arrow], most: int) -> Arrow:
        """Return the first `most` different values that are not null, in order of appearance."""
        merge = partial(first_distinct, most=most)

        def ask(cells: Cells) -> Arrow:
            found = values(cells)
            return merge(pa.array([], found.type), found)

        return self.fold(ask, merge, lambda found: len(found) >= most)

    def tally(self, hashes: Callable[[Cells], Array]) -> Tally:
        return self.fold(lambda cells: Tally.of(hashes(cells)), Tally.merge)

    def commonest(self, keys: Callable[[Cells], Arrow], most: int) -> Arrow:
        """Return `most` of the column's categories: about the commonest, found in fixed memory.

        Rows are counted in two slots that their category's hash picks. The lesser count is at
        least the category's own, and seldom much more.
        """
        counts = np.zeros(_SLOTS, np.int64)

        def slots(hashed: Array) -> list[Array]:
            return [(half % _SLOTS).astype(np.intp) for half in (hashed, hashed >> np.uint64(32))]

        def best(*candidates: Arrow) -> Arrow:
            found = pc.unique(pa.chunked_array(candidates))
            hashed = of_text(found)
            return found.take(
                np.lexsort((hashed, -np.minimum(*(counts[it] for it in slots(hashed)))))[:most]
            )

        for piece in self.pieces():
            cells = self._cells(piece)
            rows = cells.distinct.counts()[flags(pc.is_valid(keys(cells)))]
            for slot in slots(of_text(keys(cells).drop_null())):
                np.add.at(counts, slot, rows)
        self.table.workers.add_up(counts)
        return self.fold(lambda cells: best(keys(cells).drop_null()), best)

    def values(self, read: Callable[["Table"], Array], dtype: type = np.float64) -> Array:
        """Return what `read` makes of each of this worker's rows."""
        if not self.table.large:
            return read(next(self.pieces()))
        out = self.table.allocate(len(self.table), dtype)

        def fill() -> None:
            start = 0
            for piece in self.pieces():
                out[start : start + len(piece)] = read(piece)
                start += len(piece)

        self.table.workers.on_each(fill)
        return out

    def pieces(self) -> Iterator["Table"]:
        return self.table.pieces(self.name)

    def _fold(
        self, ask: Callable[["Table"], T], merge: Callable[[T, T], T], enough: Callable[[T], bool]
    ) -> T:
        def own() -> list[T]:
            so_far: list[T] = []  # stays empty on a worker that has no rows
            for piece in self.pieces():
                so_far = [reduce(merge, [*so_far, ask(piece)])]
                if enough(so_far[0]):
                    break
            return so_far

        return reduce(merge, [it for answers in self.table.workers.on_each(own) for it in answers])
