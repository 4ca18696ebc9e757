"""The table on a workbook's sheet."""

import datetime
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import pyarrow as pa

from gradwood.runtime.errors import GradwoodError, Option
from gradwood.tables.readers.base import SAMPLE_ROWS, FileReader, ReadRequest, RowBatch
from gradwood.tables.readers.layout import footer, header
from gradwood.tables.readers.layout.numeric_header import HeaderVerdict, header_notes, judge_header
from gradwood.tables.readers.workbook import SheetGrid, read_grid
from gradwood.tables.values.arrow import MISSING, Arrow, texts
from gradwood.tables.values.names import clean_names
from gradwood.tables.values.wording import listed

_ARROW_TYPES = (
    ({float, int}, pa.float64()),
    ({bool}, pa.bool_()),
    ({datetime.date}, pa.date32()),
    ({datetime.datetime}, pa.timestamp("us")),
    ({datetime.time}, pa.time64("us")),
    ({datetime.timedelta}, pa.duration("us")),
)


class SheetReader(FileReader):
    """Rows are referred to by their positions in the grid."""

    typed = False  # spreadsheets often hold numbers as text
    options_used = ("header", "skip_rows", "sheet")

    def _open(self) -> None:
        options = self._options
        self._grid = grid = read_grid(self._file, options.sheet)
        self.name, self.named = f"sheet {grid.title!r} of {self.name}", options.header
        if grid.others:
            self.advice = " ", Option("sheet"), f" chooses another of {listed(grid.others)}."
            self.note(f"Read {self.name}; --sheet chooses another of {listed(grid.others)}.")
        first = max(0, (options.skip_rows or 0) - grid.first_row + 1)
        rows = [at for at in _unmerge_downwards(grid) if at >= first]
        filled = [at for at in rows if any(map(_is_filled, grid.rows[at]))]
        if not filled:
            raise GradwoodError(f"{self.name} is empty.")
        searches = options.header and options.skip_rows is None
        self._used = list(range(len(grid.rows[0])))
        if top := searches and header.find_header(list(map(self._texts, filled[:200]))):
            self.note(header.title_note(grid.first_row + filled[top] - 1, "row", self.name))
        filled = filled[top:]
        self._used = [i for i in self._used if any(_is_filled(grid.rows[at][i]) for at in filled)]
        self._header_row = filled[0]
        self._header = [name.strip() for name in self._texts(filled[0]) if options.header]
        names = self._header or [""] * len(self._used)
        self.names = clean_names(names, self.name, *header.NO_HEADER_ADVICE)

        filled = filled[options.header :]
        self._sample = list(map(self._texts, filled[:SAMPLE_ROWS]))
        self._second_header = None
        self._verdict: HeaderVerdict = "names"
        if searches and filled and header.is_second_header(self._sample[0], self._sample[1:]):
            self._second_header, self._sample = filled[0], self._sample[1:]
        elif searches:
            self._verdict = judge_header(self._header, self._sample)
        self._below = [at for at in rows if at >= self._header_row + options.header]
        self._data = self._below  # the data rows of the last request

    def sample(self) -> list[Arrow]:
        return [self._column(at, self._below[:SAMPLE_ROWS]) for at in range(len(self.names))]

    def where(self, row: int) -> str:
        return self._place(self._data[row])

    def batches(self, request: ReadRequest) -> Iterator[RowBatch]:
        rows, trained, second = self._below, request.trained, self._second_header
        for note in header_notes(self._verdict, self._place(self._header_row), trained):
            self.note(note)
        if second is not None and not header.has_known_cell(self._texts(second), trained):
            rows = [at for at in rows if at > second]
            self.note(header.second_header_note(self._place(second)))
        if header.can_repeat(self._header, self._sample, trained):
            names, count = self._grid.rows[self._header_row], len(rows)
            rows = [at for at in rows if self._grid.rows[at] != names]
            if len(rows) < count:
                self.note(header.repeats_note(count - len(rows), self.name))
        self._data = rows = self._without_footer(rows, request)
        # Only now, or a title or footnote that is merged across the table would look like a row.
        columns = [self._column(at, rows, across=True) for at in request.columns]
        return request.batches_of(columns, len(rows))

    def _without_footer(self, rows: list[int], request: ReadRequest) -> list[int]:
        filled = [at for at in rows if any(map(_is_filled, self._grid.rows[at]))]
        ends = reversed(filled[-footer.MAX_ROWS :])
        last = list(
            takewhile(lambda at: footer.may_be_footer(self._texts(at), self._sample), ends)
        )[::-1]

        def above(start: int, columns: list[int]) -> Iterator[list[Arrow]]:
            earlier = [self._grid.rows[at] for at in rows if at < last[start]]
            yield [_as_texts([row[self._used[i]] for row in earlier], None) for i in columns]

        start = footer.find_start(
            list(map(self._texts, last)), self._sample, request.trained, above
        )
        if start == len(last):
            return rows
        self.note(footer.note(len(last) - start, self._place(last[start])))
        end = max((at for at in filled if at < last[start]), default=-1)  # skip blank rows too
        return [at for at in rows if at <= end]

    def _column(self, at: int, rows: list[int], across: bool = False) -> Arrow:
        grid, index = self._grid, self._used[at]
        cells = {row: grid.rows[row][index] for row in rows}
        for down, along in grid.merged if across else ():
            if index in along:
                cells.update((row, grid.rows[row][along[0]]) for row in down if row in cells)
        return _column(list(cells.values()), self._options.decimal)

    def _texts(self, at: int) -> list[str]:
        return [_text(self._grid.rows[at][index]) for index in self._used]

    def _place(self, at: int) -> str:
        return f"row {self._grid.first_row + at} of {self.name}"


def _unmerge_downwards(grid: SheetGrid) -> list[int]:
    """Copy each merged value down its first column. Return the rows not fully covered."""
    covered: dict[int, int] = {}
    for down, along in grid.merged:
        for at in down[1:]:
            grid.rows[at][along[0]] = grid.rows[down[0]][along[0]]
            covered[at] = covered.get(at, 0) + len(along)
    width = len(grid.rows[0]) if grid.rows else 0
    return [at for at in range(len(grid.rows)) if width == 1 or covered.get(at, 0) < width]


def _is_filled(cell: object) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())


def _text(cell: object) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _unambiguous_text(number: float, decimal: str | None) -> str:
    """Return a stored number as text that cannot be taken for thousands, as 1.125 could."""
    text = re.sub(r"^(-?[1-9]\d?\d?\.\d{3})$", r"\g<1>0", _text(number))
    return text.replace(".", decimal or ".")


def _column(cells: Sequence[Any], decimal: str | None) -> Arrow:
    """Return cells in the type that they share, or else as text."""
    values = [None if type(cell) is str and cell.strip() in MISSING else cell for cell in cells]
    types = set(map(type, values)) - {type(None)}
    for allowed, arrow_type in _ARROW_TYPES:
        if types and types <= allowed:
            return pa.array(values, arrow_type)
    return _as_texts(cells, decimal)


def _as_texts(cells: Sequence[Any], decimal: str | None) -> Arrow:
    return texts(
        [_unambiguous_text(cell, decimal) if type(cell) is float else _text(cell) for cell in cells]
    )
