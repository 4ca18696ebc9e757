"""Finding the row of names among the first rows of a text file or a sheet."""

import re
from collections import Counter
from collections.abc import Sequence

from gradwood.tables.cells import MISSING
from gradwood.tables.numbers import NO_VALUE
from gradwood.tables.wording import counted, listed

Row = Sequence[str]

NO_HEADER_ADVICE = ", or give --no-header if that row is data or --skip-rows if it is a title"

_NUMBER = re.compile(r"[-+]?[\d.,]*\d(?:[eE][-+]?\d+)?")
_VALUE = re.compile(r"\W*(?:\d|inf(?:inity)?$)", re.IGNORECASE)  # unlike the unit m2
_FEWEST_ROWS_BELOW = 10  # in fewer, any row may be unlike the others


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
    used = set().union(
        *(cells for cells, row in zip(filled, rows, strict=False) if len(row) == width)
    )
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
    # numbers follow that. Otherwise it is a header with a fault, which is for the reader to name.
    for at in [at for at in candidates[1:] if len(rows[at]) == width][:3]:
        if _has_numbers(rows[at]):
            break
        below = rows[at + 1 : at + 6]
        if filled[at] >= named and any(map(_has_numbers, below)):
            return at
    return first


def title_note(count: int, noun: str, name: str) -> str:
    return (
        f"Skipped {counted(count, noun)} above the column names in {name}; --skip-rows sets how "
        "many."
    )


def is_second_header(row: Row, below: Sequence[Row]) -> bool:
    """Tell whether the row after the names holds units or descriptions, and so is not data.

    It has words above columns of numbers, and nothing that recurs below. One word beside other
    values is more likely a real row's "unknown".
    """
    if re.fullmatch(r"[-: ]*---[-: ]*", " ".join(row)) and len(row) > 1 and all(row[1:-1]):
        return True  # the rule that Markdown and SQL's shells draw
    below = [other for other in below[:200] if len(other) == len(row)]
    if len(row) < 2 or len(below) < _FEWEST_ROWS_BELOW:
        return False
    over_numbers, elsewhere = set(), False
    for at, cell in enumerate(map(str.strip, row)):
        if _is_gap(cell):
            continue
        values = [other[at].strip() for other in below]
        if cell in values or _VALUE.match(cell):
            return False
        values = [value for value in values if not _is_gap(value)]
        if sum(bool(_NUMBER.fullmatch(it)) for it in values) > 0.8 * len(values):  # bar a footer
            over_numbers.add(cell.casefold())
        else:
            elsewhere = True
    return len(over_numbers) > elsewhere


def second_header_note(row: Row, place: str) -> str:
    cells = [cell.strip() for cell in row if cell.strip()]
    return (
        f"Skipped {place}, which belongs to the header: {listed(cells, 3)}. With "
        "--skip-rows it is read as data."
    )


def _is_gap(cell: str) -> bool:
    return cell in MISSING or cell.lower() in NO_VALUE


def _has_numbers(row: Row) -> bool:
    return any(_NUMBER.fullmatch(cell.strip()) for cell in row)
