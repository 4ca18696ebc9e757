"""The target as the members learn it: which class is positive, and the offset of a number."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gradwood.auto.data import exact_sums
from gradwood.auto.data.baseline import quantile
from gradwood.auto.data.dataset import Rows
from gradwood.auto.data.encoder import Event
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, Option, suggest
from gradwood.tables import Label, ShardedTable, infer_label
from gradwood.tables.schema.column import InferenceContext, UnusableColumn
from gradwood.tables.schema.kinds.numeric import NumericColumn
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.values.wording import listed

_FALSE_AND_TRUE = (
    *(("0", "1"), ("0.0", "1.0"), ("-1", "1"), ("-1.0", "1.0"), ("-1", "+1")),
    *(("false", "true"), ("f", "t"), ("no", "yes"), ("n", "y")),
    *(("negative", "positive"), ("neg", "pos")),
)
_CENSORED = ("censored", "alive", "living")
_SAMPLE_ROWS = 10_000
_MAX_SPREADS = 256  # from zero; further out, float32 sums of many trees lose precision


def positive_class(label: Label, rows: Rows, requested: Any) -> int:
    """Return the position of the positive class among the label's two."""
    if label.task != "binary":
        if requested is not None:
            cause = f" is for a target with two classes, and {label.name!r} makes the task"
            raise GradwoodError(Option("positive"), f"{cause} {label.task}. Leave it out.")
        return 1
    return choose_positive(label.classes, exact_sums.class_counts(rows, 2), requested)


def choose_positive(classes: Sequence[Any], counts: Array, requested: Any) -> int:
    """Return the class that was asked for, or else the true-like one, or else the rarer."""
    if requested is not None:
        return _find_class(classes, requested)
    first, second = map(_folded, classes)
    if (first, second) in _FALSE_AND_TRUE:
        return 1
    return 0 if (second, first) in _FALSE_AND_TRUE or counts[0] < counts[1] else 1


def _find_class(classes: Sequence[Any], requested: Any) -> int:
    """A flag gives text, so `1` is also the class 1.0, and `true` the class True."""
    for form in (str, _folded, _number):
        matches = [index for index, name in enumerate(classes) if form(name) == form(requested)]
        if len(matches) == 1:
            return matches[0]
    names = list(map(str, classes))
    advice = f"{suggest(str(requested), names)} The classes are {listed(names)}."
    raise GradwoodError(Option("positive", requested), " is not a class.", advice)


def _folded(value: Any) -> str:
    return str(value).strip().casefold()


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def offset_of(rows: Rows) -> float:
    """Return a round number near the labels if they lie far from zero, or else 0."""
    labels = rows.without_features().sample(_SAMPLE_ROWS).labels
    low, middle, high = (quantile(labels, level) for level in (0.1, 0.5, 0.9))
    spread = high - low or float(np.abs(labels - middle).mean())
    if abs(middle) <= _MAX_SPREADS * spread:
        return 0.0
    return round(middle, -math.floor(math.log10(spread))) if spread else middle


def read_event(table: ShardedTable, name: str, requested: Any) -> Event:
    """Find the class that means the event. A wrong guess would turn the model upside down."""
    label, _ = infer_label(table, name)
    if label.task != "binary":
        rule = " needs two values: one for the event, and one for a time that was cut short."
        raise GradwoodError(Option("event", name), rule)
    if requested is not None:
        return Event(label, _find_class(label.classes, requested))
    names = tuple(map(_folded, label.classes))
    for positive, pair in ((1, names), (0, names[::-1])):
        if pair in _FALSE_AND_TRUE or pair[0] in _CENSORED:
            return Event(label, positive)
    cause = f"Column {name!r} has {listed(label.classes)}. Say which is the event with "
    raise GradwoodError(cause, Option("positive"), ".")


def exposure_column(table: ShardedTable, name: str) -> NumericColumn:
    """Return how to read the exposure, as its numbers are written in this table."""
    scan = ColumnScan.flat(table, name)
    with suppress(UnusableColumn):
        if isinstance(
            column := NumericColumn.infer(InferenceContext(scan, scan.form, 3)), NumericColumn
        ):
            return replace(column, offset=0.0)
    return NumericColumn(name)


def are_counts(table: ShardedTable, labels: Array) -> bool:
    return not table.faults(lambda span: (labels[span] < 0) | (labels[span] % 1 != 0))
