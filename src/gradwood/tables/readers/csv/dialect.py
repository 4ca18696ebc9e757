"""What separates a text file's fields: a delimiter, spaces, or their place in the line."""

import re
from itertools import pairwise

from gradwood.tables.readers.csv.records import Dialect, words
from gradwood.tables.readers.layout.header import (
    Row,
    has_numbers,
    is_empty,
    is_number,
    mostly,
    usual_width,
)

_DELIMITERS = "\t;|,"  # the later ones are likelier to occur inside a value
_MAX_TITLE_LINES = 20  # above aligned columns
_MAX_ALIGNED_LINE = 2000


def find_dialect(lines: list[str], delimiter: str | None, name: str) -> Dialect:
    """Return the dialect of a file's first lines. `delimiter` is the user's, if any."""
    if delimiter is not None:
        return _whitespace_dialect(lines) if delimiter == " " else Dialect(delimiter)
    scores = {
        mark: _score_delimiter(_rows(Dialect(mark), lines[:200], name), mark)
        for mark in _DELIMITERS
    }
    best = max(_DELIMITERS, key=scores.__getitem__)
    _, is_even, share = scores[best]
    if not is_even or (best == "," and _has_only_decimal_commas(lines[:200])):
        spaced = _whitespace_dialect(lines)
        is_deliberate = (
            sum(bool(re.search(r'\S  +\S|" "', line)) for line in lines) > len(lines) / 2
        )
        rows = _rows(spaced, lines[:200], name)
        # In a file that calls itself CSV, a word and a number are one value, such as Fiat 500.
        is_phrase = name.lower().endswith(".csv") and usual_width(rows) == 2 and not is_deliberate
        if _is_table(rows, is_deliberate) and not (is_phrase and not all(map(is_number, rows[-1]))):
            return spaced
    return Dialect(best if share else ",")


def _rows(dialect: Dialect, lines: list[str], name: str) -> list[list[str]]:
    return [cells for _, _, cells, _ in dialect.records(lines, 0, name) if not is_empty(cells)]


def _score_delimiter(rows: list[list[str]], delimiter: str) -> tuple[bool, bool, float]:
    """Return how evenly a delimiter divides the rows, from a header onwards."""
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


def _has_only_decimal_commas(lines: list[str]) -> bool:
    with_commas = (word for line in lines for word in line.split() if "," in word)
    return all(re.fullmatch(r"[-+]?[\d.]+,\d+", word) for word in with_commas)


def _is_table(rows: list[list[str]], is_deliberate: bool) -> bool:
    """Tell a table from one column of phrases, or from a ragged file with another delimiter."""
    width = usual_width(rows)
    full = [row for row in rows if len(row) == width]
    if width == 1 or len(rows) < 2:
        return False
    first = rows.index(full[0])
    if len(full) <= 0.8 * (len(rows) - first):
        return False
    if first and has_numbers(full[0]):  # the header is the row above, and one name short
        if len(rows[first - 1]) < 2:
            return False
        first -= 1
    if any(re.search("[,;|]", cell) and not is_number(cell) for cell in rows[first]):
        return False
    columns = list(zip(*rows[first + 1 :], strict=False))
    numeric = [mostly(is_number, column) for column in columns]
    has_unit = width == 2 and len(full) > 2 and any(len(set(column)) == 1 for column in columns)
    if not any(numeric):
        return is_deliberate and first == 0
    return all(numeric) or is_deliberate or not has_unit


def _whitespace_dialect(lines: list[str]) -> Dialect:
    lines = [line.rstrip("\r\n") for line in lines if line.strip()]
    rows = list(map(words, lines))
    width = usual_width(rows)
    if not any(re.search(r'\t|\\"', line) for line in lines):
        # With one space between fields, two in a row mean an empty field.
        exact = [line.split(" ") for line in (re.sub(r'"[^"]*"', "q", line) for line in lines)]
        even = [row for row in exact if len(row) == usual_width(exact)]
        if len(even) >= len(exact) - 1 and len(even) > 1 and all(exact[0][1:]):
            filled = [any(column) for column in zip(*even[1:], strict=True)]
            if all(filled[:-1]) and (exact[0][0] or all(row[0] for row in even[1:])):
                return Dialect(" ")
    tops = [at for at, row in enumerate(rows[:_MAX_TITLE_LINES]) if not has_numbers(row)]
    if not any(all(len(row) == width for row in rows[top:]) for top in tops or [0]):
        for top in tops:
            if starts := _column_starts(lines[top:]):
                return Dialect(" ", padded=True, starts=starts)
    return Dialect(" ", padded=True)


def _column_starts(lines: list[str]) -> tuple[int, ...]:
    """Return where the columns start, if every line is blank at the same positions."""
    header, *body = lines
    text, length = "".join(lines), max(map(len, lines))
    if not body or "  " not in text or re.search('["\t]', text) or length > _MAX_ALIGNED_LINE:
        return ()
    places = zip(*(line.ljust(length) for line in lines), strict=True)
    occupied = "".join(" " if set(place) == {" "} else "x" for place in places)
    runs = [match.span() for match in re.finditer("x+", occupied)]
    named = [bool(header[start:stop].strip()) for start, stop in runs]
    filled = [any(line[start:stop].strip() for line in body) for start, stop in runs]
    to_the_right = all(
        header[stop - 1 : stop].strip() for (_, stop), flag in zip(runs, named, strict=True) if flag
    )

    # A run with no name, or with nothing but a name, is one word of its neighbour's.
    touches = [False, *(right[0] - left[1] == 1 for left, right in pairwise(runs)), False]
    begins = [True] * (len(runs) + 1)
    for at in range(len(runs)):
        if (named[at] and filled[at]) or not (at or named[at]):  # the latter are row names
            continue
        if touches[at + 1] and (to_the_right or not touches[at]):
            begins[at + 1] = False
        elif touches[at] and not touches[at + 1]:
            begins[at] = False
        elif touches[at] or not named[at]:
            return ()
    starts = (0, *(start for (start, _), flag in zip(runs[1:], begins[1:], strict=False) if flag))
    rows = [record.cells for record in Dialect(" ", True, starts).records(lines, 0, "")]
    return starts if len(starts) > 1 and not any(map(_spans_columns, rows)) else ()


def _spans_columns(row: Row) -> bool:
    return any("  " in cell or re.fullmatch(r"-?\d+\.\d+ -?[\d.]+", cell) for cell in row)
