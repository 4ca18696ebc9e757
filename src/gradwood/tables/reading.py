"""A table's column as numbers, moments or category codes, or a message that says why not.

Inference and encoding both come through here, so a column is read the same way in each.
"""

from collections.abc import Callable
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
from gradwood.tables.column import Column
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


def numbers_of(table: Table, name: str, column: Column | None = None, fix: str = "") -> Array:
    """Return a column as float64, with NaN for missing. `fix` ends the message about a word."""
    cells = flat_cells(table, name)
    if cells.holds_numbers:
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
    in another letter case, or the same number: a frame or a spreadsheet holds 007 as 7.
    """
    keys = cells.keys
    codes = positions_in(keys, known)
    if not (np.isnan(codes) & cells.distinct.present()).any():
        return codes
    loosen = _as_numbers
    if is_text(cells.stored_type):
        loosen, keys = loose_keys, _respelled(keys, known)
    candidates = loosen(known)
    candidates = pc.if_else(repeated(candidates), None, candidates)
    return np.where(np.isnan(codes), positions_in(loosen(keys), candidates), codes)


def _respelled(keys: Arrow, known: Arrow) -> Arrow:
    """Write plain whole numbers as the known ones are, if those are booleans or padded codes."""
    whole = pc.struct_field(pc.extract_regex(keys, r"^(?P<digits>0|[1-9]\d*)(?:\.0)?$"), "digits")
    widths = pc.unique(pc.binary_length(known)).to_pylist()
    if matches(known, "^(?:true|false)$").all():
        return pc.coalesce(
            texts(["false", "true"]).take(pc.index_in(whole, texts(["0", "1"]))), keys
        )
    if len(widths) == 1 and matches(known, r"^\d+$").all():
        return pc.coalesce(pc.utf8_lpad(whole, widths[0], "0"), keys)
    return keys


def _as_numbers(keys: Arrow) -> Arrow:
    values = np.where(matches(keys, "^true$"), 1, numbers.parse(keys, "."))
    return pa.array(np.where(matches(keys, "^false$"), 0, values), from_pandas=True)
