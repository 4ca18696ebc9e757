"""What every kind of model is given to train with."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from time import monotonic
from typing import Any

import numpy as np

from gradwood.auto import scores
from gradwood.auto.checkpoints import Checkpoints
from gradwood.auto.reading import Encoding
from gradwood.auto.settings import Request
from gradwood.auto.validation import Validation
from gradwood.loop import Callback, CallbackContext, Progress, TimeLimit
from gradwood.loop.runner import State
from gradwood.report import Score
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError

# A gain below this share of the constant guess's score is not worth more training.
_LEAST_GAIN = 1e-4


@dataclass(frozen=True)
class Job:
    """
    parameters  the engine's, from the table's shape and the user's changes; metrics read them too
    metric      the score that stops training
    constant    the best prediction that ignores the features
    deadline    on the clock of `time.monotonic`; or None, and then no choice reads a clock
    listeners   the user's callbacks
    is_first    whether this is rank 0, even while a stage is trained alone
    """

    validation: Validation
    encoding: Encoding
    request: Request
    parameters: Mapping[str, Any]
    metric: str
    constant: list[float]
    deadline: float | None
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    listeners: Sequence[Callback] = ()
    is_first: bool = True

    @cached_property
    def constant_score(self) -> Score:
        rows = self.validation.held_out
        start = self.score(np.tile(np.array(self.constant, np.float32), (len(rows), 1)))
        if not np.isfinite(start.constant):
            raise GradwoodError(
                f"The metric {self.metric} is not defined on the held-out rows. Choose another "
                "--metric."
            )
        return start

    @property
    def least_gain(self) -> float:
        return _LEAST_GAIN * abs(self.constant_score.constant)

    def score(self, outputs: Array) -> Score:
        """Judge predictions for the held-out rows by the metric."""
        rows = self.validation.held_out
        return scores.score([self.metric], self.parameters, rows, outputs, self.constant)[0]

    def seconds_left(self) -> float | None:
        return None if self.deadline is None else max(0.0, self.deadline - monotonic())

    def out_of_time(self) -> bool:
        return self.seconds_left() == 0

    def share_of_time(self, share: float) -> "Job":
        """Return the same job, with a share of the time that is left."""
        left = self.seconds_left()
        return self if left is None else replace(self, deadline=monotonic() + share * left)

    def time_limit(self) -> list[Callback]:
        """Return what stops a run that starts now at the deadline."""
        left = self.seconds_left()
        return [] if left is None else [TimeLimit(left)]

    def callbacks(
        self, stage: str, unit: str = "round", monitor: str = "val_loss"
    ) -> list[Callback]:
        """Return the user's callbacks, a bar on a terminal, and what checkpoints the stage."""
        found = list(self.listeners)
        if sys.stderr is not None and sys.stderr.isatty():
            found.append(_Bar(f"held-out {scores.plain_name(self.metric)}", unit, monitor))
        found = [each for each in found if self.is_first or each.every_worker]
        return found + self.checkpoints.savers(stage)

    def resume(self, stage: str) -> State | None:
        """Return what the stage's loop resumes from, if anything."""
        return self.checkpoints.state(stage)


class _Bar(Progress):
    """Shows only the score that stops training, so that it fits a narrow terminal."""

    def __init__(self, name: str, unit: str, monitor: str) -> None:
        super().__init__(unit=unit)
        self._name = name
        self._monitor = monitor

    def write(self, context: CallbackContext, steps: int, scores: dict[str, float]) -> None:
        shown = {self._name: scores[self._monitor]} if self._monitor in scores else {}
        super().write(context, steps, shown)
