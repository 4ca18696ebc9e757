"""Finds the numbers, and pairs of features, whose exact values say something about the label.

An ID or a price recurs like a category. Trees can only cut its range into bins, so they take
hundreds of rounds to learn what a target mean for each value gives them at once.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from gradwood.auto.data.dataset import Rows
from gradwood.auto.model.derived.target_encoding import ValueEncoding
from gradwood.auto.train.features.target_encoding import (
    FEW_LEVELS,
    MAX_MEANS,
    PRIOR_ROWS,
    Encoded,
    affordable_encodings,
    factorize,
)
from gradwood.auto.train.job import TrainingJob
from gradwood.boost.data.dmatrix import BorrowedMatrix
from gradwood.boost.learner import Learner, model_of
from gradwood.matrix.forms import to_dense
from gradwood.runtime.arrays import Array
from gradwood.runtime.threads import run_over_range
from gradwood.runtime.workers import alone

_MIN_ROWS = 100_000  # with fewer, trees have rounds to spare and values seldom recur
_MIN_HELD_OUT = 1000
_MAX_ROWS, _MAX_HELD_OUT, _MAX_CELLS = 160_000, 30_000, 8_000_000  # of the sample
_SCREEN_SHARE, _SCREEN_ROUNDS = 8, 50  # the first model learns from one row in so many
_SCREEN = {"eta": 0.3, "max_bin": 64, "lambda": 5, "split_projections": 1}
_MAX_SINGLES, _MAX_FEATURES, _MAX_CHOSEN = 40, 10, 4
_MIN_GAIN = 0.02  # the share of the squared error that an encoding must save
_MIN_FREEDOM = 0.01  # the share of the labels' variance that a value must leave


def find_recurring(job: TrainingJob, taken: Sequence[Encoded]) -> list[Encoded]:
    """Return the encodings that best explain what a quick model, and those `taken`, leave over."""
    fold, settings = job.validation.folds[0], job.settings
    limit = min(_MAX_CHOSEN, affordable_encodings(job))
    if not (settings.target_means and settings.version > 1) or settings.value_means is False:
        return []
    if fold.training.total < _MIN_ROWS or len(fold.held_out) < _MIN_HELD_OUT or not limit:
        return []
    size = min(_MAX_ROWS, _MAX_CELLS // fold.training.x.shape[1])
    if size < _MAX_HELD_OUT or not isinstance(fold.held_out.x, np.ndarray):
        return []
    sample, held_out = fold.training.sample(size), fold.held_out.sample(_MAX_HELD_OUT)
    with alone():
        return _search(job, sample, held_out, taken, limit)


def _search(
    job: TrainingJob, sample: Rows, held_out: Rows, taken: Sequence[Encoded], limit: int
) -> list[Encoded]:
    features, signs = job.encoding.schema.features, job.parameters.get("monotone_constraints", ())
    # New rows have new dates, whatever a random split shows.
    free = [j for j, each in enumerate(features) if not (each.date_part or each.text_part)]
    free = [j for j in free if not any(signs[j : j + 1])]
    recurring = [j for j in free if _recurs(to_dense(sample.x)[:, j], sample.labels)]
    if all(features[j].categorical for j in recurring):
        return []
    x = np.concatenate([to_dense(held_out.x), to_dense(sample.x)], dtype=np.float32)
    weights = np.concatenate([_weights(held_out), _weights(sample)])
    is_fitted = np.arange(len(x)) % _SCREEN_SHARE == 0
    is_fitted[: len(held_out)] = False
    if not weights[is_fitted].any():
        return []
    outcomes = _outcomes(job, np.concatenate([held_out.labels, sample.labels]))
    errors, gains = _residuals(job, x, outcomes, weights, is_fitted)
    screen = _Screen(x, errors, weights * ~is_fitted, len(held_out), job.settings.min_level_rows)
    for each in taken:
        screen.subtract(each)
    recurring.sort(key=lambda j: -gains.get(j, 0))
    # Trees make little of an ID, so one that helps alone goes ahead of those that they split on.
    singles = [(j,) for j in recurring if not features[j].categorical][:_MAX_SINGLES]
    savings = screen.savings(singles, job.threads)
    recurring.sort(key=lambda j: savings.get((j,), 0) < _MIN_GAIN)
    top = sorted(recurring[:_MAX_FEATURES])
    candidates: list[Encoded] = [*combinations(top, 1), *combinations(top, 2)]
    candidates = [each for each in candidates if not all(features[j].categorical for j in each)]
    chosen: list[Encoded] = []
    while candidates and len(chosen) < limit:
        savings = screen.savings(candidates, job.threads)
        # An encoding saves less once others are chosen, so one that fails now is not tried again.
        candidates = [each for each in candidates if savings[each] >= _MIN_GAIN]
        candidates.sort(key=savings.__getitem__)
        if candidates:
            chosen.append(candidates.pop())
            screen.subtract(chosen[-1])
    return chosen


def _recurs(column: Array, labels: Array) -> bool:
    """Return whether there are many values, and most rows share theirs with several others.

    A value that fixes the label stands for an entity, whose means would only recall the answer.
    """
    counts = np.unique(column, return_counts=True)[1]
    if len(counts) <= FEW_LEVELS or 2 * counts[counts > 2].sum() <= len(column):
        return False
    _, levels = factorize(ValueEncoding.keys_of([column]))
    counts = np.bincount(levels)
    within = np.square(labels - (np.bincount(levels, labels) / counts)[levels]).mean()
    return bool(within > _MIN_FREEDOM * labels.var())


def describe_recurring(job: TrainingJob, chosen: Sequence[Encoded]) -> list[str]:
    """Return a note on what the score then holds for."""
    features = job.encoding.schema.features
    names = [" with ".join(repr(features[j].name) for j in each) for each in chosen]
    return [
        f"The exact values of {', and of '.join(names)} recur, and have target means. Expect a "
        "worse score for values that training has not seen. To score on those, give --split-by."
    ] * bool(chosen)


def _weights(rows: Rows) -> Array:
    return np.ones(len(rows)) if rows.weights is None else rows.weights


def _outcomes(job: TrainingJob, labels: Array) -> Array:
    """Return (n, width) numbers to average: the labels, or a flag for each common class."""
    if len(job.encoding.label.classes) <= 2:
        return ((labels - labels.mean()) / (labels.std() or 1))[:, None]
    commonest = np.argsort(-np.bincount(labels.astype(np.intp)), kind="stable")[:MAX_MEANS]
    return labels[:, None] == commonest


def _residuals(
    job: TrainingJob, x: Array, outcomes: Array, weights: Array, is_fitted: Array
) -> tuple[Array, dict[int, float]]:
    """Return (width, n) errors of a quick model of some rows, and the gain of each feature."""
    types = ["c" if feature.categorical else "q" for feature in job.encoding.schema.features]
    options: dict[str, Any] = {"feature_types": types, "nthread": job.threads}
    fitted = weights[is_fitted] / weights[is_fitted].mean()
    data = BorrowedMatrix(x[is_fitted], outcomes[is_fitted], weight=fitted, **options)
    learner = Learner({**_SCREEN, "nthread": job.threads})
    for number in range(_SCREEN_ROUNDS):
        learner.update_one_iter(number, data)
    predictions = learner.predict(BorrowedMatrix(x, **options), strict_shape=True)
    errors = np.ascontiguousarray((outcomes - predictions).T, np.float64)
    return errors, model_of(learner).feature_scores("total_gain", None)


class _Screen:
    """Errors of the held-out rows and then of training rows, less the means that are chosen."""

    def __init__(
        self, x: Array, errors: Array, weights: Array, n_held_out: int, min_rows: int
    ) -> None:
        self._x, self._errors, self._weights, self._min_rows = x, errors, weights, min_rows
        self._sides = slice(n_held_out), slice(n_held_out, None)
        self._learnt = np.where(np.arange(len(x)) < n_held_out, 0, weights)

    def subtract(self, features: Encoded) -> None:
        self._errors = self._left_by(features)

    def savings(self, candidates: Sequence[Encoded], threads: int) -> dict[Encoded, float]:
        """Return the share of the held-out rows' squared error that each candidate saves."""
        before = self._losses(self._errors)

        def saving(features: Encoded) -> float:
            held_out, training = 1 - self._losses(self._left_by(features)) / before
            # Trees would trust it too far if it says much less of new rows, such as later dates.
            return float(held_out) if 2 * held_out > training else 0.0

        def of_span(start: int, stop: int) -> dict[Encoded, float]:
            return {features: saving(features) for features in candidates[start:stop]}

        spans = run_over_range(of_span, len(candidates), threads, 1)
        return {features: saved for span in spans for features, saved in span.items()}

    def _left_by(self, features: Encoded) -> Array:
        """Return each row's errors less their mean in the other training rows of its level."""
        keys = ValueEncoding.keys_of([self._x[:, j] for j in features])
        _, levels = factorize(keys)

        def others(amounts: Array) -> Array:
            return np.bincount(levels, amounts)[levels] - amounts

        is_known = others(np.sign(self._learnt)) >= self._min_rows
        scale = is_known / (others(self._learnt) + PRIOR_ROWS)
        return np.array([each - others(each * self._learnt) * scale for each in self._errors])

    def _losses(self, errors: Array) -> Array:
        squares = np.square(errors).sum(axis=0) * self._weights
        return np.array([squares[side].sum() + 1e-300 for side in self._sides])
