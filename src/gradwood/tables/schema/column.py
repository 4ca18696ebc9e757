"""What one column means: the record that is saved with a model."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from gradwood.tables.convert.durations import STYLES
from gradwood.tables.values.arrow import Arrow, texts
from gradwood.tables.values.dates import PARTS, format_moment
from gradwood.tables.values.options import DATE_ORDERS, DECIMAL_MARKS
from gradwood.tables.values.wording import counted, listed

VERSION = 2  # of the schema

EMPTY, CONSTANT = "is empty", "has the same value in every row"
KINDS = ("numeric", "categorical", "datetime", "ignored")
ORDER_WORDS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


@dataclass(frozen=True)
class Feature:
    """One column of the matrix."""

    name: str
    column: str  # the user's column that it comes from
    categorical: bool = False
    categories: tuple[str, ...] = ()  # one for each code
    bucket: bool = False  # whether the last code stands for all rare and unseen categories


@dataclass(frozen=True)
class Column:
    name: str
    kind: str
    reason: str = ""  # why it is ignored
    missing: int = 0  # rows with no value in training
    categories: tuple[str, ...] = ()  # a category's code is its position
    ranks: tuple[int, ...] = ()  # of ordered categories, which are one numeric feature
    bucket: bool = False  # whether any other category takes the next code, or else is missing
    rare: int = 0  # rows in training whose categories were too rare to keep
    unseen_share: float = 0.0  # of new rows like training's, that would have no known category
    low: float | None = None  # the range in training; for dates, in seconds since 1970
    high: float | None = None
    offset: float = 0.0  # subtracted before rounding to float32
    decimal: str | None = None  # the decimal mark, if the text showed how to read 1,234
    percent: bool = False  # whether the text had percent signs
    unit: str = ""  # that the numbers carried, such as kg
    currency: str = ""  # its sign, if there was only one
    bounds: bool = False  # whether <0.5 and 90+ count as 0.5 and 90
    duration: str = ""  # how the text of a length of time is read, in seconds
    half: bool = False  # whether they were float16, which any later ones are rounded to
    missing_values: tuple[float, ...] = ()  # such as -999
    date_order: str | None = None
    zone: str = ""  # whose clock times with a zone are moved to, if it has a name
    day_counts: bool = False  # whether a number is a spreadsheet's count of days
    parts: tuple[str, ...] = ()  # the features of a date
    missing_words: tuple[str, ...] = ()  # stood among numbers or dates, and count as missing
    stray_words: bool = False  # whether others did, too rare to keep, so that any word is missing
    version: int = VERSION  # of the schema that it came in, whose rules it is read by

    @classmethod
    def ignored(cls, name: str, reason: str) -> "Column":
        return cls(name, "ignored", f"it {reason}")

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        if self.kind == "datetime":
            return tuple(Feature(f"{self.name}.{part}", self.name) for part in self.parts)
        if self.kind == "ignored":
            return ()
        if self.kind == "numeric" or self.ranks:
            return (Feature(self.name, self.name),)
        placeholder = "(rare)"
        while placeholder in self.categories:
            placeholder = f"({placeholder})"
        categories = (*self.categories, placeholder) if self.bucket else self.categories
        return (Feature(self.name, self.name, True, categories, self.bucket),)

    @cached_property
    def known(self) -> Arrow:
        """The categories, for Arrow to look up."""
        return texts(self.categories)

    def describe(self) -> str:
        """Return how the column is read, in a phrase."""
        if self.kind == "ignored":
            return f"left out: {self.reason}"
        if self.kind == "categorical":
            noun = "category" if len(self.categories) == 1 else "categories"
            noun += " in order" if self.ranks else ""
            phrases = [f"{len(self.categories):,} {noun}: {listed(self.categories, 4)}"]
            if self.rare:
                fate = "in one bucket" if self.bucket else "counted as missing"
                phrases.append(f"{counted(self.rare, 'row')} with rare ones, {fate}")
        elif self.parts == ("hour",):
            phrases = [f"times of day from {self.range_text()}"]
        else:
            noun = "numbers" if self.kind == "numeric" else "dates"
            phrases = [noun if self.low is None else f"{noun} from {self.range_text()}"]
        if self.unit or self.currency or self.duration:
            phrases.append(f"in {self.unit or self.currency or 'seconds'}")
        if self.zone:
            phrases.append(f"in {self.zone} time")
        if self.decimal == ",":
            phrases.append("with decimal commas")
        if self.percent:
            phrases.append("with 50% as 0.5")
        if self.date_order:
            phrases.append(ORDER_WORDS[self.date_order])
        if self.parts:
            phrases.append(f"used as {', '.join(self.parts).replace('_', ' ')}")
        if self.missing_values:
            phrases.append(f"with {listed(self.missing_values, show='{:.15g}'.format)} as missing")
        if self.missing:
            phrases.append(f"{self.missing:,} missing")
        return "; ".join(phrases)

    def range_text(self) -> str:
        return " to ".join(self._shown(end) for end in (self.low, self.high) if end is not None)

    def _shown(self, value: float) -> str:
        if self.parts == ("hour",):
            return time.strftime("%H:%M:%S", time.gmtime(value))
        if self.kind == "datetime":
            return format_moment(value)
        return f"{value:.{15 if self.offset or abs(value) >= 1e6 else 6}g}"

    def to_json(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults."""
        pairs = ((field, getattr(self, field.name)) for field in fields(self))
        return {
            field.name: list(value) if isinstance(value, tuple) else value
            for field, value in pairs
            if value != field.default and field.name in _CHECKS
        }

    @classmethod
    def from_json(cls, record: dict[str, Any], version: int = VERSION) -> "Column":
        """Raise ValueError or TypeError if a key that is known has a value that is not valid."""
        known: dict[str, Any] = {}
        for key, value in record.items():
            if key in _CHECKS:
                if not _CHECKS[key](value):
                    raise ValueError(f"a column's {key!r} is not valid")
                known[key] = tuple(value) if isinstance(value, list) else value
        column = cls(**known, version=version)
        if len(column.ranks) not in (0, len(column.categories)):
            raise ValueError("a column's 'ranks' do not fit its categories")
        return column


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_text, value))


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_number, value))


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool)


_CHECKS: dict[str, Callable[[Any], bool]] = {
    "name": _is_text,
    "kind": KINDS.__contains__,
    "reason": _is_text,
    "missing": _is_number,
    "categories": _is_texts,
    "ranks": _is_numbers,
    "bucket": _is_flag,
    "rare": _is_number,
    "unseen_share": lambda value: _is_number(value) and 0 <= value <= 1,
    "low": _is_number,
    "high": _is_number,
    "offset": _is_number,
    "decimal": DECIMAL_MARKS.__contains__,
    "percent": _is_number,
    "unit": _is_text,
    "currency": _is_text,
    "bounds": _is_flag,
    "duration": STYLES.__contains__,
    "half": _is_flag,
    "missing_values": _is_numbers,
    "zone": _is_text,
    "day_counts": _is_flag,
    "date_order": DATE_ORDERS.__contains__,
    "parts": lambda value: _is_texts(value) and set(value) <= set(PARTS),
    "missing_words": _is_texts,
    "stray_words": _is_flag,
}
