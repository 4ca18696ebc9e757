"""Telling the totals and footnotes below a table from its records.

A caption proves nothing: `Average` may be a grade, and `Total` a company. A row is a footer only if
its caption is not a value of its column, and the rest of it is unlike a record too.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.tables.readers.base import Trained
from gradwood.tables.readers.layout.header import (
    Row,
    has_known_cell,
    is_missing,
    is_quantity,
    mostly,
)
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow, RawColumn, texts
from gradwood.tables.values.numbers import read_both_ways
from gradwood.tables.values.wording import counted

MAX_ROWS = 20

#: Given a position among the last rows and some columns, yields their text above it, in batches.
RowsAbove = Callable[[int, list[int]], Iterable[list[Arrow]]]

_TOTAL = re.compile(
    r"(?:(?:grand )?totals?|sum|summe|gesamt|totaal|totale|合计|合計|(average|mean|median))"
    r"(?: \(.*\))?:?",
    re.IGNORECASE,
)
_PLAIN = re.compile(r"-?\d+(?:\.\d+)?")
# "* estimate", "(344 rows)", "Source: ...", a sentence, Markdown's fence, or a DOS file's end.
_FOOTNOTE = re.compile(r"[*#©(`\x1a]|\w[\w ]*: |(?:\S+ ){4}")
_MIN_ROWS_TOTALLED = 10  # in fewer, a row may add up by chance


def may_be_footer(row: Row, sample: Sequence[Row]) -> bool:
    """Tell whether a row may be a footer, given the table's first rows."""
    filled = _filled(row)
    if not filled:
        return False
    at, cell = filled[0]
    if _TOTAL.fullmatch(cell):
        alike = sum(other[at].strip() == cell for other in sample)
        return alike <= 1 and len(sample) > _MIN_ROWS_TOTALLED
    if _sums_sample(row, sample):
        return True
    if len(filled) > 1 or at > 0 or len(row) < 2 or not _FOOTNOTE.match(cell):
        return False
    data = [other[0].strip() for other in sample if len(_filled(other)) > 1]
    if len(row) == 2:  # where a record with one empty cell would look the same
        return mostly(is_quantity, data)
    return bool(data) and not any(map(_FOOTNOTE.match, data))


def find_start(
    last: Sequence[Row], sample: Sequence[Row], trained: Trained, above: RowsAbove
) -> int:
    """Return where the footer starts among a table's last rows, which all `may_be_footer`."""
    captions = (row[: _caption(row)[0] + 1] for row in last)
    known = [at for at, caption in enumerate(captions) if has_known_cell(caption, trained)]
    start = max(known, default=-1) + 1
    while start < len(last):
        columns = sorted({at for row in last[start:] for at, _ in _filled(row)})
        candidates = [_FooterCandidate(row) for row in last[start:]]
        for batch in above(start, columns):
            for at, values in zip(columns, batch, strict=True):
                cells = RawColumn(values)
                for candidate in candidates:
                    candidate.add(at, cells)
        records = [at for at, candidate in enumerate(candidates) if not candidate.is_footer(sample)]
        if not records:
            break
        start += records[0] + 1  # and it counts towards the totals below it
    return start


def note(count: int, place: str) -> str:
    return f"Skipped {counted(count, 'row')} of totals or footnotes, from {place} to the end."


class _FooterCandidate:
    """How one row compares with all those above it."""

    def __init__(self, row: Row) -> None:
        self._row = row
        self._caption_at, self._caption = _caption(row)
        rest = [(at, cell) for at, cell in _filled(row) if at != self._caption_at]
        self._recurs = False
        self._totals = {at: _TotalCandidate(cell) for at, cell in rest if not is_missing(cell)}
        self._has_words = not all(total.is_number for total in self._totals.values())
        self._totals = {at: total for at, total in self._totals.items() if total.is_number}

    def add(self, at: int, cells: RawColumn) -> None:
        if at == self._caption_at:
            alike = pc.equal(pc.utf8_lower(cells.text), self._caption.lower())
            self._recurs |= bool(pc.any(alike).as_py())
        elif at in self._totals:
            self._totals[at].add(cells.view(_numbers))

    def is_footer(self, sample: Sequence[Row]) -> bool:
        if self._recurs:
            return False
        if not (caption := _TOTAL.fullmatch(self._caption)):
            return True
        others = [row for row in sample if len(_filled(row)) > 1]
        others = [row for row in others if not _TOTAL.fullmatch(_filled(row)[0][1])]
        columns = dict(enumerate(zip(*others, strict=False)))
        if mostly(is_quantity, columns.get(self._caption_at, ())):
            return True
        totals = list(self._totals.values())
        if not caption[1] and totals and 2 * sum(total.is_sum() for total in totals) >= len(totals):
            return True
        if self._has_words:
            return False
        if totals and all(total.is_sum() or total.is_average() for total in totals):
            return True
        # Its numbers may be out of date, but it leaves out words that no record does.
        return any(
            not self._row[at].strip()
            and all(map(str.strip, cells))
            and not mostly(is_quantity, cells)
            for at, cells in columns.items()
        )


class _TotalCandidate:
    """A cell that may be its column's sum, mean or median, with either decimal mark."""

    def __init__(self, cell: str) -> None:
        self._value = _numbers(RawColumn(texts([cell])))[:, 0]
        self.is_number = not np.isnan(self._value).all()
        digits = re.search(r"[.,](\d+)\D*$", cell)
        self._rounding = 0.5 * 10.0 ** -((len(digits[1]) if digits else 0) + 2 * ("%" in cell))
        self._sum, self._count, self._not_zero, self._below, self._over = np.zeros((5, 2))

    def add(self, values: Array) -> None:
        with np.errstate(invalid="ignore", over="ignore"):
            self._sum += np.nansum(values, axis=1)
        self._count += (~np.isnan(values)).sum(axis=1)
        self._not_zero += (np.abs(values) > 0).sum(axis=1)
        self._below += (values < self._value[:, None]).sum(axis=1)
        self._over += (values > self._value[:, None]).sum(axis=1)

    def is_sum(self) -> bool:
        return bool((self._is_near(self._sum) & (self._not_zero > 1) & (self._value != 0)).any())

    def is_average(self) -> bool:
        is_median = np.maximum(self._below, self._over) <= self._count / 2
        is_mean = self._is_near(self._sum / np.maximum(self._count, 1))
        return bool(((is_median | is_mean) & (self._count > 0) & ~np.isnan(self._value)).any())

    def _is_near(self, exact: Array) -> Array:
        return np.isclose(self._value, exact, rtol=1e-4, atol=1.001 * self._rounding)


def _numbers(cells: RawColumn) -> Array:
    """Return (2, n_rows): each cell's value with a decimal point, and with a comma."""
    readings = read_both_ways(cells.text)
    return np.array([readings.values(mark) for mark in ".,"])[:, cells.distinct.rows]


def _sums_sample(row: Row, sample: Sequence[Row]) -> bool:
    """Tell whether a row has at most a caption, and the sums of the sample's other rows."""

    def is_sum(at: int, value: float) -> bool:
        cells = (other[at].strip() for other in sample)
        terms = [float(cell) for cell in cells if _PLAIN.fullmatch(cell)]
        alone = len(terms) > _MIN_ROWS_TOTALLED and terms.count(value) == 1
        # A few small counts add up to the last by chance.
        is_many = len(terms) - terms.count(0) > _MIN_ROWS_TOTALLED / 2
        adds_up = math.isclose(sum(terms), 2 * value, rel_tol=1e-5)
        return alone and is_many and value != 0 and adds_up

    filled = _filled(row)
    sums = [(at, float(cell)) for at, cell in filled if _PLAIN.fullmatch(cell)]
    captioned = len(filled) <= len(sums) + 1 and 0 < len(sums) < len(row)
    return captioned and all(is_sum(at, value) for at, value in sums)


def _caption(row: Row) -> tuple[int, str]:
    """Return the first cell that is not a number, or else the first."""
    return min(_filled(row), key=lambda pair: _PLAIN.fullmatch(pair[1]) is not None)


def _filled(row: Row) -> list[tuple[int, str]]:
    return [(at, cell.strip()) for at, cell in enumerate(row) if cell.strip()]
