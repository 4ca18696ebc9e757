"""Lengths of time as programs and people write them: 1 days 02:03:04, 26:15:00, 1h 30m, PT1H30M."""

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow, RawColumn, flags, floats, matches, texts
from gradwood.tables.values.names import words_in

#: How a column's 12:30 is read: not at all, as minutes and seconds, or as hours and minutes.
STYLES = FULL, MINUTES, HOURS = "h:m:s", "m:s", "h:m"

_AMOUNT = r"-?\d+(?:\.\d+)?"
# One letter must be small, since 3D and 5M are something else.
_UNITS = {
    "w|(?i:wks?|weeks?)": 604_800,
    "d|(?i:days?)": 86_400,
    "h|(?i:hrs?|hours?)": 3600,
    "m|(?i:mins?|minutes?)": 60,
    "s|(?i:secs?|seconds?)": 1,
    "ms": 1e-3,
    "us|µs": 1e-6,
    "ns": 1e-9,
}
_DURATION = (
    r"^(?P<sign>-)?(?:p)?"
    + "".join(
        rf"(?:t?(?P<part{at}>{_AMOUNT}) ?(?:{names})\.?,? ?(?:and )?)?"
        for at, names in enumerate(_UNITS)
    )
    + r"(?:\+?(?P<first>\d+):(?P<second>[0-5]\d(?:\.\d+)?)(?::(?P<third>[0-5]\d(?:\.\d+)?))?)?$"
)
_ISO = rf"^-?P(?:{_AMOUNT}[WD])*(?:T(?:{_AMOUNT}[HMS])+)?$"
_SHORT = r"^-?\d+:\d\d(?:\.\d+)?$"
_TIME_OF_DAY = r"^(?:(?:[01]?\d|2[0-3]):[\d:.]+|24:00(?::00)?)$"
_DURATION_WORDS = {"duration", "elapsed", "runtime", "length", "lap", "pace", "wait", "spent"}
_HOUR_WORDS = {"hour", "hours", "hrs"}
_PROBE = 60  # distinct texts


def parse(text: Arrow, style: str) -> Array:
    """Return each text in seconds; NaN where it is no duration."""
    is_iso = matches(text, _ISO)
    usable = matches(text, r"\d") & (is_iso | ~matches(text, "^-?[pt]"))
    fields = pc.extract_regex(pc.if_else(is_iso, pc.ascii_lower(text), text), _DURATION)

    def has(name: str) -> Array:
        return flags(pc.not_equal(pc.struct_field(fields, name), ""))

    def number(name: str) -> Array:
        return floats(pc.utf8_lpad(pc.struct_field(fields, name), 1, "0"))

    spelled = sum(number(f"part{at}") * size for at, size in enumerate(_UNITS.values()))
    clock = number("first") * 3600 + number("second") * 60 + number("third")
    short = {FULL: np.nan, MINUTES: clock / 60, HOURS: clock}[style]
    clock = np.where(matches(text, _SHORT), short, clock)
    # Python and pandas count back whole days, and then forward: -1 days +23:00:00.
    forward = has("part1") & has("first")
    seconds = np.where(has("sign"), np.where(forward, clock, -clock) - spelled, clock + spelled)
    return np.where(usable, seconds, np.where(matches(text, "^0$"), 0, np.nan))


def seconds_of(cells: RawColumn, style: str) -> Array:
    """Parse the distinct cells."""
    return parse(cells.text, style)


def seconds_in(unit: str) -> float:
    """Return the length of a unit of time, or 0 for any other unit. A lone m is the metre."""
    return float(np.nan_to_num(parse(texts([f"1 {unit}"]), FULL)[0])) if unit != "m" else 0.0


def find_style(scan: ColumnScan, unit: str) -> str:
    """Return how a column writes durations, or "" if it has none, only times of day, or only
    numbers in this unit."""

    def is_duration(cells: RawColumn) -> Array:
        return ~np.isnan(cells.view(seconds_of, MINUTES))

    def is_plain(cells: RawColumn) -> Array:
        return is_duration(cells) & ~matches(cells.text, f"{_TIME_OF_DAY}|^0$")

    def has(pattern: str) -> bool:
        return scan.any(lambda cells: matches(cells.text, pattern))

    head = scan.distinct(_PROBE)
    if not matches(head, r"^-?(?:PT?-?[\d.]+[A-Z]|[\d.]+ ?(?:[:wdhmsunµ]|[A-Za-z]{2}))").any():
        return ""
    if not (np.abs(parse(head, MINUTES)) > 0).any():
        return ""
    if unit and not has(r"\d[^\d.,]+\d"):
        return ""
    if has(r"\dm(?: |$)") and has(r"\d[dw]") and not has(r"\d ?[hs:]"):  # then 3m is months
        return ""
    words = words_in(scan.name)
    if not (words & _DURATION_WORDS or scan.any(is_plain)) or has(r"^[\d.,]*[1-9][\d.,]*$"):
        return ""  # a bare number could be in any unit
    if not has(_SHORT):
        return FULL
    return HOURS if words & _HOUR_WORDS else MINUTES
