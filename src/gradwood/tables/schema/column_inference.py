"""Deciding what one column means: numbers, dates, categories, or nothing of use."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables.convert import (
    durations,
    locale,
    parsers,
    percent,
    precision,
    sentinels,
    units,
    words,
    zones,
)
from gradwood.tables.convert.words import MAX_WORDS, text_of
from gradwood.tables.schema import id_detection
from gradwood.tables.schema.categories import infer_categories
from gradwood.tables.schema.column import CONSTANT, EMPTY, ORDER_WORDS, Column
from gradwood.tables.store import distinct_count
from gradwood.tables.store.column_scan import Scan
from gradwood.tables.store.ranges import Extent, OverValues
from gradwood.tables.values import dates, numbers
from gradwood.tables.values.arrow import Cells, floats, matches
from gradwood.tables.values.wording import counted, quoted

#: Gives a value for each row of a piece.
Reader = Callable[[Cells], Array]

_MAX_VERSIONS = 200


def holds_codes(scan: Scan) -> bool:
    """Tell whether a column of text has digits that are names rather than quantities."""

    def only_digits(cells: Cells) -> bool | None:  # None if all are null
        found: bool | None = pc.all(pc.ascii_is_decimal(cells.values)).as_py()
        return found

    def has_codes(cells: Cells) -> bool:
        return cells.integers is None and bool(matches(cells.distinct.text, numbers.CODE).any())

    # Whoever stored digits as text meant them as text, unless an "NA" or a space among them forced
    # it, or the whole table was read as text.
    table = scan.table
    if scan.source.typed and set(scan.each(only_digits)) - {None} == {True}:
        all_text = all(table.dtype_sample(name).form == "text" for name in table.names)
        if not (all_text and scan.source.decimal_marks):
            return True
    return scan.any(has_codes)


def holds_versions(scan: Scan) -> bool:
    """Tell whether a column of text has labels such as 3.9 and 3.10."""
    if not scan.any(lambda cells: cells.integers is None):
        return False
    written = scan.distinct(text_of, _MAX_VERSIONS + 1)
    return len(written) <= _MAX_VERSIONS and numbers.are_versions(written)


def _by_row(parse: parsers.Parser) -> Reader:
    return lambda cells: parse(cells).values[cells.distinct.rows]


class ColumnInference:
    """One column's decision, and the notes on it."""

    def __init__(self, scan: Scan, min_level_rows: int, is_index: bool) -> None:
        self.scan, self.name, self.options = scan, scan.name, scan.source.options
        self.min_level_rows, self.is_index = min_level_rows, is_index
        self.notes: list[str] = []
        self.may_be_quantities = False  # though it is read as codes

    def decide(self) -> Column:
        scan, form = self.scan, self.scan.like.form
        if form == "nested":
            return self._ignored(f"holds {scan.like.values.type}")
        if form != "category" and locale.are_bare_digits(scan):
            return self.as_datetime(scan, _by_row(parsers.date_parser(scan)))
        if form == "number":
            return self._stored_numbers()
        if form == "time":
            zone = zones.find_zone(scan)
            return self.as_datetime(scan, lambda cells: zones.stored_clock(cells, zone), zone)
        if form == "category":
            return self.as_categories(forced=False)
        are_integers = not scan.any(lambda cells: cells.integers is None)
        if holds_codes(scan) or holds_versions(scan):
            return self._digits() if are_integers else self.as_categories(forced=False)
        if are_integers:
            return self._numeric(scan, lambda cells: floats(cells.integers))
        return (
            self._numbers_in_text()
            or self._quantities()
            or self._dates_in_text()
            or self.as_categories(forced=False)
        )

    def as_categories(self, forced: bool = True) -> Column:
        column, notes = infer_categories(parsers.flat(self.scan), self.min_level_rows, forced)
        self.notes += notes
        return column

    def _stored_numbers(self) -> Column:
        kind = self.scan.like.stored_type
        read = precision.as_written if pa.types.is_decimal(kind) else Cells.stored_numbers
        if pa.types.is_duration(kind):
            return self._durations(read, durations.FULL)
        column = self._numeric(self.scan, read)
        return replace(column, half=column.kind == "numeric" and pa.types.is_float16(kind))

    def _digits(self) -> Column:
        """Decide on whole numbers that a typed source stores as text."""
        scan, column = self.scan, self.as_categories(forced=False)
        widths = scan.distinct(lambda cells: pc.binary_length(text_of(cells)), 2)
        if len(widths) < 2 or id_detection.is_named_for_codes(self.name):
            return column
        if column.kind == "ignored" or 2 * column.rare > scan.table.total - column.missing:
            column = self._numeric(scan, lambda cells: floats(cells.integers))
            if column.kind != "ignored":
                self._note("stores digits as text, too varied for codes. They are read as numbers.")
        self.may_be_quantities = len(column.categories) > MAX_WORDS
        return column

    def _numbers_in_text(self, unit: str = "") -> Column | None:
        def is_number(cells: Cells) -> Array:
            return cells.view(numbers.readings_of).is_number()

        scan, given = units.bare(self.scan, unit, False), self.options.decimal
        head = scan.distinct(text_of, numbers.PROBE)
        if not (n_numbers := numbers.read_both_ways(head).is_number().sum()):
            return None
        # Among a few numbers, a bound such as 4+ is one more level.
        bounds = bool(n_numbers > 2 * MAX_WORDS) and scan.any(units.has_bounds)
        scan = units.bare(self.scan, unit, bounds)
        if not self._mostly(scan, is_number, "numbers"):
            return None
        parse = parsers.number_parser(scan)
        if given and (found := scan.first(lambda cells: is_number(cells) & parse(cells).words)):
            raise GradwoodError(
                f"Column {self.name!r} has {quoted(found.text)} on {scan.where(found)}, which does "
                f"not fit --decimal {given}. Mend it or the flag."
            )
        column = self._numeric(scan, _by_row(parse))
        if column.kind == "ignored":
            return column
        mark = locale.mark_to_save(scan)
        plain = given or locale.shown_marks(scan) or scan.any(numbers.has_point_currency)
        if mark and not plain and (found := scan.first(locale.ambiguous_numbers)):
            self._note(
                f"has a number on {scan.where(found)} that could be read in two ways. Its decimal "
                f"mark is taken to be {mark!r}, as in other columns; --decimal sets it."
            )
        if unit:
            self._note(f"is read as numbers in {unit!r}.")
        if bounds:
            self._note("has bounds, as in <5 or 90+, which are read as their numbers.")
        column = replace(column, decimal=mark, unit=unit, bounds=bounds)
        if len(units.currencies(head).drop_null()):
            column = replace(column, currency=self._currency(scan, parse))
        if scan.any(lambda cells: numbers.percent_signs(cells) & is_number(cells)):
            column = replace(column, percent=True)
            self._check_percent(scan, parse, column)
            self._note("has percent signs: 50% is read as 0.5.")
        return self._with_words(column, scan, parse, "numbers")

    def _currency(self, scan: Scan, parse: parsers.Parser) -> str:
        signs = scan.distinct(lambda it: units.currencies(text_of(it).filter(~parse(it).words)), 2)
        if len(signs) > 1:
            self._note("has amounts in several currencies, which are read as if they were one.")
        return str(signs[0]) if len(signs) == 1 else ""

    def _check_percent(self, scan: Scan, parse: parsers.Parser, column: Column) -> None:
        def extent(cells: Cells) -> Extent:
            return Extent.of(parse(cells).values[numbers.percent_signs(cells)])

        def lacks_its_sign(cells: Cells) -> Array:
            values = sentinels.without(parse(cells).values, column.missing_values)
            return percent.have_lost_signs(values, signed.low, signed.high)

        if scan.count(numbers.percent_signs) <= 0.05 * (scan.table.total - column.missing):
            return  # the signs are the slips, and too few to refuse a table for
        signed = scan.fold(extent, Extent.merge)
        if signed.present and (found := scan.first(lacks_its_sign)):
            raise GradwoodError(
                f"Column {self.name!r} is ambiguous: {quoted(found.text)} on {scan.where(found)} "
                "has no percent sign, and other cells do. Write them all alike, or give "
                "--categorical if they are not one quantity."
            )

    def _quantities(self) -> Column | None:
        """Read numbers that carry a unit, or lengths of time."""
        scan = self.scan
        unit, other = units.find_unit(scan, self.min_level_rows)
        style = durations.find_style(scan, "" if other else unit)
        if unit and not other and not style:
            return self._numbers_in_text(unit)
        if style:
            parse = parsers.duration_parser(style)
            if not self._mostly(scan, lambda it: ~np.isnan(parse(it).values), "durations"):
                return None
            column = self._durations(_by_row(parse), style)
            if column.kind == "ignored":
                return column
            short = {durations.MINUTES: "minutes", durations.HOURS: "hours"}.get(style)
            example = f", with 1:30 as one and a half {short}" if short else ""
            self._note(f"holds durations, which are read in seconds{example}.")
            return self._with_words(column, scan, parse, "durations")
        if other and units.are_symbols(scan) and len(scan.distinct(text_of, 99)) > MAX_WORDS:
            self._note(
                f"is taken as text, since its numbers are in several units (see "
                f"{scan.where(other)}). Convert them to one to have them read as numbers."
            )
        return None

    def _durations(self, read: Reader, style: str) -> Column:
        column = self._ranged("numeric", extent := _extent(self.scan, read))
        if column.kind == "ignored":
            return column
        offset = precision.find_offset(extent, _over(self.scan, read)) if extent.present else 0.0
        return replace(column, offset=offset, duration=style)

    def _dates_in_text(self) -> Column | None:
        def is_date(cells: Cells) -> Array:
            return ~np.isnan(reduce(np.fmax, dates.readings_of(cells).values()))

        scan = self.scan
        if not locale.may_hold_dates(scan) or not self._mostly(scan, is_date, "dates"):
            return None
        zone = zones.find_zone(scan)
        parse, order = parsers.date_parser(scan, zone=zone), locale.date_order(scan)
        column = self.as_datetime(scan, _by_row(parse), zone)
        if column.kind == "ignored":
            return column
        if order and not self.options.date_order:
            self._note(f"holds dates with the {ORDER_WORDS[order]}; --date-order sets it.")
        return self._with_words(replace(column, date_order=order), scan, parse, "dates")

    def _mostly(self, scan: Scan, is_value: words.Chooser, noun: str) -> bool:
        mostly, notes = words.are_mostly(scan, is_value, noun)
        self.notes += notes
        return mostly

    def _with_words(self, column: Column, scan: Scan, parse: parsers.Parser, noun: str) -> Column:
        column, notes = words.with_words(
            column, scan, lambda cells: parse(cells).words, noun, self.min_level_rows
        )
        self.notes += notes
        return column

    def _numeric(self, scan: Scan, raw: Reader) -> Column:
        def read(cells: Cells) -> Array:
            return sentinels.without(raw(cells), gaps)

        def tally() -> distinct_count.Tally:
            return scan.tally(lambda cells: distinct_count.of_numbers(Extent.within(read(cells))))

        gaps: tuple[float, ...] = ()
        extent = _extent(scan, raw)
        if extent.present and extent.whole and extent.low < extent.high:
            is_index = id_detection.is_saved_index(self.name, scan.source.names) and extent.low >= 0
            if is_index and tally().different > min(MAX_WORDS, extent.present - 1):
                return self._ignored(id_detection.IDENTIFIER)
            names_rows = self.is_index and not id_detection.is_named_for_time(self.name)
            if names_rows and not tally().repeated.any():
                return self._ignored(id_detection.IDENTIFIER)
            if id_detection.numbers_identify(
                self.name, extent.present, extent.low, extent.high, tally
            ):
                return self._ignored(id_detection.IDENTIFIER)
        if gaps := sentinels.find(extent, _over(scan, raw)):
            before, extent = extent, _extent(scan, read)
            self._note(sentinels.note(gaps, extent.missing - before.missing))
        if locale.may_count_days(self.name, extent.low, extent.high) and not gaps:
            column = self.as_datetime(scan, lambda cells: dates.from_day_counts(raw(cells)))
            if column.kind == "ignored":
                return column
            self._note(f"is read as a spreadsheet's count of days: {column.range_text()}.")
            return replace(column, day_counts=True)
        column = self._ranged("numeric", extent)
        if column.kind == "ignored" or not extent.present:
            return column
        counts = extent.counting and extent.present >= id_detection.MIN_ROWS
        if counts and not id_detection.is_named_for_time(self.name):
            self._note(
                "goes up by one in each row. If it only numbers them, leave it out with --drop."
            )
        offset = precision.find_offset(extent, _over(scan, read))
        return replace(column, offset=offset, missing_values=gaps)

    def as_datetime(self, scan: Scan, read: Reader, zone: str = "") -> Column:
        def some_parts(cells: Cells) -> list[set[float]]:
            """Return the value that each part has throughout, or else two that it has."""
            present, found = Extent.within(read(cells)), []
            for part in dates.PARTS[1:]:
                values = dates.date_part(part, present[:99], 0)
                if len(values) and not np.ptp(values):
                    values = dates.date_part(part, present, 0)
                found.append({values.min(), values.max()} if len(values) else set())
            return found

        column = self._ranged("datetime", extent := _extent(scan, read))
        if column.kind == "ignored" or not extent.present:
            return column
        origin = extent.low // dates.DAY * dates.DAY
        if origin == 0 and extent.high <= dates.DAY:
            return replace(column, parts=("hour",), zone=zone)
        seen = zip(dates.PARTS[1:], *scan.each(some_parts), strict=True)
        parts = [part for part, *values in seen if len(set().union(*values)) > 1]
        return replace(column, offset=origin, parts=("elapsed", *parts), zone=zone)

    def _ranged(self, kind: str, extent: Extent) -> Column:
        """Return a column with its range and count of gaps."""
        n_rows, missing = self.scan.table.total, extent.missing
        if missing == n_rows:
            return self._ignored(EMPTY)
        if huge := n_rows - missing - extent.present:
            self._note(
                f"is infinite or beyond ±3.4e38 in {counted(huge, 'row')}; "
                "those count as its largest or smallest value."
            )
        if not extent.present:
            return Column(self.name, kind, missing=missing)
        if extent.low == extent.high and extent.present == n_rows:
            return self._ignored(CONSTANT)
        return Column(self.name, kind, missing=missing, low=extent.low, high=extent.high)

    def _note(self, text: str) -> None:
        self.notes.append(f"Column {self.name!r} {text}")

    def _ignored(self, reason: str) -> Column:
        return Column.ignored(self.name, reason)


def _extent(scan: Scan, read: Reader) -> Extent:
    return scan.fold(lambda cells: Extent.of(read(cells)), Extent.merge)


def _over(scan: Scan, read: Reader) -> OverValues:
    return lambda ask: scan.each(lambda cells: ask(read(cells)))
