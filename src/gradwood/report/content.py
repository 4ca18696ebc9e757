"""What a report is made from: text, numbers and arrays, with no model among them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gradwood.runtime.arrays import Array


class Score(NamedTuple):
    """One measure of the model, beside the same measure of a constant guess."""

    name: str
    model: float
    constant: float
    higher_is_better: bool

    @property
    def lead(self) -> float:
        """How much better the model is."""
        return (self.model - self.constant) * (1 if self.higher_is_better else -1)


class ColumnReading(NamedTuple):
    name: str
    kind: str
    detail: str


class Times(NamedTuple):
    """A column's name, and its values: seconds since 1970 if they `are_dates`."""

    name: str
    are_dates: bool
    values: Array


class Word(NamedTuple):
    """A positive pull raises the prediction, or favours the class `towards`."""

    word: str
    pull: float
    towards: str | None


class TrialLine(NamedTuple):
    settings: str
    score: float
    share: float  # of the model


class Predictions(NamedTuple):
    """Predictions for rows that the model did not learn from.

    truth      (n,) numbers, or positions in `classes`
    predicted  (n,) numbers, or (n, len(classes)) probabilities
    threshold  of two classes, the probability from which the second is predicted
    """

    truth: Array
    predicted: Array
    classes: Sequence[str] = ()
    task: str = "regression"
    times: Times | None = None
    threshold: float | None = None


class Lift(NamedTuple):
    """How a rare class is caught.

    share   its share of the rows
    tops    shares of the rows, likeliest first, each with its share of the class
    caught, false_alarms  at falling thresholds; and `in_use`, at the model's own
    """

    name: str
    share: float
    tops: Sequence[tuple[float, float]]
    caught: Array
    false_alarms: Array
    in_use: tuple[float, float]


class Segment(NamedTuple):
    value: str
    rows: int
    score: float | None


class Effect(NamedTuple):
    """How one column moved the prediction in a sample of rows.

    values         (n,) NaN where missing; positions in `levels` if there are any
    contributions  (n,) SHAP values
    towards        what a positive contribution favours, such as a class
    axis           what the values are
    """

    name: str
    values: Array
    contributions: Array
    towards: str
    levels: Sequence[str] = ()
    axis: str = "value"


@dataclass(frozen=True)
class Report:
    """Everything on the page. A part that is left empty is left out."""

    title: str
    subtitle: str
    verdict: Sequence[str] = ()
    scores: Sequence[Score] = ()
    warnings: Sequence[str] = ()
    predictions: Predictions | None = None
    lift: Lift | None = None
    #: For groups of rows: times, and the share that has had no event by each.
    survival: Mapping[str, tuple[Array, Array]] = field(default_factory=dict)
    segments: Mapping[str, Sequence[Segment]] = field(default_factory=dict)
    curve_metric: str = ""
    curves: Mapping[str, Sequence[float]] = field(default_factory=dict)
    rounds: int = 0
    curve_unit: str = "round"
    importance: Mapping[str, float] = field(default_factory=dict)
    importance_caption: str = ""
    effects: Sequence[Effect] = ()
    words: Mapping[str, Sequence[Word]] = field(default_factory=dict)
    trials: Sequence[TrialLine] = ()
    columns: Sequence[ColumnReading] = ()
    notes: Sequence[str] = ()
    command: str = ""
    job: str = ""  # an ID by which a rerun recognises the report as its own
    parameters: Mapping[str, str] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)
