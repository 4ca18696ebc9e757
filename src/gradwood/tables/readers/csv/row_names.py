"""A header that is shorter than its rows: which end of them has no name?

R and pandas leave the row names' column without one; other programs end each row with a delimiter.
The wrong choice would shift every column, so a file that could be either is refused.
"""

import re
from itertools import pairwise

from gradwood.runtime.errors import GradwoodError
from gradwood.tables.readers.csv.records import Dialect, Record
from gradwood.tables.readers.layout.header import is_empty, is_number
from gradwood.tables.values.names import words_in
from gradwood.tables.values.wording import counted

_KEY_WORDS = {"id", "key", "index", "idx", "no", "nr", "num", "number", "row", "code", "name"}
_SEQUENCE_WORDS = {
    *("year", "month", "week", "day", "date", "hour", "time", "timestamp", "t", "n"),
    *("period", "step", "epoch", "rank", "obs", "case", "trial", "sample", "subject"),
}


def has_row_names(
    header: Record, body: list[Record], dialect: Dialect, name: str
) -> tuple[bool, list[str]]:
    """Return whether the rows start with a field that the header has no name for, and any note."""
    count = len(header.cells)
    if not body or any(len(record.cells) <= count for record in body[:10]):
        return False, []
    body = [record for record in body if len(record.cells) > count]
    first = [record.cells[0].strip() for record in body]
    ends_empty = all(is_empty(record.cells[count:]) for record in body)
    if not header.cells[0].strip() or not _could_name_rows(first):
        if ends_empty or len(body) < 3:  # else it is ragged, which the reader will say
            return False, []
        raise _ambiguous(header, body[0], dialect, name)

    numbers = [int(cell) for cell in first] if all(map(_is_integer, first)) else []
    is_counter = bool(numbers) and numbers == [*range(numbers[0], numbers[0] + len(first))]
    is_counter = is_counter and numbers[0] in (0, 1)
    quoted = [dialect.quoted(record) for record in body[:50]]
    like_r = all(dialect.quoted(header)) and all(row[0] for row in quoted)
    like_r = like_r and (is_counter or not all(map(all, quoted)))  # unless it quotes everything
    indent = len(header.written[0]) - len(header.written[0].lstrip(" "))
    is_indented = dialect.padded and all(r.written[0][:indent].strip() == r.cells[0] for r in body)
    first_name = words_in(header.cells[0])
    place = f"The header of {name} has one name fewer than its rows have fields."

    if is_indented:
        return True, []
    if ends_empty:
        if first_name & (_KEY_WORDS | _SEQUENCE_WORDS) and not (like_r and numbers):
            return False, []
        rising = len(numbers) > 4 and all(a < b for a, b in pairwise(numbers))
        dense = len(numbers) >= 10 and max(numbers) < 10 * len(numbers)
        if like_r and is_counter and not all(all(row[:count]) for row in quoted):
            return True, []
        if like_r or (is_counter and len(first) > 1) or rising or dense:
            raise _ambiguous(header, body[0], dialect, name)
        return False, [f"{place} Their last field, which is empty, was left out."]
    # If the first name is `id`, it is the last name that is absent, unless ids follow too.
    first_is_key = first_name & _KEY_WORDS and not _could_name_rows([r.cells[1] for r in body])
    if first_is_key or not (like_r or (is_counter and len(first) > 2)):
        raise _ambiguous(header, body[0], dialect, name)
    note = f"{place} Their first field was taken for row names."
    return True, [] if like_r and numbers else [note]


def _is_integer(cell: str) -> bool:
    return re.fullmatch(r"[0-9]{1,18}", cell) is not None


def _could_name_rows(cells: list[str]) -> bool:
    are_fractions = all(map(is_number, cells)) and sum(map(_is_integer, cells)) <= len(cells) / 2
    return all(cells) and len(set(cells)) == len(cells) and not are_fractions


def _ambiguous(header: Record, row: Record, dialect: Dialect, name: str) -> GradwoodError:
    return GradwoodError(
        f"Line {header.line} of {name} has {counted(len(header.cells), 'column name')}, but line "
        f"{row.line} and those after it have {len(row.cells)} fields, so it is ambiguous which "
        "column has no name. Add a name at the start of the header if the rows begin with row "
        f"names, or else at its end. A value with {dialect.delimiter!r} in it needs quotes."
    )
