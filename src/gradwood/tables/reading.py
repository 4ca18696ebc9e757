"""A table's column as numbers or moments, or a message that says why not.

Inference and encoding both come through here, so a column is read the same way in each.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables import dates, numbers
from gradwood.tables.cells import Cells, flags, floats, matches, texts
from gradwood.tables.column import Column
from gradwood.tables.drift import Drift
from gradwood.tables.notation import date_order, decimal_mark
from gradwood.tables.scan import Scan
from gradwood.tables.table import Table
from gradwood.tables.wording import quoted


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


def numbers_in(scan: Scan, column: Column | None = None, fix: str = "") -> Array:
    """Return this worker's rows of a column as `numbers_of` reads them."""
    decimal_mark(flat(scan), column.decimal if column else None)
    return scan.values(lambda piece: numbers_of(piece, scan.name, column, fix))


def numbers_of(
    table: Table, name: str, column: Column | None = None, fix: str = "", drift: Drift | None = None
) -> Array:
    """Return a column as float64, with NaN for missing. `fix` ends the message about a word."""
    cells = flat_cells(table, name)
    if cells.holds_numbers:
        return cells.stored_numbers()
    if cells.integers is not None:
        return floats(cells.integers)
    parsed = number_parser(table.scan(name), column.decimal if column else None)(cells)
    return _without_words(table, name, parsed, column, "a number", fix, drift)


def moments_of(
    table: Table, name: str, column: Column | None = None, fix: str = "", drift: Drift | None = None
) -> Array:
    """Return a column as seconds since 1970, with NaN for missing."""
    cells = flat_cells(table, name)
    if cells.form == "time":
        return cells.stored_numbers()
    parsed = date_parser(table.scan(name), column.date_order if column else None)(cells)
    if matches(cells.distinct.text.filter(parsed.words), r"^[2-6]\d{4}(?:[.,]\d+)?$").any():
        fix = ", or format the column as dates if such numbers are a spreadsheet's count of days"
    return _without_words(table, name, parsed, column, "a date", fix, drift)


def _without_words(
    table: Table,
    name: str,
    parsed: Parsed,
    column: Column | None,
    expected: str,
    fix: str,
    drift: Drift | None,
) -> Array:
    distinct = table.cells(name).distinct
    words = parsed.words
    if column is not None and words.any():
        words = words & ~flags(pc.is_in(distinct.text, texts(column.missing_words)))
    if words.any() and column is not None and column.stray_words:
        if drift is not None:
            drift.count_words(column, distinct, words)
    elif words.any():
        row, value = distinct.first_row(words)
        raise GradwoodError(
            f"Column {name!r} has {quoted(value)} on {table.where(row)}, which is not {expected}. "
            f"Mend or empty that cell{fix}."
        )
    return parsed.values[distinct.rows]
