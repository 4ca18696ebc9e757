"""Dates and times as people write them, and the features made from them."""

import calendar
import datetime
import re
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gradwood.runtime.arrays import Array
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow, RawColumn, flags, floats, matches
from gradwood.tables.values.numbers import no_values
from gradwood.tables.values.options import DATE_ORDERS

DAY = 86_400

_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june", "july", "august", "september"),
    *("october", "november", "december"),
)
_MONTHS = {
    name[:length]: number for number, name in enumerate(_MONTH_NAMES, 1) for length in (3, 4, 9)
}
_DATE_TIME = (
    r"^(?P<date>.*?)(?:(?:^|t|,? +(?:at )?)(?P<hour>\d\d?):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?\p{Zs}?(?:(?P<half>[ap])\.?m\.?)? ?(?P<utc>z|utc|gmt)?"
    r"(?:(?P<sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?)?$"
)
#: Other programs' formats, rewritten to the one that `_DATE_TIME` takes.
_NORMALIZATIONS = (
    (r"^((?:19|20)\d\d)(\d\d)(\d\d)[t _](\d\d):?(\d\d):?(\d\d)", r"\1-\2-\3 \4:\5:\6"),
    (r"^((?:19|20)\d\d)(\d\d)(\d\d)(?:[.,]0+)?$", r"\1-\2-\3"),  # pandas may add .0
    (r"^(\pL{3} \pL{3} +\d\d?) (\d\d:.*) (\d{4})$", r"\1 \3 \2"),  # C's ctime
    (r"(\d\d \d\d)\.(\d\d)\.(\d\d)", r"\1:\2:\3"),  # Oracle
    (r"(gmt|utc)([+-])(\d(?::\d\d)?)$", r"\1\20\3"),  # Google Forms
    (r"(:.*) (?:[ecmp][sd]t|[cew]es?t|ae[sd]t|[bijk]st|msk)$", r"\1"),  # the local time is kept
)
#: Spans of hours, whose end looks like an offset: with no date, or beyond any zone.
_SPAN = r"^\d\d?:\d\d-|:.*(?:-1[3-9]|\+1[5-9]|[+-][2-9]\d)(?::?\d\d)?$"
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]* +")
_IN_DIGITS = re.compile(r"(\d{1,4})([-/.]) ?(\d\d?)\2 ?(\d{1,4})\.?", re.ASCII)
_YEAR_FIRST = re.compile(r"(\d{4}) ?年 ?(\d\d?) ?月 ?(\d\d?) ?日|(\d{4})[-/](\d\d)", re.ASCII)
_MONTH_YEAR = re.compile(r"(\d\d)/(\d{4})", re.ASCII)
_QUARTER = re.compile(
    r"(\d{4})[-/ ]?q([1-4])|(?:q([1-4])[-/ ]?|([1-4])q[-/ ]?)(\d{4}|'\d\d)", re.ASCII
)
_WEEK = re.compile(r"(\d{4})[-/ ]?w([0-4]?\d|5[0-3])(?:-([1-7]))?", re.ASCII)
_DAYS = re.compile(r"(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d", re.ASCII)  # as pandas writes a week
_OFFSET = r"(?P<sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?$"
_DAY_COUNT_OF_1970 = 25_569  # in a spreadsheet
PROBE = 60


class Timestamps(NamedTuple):
    """Texts as seconds since 1970: in UTC, or in local time if they have no offset."""

    seconds: dict[str, Array]  # by the order of day, month and year; NaN for what is no date
    offsets: Array  # seconds east of UTC, or NaN


def _timestamps(cells: RawColumn) -> Timestamps:
    return parse(pc.if_else(cells.view(no_values), None, cells.text))


def readings_of(cells: RawColumn) -> dict[str, Array]:
    return cells.view(_timestamps).seconds


def are_dates(cells: RawColumn) -> Array:
    """Return which distinct cells are dates, in any order of day, month and year."""
    return ~np.isnan(reduce(np.fmax, readings_of(cells).values()))


def offsets_of(cells: RawColumn) -> Array:
    return cells.view(_timestamps).offsets


def parse(text: Arrow, orders: tuple[str, ...] = DATE_ORDERS) -> Timestamps:
    """Parse timestamps. A time with no date falls on 1970-01-01; a period is its start."""
    for zone in (None, "UTC"):
        try:
            text[:PROBE].cast(pa.timestamp("us", zone))
            ticks = text.cast(pa.timestamp("us", zone)).cast(pa.int64())
        except pa.ArrowInvalid:
            continue
        seconds, offsets = floats(ticks) / 1e6, np.full(len(text), np.nan)
        if zone:
            seconds = np.where(matches(text, _SPAN), np.nan, seconds)
            ends = pc.dictionary_encode(pc.utf8_slice_codeunits(text, -6), null_encoding="encode")
            minutes = np.nan_to_num(_offset_minutes(pc.extract_regex(ends.dictionary, _OFFSET)))
            offsets = np.where(np.isnan(seconds), np.nan, 60 * minutes[ends.indices.to_numpy()])
        return Timestamps(dict.fromkeys(orders, seconds), offsets)

    text = pc.ascii_lower(text)
    for pattern, replacement in _NORMALIZATIONS:
        text = pc.replace_substring_regex(text, pattern, replacement)
    fields = pc.extract_regex(text, _DATE_TIME)
    minutes = _offset_minutes(fields)
    clock = np.where(matches(text, _SPAN), np.nan, _seconds_into_day(fields, minutes))
    dates = pc.dictionary_encode(pc.struct_field(fields, "date"), null_encoding="encode")
    written, positions = dates.dictionary.to_pylist(), dates.indices.to_numpy()
    days = {order: np.array([_day(date, order) for date in written], float) for order in orders}
    is_naive = (_equals(fields, "sign", "") & _equals(fields, "utc", "")) | np.isnan(clock)
    offsets = np.where(is_naive, np.nan, 60 * minutes)
    return Timestamps({order: days[order][positions] * DAY + clock for order in orders}, offsets)


def from_day_counts(days: Array) -> Array:
    """Return a spreadsheet's days as seconds since 1970, to the second."""
    return np.round((days - _DAY_COUNT_OF_1970) * DAY)


def _number(fields: Arrow, name: str) -> Array:
    digits = pc.replace_substring(pc.struct_field(fields, name), ",", ".")
    return floats(pc.utf8_lpad(digits, 1, "0"))


def _equals(fields: Arrow, name: str, value: str) -> Array:
    return flags(pc.equal(pc.struct_field(fields, name), value))


def _offset_minutes(fields: Arrow) -> Array:
    minutes = _number(fields, "zone_hours") * 60 + _number(fields, "zone_minutes")
    return minutes * (1 - 2 * _equals(fields, "sign", "-"))


def _seconds_into_day(fields: Arrow, offset_minutes: Array) -> Array:
    hour = _number(fields, "hour")
    hour = np.where(hour > 24, np.nan, hour)
    hour = np.where(
        _equals(fields, "half", ""), hour, hour % 12 + 12 * _equals(fields, "half", "p")
    )
    minute = _number(fields, "minute") - offset_minutes
    return hour * 3600 + minute * 60 + _number(fields, "second")


def _day(text: str | None, order: str) -> float:
    """Return days since 1970, or NaN."""
    if text == "":
        return 0
    if text and (week := _WEEK.fullmatch(text)) and _is_plausible_year(week[1]):
        fourth = _day(f"{week[1]}-01-04", order)  # is always in ISO 8601's first week
        return fourth - (fourth + 3) % 7 + 7 * (int(week[2]) - 1) + int(week[3] or 1) - 1
    fields = _year_month_day(_WEEKDAY.sub("", text), order) if text and len(text) < 40 else None
    if fields is None or len(fields[0]) not in (2, 4):
        return np.nan
    year, month, day = map(int, fields)
    if len(fields[0]) == 2:
        year += 2000 if year < 69 else 1900  # as POSIX has it
    try:
        return calendar.timegm(datetime.date(year, month, day).timetuple()) / DAY
    except (ValueError, OverflowError):
        return np.nan


def _is_plausible_year(year: str) -> bool:
    """Tell the year of a quarter or a week from the digits of a code."""
    return len(year) == 2 or "1800" <= year < "2200"


def _year_month_day(text: str, order: str) -> tuple[str, str, str] | None:
    if match := _QUARTER.fullmatch(text):
        year, quarter = (match[1] or match[5]).lstrip("'"), int(match[2] or match[3] or match[4])
        return (year, str(3 * quarter - 2), "1") if _is_plausible_year(year) else None
    if match := _DAYS.fullmatch(text):
        text = match[1]
    if match := _IN_DIGITS.fullmatch(text):
        first, separator, second, third = match.groups()
        if separator == "." and len(text) < 8:  # a version, such as 1.2.10
            return None
        if len(first) == 4 or (order == "ymd" and len(third) <= 2):
            return first, second, third
        if order == "ymd":
            return None
        return (third, second, first) if order == "dmy" else (third, first, second)
    if match := _YEAR_FIRST.fullmatch(text):
        year, month, day, *_ = (*filter(None, match.groups()), "1")
        return year, month, day
    if match := _MONTH_YEAR.fullmatch(text):
        return match[2], match[1], "1"

    words = re.findall(r"[0-9]+|[^-/.,\s0-9]+", re.sub(r"(?<=\d)(?:st|nd|rd|th)\b| of\b", "", text))
    months = [str(_MONTHS[word]) for word in words if word in _MONTHS]
    digits = [word for word in words if word.isascii() and word.isdecimal()]
    if len(months) != 1 or len(digits) != len(words) - 1:
        return None
    if len(digits) == 1 and len(digits[0]) == 4:
        return digits[0], months[0], "1"
    if len(digits) != 2:
        return None
    day, year = digits[::-1] if len(digits[0]) == 4 else digits
    return year, months[0], day


def _start_of(unit: str, days: Array) -> Array:
    return days.astype("datetime64[D]").astype(f"datetime64[{unit}]")


def _days_into(unit: str, days: Array) -> Array:
    return days - _start_of(unit, days).astype("datetime64[D]").astype(np.int64) + 1


#: Each feature of a date, from whole days since 1970.
_CALENDAR: dict[str, Callable[[Array], Array]] = {
    "month": lambda days: _start_of("M", days).astype(np.int64) % 12 + 1,
    "day": lambda days: _days_into("M", days),
    "weekday": lambda days: (days + 3) % 7,
    "day_of_year": lambda days: _days_into("Y", days),
}
PARTS = ("elapsed", *_CALENDAR, "hour")


def date_part(part: str, seconds: Array, origin: float) -> Array:
    """Return one feature of each timestamp; "elapsed" is days since `origin`, given in seconds."""
    if part == "elapsed":
        return (seconds - origin) / DAY
    floored = np.floor(seconds / DAY)
    if part == "hour":
        return (seconds - floored * DAY) / 3600
    missing = np.isnan(seconds)
    if missing.all():
        return seconds
    days = np.where(missing, np.nanmin(floored), floored).astype(np.int64)
    first, last = days.min(), days.max()
    if last - first < len(days):  # the calendar is slow, and days repeat
        values = _CALENDAR[part](np.arange(first, last + 1))[days - first]
    else:
        values = _CALENDAR[part](days)
    return np.where(missing, np.nan, values)


def format_timestamp(seconds: float) -> str:
    """Return a timestamp as ISO 8601 text, to the second, without a time of midnight."""
    return str(np.datetime64(int(seconds), "s")).replace("T", " ").removesuffix(" 00:00:00")
