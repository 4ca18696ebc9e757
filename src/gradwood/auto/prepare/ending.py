"""Finds a last time whose target breaks from all before it, as an incomplete month's does.

One time can't show whether the level has moved for good, and trees would take it that it has.
"""

from typing import NamedTuple

import numpy as np

from gradwood.auto.data.dataset import Rows
from gradwood.auto.data.times import is_plausible
from gradwood.boost.data.dmatrix import BorrowedMatrix
from gradwood.boost.learner import Learner
from gradwood.boost.trainable import Boosting
from gradwood.runtime.arrays import Array
from gradwood.runtime.workers import alone, current
from gradwood.tables import Schema

_SAMPLE_ROWS, _SAMPLE_CELLS, _TRAINING_ROWS = 50_000, 2_000_000, 12_000
_MIN_SHARE = 1 / 5000  # of the rows: trees can't single out a time that has fewer
_MIN_TIMES, _MAX_TIMES = 6, 48  # that are forecast
_QUICK, _ROUNDS = {"eta": 0.3, "max_depth": 6, "min_child_weight": 0}, 25
# A sudden change is this many times the largest earlier one, and more if those are few.
_SUDDEN, _FEW = 1.3, 12
_ROUGH = 0.5  # a change that the trees foresee may be this much larger than they say
_TINY = 1e-4  # of the target: above the rounding of float32


class Ending(NamedTuple):
    time: float
    change: float  # in the mean of the target, beyond what the features explain


def sudden_ending(rows: Rows, schema: Schema, threads: int) -> Ending | None:
    """Forecast the latest times with quick trees, and compare the steps in their mean errors."""
    sample = rows.sample(int(np.clip(_SAMPLE_CELLS // rows.x.shape[1], 2000, _SAMPLE_ROWS)))
    counted = is_plausible(sample.columns["times"])
    if sample.weights is not None:
        counted &= sample.weights > 0
    sample = sample.take(np.flatnonzero(counted))
    times, ids, sizes = np.unique(sample.columns["times"], return_inverse=True, return_counts=True)
    if (count := min(len(times) // 2, _MAX_TIMES)) < _MIN_TIMES:
        return None
    if sizes[-1] < _MIN_SHARE * len(sample):
        return None
    ids, sizes = ids - (len(times) - count), sizes[-count:]
    early, late = sample.take(np.flatnonzero(ids < 0)), sample.take(np.flatnonzero(ids >= 0))
    with alone():
        forecast = _forecast(early.sample(_TRAINING_ROWS), late, schema, threads)
    ids, weights = ids[ids >= 0], np.ones(len(late)) if late.weights is None else late.weights
    actual, foreseen = (
        np.diff(np.bincount(ids, values * weights) / np.bincount(ids, weights))
        for values in (late.labels, forecast)
    )
    steps = actual - foreseen - np.median(actual - foreseen)  # the median is a trend's
    jumps = np.abs(steps) / np.sqrt(1 / sizes[1:] + 1 / sizes[:-1])  # few rows have a rough mean
    limit = (_SUDDEN + _FEW / (count - 2)) * jumps[:-1].max() + _TINY * np.abs(late.labels).mean()
    has_cause = steps[-1] * foreseen[-1] > 0 and abs(steps[-1]) < _ROUGH * abs(foreseen[-1])
    is_sudden = jumps[-1] > limit and not has_cause
    return current().from_first(Ending(float(times[-1]), float(steps[-1])) if is_sudden else None)


def _forecast(early: Rows, late: Rows, schema: Schema, threads: int) -> Array:
    types = ["c" if feature.categorical else "q" for feature in schema.features]
    training, later = (
        BorrowedMatrix(it.x, it.labels, weight=it.weights, feature_types=types, nthread=threads)
        for it in (early, late)
    )
    boosting = Boosting(Learner({**_QUICK, "nthread": threads}), training)
    for number in range(_ROUNDS):
        boosting.step(number)
    return boosting.learner.predict(later)
