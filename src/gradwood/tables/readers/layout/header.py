"""Finding the row of names among the first rows of a text file or a sheet."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from gradwood.runtime.errors import Option
from gradwood.tables.readers.base import Trained, TrainedColumn
from gradwood.tables.values.arrow import MISSING
from gradwood.tables.values.numbers import MISSING_AMONG_NUMBERS
from gradwood.tables.values.wording import counted

Row = Sequence[str]

NO_HEADER, SKIP_ROWS = Option("no_header", True), Option("skip_rows")
NO_HEADER_ADVICE = ", or give ", NO_HEADER, " if that row is data or ", SKIP_ROWS, " for a title"
PADDING = " \t\r\n\xa0\ufeff"  # each of several joined files may have a byte-order mark

_NUMBER = re.compile(r"[-+]?[\d.,]*\d(?:[eE][-+]?\d+)?")
_VALUE = re.compile(r"\W*(?:\d|inf(?:inity)?$)", re.IGNORECASE)  # unlike the unit m2
_QUANTITY = re.compile(r"\W{0,3}\d[\d\W_TZeE]*(?:[AP]M)?")
_DIGITS = re.compile(r"\d+")
# What people write in place of a number, and never as its unit.
_NO_MEASUREMENT = re.compile(
    r"unknown|missing|pending|refused|failed|error|invalid|absent|withheld|trace|tb[acd]|n\.?d\.?"
    r"|(?:not|no) .*|[<>]\s*\w+|b[dl]l|lo[dq]",
    re.IGNORECASE,
)
_MIN_ROWS_BELOW = 10  # in fewer, any row may be unlike the others


def is_empty(row: Row) -> bool:
    return not "".join(row).strip()


def usual_width(rows: Sequence[Row]) -> int:
    """Return the commonest number of fields; of equally common ones, that of the earliest row."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return widths.most_common(1)[0][0] if widths else 1


def find_header(rows: Sequence[Row]) -> int:
    """Return the position of the header among rows that are not empty. Titles are above it."""
    width = usual_width(rows)
    filled = [{at for at, cell in enumerate(row) if cell.strip()} for row in rows[:200]]
    used = set().union(*(cells for at, cells in enumerate(filled) if len(rows[at]) == width))
    named = used - {0} if len(used) > 1 else used  # pandas and R leave the first name out

    candidates = [
        at for at, cells in enumerate(filled) if 2 * len(cells) > len(used) or cells >= named
    ]
    if not candidates:
        return 0
    first = candidates[0]
    if len(rows[first]) == width and filled[first] >= named:
        return first
    # A wordy title, or headings over groups of columns, if a full row of words follows it and
    # numbers follow that. Otherwise it is a malformed header, which the reader will report.
    for at in [at for at in candidates[1:] if len(rows[at]) == width][:3]:
        below = [row for row in rows[at + 1 : at + 6] if len(row) == width]
        if has_numbers(rows[at]) or any(is_missing(cell) for cell in rows[at] if cell.strip()):
            break
        if filled[at] >= named and any(map(has_numbers, below)):
            return at
    return first


def title_note(count: int, noun: str, name: str) -> str:
    return (
        f"Skipped {counted(count, noun)} above the column names in {name}; --skip-rows sets how "
        "many."
    )


def is_second_header(row: Row, below: Sequence[Row]) -> bool:
    """Tell whether the row after the names holds units or descriptions, and so is not data.

    It has words above columns of numbers, and nothing like the values below. One word beside other
    values is more likely a real row's.
    """
    if re.fullmatch(r"[-: ]*---[-: ]*", " ".join(row)) and len(row) > 1 and all(row[1:-1]):
        return True  # the rule that Markdown and SQL's shells draw
    below = [other for other in below if len(other) == len(row)]
    if len(row) < 2 or len(below) < _MIN_ROWS_BELOW:
        return False
    over_numbers, elsewhere = set(), False
    for at, cell in enumerate(map(str.strip, row)):
        if is_missing(cell):
            continue
        if _VALUE.match(cell) or _NO_MEASUREMENT.fullmatch(cell):
            return False
        values = [other[at].strip() for other in below]
        if cell in values or (_DIGITS.search(cell) and _shape(cell) in map(_shape, values)):
            return False
        if mostly(is_number, values[:200]):
            over_numbers.add(cell.casefold())
        else:
            elsewhere = True
    return len(over_numbers) > elsewhere


def second_header_note(place: str) -> str:
    return (
        f"Skipped {place}, which belongs to the header: it has units or descriptions. With "
        "--skip-rows it is read as data."
    )


def can_repeat(header: Row, sample: Sequence[Row], trained: Trained) -> bool:
    """Tell whether a row equal to the header is a repeat of it, as in concatenated files.

    Under one name, or names that are all numbers or all values of their columns, it may be data.
    """
    if len(header) < 2 or all(map(is_number, header)):
        return False
    if trained and all(is_known(header[at], column) for at, column in trained.items()):
        return False
    others = [row for row in sample if not equals_header(row, header)]
    return not all(any(row[at].strip() == name for row in others) for at, name in enumerate(header))


def equals_header(row: Row, header: Row) -> bool:
    return len(row) >= len(header) and all(
        cell.strip(PADDING) == name for cell, name in zip(row, header, strict=False)
    )


def repeats_note(count: int, name: str) -> str:
    return f"Skipped {counted(count, 'row')} of {name} with the column names again."


def is_known(cell: str, column: TrainedColumn) -> bool:
    """Tell whether this word was in the column's training data."""
    word = cell.strip().casefold()
    return any(word == known.casefold() for known in (*column.categories, *column.missing_words))


def has_known_cell(row: Row, trained: Trained) -> bool:
    words = (at for at, cell in enumerate(row) if not (is_missing(cell) or is_number(cell)))
    return any(at in trained and is_known(row[at], trained[at]) for at in words)


def is_missing(cell: str) -> bool:
    return cell in MISSING or cell.lower() in MISSING_AMONG_NUMBERS


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_quantity(cell: str) -> bool:
    """Tell whether a cell is a number, a sum of money, a date or a time."""
    return _QUANTITY.fullmatch(cell.strip()) is not None


def has_numbers(row: Row) -> bool:
    return any(map(is_number, row))


def mostly(test: Callable[[str], bool], cells: Iterable[str]) -> bool:
    """Tell whether a column has values, and all but a few, such as a footer's, pass a test."""
    values = [cell for cell in cells if not is_missing(cell.strip())]
    return sum(map(test, values)) > 0.8 * len(values)


def _shape(cell: str) -> str:
    return _DIGITS.sub("0", cell)
