"""What every kind of model is given to train with."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from time import monotonic
from typing import Any

import numpy as np

from gradwood.auto.data.baseline import Baseline
from gradwood.auto.data.encoder import Encoding
from gradwood.auto.data.folds import Validation
from gradwood.auto.data.losses import Loss
from gradwood.auto.model import evaluation as scores
from gradwood.auto.options.request import Request
from gradwood.auto.train.checkpoint import Checkpoints
from gradwood.loop import Callback, CallbackContext, Progress, TimeLimit
from gradwood.loop.runner import State
from gradwood.report import Score
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError

# A gain below this share of all that there is to gain is not worth more training.
_MIN_GAIN = 1e-4
_MIN_MEAN = 1e-30  # a likelihood takes the logarithm of a prediction


@dataclass(frozen=True)
class Refit:
    """
    everything  one fold that learns from all the rows
    at_random   after a split by time, what makes a random split of them
    """

    everything: Validation
    at_random: Callable[[], Validation] | None = None


@dataclass(frozen=True)
class Job:
    """
    parameters  the engine's, from the table's shape and the user's changes; metrics read them too
    metric      the score that stops training
    baseline    the best predictions that ignore the features
    deadline    on the clock of `time.monotonic`; or None, and then no choice reads a clock
    listeners   the user's callbacks
    is_first    whether this is rank 0, even while a stage is trained alone
    refit       after one split, the rows that the saved model learns from
    """

    validation: Validation
    encoding: Encoding
    request: Request
    parameters: Mapping[str, Any]
    metric: str
    baseline: Baseline
    deadline: float | None
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    listeners: Sequence[Callback] = ()
    is_first: bool = True
    loss: Loss = field(default_factory=Loss)
    refit: Refit | None = None

    @property
    def n_outputs(self) -> int:
        return len(self.baseline.usual)

    @property
    def judge(self) -> scores.Judge:
        return scores.Judge(self.parameters, self.baseline, self.encoding.offset)

    @cached_property
    def constant_score(self) -> Score:
        return self.defined(self.metric)

    def defined(self, metric: str) -> Score:
        """Return the constant guess's score, or refuse a metric that has none."""
        rows, guess = self.validation.held_out, np.array(self.baseline.guess(metric), np.float32)
        start = self.judge.score(metric, rows, np.tile(guess, (len(rows), 1)))
        if not np.isfinite(start.constant):
            raise GradwoodError(
                f"The metric {metric} is not defined on the held-out rows. Choose another --metric."
            )
        return start

    @cached_property
    def least_gain(self) -> float:
        perfect = 0.0
        if "nloglik" in self.metric and self.request.version > 1:  # which is far from 0 at its best
            labels = self.validation.held_out.labels[:, None]
            perfect = self.score(np.maximum(labels, _MIN_MEAN - self.encoding.offset)).model
        return _MIN_GAIN * abs(self.constant_score.constant - perfect)

    def at_random(self) -> "Job | None":
        """After a split by time, return the job on a random split, if the rows allow one."""
        assert self.refit is not None and self.refit.at_random is not None
        try:
            job = replace(self, validation=self.refit.at_random())
            job.defined(job.metric)
        except GradwoodError:
            return None
        return job

    def score(self, outputs: Array) -> Score:
        """Judge predictions for the held-out rows by the metric."""
        return self.judge.score(self.metric, self.validation.held_out, outputs)

    @property
    def scoring_share(self) -> float:
        """The share of the time left that is not kept for a refit, which takes up to as long."""
        return 1.0 if self.refit is None else 0.45

    @property
    def cut_short(self) -> str:
        cause = "A callback" if self.deadline is None else "The time limit"
        return f"{cause} ended training. The model is the best one so far."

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
        found = list(self.listeners) if stage in ("trees", "net") else []  # the scored ones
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
