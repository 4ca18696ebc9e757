"""A first row with numbers in it: column names, such as years, or a file with no header?"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from gradwood.runtime.errors import GradwoodError
from gradwood.tables.readers.base import Trained
from gradwood.tables.readers.layout.header import (
    NO_HEADER,
    SKIP_ROWS,
    Row,
    is_missing,
    is_number,
    mostly,
)

HeaderVerdict = Literal["names", "unsure", "data"]


def judge_header(row: Row, below: Sequence[Row]) -> HeaderVerdict:
    cells = [cell.strip() for cell in row]
    if not any(map(is_number, cells)):
        return "names"
    rows = [other for other in below[:200] if len(other) >= len(row) and other != row]
    numbers, columns, words = [], [], []
    for at, cell in enumerate(cells):
        column = [other[at].strip() for other in rows]
        if is_number(cell):
            numbers.append(cell)
            columns.append(list(filter(is_number, column)))
        elif not is_missing(cell):
            if mostly(is_number, column):
                return "names"
            words.append((cell, column))
    if any(cell in column for cell, column in words):
        return "data"
    verdict = _judge_numbers(numbers, columns, starts_blank=not cells[0])
    if words and all(_is_unlike_words(cell, column) for cell, column in words):
        if verdict != "data":
            return "names"
        if all(map(str.isdecimal, numbers)) and len(set(numbers)) == len(numbers):
            return "unsure"
    return verdict


def _judge_numbers(
    numbers: list[str], columns: list[list[str]], starts_blank: bool
) -> HeaderVerdict:
    values_of = list(map(_value, numbers))
    steps = {round(b - a, 9) for a, b in pairwise(values_of)}
    in_order = all(step > 0 for step in steps) or all(step < 0 for step in steps)
    unlike = 2 * sum(map(_is_unlike_numbers, numbers, columns)) > len(numbers)
    if numbers == [str(at) for at in range(len(numbers))]:  # as pandas names them
        return "names" if unlike or starts_blank else "unsure"
    if all(map(_is_year, numbers)) and in_order:
        over_years = all(mostly(_is_year, column) for column in columns)
        if len(numbers) > 1:
            return "unsure" if over_years else "names"
        return "names" if unlike else "data" if over_years else "unsure"
    is_series = len(numbers) > 2 and len(steps) == 1 and in_order
    if unlike:
        return "names" if in_order and len(numbers) > 2 else "unsure"
    return "unsure" if is_series else "data"


def header_notes(verdict: HeaderVerdict, place: str, trained: Trained) -> list[str]:
    """Refuse a header that is data, unless a model learnt from columns with these names."""
    is_learnt = (column.low is not None or column.categories for column in trained.values())
    if verdict == "names" or any(is_learnt):
        return []
    if verdict == "unsure":
        return [f"Took the numbers on {place} for names. If they are data, give --no-header."]
    raise GradwoodError(
        f"There are numbers on {place} like those below them, where the column names should be. ",
        *("Give ", NO_HEADER, " if they are data. If they are names, give ", SKIP_ROWS),
        " with the number of lines above them, which may be 0.",
    )


def _value(cell: str) -> float:
    """Return a number well enough to compare it, whatever its separators mean."""
    integer, mark, rest = cell.replace(",", ".").rpartition(".")
    return float(integer.replace(".", "") + mark + rest)


def _is_year(cell: str) -> bool:
    return len(cell) == 4 and cell.isdecimal() and 1800 <= int(cell) <= 2100


def _is_unlike_words(cell: str, column: list[str]) -> bool:
    """Tell whether a word that is not in a column is unlike it: its values repeat, or are codes."""
    has_digits = [any(map(str.isdigit, text)) for text in (cell, *column)]
    are_codes = all(has_digits[1:]) and not has_digits[0]
    return len(column) > 4 and (are_codes or 4 * len(set(column)) <= len(column))


def _is_unlike_numbers(cell: str, column: list[str]) -> bool:
    """Tell whether a number is an integer above fractions or words, or far from the rest."""
    over_fractions = mostly(lambda value: not value.lstrip("-").isdecimal(), column)
    if not column or (cell.isdecimal() and over_fractions):
        return True
    low, high = min(map(_value, column)), max(map(_value, column))
    return len(column) > 4 and not 2 * low - high <= _value(cell) <= 2 * high - low
