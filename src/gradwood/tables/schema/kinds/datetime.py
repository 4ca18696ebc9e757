"""A column of dates or times. Its features are the elapsed days and the parts that vary."""

import calendar
import time
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Self

import numpy as np
import pyarrow as pa

from gradwood.runtime.arrays import Array
from gradwood.tables.convert import locale, parsers, words, zones
from gradwood.tables.schema.column import Feature, FeatureAxis, InferenceContext, one_of
from gradwood.tables.schema.drift import Drift, Shift
from gradwood.tables.schema.kinds.ranged import RETRAIN, RangedColumn
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.store.ranges import MapPieces, in_float32_range, summarize
from gradwood.tables.values import compute as pc
from gradwood.tables.values import dates, numbers
from gradwood.tables.values.arrow import RawColumn, flags, matches, texts
from gradwood.tables.values.options import DATE_ORDERS
from gradwood.tables.values.wording import Advice

_TIME_OF_DAY = ("hour",)
_WHOLE = r"^(-?\d+)[.,]0+$"
_AS_DATES = ", or format the column as dates if such numbers are a spreadsheet's count of days"


@dataclass(frozen=True, kw_only=True)
class DatetimeColumn(RangedColumn):
    kind = "datetime"

    date_order: Annotated[str, one_of(*DATE_ORDERS)] | None = None
    zone: str = ""  # that times with a zone are converted to; see `zones.find_zone`
    day_counts: bool = False  # whether a number is a spreadsheet's count of days
    parts: tuple[Annotated[str, one_of(*dates.PARTS)], ...] = ()  # its features

    @classmethod
    def infer(cls, context: InferenceContext) -> Self | None:
        scan = context.scan
        if context.form == "date digits":
            parse = parsers.date_parser(scan, zone="")
            column = cls.from_seconds(context, scan.over(parsers.by_row(parse)))
            return column.with_words(context, scan, parse, "dates")
        if context.form == "time":
            zone = zones.find_zone(scan)
            seconds = scan.over(lambda cells: zones.stored_clock(cells, zone))
            return cls.from_seconds(context, seconds, zone)
        if context.form != "text" or not locale.may_hold_dates(scan):
            return None
        if not words.is_mostly(scan, dates.are_dates, "dates", context.note):
            return None
        zone = zones.find_zone(scan)
        parse, order = parsers.date_parser(scan, zone), locale.date_order(scan)
        column = cls.from_seconds(context, scan.over(parsers.by_row(parse)), zone)
        if order and not scan.source.options.date_order:
            context.note(f"holds dates with the {locale.ORDER_WORDS[order]}; --date-order sets it.")
        return replace(column, date_order=order).with_words(context, scan, parse, "dates")

    @classmethod
    def from_seconds(cls, context: InferenceContext, seconds: MapPieces, zone: str = "") -> Self:
        column = cls.from_summary(context, summary := summarize(seconds))
        if not summary.n_values:
            return column
        origin = summary.low // dates.DAY * dates.DAY
        if origin == 0 and summary.high <= dates.DAY:
            return replace(column, parts=_TIME_OF_DAY, zone=zone)
        seen = zip(dates.PARTS[1:], *seconds(_sample_parts), strict=True)
        parts = [part for part, *values in seen if len(set().union(*values)) > 1]
        return replace(column, offset=origin, parts=("elapsed", *parts), zone=zone)

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        name = self.name
        return tuple(Feature(f"{name}.{part}", name, date_part=part) for part in self.parts)

    def prepare(self, scan: ColumnScan) -> None:
        locale.date_order(scan, self.date_order)

    def read(self, piece: ColumnScan, advice: Advice = (), drift: Drift | None = None) -> Array:
        """Return seconds since 1970, on the clock of the column's zone."""
        cells, zone = piece.cells, self.zone if self.version > 1 else "UTC"
        if drift is not None and zones.is_local(zone) and zones.are_in_utc(cells):
            drift.count(self._utc_shift())
        if cells.form == "time":
            return zones.stored_clock(cells, zone)
        if self.parts == _TIME_OF_DAY and pa.types.is_duration(cells.stored_type):
            seconds = cells.stored_numbers()
            if not (np.abs(seconds) > dates.DAY).any():
                return seconds
        parsed = parsers.date_parser(piece, zone, self.date_order)(cells)
        if self.missing_words:  # which a later version may have learnt to read
            values = np.where(self._is_missing_word(cells), np.nan, parsed.values)
            parsed = parsed._replace(values=values)
        if self.day_counts:
            days = cells.view(numbers.readings_of).values(self.decimal or ".")
            parsed = parsed.filled(dates.from_day_counts(np.where(abs(days) < 1e6, days, np.nan)))
        elif matches(cells.text.filter(parsed.words), r"^[2-6]\d{4}(?:[.,]\d+)?$").any():
            advice = (_AS_DATES,)
        return self._row_values(piece, parsed, "a date", advice, drift)

    def encode(self, piece: ColumnScan, out: Array, drift: Drift | None) -> None:
        seconds = self.read(piece, RETRAIN, drift)
        for at, part in enumerate(self.parts):
            out[:, at] = dates.date_part(part, seconds, self.offset)
        self.check_range(seconds, drift)

    def describe(self) -> str:
        return self._describe_as(
            "times of day" if self.parts == _TIME_OF_DAY else "dates",
            self.zone and f"in {self.zone} time",
            self.date_order and locale.ORDER_WORDS[self.date_order],
            self.parts and f"used as {', '.join(self.parts).replace('_', ' ')}",
        )

    def axis(self, feature: Feature) -> FeatureAxis:
        if (part := feature.date_part) == "elapsed":
            return FeatureAxis(f"days since {np.datetime64(int(self.offset // dates.DAY), 'D')}")
        levels = list(calendar.day_name) if part == "weekday" else []
        return FeatureAxis(part.replace("_", " "), levels)

    def _format(self, value: float) -> str:
        if self.parts == _TIME_OF_DAY:
            return time.strftime("%H:%M:%S", time.gmtime(value))
        return dates.format_timestamp(value)

    def _is_missing_word(self, cells: RawColumn) -> Array:
        """Among dates such as 20241225, a word may be a number, written as 0 or as 0.0."""
        words = cells.text, texts(self.missing_words)
        return flags(pc.is_in(*(pc.replace_substring_regex(it, _WHOLE, r"\1") for it in words)))

    def _utc_shift(self) -> Shift:
        problem = (
            "had the offsets of several zones in training. Convert it to local time, unless that "
            "is UTC."
            if self.zone == zones.LOCAL
            else f"is moved to training's {self.zone}. If the clocks there change, convert it to "
            "local time."
        )
        return Shift(6, self.name, f"is in UTC here, and {problem}")


def _sample_parts(seconds: Array) -> list[set[float]]:
    """Return the value that each part has throughout, or else two that it has."""
    seconds, samples = in_float32_range(seconds), []
    for part in dates.PARTS[1:]:
        values = dates.date_part(part, seconds[:99], 0)
        if len(values) and not np.ptp(values):
            values = dates.date_part(part, seconds, 0)
        samples.append({values.min(), values.max()} if len(values) else set())
    return samples
