"""Carries settings over from quick trials on a sample to the real run: its depth and its rate."""

import math
from collections.abc import Sequence

import numpy as np

from gradwood.auto.train.job import TrainingJob
from gradwood.auto.train.tuning.space import DEEPEST, SHALLOWEST, SHAPE_PARAMETERS
from gradwood.auto.train.tuning.trials import Trial

SHARED_RATE = 0.25  # of one tree for all classes
_ROWS_PER_DEPTH = 4  # so many times the rows support one more level
_LARGE_TABLE_DEPTH = 6  # even where a sample favours the shallowest
_MAX_SHARED_DEPTH = 10  # each node holds a value for every class

_TARGET_ROUNDS = 160
_MIN_RATE, _MAX_RATE, _MAX_HURRIED_RATE = 0.05, 0.15, 0.3
_HIGH_EFFORT_SLOWING, _MIN_SLOW_RATE = 2.5, 0.005
_LARGE_ROWS, _CLEAN = 500_000, 0.25  # the latter is a share of the constant guess's loss


def rate_factor(job: TrainingJob) -> float:
    """Softmax's hessians are doubled, which halves its steps."""
    return 2.0 if job.encoding.label.task == "multiclass" else 1.0


def must_hurry(job: TrainingJob, best: Trial, has_recurring: bool) -> bool:
    """A large, clean table with detail for each ID takes far more rounds than a sample shows.

    Deep trees and a high rate then cost far less than the encodings gain. On a smooth table they
    would cost nearly a tenth of the loss.
    """
    is_large = job.validation.training.total >= _LARGE_ROWS
    return has_recurring and is_large and 0 <= best.loss < _CLEAN * job.constant_score.constant


def depth_for_all_rows(job: TrainingJob, trial: Trial, scale: float, hurries: bool) -> int:
    """A sample favours shallower trees than `scale` times as many rows would."""
    depth = trial.config.parameters["max_depth"]
    if job.settings.parameters.keys() & SHAPE_PARAMETERS:
        return depth
    more = int(math.log(max(1, scale), _ROWS_PER_DEPTH))
    if trial.shares_trees:
        return min(depth + more, _MAX_SHARED_DEPTH)
    if hurries:
        return DEEPEST + more
    return max(depth + more, min(SHALLOWEST + 2 * more, _LARGE_TABLE_DEPTH) * (more > 0))


def learning_rates(
    job: TrainingJob, trials: Sequence[Trial], scale: float, hurries: bool
) -> list[float]:
    """Return the rates at which folds, `scale` times the sample, take about equal rounds."""
    distances = [t.config.parameters["eta"] * t.rounds * math.sqrt(scale) for t in trials]
    distance = math.prod(each ** (1 / len(trials)) for each in distances)
    n_folds, factor = len(job.validation.folds), rate_factor(job)
    rounds = min(_TARGET_ROUNDS / math.sqrt(job.n_outputs), 0.7 * job.settings.rounds)
    highest = _MAX_RATE * factor
    if trials[0].shares_trees:
        highest = SHARED_RATE
    elif hurries:
        highest = _MAX_HURRIED_RATE
    rate = float(np.clip(distance / rounds, _MIN_RATE, highest))
    if scale > 1 and n_folds == 1:
        rate = max(rate, job.parameters["eta"])
    left = job.seconds_left()
    if job.settings.effort == "high":  # with a time limit, as slowly as that allows
        slow = rate / _HIGH_EFFORT_SLOWING if left is None else _MIN_SLOW_RATE
        rate = min(rate, max(slow, distance / (0.5 * job.settings.rounds)))
    if left is not None:
        seconds = np.mean([trial.round_seconds for trial in trials]) * scale * n_folds
        affordable = left / seconds / (2 if job.settings.effort == "high" else 1)
        rate = max(rate, min(distance / max(affordable, 1), _MAX_HURRIED_RATE * factor))
    # A trial's best round is noisy, so each rate goes only part of the way to matching it.
    return [float(f"{rate * np.clip((each / distance) ** 0.7, 0.5, 2):.2g}") for each in distances]
