"""A table's column as numbers, moments or category codes, or a message that says why not.

Inference and encoding both come through here, so a column is read the same way in each.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables import dates, numbers
from gradwood.tables.cells import (
    Arrow,
    Cells,
    flags,
    floats,
    is_text,
    loose_keys,
    matches,
    positions_in,
    repeated,
    texts,
)
from gradwood.tables.column import ORDER_WORDS, Column
from gradwood.tables.names import quoted
from gradwood.tables.options import DATE_ORDERS, DECIMAL_MARKS
from gradwood.tables.scan import Scan
from gradwood.tables.table import Table


class Parsed(NamedTuple):
    """What each of a column's distinct texts stands for."""

    values: Array  # float64, NaN for missing cells and for words
    words: Array  # which texts are neither a value nor missing


def flat(scan: Scan) -> Scan:
    """Refuse a column of lists or the like."""
    if scan.like.form == "nested":
        raise GradwoodError(
            f"Column {scan.name!r} of {scan.source.name} holds {scan.like.values.type}, not single "
            "numbers, dates or text. Give each value a column of its own."
        )
    return scan


def flat_cells(table: Table, name: str) -> Cells:
    return flat(table.scan(name)).like


def _settled(scan: Scan, what: str, find: Callable[[], str | None]) -> str | None:
    """Find out once for a whole column, whose pieces are then all read alike."""
    if (what, scan.name) not in scan.table.settled:
        scan.table.settled[what, scan.name] = find()
    return scan.table.settled[what, scan.name]


def decimal_mark(scan: Scan, saved: str | None = None) -> str | None:
    """Return a column's decimal mark, if it matters. `saved` is the one that training found."""
    if is_stored_number(scan.like):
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


def number_parser(scan: Scan, saved: str | None = None) -> Callable[[Cells], Parsed]:
    """Return what reads the text of each piece of a column as numbers."""
    mark, is_given = decimal_mark(scan, saved) or ".", scan.source.options.decimal is not None

    def parse(cells: Cells) -> Parsed:
        if is_given:
            return _parsed(cells, cells.view(numbers.read_with, mark))
        return _parsed(cells, cells.view(numbers.readings_of).values(mark))

    return parse


def date_parser(scan: Scan, saved: str | None = None) -> Callable[[Cells], Parsed]:
    """Return what reads the text of each piece of a column as seconds since 1970."""
    order = date_order(scan, saved) or "dmy"
    return lambda cells: _parsed(cells, cells.view(dates.readings_of)[order])


def _parsed(cells: Cells, values: Array) -> Parsed:
    return Parsed(values, np.isnan(values) & ~cells.view(numbers.no_values))


def date_order(scan: Scan, saved: str | None = None) -> str | None:
    """Return the order of day and month, if it matters. `saved` is the one that training found."""
    if scan.like.form == "time":
        return None
    return _settled(scan, "date_order", lambda: _find_order(scan, saved))


def _fits(cells: Cells, order: str) -> Array:
    return ~np.isnan(cells.view(dates.readings_of)[order])


def _find_order(scan: Scan, saved: str | None) -> str | None:
    def order_matters(cells: Cells) -> bool:
        first, *others = cells.view(dates.readings_of).values()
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
            readings = cells.view(dates.readings_of)
            return _fits(cells, order) & (readings[order] != readings[other])

        if found := scan.first(differs):
            raise GradwoodError(
                f"Column {scan.name!r} is ambiguous: the date {quoted(found.text)} on "
                f"{scan.where(found)} could have its {choice}."
            )

    def spread(order: str) -> float:
        def ends(cells: Cells) -> list[float]:
            values = cells.view(dates.readings_of)[order]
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


def is_stored_number(cells: Cells) -> bool:
    return cells.form == "number" or bool(pa.types.is_boolean(cells.stored_type))


def numbers_in(scan: Scan, column: Column | None = None, fix: str = "") -> Array:
    """Return this worker's rows of a column as `numbers_of` reads them."""
    decimal_mark(flat(scan), column.decimal if column else None)
    return scan.values(lambda piece: numbers_of(piece, scan.name, column, fix))


def numbers_of(table: Table, name: str, column: Column | None = None, fix: str = "") -> Array:
    """Return a column as float64, with NaN for missing. `fix` ends the message about a word."""
    cells = flat_cells(table, name)
    if is_stored_number(cells):
        return cells.stored_numbers()
    if cells.integers is not None:
        return floats(cells.integers)
    parsed = number_parser(table.scan(name), column.decimal if column else None)(cells)
    return _without_words(table, name, parsed, column, "a number", fix)


def moments_of(table: Table, name: str, column: Column | None = None, fix: str = "") -> Array:
    """Return a column as seconds since 1970, with NaN for missing."""
    cells = flat_cells(table, name)
    if cells.form == "time":
        return cells.stored_numbers()
    parsed = date_parser(table.scan(name), column.date_order if column else None)(cells)
    if matches(cells.distinct.text.filter(parsed.words), r"^[2-6]\d{4}(?:[.,]\d+)?$").any():
        fix = ", or format the column as dates if such numbers are a spreadsheet's count of days"
    return _without_words(table, name, parsed, column, "a date", fix)


def _without_words(
    table: Table, name: str, parsed: Parsed, column: Column | None, expected: str, fix: str
) -> Array:
    distinct = table.cells(name).distinct
    words = parsed.words
    if column is not None and words.any():
        words = words & ~flags(pc.is_in(distinct.text, texts(column.missing_words)))
    if words.any():
        row, value = distinct.first_row(words)
        raise GradwoodError(
            f"Column {name!r} has {quoted(value)} on {table.where(row)}, which is not {expected}. "
            f"Mend or empty that cell{fix}."
        )
    return parsed.values[distinct.rows]


def codes_of(cells: Cells, known: Arrow) -> Array:
    """Return the position among the known categories of each distinct cell, or NaN.

    A cell with no exact match takes the one category, if there is only one, that is the same word
    in another letter case, or the same number: a frame holds the code 007 as 7.
    """
    keys = cells.keys
    codes = positions_in(keys, known)
    if not (np.isnan(codes) & cells.distinct.present()).any():
        return codes
    loosen = loose_keys if is_text(cells.stored_type) else _as_numbers
    candidates = loosen(known)
    candidates = pc.if_else(repeated(candidates), None, candidates)
    return np.where(np.isnan(codes), positions_in(loosen(keys), candidates), codes)


def _as_numbers(keys: Arrow) -> Arrow:
    values = np.where(matches(keys, "^true$"), 1, numbers.parse(keys, "."))
    return pa.array(np.where(matches(keys, "^false$"), 0, values), from_pandas=True)
