"""Everything that a member's training is given: folds, settings, metric, deadline, callbacks."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from gradwood.auto.data.baseline import Baseline, baseline_of
from gradwood.auto.data.dataset import Rows
from gradwood.auto.data.encoder import Encoding
from gradwood.auto.model.members.base import Member
from gradwood.auto.model.scores.evaluation import Evaluator, display_name
from gradwood.auto.options.settings import TrainSettings
from gradwood.auto.options.tasks import QUANTITY_TASKS, choose_metrics
from gradwood.auto.prepare import losses
from gradwood.auto.prepare.folds import Validation, make_folds
from gradwood.auto.prepare.load import TrainingData
from gradwood.auto.prepare.text_scores import with_text_scores
from gradwood.auto.prepare.timeline import Timeline
from gradwood.auto.train.checkpoint import Checkpoints
from gradwood.auto.train.params import tree_parameters
from gradwood.boost.objectives.table import get_objective
from gradwood.boost.params.table import with_defaults
from gradwood.loop import Callback, CallbackContext, Progress, TimeLimit
from gradwood.report import Score
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.runtime.threads import thread_count
from gradwood.runtime.workers import current

# A gain below this share of all that there is to gain is not worth more training.
_MIN_GAIN = 1e-4
_MIN_MEAN = 1e-30  # a likelihood takes the logarithm of a prediction


class TrainedMember(NamedTuple):
    member: Member
    outputs: Array  # out of fold, for the held-out rows
    notes: list[str]


@dataclass(frozen=True)
class TrainingJob:
    validation: Validation
    encoding: Encoding
    settings: TrainSettings
    parameters: Mapping[str, Any]  # the engine's; metrics read them too
    metric: str  # the score that stops training
    baseline: Baseline
    loss: losses.MetricLoss
    checkpoints: Checkpoints
    #: After one split: a fold of all the rows, which the saved model learns from.
    refit: Validation | None = None
    #: With a refit after a split by time: what splits the same rows at random.
    split_at_random: Callable[[], Validation] | None = None
    timeline: Timeline | None = None
    #: By `time.monotonic`. If it is None, no choice reads a clock.
    deadline: float | None = None
    #: This holds even while each worker trains a stage alone.
    is_rank_zero: bool = field(default_factory=lambda: not current().rank)

    @property
    def n_outputs(self) -> int:
        return len(self.baseline.default)

    @property
    def threads(self) -> int:
        return thread_count(self.settings.threads)

    @property
    def has_quantities(self) -> bool:
        return self.encoding.label.task in QUANTITY_TASKS

    @cached_property
    def link(self) -> str | None:
        return get_objective(self.parameters["objective"], with_defaults(self.parameters)).link_name

    @property
    def has_log_link(self) -> bool:
        return self.link == "exp"

    @property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.parameters, self.baseline, self.encoding.offset)

    def score(self, outputs: Array) -> Score:
        """Score predictions for the held-out rows by the stopping metric."""
        return self.evaluator.score(self.metric, self.validation.held_out, outputs)

    @cached_property
    def constant_score(self) -> Score:
        return self.check_metric(self.metric)

    def check_metric(self, metric: str) -> Score:
        """Return the constant guess's score, or refuse a metric that has none."""
        rows, guess = self.validation.held_out, np.array(self.baseline.guess(metric), np.float32)
        score = self.evaluator.score(metric, rows, np.tile(guess, (len(rows), 1)))
        if not np.isfinite(score.constant):
            cause = " is not defined on the held-out rows. Choose another."
            raise GradwoodError(Option("metric", metric), cause)
        return score

    @cached_property
    def min_delta(self) -> float:
        return _MIN_GAIN * self.excess(self.constant_score.constant, self.validation.held_out)

    def excess(self, score: float, rows: Rows) -> float:
        """Return how far a score is from 0 or, for a likelihood, from the best there can be."""
        if rows.durations is not None:  # most of a survival likelihood can never be gained
            return abs(score) / 10
        if "nloglik" in self.metric and self.settings.version > 1:
            perfect = np.maximum(rows.labels[:, None], _MIN_MEAN - self.encoding.offset)
            score -= self.evaluator.score(self.metric, rows, perfect).model
        return abs(score)

    def on_random_split(self) -> "TrainingJob | None":
        """After a split by time, return the job on a random split, if the rows allow one."""
        assert self.split_at_random is not None
        try:
            job = replace(self, validation=self.split_at_random())
            job.check_metric(job.metric)
        except GradwoodError:
            return None
        return job

    @property
    def stopped_note(self) -> str:
        cause = "A callback" if self.deadline is None else "The time limit"
        return f"{cause} ended training. The model is the best one so far."

    def seconds_left(self) -> float | None:
        return None if self.deadline is None else max(0.0, self.deadline - monotonic())

    def out_of_time(self) -> bool:
        return self.seconds_left() == 0

    def share_of_time(self, share: float) -> "TrainingJob":
        """Return the same job, with a share of the time that is left."""
        left = self.seconds_left()
        return self if left is None else replace(self, deadline=monotonic() + share * left)

    def before_refit(self) -> "TrainingJob":
        """Return the job less the time for any refit, which takes up to as long again."""
        return self if self.refit is None else self.share_of_time(0.45)

    def time_limit(self) -> list[Callback]:
        return [] if self.deadline is None else [_Deadline(self.deadline)]

    def callbacks(
        self, stage: str, unit: str = "round", monitor: str = "val_loss"
    ) -> list[Callback]:
        """Return the user's callbacks if the stage is scored, a progress bar, and its saver."""
        callbacks = list(self.settings.callbacks) if stage in ("trees", "net") else []
        if sys.stderr is not None and sys.stderr.isatty():
            callbacks.append(_ScoreBar(f"held-out {display_name(self.metric)}", unit, monitor))
        running = [callback for callback in callbacks if self.is_rank_zero or callback.every_worker]
        return running + self.checkpoints.savers(stage)


def make_job(
    data: TrainingData, validation: Validation, settings: TrainSettings, checkpoints: Checkpoints
) -> TrainingJob:
    encoding, label, rows = data.encoding, data.encoding.label, validation.training
    stop = metric = choose_metrics(label.task, settings.metric)[0]
    for_metric = losses.parameters_for(settings, label.task, rows)
    parameters = tree_parameters(settings, encoding, rows, for_metric)
    baseline = baseline_of(label, rows, parameters, encoding.offset)
    loss = losses.MetricLoss.of(metric, baseline) if for_metric else losses.MetricLoss()
    if settings.objective_metric or label.task == "survival":
        stop = losses.stopping_metric(metric, label.task, parameters)
    if settings.mix and not validation.is_averaged:
        raise GradwoodError("mix is for random folds, and this run has none. Leave it out.")
    refit = at_random = None
    if settings.refit and not validation.is_averaged:
        fold = replace(validation.folds[0], training=replace(data.rows, times=None))
        refit = replace(validation, folds=[fold], training=fold.training, held_out=fold.held_out)
    if data.texts:
        encoding, validation, refit = with_text_scores(data, validation, refit, settings)
    if refit is not None and data.timeline is not None:
        untimed = replace(data, rows=refit.training, timeline=None, texts=())
        at_random = partial(make_folds, untimed, 1, settings.seed)
    job = TrainingJob(validation, encoding, settings, parameters, stop, baseline, loss, checkpoints)
    job.check_metric(metric)
    return replace(job, refit=refit, split_at_random=at_random, timeline=data.timeline)


class _Deadline(TimeLimit):
    """Reads the clock when training begins, since setting it up takes time too."""

    def __init__(self, deadline: float) -> None:
        super().__init__(0)
        self._deadline = deadline

    def on_train_begin(self, context: CallbackContext) -> None:
        self.seconds = max(0.0, self._deadline - monotonic())


class _ScoreBar(Progress):
    """Shows only the score that stops training, so that it fits a narrow terminal."""

    def __init__(self, name: str, unit: str, monitor: str) -> None:
        super().__init__(unit=unit)
        self._name, self._monitor = name, monitor

    def write(self, context: CallbackContext, steps: int, scores: dict[str, float]) -> None:
        shown = {self._name: scores[self._monitor]} if self._monitor in scores else {}
        super().write(context, steps, shown)
