"""Detecting a column's decimal mark and date order, from all of its rows."""

from collections.abc import Callable
from functools import partial

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import Option
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.store.ranges import summarize
from gradwood.tables.values import dates, numbers
from gradwood.tables.values.arrow import RawColumn, matches, texts
from gradwood.tables.values.names import words_in
from gradwood.tables.values.options import DATE_ORDERS, DECIMAL_MARKS

ORDER_WORDS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
_DATE_WORDS = {"date", "datum", "fecha", "dt", "day", "dob", "yyyymmdd"}
_DATE_LIKE = r"\d[-/.:年 ]|[-/. ]\d|\d[A-Za-z]{3}\d|\d{8}[T_]\d|\d[QqWw]\d|[Qq]\d"
_EIGHT_DIGITS = r"^\d{8}(?:[.,]0+)?$"
_ISO_DAY = r"^\d{4}-\d\d-\d\d$"
_DATES_FOR_A_STRAY = 50
_NO_DATE_WORDS = {"to", "per", "since", "by", "at", "on", "diff", "delta"}  # as in "sales to date"


def _cached(scan: ColumnScan, what: str, find: Callable[[], str | None]) -> str | None:
    """Detect once for the column, so that all its pieces are read alike."""
    if (what, scan.name) not in scan.table.locales:
        scan.table.locales[what, scan.name] = find()
    return scan.table.locales[what, scan.name]


def decimal_mark(scan: ColumnScan, saved: str | None = None) -> str | None:
    """Return a column's decimal mark, if it matters. `saved` is the one that training found."""
    if scan.cells.holds_numbers:
        return None
    return _cached(scan, "decimal", lambda: scan.source.options.decimal or _find_mark(scan, saved))


def shown_marks(scan: ColumnScan) -> set[str]:
    """Return the decimal marks that some cell can only be read with."""

    def marks(cells: RawColumn) -> set[str]:
        return cells.view(numbers.readings_of).marks() if cells.integers is None else set()

    return scan.fold(marks, set.union)


def ambiguous_numbers(cells: RawColumn) -> Array:
    point, comma = (cells.view(numbers.read_with, mark) for mark in DECIMAL_MARKS)
    return numbers.Readings(point, comma).is_ambiguous()


def _find_mark(scan: ColumnScan, saved: str | None) -> str | None:
    marks, source = shown_marks(scan), scan.source
    if len(marks) == 1:
        return min(marks)

    def is_ambiguous(cells: RawColumn) -> Array:
        if marks:  # then the quick readings may have skipped one of the two
            return ambiguous_numbers(cells)
        if cells.integers is not None:
            return np.zeros(0, bool)
        return cells.view(numbers.readings_of).is_ambiguous()

    if (cell := scan.first(is_ambiguous)) is None:
        return None
    if not marks:
        if len(source.decimal_marks) == 1:
            return min(source.decimal_marks)
        if saved is not None:
            return saved
        if scan.any(numbers.has_point_currency):
            return "."
        if source.usual_mark and not scan.any(numbers.has_commas):
            return source.usual_mark
    point, comma = (numbers.parse(texts([cell.text]), mark)[0] for mark in DECIMAL_MARKS)
    raise scan.error(
        f"is ambiguous: {cell} could be {point:.15g} or {comma:.15g}. Give ",
        *(Option("decimal", "."), " for the first or ", Option("decimal", ","), " for the second."),
    )


def mark_to_save(scan: ColumnScan) -> str | None:
    """Return the mark for later files. Plain numbers say nothing of how their 1,234 is meant."""
    mark = decimal_mark(scan)
    return None if mark == "." and not scan.any(numbers.has_commas) else mark


def may_hold_dates(scan: ColumnScan) -> bool:
    """Tell cheaply whether a column's text is worth reading as dates."""
    head = scan.distinct(dates.PROBE)
    if not matches(head, _DATE_LIKE).any():
        return False
    return any(not np.isnan(values).all() for values in dates.parse(head).seconds.values())


def may_count_days(name: str, low: float, high: float) -> bool:
    """Tell whether numbers are dates as a spreadsheet stores them, from 1927 to 2064."""
    words = words_in(name)
    is_named = (words & _DATE_WORDS) - {"day"} or words == {"day"}
    return bool(is_named) and not words & _NO_DATE_WORDS and 10_000 <= low <= high <= 60_000


def are_bare_digits(scan: ColumnScan, is_time: bool) -> bool:
    """Tell whether the time, or a column named for dates, has such ones as 20241225.

    Cells that are no dates must be rare. Where they are not, plain numbers keep them apart.
    """

    def is_date(cells: RawColumn) -> Array:
        return matches(cells.text, f"{_EIGHT_DIGITS}|{_ISO_DAY}") & _fits(cells, "ymd")

    def is_stray(cells: RawColumn) -> Array:
        return ~is_date(cells) & ~cells.view(numbers.no_values)

    def is_other_date(cells: RawColumn) -> Array:
        return is_stray(cells) & dates.are_dates(cells)

    if not (is_time or words_in(scan.name) & _DATE_WORDS):
        return False
    if not matches(scan.distinct(dates.PROBE), _EIGHT_DIGITS).any():
        return False
    are_rare = _DATES_FOR_A_STRAY * scan.count(is_stray) <= scan.count(is_date)
    return are_rare and not scan.any(is_other_date)


def date_order(scan: ColumnScan, saved: str | None = None) -> str | None:
    """Return the order of day and month, if it matters. `saved` is the one that training found."""
    if scan.form == "time":
        return None
    return _cached(scan, "date_order", lambda: _find_order(scan, saved))


def _fits(cells: RawColumn, order: str) -> Array:
    return ~np.isnan(dates.readings_of(cells)[order])


def _find_order(scan: ColumnScan, saved: str | None) -> str | None:
    def order_matters(cells: RawColumn) -> bool:
        first, *others = dates.readings_of(cells).values()
        return not all(np.array_equal(first, other, equal_nan=True) for other in others)

    if not scan.any(order_matters):
        return None
    source = scan.source
    order = source.options.date_order or saved or source.date_orders.get(scan.name)
    if order is None:
        if (order := _likeliest_order(scan)) is None:
            return None
        source.date_orders[scan.name] = order

    def is_misfit(cells: RawColumn) -> Array:
        return (_fits(cells, "dmy") | _fits(cells, "mdy")) & ~_fits(cells, order)

    if cell := scan.first(is_misfit):
        raise scan.error(
            f"is read with the {ORDER_WORDS[order]}, which does not fit the date {cell}. Fix the "
            "date, or give ",
            Option("date_order", "mdy" if order == "dmy" else "dmy"),
            " if all are written that way.",
        )
    return order


def _likeliest_order(scan: ColumnScan) -> str | None:
    """Return the order that fits the most rows, unless another fits the very same."""
    counts = {order: scan.count(partial(_fits, order=order)) for order in DATE_ORDERS}
    order = max(counts, key=counts.__getitem__)

    def fits_the_same(other: str) -> bool:
        return not scan.any(lambda cells: _fits(cells, order) != _fits(cells, other))

    def refuse_if_it_differs(other: str, *advice: str | Option) -> None:
        def differs(cells: RawColumn) -> Array:
            readings = dates.readings_of(cells)
            return _fits(cells, order) & (readings[order] != readings[other])

        if cell := scan.first(differs):
            raise scan.error(f"is ambiguous: the date {cell} could have its ", *advice, ".")

    def spread(order: str) -> float:
        summary = summarize(scan.over(lambda cells: dates.readings_of(cells)[order]))
        return summary.high - summary.low

    dmy, mdy, ymd = (Option("date_order", order) for order in DATE_ORDERS)
    if order == "dmy" and fits_the_same("mdy"):
        refuse_if_it_differs(
            "mdy",
            *("day or its month first, and no other date settles it. Give ", dmy, " or ", mdy),
            " (or ymd, if it has its year first)",
        )
        return None  # such as 01/01/2024, which says nothing of later files
    # Both fit 24/12/25. The wrong reading usually scatters the dates over decades.
    if order != "ymd" and fits_the_same("ymd") and spread("ymd") < spread(order):
        refuse_if_it_differs("ymd", "year first or last. Give ", ymd, f" or {order}")
    return order
