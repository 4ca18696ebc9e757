"""Numbers as people write them: either decimal mark, thousands, currency and percent signs."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gradwood.runtime.arrays import Array
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow, RawColumn, flags, floats, is_ascii, matches, texts

#: Missing among numbers and dates, though a category among words. In lower case.
MISSING_AMONG_NUMBERS = (
    *("-", "--", "---", "–", "—", ".", "..", "none", "nil", "n/a", "na", "n.a", "nan", "-nan"),
    *("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "#na"),
)

#: What statistics offices and spreadsheets print in place of a number, such as ... or ***.
MISSING_MARK = r"^[-–—.…*:_?#/ ]+$"

CURRENCY = (
    r"(?:[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|BRL|MXN|"
    r"ZAR|kr\.?|zł|Kč|Rs\.?|元|円)"
)
_GROUPED = r"[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+|(?:'\d{3})+)|[1-9]\d?(?:,\d\d)+,\d{3}"
_NUMBER = rf"^[+-]?(?:(?:(?:\d+|{_GROUPED})(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?|(?i:inf(?:inity)?))$"
PROBE = 500  # distinct texts

#: An integer with a leading zero is a code, not a quantity.
CODE = r"^0\d+$"


class Readings(NamedTuple):
    """Each text's value with a decimal point and with a decimal comma; NaN where it has none."""

    point: Array
    comma: Array

    def is_number(self) -> Array:
        return ~(np.isnan(self.point) & np.isnan(self.comma))

    def is_ambiguous(self) -> Array:
        return ~np.isnan(self.point) & ~np.isnan(self.comma) & (self.point != self.comma)

    def marks(self) -> set[str]:
        """Return the decimal marks that some text can only be read with."""
        point, comma = ~np.isnan(self.point), ~np.isnan(self.comma)
        is_shown = {".": (point & ~comma).any(), ",": (comma & ~point).any()}
        return {mark for mark, shown in is_shown.items() if shown}

    def values(self, mark: str) -> Array:
        """Return the numbers, reading the ambiguous ones with this decimal mark."""
        first, second = (self.point, self.comma) if mark == "." else (self.comma, self.point)
        return np.where(np.isnan(first), second, first)


def readings_of(cells: RawColumn) -> Readings:
    """Parse the distinct cells with each decimal mark."""
    return read_both_ways(cells.text)


def read_with(cells: RawColumn, mark: str) -> Array:
    """Parse the distinct cells with one decimal mark."""
    return parse(cells.text, mark)


def no_values(cells: RawColumn) -> Array:
    """Return which distinct cells are missing, in a column that holds numbers or dates."""
    return flags(pc.is_in(pc.ascii_lower(cells.text), texts([*MISSING_AMONG_NUMBERS, None])))


def read_both_ways(text: Arrow) -> Readings:
    """Read text with each decimal mark; only one if the first cells decide it."""
    head = text[:PROBE]
    readings = Readings(parse(head, "."), parse(head, ","))
    if len(text) <= PROBE:
        return readings
    marks = readings.marks()
    if len(marks) != 1:
        return Readings(parse(text, "."), parse(text, ","))
    values = parse(text, *marks)
    rest = np.isnan(values)
    other = np.full(len(text), np.nan)
    other[rest] = parse(text.filter(rest), "," if "." in marks else ".")
    return Readings(values, other) if "." in marks else Readings(other, values)


def parse(text: Arrow, mark: str) -> Array:
    """Return trimmed text as float64, given its decimal mark; NaN where it is not a number."""
    if not is_ascii(text):
        wide = pc.match_substring_regex(text, "[！-～]")  # not all text: it would make 10² 102
        text = pc.if_else(wide, pc.utf8_normalize(text, "NFKC"), text)
    if mark == ",":
        for old, new in ((".", "\0"), (",", "."), ("\0", ",")):
            text = pc.replace_substring(text, old, new)
    try:
        text[:PROBE].cast(pa.float64())
        return floats(text)
    except pa.ArrowInvalid:
        pass
    percent = flags(pc.match_substring(text, "%"))
    for pattern, replacement in (
        (r"[\p{Zs}]", " "),
        (r"[−–]", "-"),
        ("’", "'"),
        (rf"^{CURRENCY} *- *$|^- *{CURRENCY}$", "0"),  # accountants' zero
        (rf"^([(+-]?) ?(?:{CURRENCY}|%) ?| ?(?:{CURRENCY}|%)(\)?)$", r"\1\2"),
        (r"^\((.*)\)$|^(.*\d)-$", r"-\1\2"),  # accountants' negatives
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    text = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None)
    values = floats(pc.replace_substring_regex(text, "[, ']", ""))
    return np.where(percent, values / 100, values)


def has_percent_signs(cells: RawColumn) -> bool:
    return cells.form == "text" and cells.integers is None and bool(percent_signs(cells).any())


def percent_signs(cells: RawColumn) -> Array:
    """Return which distinct cells have a percent sign."""
    return flags(pc.match_substring(cells.text, "%"))


def are_versions(text: Arrow) -> bool:
    """Tell whether texts are labels such as 3.9 and 3.10, which no program writes as numbers."""
    short, padded = (matches(text, pattern).any() for pattern in (r"\.\d$", r"\.\d0$"))
    return bool(short and padded and matches(text, r"^\d+\.(?:[12]?\d|30)$").all())


def has_point_currency(cells: RawColumn) -> bool:
    """Tell whether commas follow a sign, such as $, that implies thousands separators."""
    pattern = r"^[-(]?(?:US|CA?|AU?|NZ|HK)?[$£¥₹] ?-?\d+,\d{3}\)?$"
    return bool(matches(cells.text, pattern).any())


def has_commas(cells: RawColumn) -> bool:
    return bool(flags(pc.match_substring(cells.text, ",")).any())


def decimal_marks(columns: Iterable[RawColumn]) -> set[str]:
    """Return the decimal marks that the columns of numbers among these show unambiguously."""
    marks: set[str] = set()
    for cells in columns:
        if cells.form == "text" and cells.integers is None:
            text = cells.text.drop_null()
            readings = read_both_ways(text)
            if readings.is_number().sum() > 0.8 * len(text) and not matches(text, CODE).any():
                marks |= readings.marks()
    return marks
