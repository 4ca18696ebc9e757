"""A sheet of a workbook, read by calamine."""

import datetime
import io
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import pyarrow as pa

from gradwood.runtime.errors import GradwoodError, suggest
from gradwood.tables.cells import MISSING, Arrow, texts
from gradwood.tables.files import File
from gradwood.tables.footer import MOST_FOOTER_ROWS, footer_note, is_footer
from gradwood.tables.frames import InMemory
from gradwood.tables.header import (
    NO_HEADER_ADVICE,
    find_header,
    is_second_header,
    second_header_note,
    title_note,
)
from gradwood.tables.names import NameIndex, tidy_names
from gradwood.tables.options import ReadOptions
from gradwood.tables.part import SAMPLE_ROWS
from gradwood.tables.wording import listed

_ARROW_TYPES = (
    ({float, int}, pa.float64()),
    ({bool}, pa.bool_()),
    ({datetime.date}, pa.date32()),
    ({datetime.datetime}, pa.timestamp("us")),
    ({datetime.time}, pa.time64("us")),
    ({datetime.timedelta}, pa.duration("us")),
)


class Sheet(InMemory):
    typed = False  # spreadsheets often hold numbers as text
    options_used = ("header", "skip_rows", "sheet")

    def __init__(self, file: File, options: ReadOptions) -> None:
        title, grid, others = _read_sheet(file, options.sheet)
        name = f"sheet {title!r} of {file.name}"
        numbered = [
            (number, row)
            for number, row in enumerate(grid, 1)
            if number > (options.skip_rows or 0) and any(map(_is_filled, row))
        ]
        if not numbered:
            raise GradwoodError(f"{name} is empty.")
        at, skipped = 0, []
        if options.header and options.skip_rows is None:
            top = [list(map(_text, row)) for _, row in numbered[:200]]
            if at := find_header(top):
                skipped.append(title_note(numbered[at][0] - 1, "row", name))
            if top[at + 1 :] and is_second_header(top[at + 1], top[at + 2 :]):
                number, _ = numbered.pop(at + 1)
                skipped.append(second_header_note(top[at + 1], f"row {number} of {name}"))
        first = int(options.header)
        rows = [row for _, row in numbered[at:]]
        used = [i for i in range(len(rows[0])) if any(_is_filled(row[i]) for row in rows)]
        written = [[_text(row[i]) for i in used] for row in rows[-MOST_FOOTER_ROWS:]]
        sample = [[_text(row[i]) for i in used] for row in rows[first:SAMPLE_ROWS]]
        footer = list(takewhile(lambda row: is_footer(row, sample), reversed(written)))
        columns = [[row[i] for row in rows[: len(rows) - len(footer)]] for i in used]
        names = [_text(cells[0]) if first else "" for cells in columns]
        names = tidy_names(names, name, NO_HEADER_ADVICE)
        super().__init__(
            name, names, [_column(cells[first:], options.decimal) for cells in columns]
        )
        self.named = options.header
        self._row_numbers = [number for number, _ in numbered[at + first :]]
        if others:
            self.advice = f" --sheet chooses another of {listed(others)}."
            self.notes.append(f"Read {name}; --sheet chooses another of {listed(others)}.")
        self.notes += skipped
        if footer:
            self.notes.append(footer_note(footer[-1], len(footer), name))

    def where(self, row: int) -> str:
        return f"row {self._row_numbers[row]} of {self.name}"


def _read_sheet(file: File, wanted: str | int | None) -> tuple[str, list[list[Any]], list[str]]:
    """Return a sheet's title and rows, and the other titles if none was asked for."""
    import python_calamine as calamine

    try:
        with file.open() as stream:
            book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(stream.read()))
        titles = book.sheet_names
        if wanted is None:
            visible = calamine.SheetVisibleEnum.Visible
            titles = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
            sheets = map(book.get_sheet_by_name, titles)
            sheet = next((sheet for sheet in sheets if min(sheet.height, sheet.width) > 1), None)
            sheet = sheet or book.get_sheet_by_index(0)
        else:
            sheet = book.get_sheet_by_name(_find_title(str(wanted), titles, file.name))
        others = [title for title in titles if title != sheet.name and wanted is None]
        return sheet.name, sheet.to_python(skip_empty_area=False), others
    except calamine.CalamineError as error:
        raise GradwoodError(
            f"{file.name} cannot be read as a workbook ({error}). If it is a zip archive, unpack "
            "it; if it is cut off or has a password, save it again."
        ) from error


def _find_title(wanted: str, titles: list[str], name: str) -> str:
    if (title := NameIndex(titles, name).get(wanted)) is not None:
        return title
    if wanted.isdecimal() and 1 <= int(wanted) <= len(titles):
        return titles[int(wanted) - 1]
    raise GradwoodError(
        f"{name} has no sheet {wanted!r}.{suggest(wanted, titles)} --sheet takes one of "
        f"{listed(titles)}, or its number from 1."
    )


def _is_filled(cell: object) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())


def _text(cell: object) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _unmistakable(number: float, decimal: str | None) -> str:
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
    return texts([_unmistakable(it, decimal) if type(it) is float else _text(it) for it in cells])
