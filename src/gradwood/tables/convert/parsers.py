"""A table's column as numbers or moments, or a message that says why not.

Inference and encoding both come through here, so a column is read the same way in each.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables.convert import durations, percent, precision, sentinels, units, zones
from gradwood.tables.convert.locale import date_order, decimal_mark
from gradwood.tables.schema.column import Column
from gradwood.tables.schema.drift import Drift
from gradwood.tables.store.column_scan import Scan
from gradwood.tables.store.table import Table
from gradwood.tables.values import dates, numbers
from gradwood.tables.values.arrow import Cells, flags, floats, matches, positions_in, texts
from gradwood.tables.values.wording import quoted

_PLAIN = Column("", "numeric")  # for a column that no schema describes


class Parsed(NamedTuple):
    """What each of a column's distinct texts stands for."""

    values: Array  # float64, NaN for missing cells and for words
    words: Array  # which texts are neither a value nor missing

    def filled(self, others: Array) -> "Parsed":
        """Give the words another reading, which is NaN where they have none."""
        return Parsed(np.where(self.words, others, self.values), self.words & np.isnan(others))


Parser = Callable[[Cells], Parsed]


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


def number_parser(scan: Scan, saved: str | None = None) -> Parser:
    """Return what reads the text of each piece of a column as numbers."""
    mark, is_given = decimal_mark(scan, saved) or ".", scan.source.options.decimal is not None

    def parse(cells: Cells) -> Parsed:
        if is_given:
            return _parsed(cells, cells.view(numbers.read_with, mark))
        return _parsed(cells, cells.view(numbers.readings_of).values(mark))

    return parse


def duration_parser(style: str) -> Parser:
    return lambda cells: _parsed(cells, cells.view(durations.seconds_of, style))


def date_parser(scan: Scan, saved: str | None = None, zone: str | None = None) -> Parser:
    """Return what reads the text of each piece of a column as seconds since 1970.

    They are instants or, if a column's `zone` is given, times on the local clock.
    """
    order = date_order(scan, saved) or "dmy"

    def parse(cells: Cells) -> Parsed:
        seconds = dates.readings_of(cells)[order]
        return _parsed(
            cells, seconds if zone is None else zones.written_clock(cells, seconds, zone)
        )

    return parse


def _parsed(cells: Cells, values: Array) -> Parsed:
    return Parsed(values, np.isnan(values) & ~cells.view(numbers.no_values))


def settle(scan: Scan, column: Column) -> None:
    """Find out from a whole column how its text is written, before any piece of it is read."""
    if column.kind == "datetime":
        date_order(scan, column.date_order)
    elif column.kind == "numeric":
        decimal_mark(units.bare(scan, column.unit, column.bounds), column.decimal)


def numbers_in(scan: Scan, column: Column = _PLAIN, fix: str = "") -> Array:
    """Return this worker's rows of a column as `numbers_of` reads them."""
    settle(flat(scan), column)
    return scan.values(lambda piece: numbers_of(piece, scan.name, column, fix))


def numbers_of(
    table: Table, name: str, column: Column = _PLAIN, fix: str = "", drift: Drift | None = None
) -> Array:
    """Return a column as float64, with NaN for missing. `fix` ends the message about a word."""
    scan = flat(table.scan(name))
    cells, signed = scan.like, np.zeros(1, bool)  # whether rows have percent signs
    if cells.holds_numbers:
        values = _stored_numbers(scan, column)
    elif cells.integers is not None:
        values = floats(cells.integers)
    else:
        values = _written_numbers(scan, column, fix, drift)
        if (has_sign := numbers.percent_signs(cells)).any():
            signed = has_sign[cells.distinct.rows]
    values = sentinels.without(values, column.missing_values)
    if column.version > 1 and (column.percent or signed.any()):
        _check_percent(table, name, column, values, signed)
    return precision.to_half(values) if column.half else values


def _stored_numbers(scan: Scan, column: Column) -> Array:
    cells, kind = scan.like, scan.like.stored_type
    if column.unit and pa.types.is_duration(kind):
        if seconds := durations.seconds_in(column.unit):
            return cells.stored_numbers() / seconds
        raise GradwoodError(
            f"Column {scan.name!r} of {scan.source.name} holds durations, but was in "
            f"{column.unit!r} in training. Convert it to that unit."
        )
    # Rounding to float32 hides the difference, except for these.
    differs = column.offset or (pa.types.is_float16(kind) and column.low is not None)
    return precision.as_written(cells) if differs and column.version > 1 else cells.stored_numbers()


def _written_numbers(scan: Scan, column: Column, fix: str, drift: Drift | None) -> Array:
    bare, cells = units.bare(scan, column.unit, column.bounds), scan.like
    if column.duration:
        parsed = duration_parser(column.duration)(cells)
        if parsed.words.any():
            parsed = parsed.filled(number_parser(scan, column.decimal)(cells).values)
    else:
        parsed = number_parser(bare, column.decimal)(bare.like)
    if parsed.words.any() and (column.low or 0) >= 0 and (column.high or 0) <= 1:
        truths = positions_in(cells.keys, texts(["false", "true"]))
        parsed = parsed.filled(np.where(_are_known_words(cells, column), np.nan, truths))
    if column.unit and parsed.words.any():
        if seconds := durations.seconds_in(column.unit):
            parsed = parsed.filled(cells.view(durations.seconds_of, durations.FULL) / seconds)
        _refuse_other(scan, column.unit, units.other_units(cells, column.unit) & parsed.words)
    if column.currency:
        differs = flags(pc.not_equal(units.currencies(cells.distinct.text), column.currency))
        _refuse_other(scan, column.currency, differs & ~parsed.words)
    expected = "a duration" if column.duration else "a number"
    return _without_words(bare, parsed, column, expected, fix, drift)


def _refuse_other(scan: Scan, unit: str, others: Array) -> None:
    if found := scan.first(lambda _: others):
        raise GradwoodError(
            f"Column {scan.name!r} has {quoted(found.text)} on {scan.where(found)}, but was in "
            f"{unit!r} in training. Convert it to that unit."
        )


def _check_percent(table: Table, name: str, column: Column, values: Array, signed: Array) -> None:
    if column.low is None or column.high is None:
        return
    if column.percent:
        wrong = ~signed & percent.have_lost_signs(values, column.low, column.high)
        advice = "had percent signs in training. Write 10% as '10%' or as 0.1"
    else:
        wrong = signed & percent.have_gained_signs(values, column.low, column.high)
        advice = (
            f"had no percent signs in training, where it ran from {column.range_text()}. Write "
            "it as it was then"
        )
    if wrong.any():
        row = int(wrong.argmax())
        raise GradwoodError(
            f"Column {name!r} has {quoted(table.column(name)[row].as_py())} on "
            f"{table.where(row)}, but {advice}."
        )


def timestamps_of(
    table: Table, name: str, column: Column | None = None, fix: str = "", drift: Drift | None = None
) -> Array:
    """Return seconds since 1970, with NaN for missing: on a schema's clock, or else in UTC."""
    scan = flat(table.scan(name))
    cells, zone = scan.like, column.zone if column and column.version > 1 else None
    column = column or _PLAIN
    if zone and zones.is_local(zone) and drift is not None and zones.are_in_utc(cells):
        drift.note_utc(column)
    if cells.form == "time":
        return cells.stored_numbers() if zone is None else zones.stored_clock(cells, zone)
    if column.parts == ("hour",) and pa.types.is_duration(cells.stored_type):
        seconds = cells.stored_numbers()
        if not (np.abs(seconds) > dates.DAY).any():
            return seconds
    parsed, text = date_parser(scan, column.date_order, zone)(cells), cells.distinct.text
    if column.missing_words:  # which a later version may have learnt to read
        parsed = Parsed(
            np.where(_are_known_words(cells, column), np.nan, parsed.values), parsed.words
        )
    if column.day_counts:
        days = cells.view(numbers.readings_of).values(column.decimal or ".")
        parsed = parsed.filled(dates.from_day_counts(np.where(np.abs(days) < 1e6, days, np.nan)))
    elif matches(text.filter(parsed.words), r"^[2-6]\d{4}(?:[.,]\d+)?$").any():
        fix = ", or format the column as dates if such numbers are a spreadsheet's count of days"
    return _without_words(scan, parsed, column, "a date", fix, drift)


def _are_known_words(cells: Cells, column: Column) -> Array:
    return flags(pc.is_in(cells.distinct.text, texts(column.missing_words)))


def _without_words(
    scan: Scan, parsed: Parsed, column: Column, expected: str, fix: str, drift: Drift | None
) -> Array:
    distinct, words = scan.like.distinct, parsed.words
    if words.any():
        known = _are_known_words(scan.like, column)
        words = words & ~known & ~matches(distinct.text, numbers.GAP_MARK)
    if column.stray_words:
        if drift is not None and words.any():
            drift.count_words(column, distinct, words)
    elif found := scan.first(lambda _: words):
        raise GradwoodError(
            f"Column {scan.name!r} has {quoted(found.text)} on {scan.where(found)}, which is not "
            f"{expected}. Mend or empty that cell{fix}."
        )
    return parsed.values[distinct.rows]
