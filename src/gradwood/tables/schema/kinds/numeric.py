"""A column of quantities: stored numbers, or text with separators, a unit, or a duration."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pyarrow as pa

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import Option
from gradwood.tables.convert import durations, locale, parsers, percent, precision, sentinels, units
from gradwood.tables.convert.words import MAX_WORDS, is_mostly
from gradwood.tables.schema import column as base
from gradwood.tables.schema import id_detection
from gradwood.tables.schema.column import InferenceContext
from gradwood.tables.schema.drift import Drift, Shift
from gradwood.tables.schema.kinds.categorical import CategoricalColumn
from gradwood.tables.schema.kinds.datetime import DatetimeColumn
from gradwood.tables.schema.kinds.ranged import RETRAIN, RangedColumn
from gradwood.tables.store.column_scan import ColumnScan, RowValues
from gradwood.tables.store.ranges import FLOAT32_MAX, summarize
from gradwood.tables.values import compute as pc
from gradwood.tables.values import dates, numbers
from gradwood.tables.values.arrow import RawColumn, flags, floats, positions_in, texts
from gradwood.tables.values.wording import Advice, listed

_PLAIN_NUMBERS = {float, int, np.float64, np.int64, np.int32}
_EXACT = 2.0**53


@dataclass(frozen=True, kw_only=True)
class NumericColumn(RangedColumn):
    kind = "numeric"
    is_numeric = True

    duration: Annotated[str, base.one_of("", *durations.STYLES)] = ""  # its style, if it is one
    half: bool = False  # whether they were float16, which any later ones are rounded to
    missing_values: tuple[base.Finite, ...] = ()  # such as -999

    @classmethod
    def infer(cls, context: InferenceContext) -> base.Column | None:
        """Numbers may turn out to be a spreadsheet's dates, and digits to be categories."""
        scan = context.scan
        if context.form == "number":
            return _from_stored(context)
        if context.form == "codes" and scan.has_only_integers():
            return _from_digits(context)
        if context.form != "text":
            return None
        if scan.has_only_integers():
            return _from_values(context, scan, lambda cells: floats(cells.integers))
        return _from_text(context) or _from_quantities(context)

    @property
    def needs_text(self) -> bool:
        return self.decimal == ","

    @property
    def is_identity(self) -> bool:
        return not (self.offset or self.missing_values)

    def prepare(self, scan: ColumnScan) -> None:
        locale.decimal_mark(units.bare(scan, self.unit, self.bounds), self.decimal)

    def read(self, piece: ColumnScan, advice: Advice = (), drift: Drift | None = None) -> Array:
        cells, signed = piece.cells, np.zeros(1, bool)  # whether rows have percent signs
        if cells.holds_numbers:
            values = self._read_stored(piece)
        elif cells.integers is not None:
            values = floats(cells.integers)
        else:
            values = self._read_text(piece, advice, drift)
            if (has_sign := numbers.percent_signs(cells)).any():
                signed = has_sign[cells.distinct.rows]
        values = sentinels.without(values, self.missing_values)
        if self.version > 1 and (self.percent or signed.any()):
            self._check_percent(piece, values, signed)
        return precision.to_half(values) if self.half else values

    def encode(self, piece: ColumnScan, out: Array, drift: Drift | None) -> None:
        values = self.read(piece, RETRAIN, drift)
        shifted = values - self.offset if self.offset else values
        np.clip(shifted, -FLOAT32_MAX, FLOAT32_MAX, out=out[:, 0], casting="same_kind")
        self.check_range(values, drift)
        if drift and self.version < 2 and self.low is not None and not np.isnan(values).all():
            self._warn_of_percent(numbers.has_percent_signs(piece.cells), drift)

    def value_encoder(self) -> Callable[[Any], float | None] | None:
        if self.half or self.percent:
            return None
        low, high = -_EXACT, _EXACT
        if self.low is not None and self.high is not None:
            width = self.high - self.low
            low, high = max(low, self.low - width), min(high, self.high + width)
        offset, codes = self.offset, [np.float32(code).item() for code in self.missing_values]

        def encode(value: Any) -> float | None:
            if type(value) not in _PLAIN_NUMBERS:
                return math.nan if value is None else None
            if low <= value <= high:
                return None if codes and np.float32(value) in codes else float(value) - offset
            return None if value == value else math.nan

        return encode

    def describe(self) -> str:
        codes = listed(self.missing_values, show="{:.15g}".format)
        return self._describe_as(
            "numbers", self.duration and "in seconds", codes and f"with {codes} as missing"
        )

    def axis(self, feature: base.Feature) -> base.FeatureAxis:
        return base.FeatureAxis(offset=self.offset)

    def _format(self, value: float) -> str:
        return f"{value:.{15 if self.offset or abs(value) >= 1e6 else 6}g}"

    def _read_stored(self, piece: ColumnScan) -> Array:
        cells, dtype = piece.cells, piece.stored_type
        if self.unit and pa.types.is_duration(dtype):
            if seconds := durations.seconds_in(self.unit):
                return cells.stored_numbers() / seconds
            raise piece.error(f"of {piece.source.name} holds durations, {_convert_to(self.unit)}")
        # Rounding to float32 hides the difference, except for these.
        differs = self.offset or (pa.types.is_float16(dtype) and self.low is not None)
        if differs and self.version > 1:
            return precision.as_written(cells)
        return cells.stored_numbers()

    def _read_text(self, piece: ColumnScan, advice: Advice, drift: Drift | None) -> Array:
        def refuse(unit: str, in_another: Array) -> None:
            if cell := piece.first(lambda _: in_another):
                raise piece.error(f"has {cell}, {_convert_to(unit)}")

        bare, cells = units.bare(piece, self.unit, self.bounds), piece.cells
        if self.duration:
            parsed = parsers.duration_parser(self.duration)(cells)
            if parsed.words.any():
                parsed = parsed.filled(parsers.number_parser(piece, self.decimal)(cells).values)
        else:
            parsed = parsers.number_parser(bare, self.decimal)(bare.cells)
        if parsed.words.any() and (self.low or 0) >= 0 and (self.high or 0) <= 1:
            truths = positions_in(cells.keys, texts(["false", "true"]))
            parsed = parsed.filled(np.where(self._is_missing_word(cells), np.nan, truths))
        if self.unit and parsed.words.any():
            if seconds := durations.seconds_in(self.unit):
                parsed = parsed.filled(cells.view(durations.seconds_of, durations.FULL) / seconds)
            refuse(self.unit, units.other_units(cells, self.unit) & parsed.words)
        if self.currency:
            differs = flags(pc.not_equal(units.currencies(cells.text), self.currency))
            refuse(self.currency, differs & ~parsed.words)
        expected = "a duration" if self.duration else "a number"
        return self._row_values(bare, parsed, expected, advice, drift)

    def _check_percent(self, piece: ColumnScan, values: Array, signed: Array) -> None:
        if self.low is None or self.high is None:
            return
        if self.percent:
            wrong = ~signed & percent.have_lost_signs(values, self.low, self.high)
            advice = "percent signs in training. Write 10% as '10%' or as 0.1"
        else:
            wrong = signed & percent.have_gained_signs(values, self.low, self.high)
            advice = (
                f"no percent signs in training, where it ran from {self.range_text()}. Write it "
                "as it was then"
            )
        if wrong.any():
            raise piece.error(f"has {piece.cell_at(int(wrong.argmax()))}, but had {advice}.")

    def _warn_of_percent(self, has_signs: bool, drift: Drift) -> None:
        """A schema of version 1 takes a bare 10 for 1000%, which later ones refuse."""
        message = (
            f"has percent signs {'only in' if self.percent else 'here but not in'} training. 50% "
            "is read as 0.5 and a bare 50 as 50: check that the two files agree."
        )
        if self.percent:
            drift.require(Shift(4, self.name, message), not has_signs)
        elif has_signs:
            drift.count(Shift(4, self.name, message))


def _convert_to(unit: str) -> str:
    return f"but was in {unit!r} in training. Convert it to that unit."


def _from_stored(context: InferenceContext) -> RangedColumn:
    dtype = context.scan.stored_type
    read = precision.as_written if pa.types.is_decimal(dtype) else RawColumn.stored_numbers
    if pa.types.is_duration(dtype):
        return _from_durations(context, read, durations.FULL)
    column = _from_values(context, context.scan, read)
    is_half = pa.types.is_float16(dtype)
    return replace(column, half=is_half) if isinstance(column, NumericColumn) else column


def _from_digits(context: InferenceContext) -> base.Column | None:
    """Integers that a typed source stores as text are codes, unless they are too varied."""
    scan = context.scan
    widths = scan.distinct(2, lambda cells: pc.binary_length(cells.text))
    if len(widths) < 2 or id_detection.is_named_for_codes(scan.name):
        return None
    with suppress(base.UnusableColumn):
        codes = CategoricalColumn.infer(context)
        if 2 * codes.rare <= scan.table.total - codes.missing:
            context.may_be_quantities = len(codes.categories) > MAX_WORDS
            return codes
    column = _from_values(context, scan, lambda cells: floats(cells.integers))
    context.note("stores digits as text, too varied for codes. They are read as numbers.")
    return column


def _from_text(context: InferenceContext, unit: str = "") -> RangedColumn | None:
    def is_number(cells: RawColumn) -> Array:
        return cells.view(numbers.readings_of).is_number()

    scan, given = units.bare(context.scan, unit), context.scan.source.options.decimal
    head = scan.distinct(numbers.PROBE)
    if not (n_numbers := numbers.read_both_ways(head).is_number().sum()):
        return None
    # Among a few numbers, a bound such as 4+ is one more level.
    bounds = bool(n_numbers > 2 * MAX_WORDS) and scan.any(units.has_bounds)
    scan = units.bare(context.scan, unit, bounds)
    if not is_mostly(scan, is_number, "numbers", context.note):
        return None
    parse = parsers.number_parser(scan)
    if given and (cell := scan.first(lambda cells: is_number(cells) & parse(cells).words)):
        option = Option("decimal", given)
        raise scan.error(f"has {cell}, which does not fit ", option, ". Fix it or the option.")
    column = _from_values(context, scan, parsers.by_row(parse))
    mark = locale.mark_to_save(scan)
    is_clear = given or locale.shown_marks(scan) or scan.any(numbers.has_point_currency)
    if mark and not is_clear and (cell := scan.first(locale.ambiguous_numbers)):
        context.note(
            f"has a number on {cell.place()} that could be read in two ways. Its decimal mark is "
            f"taken to be {mark!r}, as in other columns; --decimal sets it."
        )
    if unit:
        context.note(f"is read as numbers in {unit!r}.")
    if bounds:
        context.note("has bounds, as in <5 or 90+, which are read as their numbers.")
    column = replace(column, decimal=mark, unit=unit, bounds=bounds)
    if len(units.currencies(head).drop_null()):
        signs = scan.distinct(
            2, lambda cells: units.currencies(cells.text.filter(~parse(cells).words))
        )
        if len(signs) > 1:
            context.note("has amounts in several currencies, which are read as if they were one.")
        column = replace(column, currency=str(signs[0]) if len(signs) == 1 else "")
    if scan.any(lambda cells: numbers.percent_signs(cells) & is_number(cells)):
        column = replace(column, percent=True)
        _refuse_mixed_percent(scan, parse, column)
        context.note("has percent signs: 50% is read as 0.5.")
    return column.with_words(context, scan, parse, "numbers")


def _refuse_mixed_percent(scan: ColumnScan, parse: parsers.Parser, column: RangedColumn) -> None:
    def lacks_its_sign(cells: RawColumn) -> Array:
        values = sentinels.without(parse(cells).values, getattr(column, "missing_values", ()))
        return percent.have_lost_signs(values, signed.low, signed.high)

    if scan.count(numbers.percent_signs) <= 0.05 * (scan.table.total - column.missing):
        return  # the signs are the typing errors, and too few to refuse a table for
    signed = percent.summarize_signed(scan, parse)
    if signed.n_values and (cell := scan.first(lacks_its_sign)):
        raise scan.error(
            f"is ambiguous: {cell} has no percent sign, and other cells do. Write them all alike",
            *(", or give ", Option("categorical"), " if they are not one quantity."),
        )


def _from_quantities(context: InferenceContext) -> RangedColumn | None:
    """Read numbers that carry a unit, or durations."""
    scan = context.scan
    unit, other = units.find_unit(scan, context.min_level_rows)
    if style := durations.find_style(scan, "" if other else unit):
        parse = parsers.duration_parser(style)
        noun, note = "durations", context.note
        if not is_mostly(scan, lambda cells: ~np.isnan(parse(cells).values), noun, note):
            return None
        column = _from_durations(context, parsers.by_row(parse), style)
        short = {durations.MINUTES: "minutes", durations.HOURS: "hours"}.get(style)
        example = f", with 1:30 as one and a half {short}" if short else ""
        note(f"holds durations, which are read in seconds{example}.")
        return column.with_words(context, scan, parse, noun)
    if other and units.are_symbols(scan) and len(scan.distinct(99)) > MAX_WORDS:
        context.note(
            f"is taken as text, since its numbers are in several units (see {other.place()}). "
            "Convert them to one to have them read as numbers."
        )
    return _from_text(context, unit) if unit and not other else None


def _from_durations(context: InferenceContext, read: RowValues, style: str) -> NumericColumn:
    summary = summarize(seconds := context.scan.over(read))
    column = NumericColumn.from_summary(context, summary)
    return replace(column, offset=precision.find_offset(summary, seconds), duration=style)


def _from_values(context: InferenceContext, scan: ColumnScan, read: RowValues) -> RangedColumn:
    summary = summarize(values := scan.over(read))
    if not context.is_time:
        id_detection.check_integers(scan, read, summary, context.is_index)
    if codes := sentinels.find(summary, values):
        values = scan.over(lambda cells: sentinels.without(read(cells), codes))
        before, summary = summary, summarize(values)
        context.note(sentinels.note(codes, summary.n_missing - before.n_missing))
    elif locale.may_count_days(scan.name, summary.low, summary.high):
        seconds = scan.over(lambda cells: dates.from_day_counts(read(cells)))
        days = DatetimeColumn.from_seconds(context, seconds)
        context.note(f"is read as a spreadsheet's count of days: {days.range_text()}.")
        return replace(days, day_counts=True)
    column = NumericColumn.from_summary(context, summary)
    if id_detection.may_number_rows(scan.name, summary) and not context.is_time:
        context.note(
            "goes up by one in each row. If it only numbers them, leave it out with --drop."
        )
    return replace(column, offset=precision.find_offset(summary, values), missing_values=codes)
