"""What a user may ask of the probability from which a row is called positive."""

import re
from contextlib import suppress
from typing import NamedTuple

from gradwood.runtime.errors import GradwoodError, Option

_FORMS = "a probability, f1, balanced, recall=0.8, precision=0.9 or cost=20:1"
#: The rule that suits each metric.
FOR_METRIC = {"f1": "f1", "balanced_accuracy": "balanced"}


class ThresholdRule(NamedTuple):
    """`value` is the probability, the recall or the precision; or a miss's cost in false alarms."""

    name: str
    value: float = 0.0


def parse_threshold(given: object) -> ThresholdRule:
    text = re.sub(r"\s", "", str(given).lower())
    name, _, value = text.rpartition("=")
    if text in FOR_METRIC.values():
        return ThresholdRule(text)
    with suppress(ValueError, ZeroDivisionError):
        if name == "cost":
            miss, false_alarm = map(float, value.split(":"))
            if min(miss, false_alarm) > 0 and 0 < miss / false_alarm < float("inf"):
                return ThresholdRule(name, miss / false_alarm)
        elif name in ("", "recall", "precision") and 0 <= float(value) <= 1:
            return ThresholdRule(name or "probability", float(value))
    raise GradwoodError(Option("threshold"), f" is {_FORMS}, not {given!r}.")


def require_two_classes(task: str) -> None:
    if task != "binary":
        raise GradwoodError(Option("threshold"), f" is for two classes, and the task is {task}.")
