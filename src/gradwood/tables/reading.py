"""A table's column as numbers, moments or category codes, or a message that says why not.

Inference and encoding both come through here, so a column is read the same way in each.
"""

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
    category_keys,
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
from gradwood.tables.table import Table


class Parsed(NamedTuple):
    """What each of a column's distinct texts stands for."""

    values: Array  # float64, NaN for missing cells and for words
    words: Array  # which texts are neither a value nor missing
    convention: str | None  # the decimal mark or order of day and month, if it mattered


def flat_cells(table: Table, name: str) -> Cells:
    cells = table.cells(name)
    if cells.form == "nested":
        raise GradwoodError(
            f"Column {name!r} of {table.source.name} holds {cells.values.type}, not single "
            "numbers, dates or text. Give each value a column of its own."
        )
    return cells


def parse_numbers(
    table: Table, name: str, readings: numbers.Readings | None = None, saved: str | None = None
) -> Parsed:
    """Read a column's text as numbers. `saved` is the decimal mark that training found."""
    distinct = table.cells(name).distinct
    text = distinct.text
    mark = table.source.options.decimal
    if mark is not None:
        values = numbers.parse(text, mark)
    else:
        readings = readings or numbers.read_both_ways(text)
        mark = _decimal_mark(table, name, readings, saved)
        values = readings.values(mark or ".")
    if mark == "." and not flags(pc.match_substring(text, ",")).any():
        mark = None  # plain numbers say nothing of how a later 1,234 is meant
    return Parsed(values, np.isnan(values) & ~numbers.means_no_value(text), mark)


def _decimal_mark(
    table: Table, name: str, readings: numbers.Readings, saved: str | None
) -> str | None:
    marks, ambiguous = readings.marks(), readings.is_ambiguous()
    if len(marks) == 1 or not ambiguous.any():
        return min(marks) if len(marks) == 1 else None
    distinct, source = table.cells(name).distinct, table.source
    if not marks:
        if len(source.decimal_marks) == 1:
            return min(source.decimal_marks)
        if saved is not None:
            return saved
        if numbers.has_point_currency(distinct.text):
            return "."
        if source.usual_mark and not flags(pc.match_substring(distinct.text, ",")).any():
            return source.usual_mark
    row, value = distinct.first_row(ambiguous)
    point, comma = (values[distinct.rows[row]] for values in readings)
    raise GradwoodError(
        f"Column {name!r} is ambiguous: {quoted(value)} on {table.where(row)} could be "
        f"{point:.15g} or {comma:.15g}. Give --decimal . for the first or --decimal , for the "
        "second."
    )


def parse_dates(table: Table, name: str, saved: str | None = None) -> Parsed:
    """Read a column's text as seconds since 1970. `saved` is the order that training found."""
    distinct, source = table.cells(name).distinct, table.source
    no_value = numbers.means_no_value(distinct.text)
    orders = ("dmy", "mdy", "ymd")
    text = pc.if_else(no_value, None, distinct.text)
    readings = dict(zip(orders, dates.parse(text, orders), strict=True))
    read = {order: ~np.isnan(values) for order, values in readings.items()}
    order = source.options.date_order or saved or source.date_orders.get(name)
    if all(np.array_equal(readings["dmy"], other, equal_nan=True) for other in readings.values()):
        return Parsed(readings["dmy"], ~read["dmy"] & ~no_value, None)

    if order is None:
        order = max(orders, key=lambda order: int(read[order].sum()))
        differing = read["dmy"] & read["mdy"] & (readings["dmy"] != readings["mdy"])
        if order != "ymd" and np.array_equal(read["dmy"], read["mdy"]):
            if not differing.any():  # such as 01/01/2024, which says nothing of later files
                return Parsed(readings[order], ~read[order] & ~no_value, None)
            row, value = distinct.first_row(differing)
            raise GradwoodError(
                f"Column {name!r} is ambiguous: the date {quoted(value)} on {table.where(row)} "
                "could have its day or its month first, and no other date settles it. Give "
                "--date-order dmy or --date-order mdy (or ymd, if it has its year first)."
            )
        if order != "ymd" and np.array_equal(read[order], read["ymd"]):
            # Both fit 24/12/25. The wrong reading usually strews the dates over decades.
            usual, other = (np.ptp(readings[it][read[it]]) for it in (order, "ymd"))
            if other < usual:
                row, value = distinct.first_row(read[order] & (readings[order] != readings["ymd"]))
                raise GradwoodError(
                    f"Column {name!r} is ambiguous: the date {quoted(value)} on {table.where(row)} "
                    f"could have its year first or last. Give --date-order ymd or {order}."
                )
        source.date_orders[name] = order
    if (contrary := (read["dmy"] | read["mdy"]) & ~read[order]).any():
        row, value = distinct.first_row(contrary)
        raise GradwoodError(
            f"Column {name!r} is read with the {ORDER_WORDS[order]}, which does not fit the date "
            f"{quoted(value)} on {table.where(row)}. Mend the date, or give --date-order "
            f"{'mdy' if order == 'dmy' else 'dmy'} if all are written that way."
        )
    return Parsed(readings[order], ~read[order] & ~no_value, order)


def numbers_of(table: Table, name: str, column: Column | None = None, fix: str = "") -> Array:
    """Return a column as float64, with NaN for missing. `fix` ends the message about a word."""
    cells = flat_cells(table, name)
    if cells.form == "number" or pa.types.is_boolean(cells.values.type):
        return cells.stored_numbers()
    if cells.integers is not None:
        return floats(cells.integers)
    parsed = parse_numbers(table, name, saved=column.decimal if column else None)
    return _without_words(table, name, parsed, column, "a number", fix)


def moments_of(table: Table, name: str, column: Column | None = None, fix: str = "") -> Array:
    """Return a column as seconds since 1970, with NaN for missing."""
    cells = flat_cells(table, name)
    if cells.form == "time":
        return cells.stored_numbers()
    parsed = parse_dates(table, name, column.date_order if column else None)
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
    keys = category_keys(cells.distinct.text)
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
