"""How a column's text is written, found from all of it: its decimal mark, and its kind of date."""

from collections.abc import Callable
from functools import partial

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables.schema.column import ORDER_WORDS
from gradwood.tables.store.column_scan import Scan
from gradwood.tables.values import dates, numbers
from gradwood.tables.values.arrow import Cells, matches, texts
from gradwood.tables.values.names import words_in
from gradwood.tables.values.options import DATE_ORDERS, DECIMAL_MARKS
from gradwood.tables.values.wording import quoted

_DATE_WORDS = {"date", "datum", "fecha", "dt", "day", "dob", "yyyymmdd"}
_NO_DATE_WORDS = {"to", "per", "since", "by", "at", "on", "diff", "delta"}  # as in "sales to date"


def _settled(scan: Scan, what: str, find: Callable[[], str | None]) -> str | None:
    """Find out once for a whole column, whose pieces are then all read alike."""
    if (what, scan.name) not in scan.table.settled:
        scan.table.settled[what, scan.name] = find()
    return scan.table.settled[what, scan.name]


def decimal_mark(scan: Scan, saved: str | None = None) -> str | None:
    """Return a column's decimal mark, if it matters. `saved` is the one that training found."""
    if scan.like.holds_numbers:
        return None
    return _settled(scan, "decimal", lambda: scan.source.options.decimal or _find_mark(scan, saved))


def shown_marks(scan: Scan) -> set[str]:
    """Return the decimal marks that some cell can only be read with."""

    def marks(cells: Cells) -> set[str]:
        return cells.view(numbers.readings_of).marks() if cells.integers is None else set()

    return scan.fold(marks, set.union)


def ambiguous_numbers(cells: Cells) -> Array:
    point, comma = (cells.view(numbers.read_with, mark) for mark in DECIMAL_MARKS)
    return numbers.Readings(point, comma).is_ambiguous()


def _find_mark(scan: Scan, saved: str | None) -> str | None:
    marks, source = shown_marks(scan), scan.source
    if len(marks) == 1:
        return min(marks)

    def is_ambiguous(cells: Cells) -> Array:
        if marks:  # then the quick readings may have skipped one of the two
            return ambiguous_numbers(cells)
        if cells.integers is not None:
            return np.zeros(0, bool)
        return cells.view(numbers.readings_of).is_ambiguous()

    if (found := scan.first(is_ambiguous)) is None:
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
    point, comma = (numbers.parse(texts([found.text]), mark)[0] for mark in DECIMAL_MARKS)
    raise GradwoodError(
        f"Column {scan.name!r} is ambiguous: {quoted(found.text)} on {scan.where(found)} could be "
        f"{point:.15g} or {comma:.15g}. Give --decimal . for the first or --decimal , for the "
        "second."
    )


def mark_to_save(scan: Scan) -> str | None:
    """Return the mark for later files. Plain numbers say nothing of how their 1,234 is meant."""
    mark = decimal_mark(scan)
    return None if mark == "." and not scan.any(numbers.has_commas) else mark


def may_hold_dates(scan: Scan) -> bool:
    """Tell cheaply whether a column's text is worth reading as dates."""
    head = scan.distinct(lambda cells: cells.distinct.text, dates.PROBE)
    if not matches(
        head, r"\d[-/.:年 ]|[-/. ]\d|\d[A-Za-z]{3}\d|\d{8}[T_]\d|\d[QqWw]\d|[Qq]\d"
    ).any():
        return False
    return any(not np.isnan(values).all() for values in dates.parse(head, DATE_ORDERS))


def is_named_for_dates(name: str) -> bool:
    return bool(words_in(name) & _DATE_WORDS)


def may_count_days(name: str, low: float, high: float) -> bool:
    """Tell whether numbers are dates as a spreadsheet stores them, from 1927 to 2064."""
    words = words_in(name)
    is_named = (words & _DATE_WORDS) - {"day"} or words == {"day"}
    return bool(is_named) and not words & _NO_DATE_WORDS and 10_000 <= low <= high <= 60_000


def are_bare_digits(scan: Scan) -> bool:
    """Tell whether a column that is named for dates has only such ones as 20241225."""

    def has_others(cells: Cells) -> bool:
        text = cells.distinct.text.drop_null()
        if not matches(text, r"^\d{8}$").all():
            return True
        return bool(np.isnan(dates.parse(text, ("ymd",))[0]).any())

    if not is_named_for_dates(scan.name) or scan.like.form == "time":
        return False
    return not scan.any(has_others) and scan.any(lambda cells: cells.distinct.present())


def date_order(scan: Scan, saved: str | None = None) -> str | None:
    """Return the order of day and month, if it matters. `saved` is the one that training found."""
    if scan.like.form == "time":
        return None
    return _settled(scan, "date_order", lambda: _find_order(scan, saved))


def _fits(cells: Cells, order: str) -> Array:
    return ~np.isnan(dates.readings_of(cells)[order])


def _find_order(scan: Scan, saved: str | None) -> str | None:
    def order_matters(cells: Cells) -> bool:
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
    if found := scan.first(lambda it: (_fits(it, "dmy") | _fits(it, "mdy")) & ~_fits(it, order)):
        raise GradwoodError(
            f"Column {scan.name!r} is read with the {ORDER_WORDS[order]}, which does not fit the "
            f"date {quoted(found.text)} on {scan.where(found)}. Mend the date, or give "
            f"--date-order {'mdy' if order == 'dmy' else 'dmy'} if all are written that way."
        )
    return order


def _likeliest_order(scan: Scan) -> str | None:
    """Return the order that fits the most rows, unless another fits the very same."""
    counts = {it: scan.count(partial(_fits, order=it)) for it in DATE_ORDERS}
    order = max(counts, key=counts.__getitem__)

    def fits_the_same(other: str) -> bool:
        return not scan.any(lambda cells: _fits(cells, order) != _fits(cells, other))

    def refuse_if_it_differs(other: str, choice: str) -> None:
        def differs(cells: Cells) -> Array:
            readings = dates.readings_of(cells)
            return _fits(cells, order) & (readings[order] != readings[other])

        if found := scan.first(differs):
            raise GradwoodError(
                f"Column {scan.name!r} is ambiguous: the date {quoted(found.text)} on "
                f"{scan.where(found)} could have its {choice}."
            )

    def spread(order: str) -> float:
        def ends(cells: Cells) -> list[float]:
            values = dates.readings_of(cells)[order]
            return [np.fmin.reduce(values), np.fmax.reduce(values)]

        found = np.array(scan.each(ends))
        return float(np.nanmax(found) - np.nanmin(found))

    if order == "dmy" and fits_the_same("mdy"):
        refuse_if_it_differs(
            "mdy",
            "day or its month first, and no other date settles it. Give --date-order dmy or "
            "--date-order mdy (or ymd, if it has its year first)",
        )
        return None  # such as 01/01/2024, which says nothing of later files
    # Both fit 24/12/25. The wrong reading usually strews the dates over decades.
    if order != "ymd" and fits_the_same("ymd") and spread("ymd") < spread(order):
        refuse_if_it_differs("ymd", f"year first or last. Give --date-order ymd or {order}")
    return order
