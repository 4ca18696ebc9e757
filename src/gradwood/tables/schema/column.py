"""The base class of the column kinds. Each is a file in `kinds/` and an entry in its registry."""

import base64
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import msgspec

from gradwood.runtime.arrays import Array
from gradwood.tables.readers.base import TrainedColumn
from gradwood.tables.schema.drift import Drift, Shift
from gradwood.tables.store.column_scan import ColumnScan

VERSION = 3  # of the schema
EMPTY, CONSTANT = "it is empty", "it has the same value in every row"

Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]

_MIN_ROWS_EMPTY = 20  # in fewer, a column may be empty on purpose or by chance


def one_of(*choices: str) -> msgspec.Meta:
    """Return the annotation that limits a stored string to these."""
    return msgspec.Meta(pattern=rf"^({'|'.join(map(re.escape, choices))})\Z")


@dataclass(frozen=True)
class Feature:
    """One column of the matrix."""

    name: str
    column: str  # the user's column that it comes from
    categorical: bool = False
    categories: tuple[str, ...] = ()  # one for each code
    bucket: bool = False  # whether the last code stands for all rare and unseen categories
    date_part: str = ""  # one of `dates.PARTS`, if it comes from a date
    text_part: str = ""  # length, number, topicN or scoreN, if it comes from text

    @property
    def is_topic(self) -> bool:
        return self.text_part.startswith("topic")

    @property
    def is_score(self) -> bool:
        """Whether it is learnt from the labels, so that training needs it out of fold."""
        return self.text_part.startswith("score")


class FeatureAxis(NamedTuple):
    """How a chart shows a feature's values in the user's terms."""

    title: str = "value"
    levels: Sequence[str] = ()  # the names of 0, 1, 2 and so on
    offset: float = 0.0  # to add to each value


class UnusableColumn(Exception):
    """Raised by inference to have a column ignored, with the reason: "it is ..."."""


@dataclass
class InferenceContext:
    """One column whose kind is being inferred, and the notes on it.

    form  that of its `RawColumn`, or "codes" (007, 3.10), or "date digits" (20241225)
    """

    scan: ColumnScan
    form: str
    min_level_rows: int  # a column may store no cell's text that fewer rows have
    is_index: bool = False  # of a pandas frame
    is_category: bool = False  # by the user's word
    reads_text: bool = True
    is_time: bool = False  # by the user's word, so that it is no identifier
    notes: list[str] = field(default_factory=list)
    may_be_quantities: bool = False  # though it is read as codes

    def note(self, text: str) -> None:
        self.notes.append(f"Column {self.scan.name!r} {text}")


@dataclass(frozen=True)
class Column(TrainedColumn, ABC):
    """How one column becomes features. Its fields are its JSON record, checked by their types."""

    kind: ClassVar[str]  # its name in that record

    name: str
    _: KW_ONLY
    missing: int = 0  # rows with no value in training
    categories: tuple[str, ...] = ()  # a category's code is its position
    version: int = VERSION  # of the schema that it came in, whose rules it is read by

    @classmethod
    @abstractmethod
    def infer(cls, context: InferenceContext) -> "Column | None":
        """Return the column, or None to leave it to later kinds. It may raise `UnusableColumn`."""

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        return (Feature(self.name, self.name),)

    def prepare(self, scan: ColumnScan) -> None:
        """Scan what `encode` needs of all the rows, before a large table is encoded by pieces."""

    @abstractmethod
    def encode(self, piece: ColumnScan, out: Array, drift: Drift | None) -> None:
        """Fill `out`, which is (rows, features) float32, with finite values or NaN."""

    def value_encoder(self) -> Callable[[Any], float | None] | None:
        """Return a short cut for `encode` on one Python value, if the column has one feature.

        It gives None for any value that needs interpreting, or may deserve a warning.
        """
        return None

    @abstractmethod
    def describe(self) -> str:
        """Return how the column is read, in a phrase."""

    def axis(self, feature: Feature) -> FeatureAxis:
        return FeatureAxis(levels=feature.categories)

    @property
    def is_identity(self) -> bool:
        """Whether its one feature is the stored number, unchanged."""
        return False

    @property
    def drops_values(self) -> bool:
        """Whether some of training's values have no feature value of their own."""
        return not self.is_used

    def to_json(self) -> dict[str, Any]:
        """Return the kind, and the fields that differ from their defaults."""
        return {"name": self.name, "kind": self.kind} | {
            key.name: _as_json(value)
            for key in fields(self)
            if (value := getattr(self, key.name)) != key.default and key.name != "version"
        }

    @classmethod
    def from_json(cls, record: dict[str, Any], version: int = VERSION) -> Self:
        """Ignore keys that are unknown. Raise `msgspec.ValidationError` for an invalid value."""
        return msgspec.convert(record | {"version": version}, cls)

    def _description(self, *phrases: object) -> str:
        """Join the phrases that are not false, and the count of missing values."""
        missing = self.missing and f"{self.missing:,} missing"
        return "; ".join(str(phrase) for phrase in (*phrases, missing) if phrase)

    def _check_empty(self, drift: Drift, is_empty: bool) -> None:
        if not self.missing:
            message = (
                "is empty in all $total, and was never so in training. If it holds a "
                "spreadsheet's formulas, save their values."
            )
            drift.require(Shift(5, self.name, message, min_rows=_MIN_ROWS_EMPTY), is_empty)


def _as_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return [list(item) if isinstance(item, tuple) else item for item in value]
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value
