"""The delimiter, title and header of a delimited file, from its first lines.

DuckDB is told all of this rather than asked: left to guess, it takes a file with one ragged row
for a single column.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from gradwood.runtime.errors import GradwoodError
from gradwood.tables.files import LONGEST_LINE, File
from gradwood.tables.header import (
    NO_HEADER_ADVICE,
    find_header,
    is_empty,
    is_second_header,
    second_header_note,
    title_note,
    usual_width,
)
from gradwood.tables.names import tidy_names
from gradwood.tables.options import ReadOptions
from gradwood.tables.part import SAMPLE_ROWS

_DELIMITERS = "\t;|,"  # the later ones are likelier to occur inside a value
_SAMPLE_CHARACTERS = 1 << 18
_FEWEST_SAMPLE_LINES = 20


class Record(NamedTuple):
    line: int  # where it starts, from 1
    last_line: int
    cells: list[str]


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str]
    header: list[str]  # as written, trimmed; empty if there is none
    width: int  # fields in a row; any beyond the names are empty
    lines_above: int  # before the first row of data
    notes: list[str]  # on what was skipped without being asked
    sample: list[list[str]]
    irregular: bool  # in a way that DuckDB would misread rather than refuse


def records_of(lines: Iterable[str], delimiter: str, skip: int, name: str) -> Iterator[Record]:
    """Yield the records after the first `skip` lines, empty ones too."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    reader = csv.reader(islice(lines, skip, None), delimiter=delimiter, skipinitialspace=True)
    line = skip + 1
    try:
        for cells in reader:
            yield Record(line, skip + reader.line_num, cells)
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise unclosed_quote(line, name) from error


def unclosed_quote(line: int, name: str) -> GradwoodError:
    return GradwoodError(
        f'Line {line} of {name} opens a quote (") that is not closed where its value ends. '
        'Close it, and write a quote inside a value as "".'
    )


def find_layout(file: File, options: ReadOptions) -> Layout:
    skip = options.skip_rows or 0
    lines, whole = _first_lines(file, skip)
    delimiter = options.delimiter
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\W*', lines[0], re.IGNORECASE)):
        delimiter, lines, skip = delimiter or declared[1], lines[1:], skip + 1  # Excel's hint
    delimiter = delimiter or _find_delimiter(lines, file.name)

    records = list(records_of(lines, delimiter, 0, file.name))
    if not whole and len(records) > 1:
        records.pop()  # it may be cut short
    records = [record for record in records if not is_empty(record.cells)]
    if not records:
        raise GradwoodError(f"{file.name} is empty{f' after line {skip}' if skip else ''}.")
    rows = [record.cells for record in records]
    if options.header and _has_row_names(rows):
        rows[0].insert(0, "")
    searches = options.header and options.skip_rows is None
    at = find_header(rows) if searches else 0
    header = records[at]
    notes = [title_note(header.line - 1, "line", file.name)] if at else []
    if options.header:
        body, lines_above = rows[at + 1 :], header.last_line
        if searches and body and is_second_header(body[0], body[1:]):
            second = records[at + 1]
            body, lines_above = body[1:], second.last_line
            notes.append(
                second_header_note(second.cells, f"line {skip + second.line} of {file.name}")
            )
        names, width = _names_and_width(header.cells, body)
    else:
        body, lines_above = rows, header.line - 1
        width = usual_width(rows)
        names = [""] * width
    # DuckDB skips lines by the first line's kind of end, counts a quoted line break as none, and
    # keeps quotes that follow spaces.
    top = list(islice(file.lines(), skip + lines_above + 1))
    quoted_breaks = any(
        '"' in line for line in top[: skip + max(header.last_line, lines_above) - 1]
    )
    mixed_ends = len({line[len(line.rstrip("\r\n")) :] for line in top} - {""}) > 1
    padded_quotes = bool(re.search(rf'(?m)(?:^|{re.escape(delimiter)}) {{2,}}"', "".join(lines)))
    return Layout(
        delimiter,
        tidy_names(names, f"Line {skip + header.line} of {file.name}", NO_HEADER_ADVICE),
        [name.strip() for name in names if options.header],
        width,
        skip + lines_above,
        notes,
        [row for row in body if len(row) == width],
        mixed_ends or quoted_breaks or padded_quotes or any(len(row) != width for row in body),
    )


def _first_lines(file: File, skip: int) -> tuple[list[str], bool]:
    """Return the first lines after `skip`, and whether they are all."""
    lines, size = [], 0
    for line in islice(file.lines(), skip, None):
        lines.append(line)
        size += len(line)
        if len(lines) > (_FEWEST_SAMPLE_LINES if size > _SAMPLE_CHARACTERS else SAMPLE_ROWS):
            return lines, False
    return lines, True


def _find_delimiter(lines: list[str], name: str) -> str:
    """Return the delimiter that most evenly divides the rows, from a header onwards."""
    lines = lines[:200]

    def merit(delimiter: str) -> tuple[bool, bool, float]:
        records = records_of(lines, delimiter, 0, name)
        rows = [record.cells for record in records if not is_empty(record.cells)]
        width = usual_width(rows)
        widths = [len(row) for row in rows]
        if width == 1:
            return False, False, 0
        below = widths[widths.index(width) :]
        if 2 * sum(count > 1 for count in below) <= len(below) or len(below) == 1 < len(rows) - 2:
            return False, False, 0  # a stray one in a single column
        others = _DELIMITERS.replace(delimiter, "").replace(",", "")
        names = [cell.strip() for cell in rows[-len(below)]]
        stray = any(mark in name for name in names for mark in others)
        stray |= names[0].endswith(",") or names[-1].startswith(",")  # a tab beside each comma
        even = below.count(width) > 0.8 * len(below)
        return even and not stray, even, widths.count(width) / len(rows)

    merits = {delimiter: merit(delimiter) for delimiter in _DELIMITERS}
    best = max(_DELIMITERS, key=merits.__getitem__)
    return best if merits[best][-1] else ","


def _has_row_names(rows: list[list[str]]) -> bool:
    """Tell whether the first row names all columns but one of row numbers, as R writes it."""
    header, *body = rows
    return len(body) > 2 and all(
        len(row) == len(header) + 1 > 2 and row[0] == str(number) and bool(row[-1])
        for number, row in enumerate(body[:10], 1)
    )


def _names_and_width(header: list[str], body: list[list[str]]) -> tuple[list[str], int]:
    """Allow for a delimiter that ends the header alone, or every row but the header."""
    names = list(header)
    while not names[-1].strip() and all(is_empty(row[len(names) - 1 :]) for row in body):
        names.pop()
    widths = {len(row) for row in body if len(row) > 1}
    if len(widths) == 1 and all(is_empty(row[len(names) :]) for row in body):
        return names, max(len(names), *widths)
    return names, len(header)
