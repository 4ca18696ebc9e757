"""An open file, set of files or frame: its names, and its rows whole or in batches."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from gradwood.runtime.errors import GradwoodError, suggest
from gradwood.tables.cells import Arrow, Cells, as_text, texts
from gradwood.tables.names import NameIndex, fold, listed
from gradwood.tables.numbers import decimal_marks
from gradwood.tables.options import ReadOptions
from gradwood.tables.part import Batch, Part, Request
from gradwood.tables.table import SparseCells, Table

if TYPE_CHECKING:
    from gradwood.tables.schema import Schema

_BATCH_CELLS = 2_000_000
_MOST_BATCH_ROWS = 100_000


class Source:
    """Made by `open_source`. Several files are read one after another, matched by column name."""

    def __init__(self, name: str, parts: Sequence[Part], options: ReadOptions) -> None:
        self.name = name
        self.options = options
        self.names = parts[0].names
        self.typed = all(part.typed for part in parts)
        self.usual_mark = parts[0].usual_mark
        self.default_target = parts[0].default_target
        #: The order of day and month that a column's first batch showed, for the later ones.
        self.date_orders: dict[str, str] = {}
        self._parts = parts
        self._index = NameIndex(self.names, name)
        self._positions = [self._positions_in(part) for part in parts]
        self._first_rows = [0]

    @property
    def notes(self) -> list[str]:
        """What was skipped or assumed so far."""
        return [note for part in self._parts for note in part.notes]

    @cached_property
    def decimal_marks(self) -> set[str]:
        """The decimal marks that the first rows show beyond doubt."""
        return decimal_marks(self._parts[0].sample())

    def has(self, name: str) -> bool:
        return self._get(name) is not None

    def find(self, name: str, flag: str = "") -> str:
        """Return the column that a user means by `name`, which they gave to `flag`."""
        found = self._get(name)
        if found is None:
            asked = f" for {flag}" if flag else ""
            raise GradwoodError(f"{self.name} has no column {name!r}{asked}.{self._advice(name)}")
        return found

    def match(self, schema: "Schema") -> dict[str, str]:
        """Return the column of this source for each one that the schema needs."""
        if self._parts[0].sparse:
            return {}
        needed = [column.name for column in schema.columns if column.kind != "ignored"]
        if not self._parts[0].named:
            # With no names, columns stand as in training: all of them, or only the features.
            for layout in (schema.layout, [column.name for column in schema.columns]):
                if len(layout) == len(self.names):
                    by_position = dict(zip(layout, self.names, strict=True))
                    return {name: by_position[name] for name in needed}
        own = set(schema.layout)
        found = {name: self._index.get(name) for name in needed}
        matched = {
            name: match
            for name, match in found.items()
            if match is not None and (match == name or match not in own)
        }
        if absent := [name for name in needed if name not in matched]:
            raise GradwoodError(
                f"{self.name} lacks the column{'s' * (len(absent) > 1)} {listed(absent)}, which "
                f"the model needs.{self._advice(absent[0], own)}"
            )
        return matched

    def read(self, text: Iterable[str] = ()) -> Table:
        """Return every row. The columns in `text` keep their spelling, even if they are numbers."""
        batches = list(self._batches(self.names, {self.find(name) for name in text}, set(), None))
        n_rows = sum(batch.n_rows for batch in batches)
        if n_rows == 0:
            raise GradwoodError(f"{self.name} is empty: it has column names and no rows.")
        columns = {
            name: _concatenate([batch.columns[position] for batch in batches])
            for position, name in enumerate(self.names)
        }
        blocks = [batch.sparse for batch in batches if batch.sparse is not None]
        sparse = SparseCells.stack(blocks) if blocks else None
        return Table(self, columns, np.arange(n_rows), sparse)

    def batches(
        self, schema: "Schema | None" = None, text: Iterable[str] = (), rows: int | None = None
    ) -> Iterator[Table]:
        """Yield the columns that a schema needs (or all), and those in `text`, `rows` at a time.

        There is always a batch, though it may have no rows.
        """
        as_written = {self.find(name) for name in text}
        names, numbers = self.names, set()
        if schema is not None and not self._parts[0].sparse:
            matched = self.match(schema)
            for column in schema.columns:
                if column.kind == "numeric" and column.decimal != ",":
                    numbers.add(matched[column.name])
                elif column.kind != "ignored":
                    as_written.add(matched[column.name])
            wanted = numbers | as_written
            names = [name for name in names if name in wanted]
        rows = rows or max(100, min(_MOST_BATCH_ROWS, _BATCH_CELLS // max(1, len(self.names))))
        start = 0
        for batch in self._batches(names, as_written, numbers, rows):
            columns = dict(zip(names, batch.columns, strict=True))
            yield Table(self, columns, np.arange(start, start + batch.n_rows), batch.sparse)
            start += batch.n_rows
        if start == 0:
            yield Table(self, dict.fromkeys(names, texts([])), np.arange(0))

    def where(self, row: int) -> str:
        """Return the place of a row that has been read."""
        part = bisect_right(self._first_rows, row) - 1
        return self._parts[part].where(row - self._first_rows[part])

    def _batches(
        self, names: list[str], text: set[str], numbers: set[str], rows: int | None
    ) -> Iterator[Batch]:
        count = 0
        for index, (part, positions) in enumerate(zip(self._parts, self._positions, strict=True)):
            if index == len(self._first_rows):
                self._first_rows.append(count)
            request = Request(
                tuple(positions[name] for name in names),
                frozenset(positions[name] for name in text),
                frozenset(positions[name] for name in numbers),
                rows,
            )
            for batch in part.batches(request):
                count += batch.n_rows
                if batch.n_rows:
                    yield batch

    def _positions_in(self, part: Part) -> dict[str, int]:
        positions = {self._index.get(name) or name: at for at, name in enumerate(part.names)}
        differing = sorted(positions.keys() ^ set(self.names))
        if differing or len(part.names) != len(self.names):
            raise GradwoodError(
                f"{part.name} and {self._parts[0].name} have different columns: only one of them "
                f"has {listed(differing or part.names)}. Files read together must have the same."
            )
        return positions

    def _get(self, name: str) -> str | None:
        found = self._index.get(name := str(name))
        if found is not None or self._parts[0].named:
            return found
        if self.default_target and fold(name) in ("target", "y", "class"):
            return self.default_target
        position = re.fullmatch(r"(?:column)?([0-9]{1,9})", fold(name))
        if position and int(position[1]) < len(self.names):
            return self.names[int(position[1])]
        return None

    def _advice(self, name: str, taken: Iterable[str] = ()) -> str:
        if nearest := suggest(str(name), sorted(set(self.names) - set(taken))):
            return nearest
        return f" Its columns are {listed(self.names)}.{self._parts[0].advice}"


def _concatenate(pieces: list[Arrow]) -> Arrow:
    """Join a column's batches, which may differ in type if they come from different files."""
    types = {piece.type for piece in pieces if piece.null_count < len(piece)} or {pieces[0].type}
    forms = {Cells(pa.nulls(0, kind)).form for kind in types}
    if len(types) == 1:
        (kind,) = types
    elif forms == {"number"}:
        kind = pa.int64() if all(map(pa.types.is_signed_integer, types)) else pa.float64()
    else:
        kind = pa.large_string()
    chunks: list[Arrow] = []
    for piece in pieces:
        if piece.null_count == len(piece):
            piece = pa.nulls(len(piece), kind)
        elif piece.type != kind:
            piece = as_text(piece) if kind == pa.large_string() else piece.cast(kind, safe=False)
        chunks.extend(piece.chunks if isinstance(piece, pa.ChunkedArray) else [piece])
    return pa.chunked_array(chunks, kind)
