"""Monitoring one score from epoch to epoch."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any

from gradwood.loop.callback import CallbackContext
from gradwood.loop.trainable import LOSSES
from gradwood.runtime.errors import GradwoodError, suggest


class Watch:
    """Tracks the best value of a score. NaN is never the best, and never blocks a later value."""

    def __init__(self, monitor: str | None, maximize: bool | None, min_delta: float = 0.0) -> None:
        self.best: float | None = None
        self._monitor = monitor
        self._maximize = maximize
        self._min_delta = min_delta

    def check(self, context: CallbackContext) -> None:
        """Refuse a score of unknown direction before any training is spent on it."""
        if self._monitor is not None and self._maximize is None:
            maximizes(self._monitor, context)

    def improved(self, context: CallbackContext) -> bool:
        """Take in an epoch's value, and say whether it is the new best."""
        name, value = monitored_score(self._monitor, context)
        if self._maximize is None:
            self._maximize = maximizes(name, context)
        if self.best is None:
            better = not math.isnan(value)
        elif self._maximize:
            better = value > self.best + self._min_delta
        else:
            better = value < self.best - self._min_delta
        if better:
            self.best = value
        return better


def maximizes(name: str, context: CallbackContext) -> bool:
    """Say whether higher is better for a score. A guess could keep the worst model."""
    if context._run is not None:
        known = context.run.model.maximizes(name)
    else:
        known = False if name in LOSSES else None
    if known is None:
        raise GradwoodError(
            f"A callback watches {name!r}, and it is not known whether higher or lower is better. "
            "Pass maximize=True or maximize=False to add_metric, EarlyStopping or Checkpoint, or "
            "give the metric a higher_is_better attribute."
        )
    return known


def declared_direction(metric: Any) -> bool | None:
    """Return a metric's `higher_is_better`, be that a value or a method, or None if it has none."""
    while metric is not None:
        declared = getattr(metric, "higher_is_better", None)
        if (declared := declared() if callable(declared) else declared) is not None:
            return bool(declared)
        metric = metric.func if isinstance(metric, partial) else getattr(metric, "__self__", None)
    return None


def monitored_score(monitor: str | None, context: CallbackContext) -> tuple[str, float]:
    """Return a score's name and value: by default the validation loss, or else the training's."""
    name = monitor or ("loss" if context.val_loss is None else "val_loss")
    value = getattr(context, name) if name in LOSSES else context.scores().get(name)
    if value is None:
        raise not_measured(name, context.scores())
    return name, value


def not_measured(name: str, known: Collection[str]) -> GradwoodError:
    nearest = "" if name == "val_loss" else suggest(name, known)  # not a typo for "loss"
    return GradwoodError(
        f"A callback watches {name!r}, but this run measures {', '.join(known) or 'nothing'}."
        f"{nearest} Give it validation data, or set monitor to one of those. For a score that is "
        "named only as the run goes, such as a part of the loss, pass maximize too."
    )
