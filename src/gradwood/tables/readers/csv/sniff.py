"""The dialect, title and header of a delimited file, from its first lines.

DuckDB's sniffer is not used: it takes a file with one ragged row for a single column.
"""

import re
from dataclasses import dataclass
from itertools import islice

from gradwood.runtime.errors import GradwoodError
from gradwood.tables.files.input_file import InputFile
from gradwood.tables.readers.base import SAMPLE_ROWS
from gradwood.tables.readers.csv.dialect import find_dialect
from gradwood.tables.readers.csv.records import Dialect, Record
from gradwood.tables.readers.csv.row_names import has_row_names
from gradwood.tables.readers.layout.header import (
    NO_HEADER_ADVICE,
    find_header,
    has_numbers,
    is_empty,
    is_missing,
    is_second_header,
    title_note,
    usual_width,
)
from gradwood.tables.readers.layout.numeric_header import HeaderVerdict, judge_header
from gradwood.tables.values.names import clean_names
from gradwood.tables.values.options import ReadOptions

_SAMPLE_CHARACTERS = 1 << 18
_MIN_SAMPLE_LINES = 20


@dataclass(frozen=True)
class CsvLayout:
    dialect: Dialect
    names: list[str]
    header: list[str]  # as written, trimmed; empty if there is none
    header_line: int
    verdict: HeaderVerdict  # whether the header row is names or data
    lines_above: int  # to the end of the header
    second_header: Record | None  # units or descriptions
    width: int  # fields in a row; any beyond the names are empty
    notes: list[str]  # on what was skipped or guessed
    sample: list[list[str]]  # the first rows that have every field
    quotes_all: bool  # whether every cell of the sample is quoted
    quoted: set[int]  # otherwise, the columns that have quotes around every value
    needs_rewrite: bool  # whether DuckDB would misread the file rather than refuse it


def find_layout(file: InputFile, options: ReadOptions) -> CsvLayout:
    skip = options.skip_rows or 0
    lines, is_complete = _first_lines(file, skip)
    delimiter = options.delimiter
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\W*', lines[0], re.IGNORECASE)):
        delimiter, lines, skip = delimiter or declared[1], lines[1:], skip + 1  # Excel's hint
    dialect = find_dialect(lines, delimiter, file.name)

    records = list(dialect.records([""] * skip + lines, skip, file.name))
    if not is_complete and len(records) > 1:
        records.pop()  # it may be cut short
    with_fields = [record for record in records if len(record.cells) > 1]
    records = [record for record in records if not is_empty(record.cells)]
    if not (records := records or with_fields * (not options.header)):
        raise GradwoodError(f"{file.name} is empty{f' after line {skip}' if skip else ''}.")
    header, second, notes = records[0], None, []
    verdict: HeaderVerdict = "names"
    if options.header:
        searches = options.skip_rows is None
        at = _find_header(records, dialect) if searches else 0
        header, records = records[at], records[at + 1 :]
        notes += [title_note(header.line - 1, "line", file.name)] if at else []
        body = [record.cells for record in records]
        is_comment = dialect.delimiter == " " and header.cells[0] == "#"
        if is_comment and usual_width(body) == len(header.cells) - 1:
            header = header._replace(cells=header.cells[1:])  # NumPy writes names as a comment
        named_rows, more = has_row_names(header, records, dialect, file.name)
        cells, notes = [""] * named_rows + header.cells, notes + more
        if searches and body and is_second_header(body[0], body[1:]):
            second, records, body = records[0], records[1:], body[1:]
        verdict = judge_header(cells, body) if searches and not second else "names"
        names, width = _names_and_width(cells, body)
        lines_above = header.last_line
    else:
        body, lines_above = [record.cells for record in records], skip
        width = usual_width(body)
        names = [""] * width
    # DuckDB skips lines by the first line's kind of end, counts a quoted line break as none, and
    # keeps quotes that follow spaces.
    above = (second or header).last_line if options.header else skip
    top = list(islice(file.lines(), above + 1))
    quoted_breaks = any('"' in line for line in top[: max(0, above - bool(options.header))])
    mixed_ends = len({line[len(line.rstrip("\r\n")) :] for line in top} - {""}) > 1
    padded_quotes = re.search(rf'(?m)(?:^|{re.escape(dialect.delimiter)}) {{2,}}"', "".join(lines))
    ragged = any(len(row) != width for row in body)
    quotes_all, quoted = _quoting(records, dialect, len(names))
    return CsvLayout(
        dialect,
        clean_names(names, f"Line {header.line} of {file.name}", *NO_HEADER_ADVICE),
        [name.strip() for name in names if options.header],
        header.line,
        verdict,
        lines_above,
        second,
        width,
        notes,
        [row for row in body if len(row) == width],
        quotes_all,
        set() if quotes_all else quoted,
        bool(dialect.padded or mixed_ends or quoted_breaks or padded_quotes or ragged),
    )


def _first_lines(file: InputFile, skip: int) -> tuple[list[str], bool]:
    """Return the first lines after `skip`, and whether they are all."""
    lines, size = [], 0
    for line in islice(file.lines(), skip, None):
        lines.append(line)
        size += len(line)
        if len(lines) > (_MIN_SAMPLE_LINES if size > _SAMPLE_CHARACTERS else SAMPLE_ROWS):
            return lines, False
    return lines, True


def _find_header(records: list[Record], dialect: Dialect) -> int:
    """Allow for a header that is one name short, which looks like a title."""
    rows = [record.cells for record in records]
    at = find_header(rows)
    if at and usual_width(rows[at:]) == len(rows[at - 1]) + 1:
        is_quoted = all(dialect.quoted(records[at - 1])) and dialect.quoted(records[at])[0]
        if rows[at][0] in ("0", "1") or (is_quoted and has_numbers(rows[at])):
            return at - 1
    return at


def _quoting(records: list[Record], dialect: Dialect, count: int) -> tuple[bool, set[int]]:
    """Return whether every cell is quoted, and the columns with only missing values unquoted."""
    rows = [
        (record.cells[:count], dialect.quoted(record))
        for record in records
        if len(record.cells) >= count
    ]
    columns = set(range(count)) if any(any(marks) for _, marks in rows) else set()
    for cells, marks in rows:
        columns = {at for at in columns if marks[at] or is_missing(cells[at])}
    return bool(columns) and all(all(marks[:count]) for _, marks in rows), columns


def _names_and_width(header: list[str], body: list[list[str]]) -> tuple[list[str], int]:
    """Allow for a delimiter that ends the header alone, or every row but the header."""
    names = list(header)
    while not names[-1].strip() and all(is_empty(row[len(names) - 1 :]) for row in body):
        names.pop()
    widths = {len(row) for row in body if len(row) > 1}
    if len(widths) == 1 and all(is_empty(row[len(names) :]) for row in body):
        return names, max(len(names), *widths)
    return names, len(header)
