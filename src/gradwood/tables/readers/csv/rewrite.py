"""Rewriting a CSV that DuckDB would refuse or misread, or naming its broken line."""

import csv
import io
from collections.abc import Iterable, Iterator

from gradwood.runtime.errors import GradwoodError, Option
from gradwood.tables.files.input_file import InputFile
from gradwood.tables.readers.csv.records import Record, words
from gradwood.tables.readers.csv.sniff import CsvLayout
from gradwood.tables.readers.layout.footer import may_be_footer
from gradwood.tables.readers.layout.header import is_empty, is_missing, is_number, mostly
from gradwood.tables.values.wording import counted

_BLOCK = 1 << 20
_MIN_SHORT_ROWS = 3  # fewer short rows are likelier to have lost a field


def is_record(cells: list[str], layout: CsvLayout) -> bool:
    """Tell a row of empty fields from a blank line, which is a record only with one column."""
    if len(layout.names) == 1 or not is_empty(cells):
        return True
    return len(cells) == layout.width if layout.dialect.delimiter in " \t" else len(cells) > 1


def normalized_copy(
    records: Iterable[Record], layout: CsvLayout, name: str
) -> tuple[InputFile, list[str]]:
    """Return a file of the records alone, with commas, CR LF and every field; and any note."""
    short = _ShortRows(layout, name)
    return InputFile.copied(_blocks(records, layout, short, name), name), short.notes()


def _blocks(
    records: Iterable[Record], layout: CsvLayout, short: "_ShortRows", name: str
) -> Iterator[bytes]:
    out = io.StringIO()
    writer, width, named = csv.writer(out), layout.width, len(layout.names)
    footer = None  # the first short line that may be one; it is ragged if data follows
    for record in records:
        cells = record.cells
        if len(cells) != width and layout.dialect.delimiter == " " and not layout.dialect.padded:
            cells = words("".join(record.written)) or cells
        if not is_record(cells, layout):
            continue
        if is_empty(cells):
            cells = [""] * width
        elif len(cells) > width or not is_empty(cells[named:]):
            raise _ragged(record, layout, name)
        elif footer or (len(cells) < named and not short.accept(record)):
            footer = footer or record
            if not may_be_footer(cells + [""] * (width - len(cells)), layout.sample):
                raise _ragged(footer, layout, name)
        if len(cells) < width:
            cells = cells + [""] * (width - len(cells))
        short.has_last_value |= bool(cells[named - 1])
        if "NA" in cells and '"NA"' in "".join(record.written):  # its quotes mean something
            quoted = [*layout.dialect.quoted(record), *[False] * width]
            fields = (
                '"' + cell.replace('"', '""') + '"' if is_quoted or not is_missing(cell) else cell
                for cell, is_quoted in zip(cells, quoted, strict=False)
            )
            out.write(",".join(fields) + "\r\n")
        else:
            writer.writerow(cells)
        if out.tell() > _BLOCK:
            yield out.getvalue().encode()
            out.seek(0)
            out.truncate()
    yield out.getvalue().encode()


class _ShortRows:
    """Rows that leave out empty fields at their end, as Excel's and many exports' do.

    A row that has lost a field elsewhere looks much the same, so only those columns may be left out
    that are mostly empty, or that hold remarks after a column of numbers.
    """

    def __init__(self, layout: CsvLayout, name: str) -> None:
        self._layout, self._name = layout, name
        self._first: Record | None = None
        self._count, self._ends_empty, self.has_last_value = 0, False, False
        columns = list(zip(*layout.sample, strict=True))[: len(layout.names)]
        self._numeric = [mostly(is_number, cells) for cells in columns]
        self._min_fields = len(layout.names)
        for at in reversed(range(1, len(columns))):
            is_rare = 2 * sum(bool(cell.strip()) for cell in columns[at]) < len(columns[at])
            if not is_rare and (self._numeric[at] or not self._numeric[at - 1]):
                break
            self._min_fields = at

    def accept(self, record: Record) -> bool:
        """Count a short row, unless its values seem to be in the wrong columns."""
        cells = record.cells
        if len(cells) < self._min_fields or any(
            numeric and not (is_number(cell) or is_missing(cell.strip()))
            for cell, numeric in zip(cells, self._numeric, strict=False)
        ):
            return False
        self._first, self._count = self._first or record, self._count + 1
        self._ends_empty |= not cells[-1].strip()
        return True

    def notes(self) -> list[str]:
        if self._first is None:
            return []
        if self._count < _MIN_SHORT_ROWS and (self._ends_empty or self.has_last_value):
            raise _ragged(self._first, self._layout, self._name)
        return [
            f"Took the last fields of {counted(self._count, 'row')} to be empty, from line "
            f"{self._first.line} of {self._name} on: they have fewer fields than there are names."
        ]


def _ragged(record: Record, layout: CsvLayout, name: str) -> GradwoodError:
    return GradwoodError(
        f"Line {record.line} of {name} is ragged: it has {counted(len(record.cells), 'field')} "
        f"where the table has {len(layout.names)}. Fix the line (a value with "
        f"{layout.dialect.delimiter!r} in it needs quotes), or give ",
        *(Option("delimiter"), " or ", Option("skip_rows"), " if the layout was misjudged."),
    )
