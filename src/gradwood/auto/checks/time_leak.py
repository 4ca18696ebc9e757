"""Finds out whether a random split of a dated table inflates the score."""

import shlex
from itertools import product

import numpy as np

from gradwood.auto.data.dataset import Rows
from gradwood.auto.model.scores.evaluation import display_name
from gradwood.auto.prepare.folds import Fold
from gradwood.auto.train.cv_booster import CVBooster
from gradwood.auto.train.job import TrainingJob
from gradwood.matrix.forms import feature_values
from gradwood.runtime.arrays import Array
from gradwood.runtime.workers import alone, current
from gradwood.tables import Schema
from gradwood.tables.values.names import words_in

_SAMPLE_ROWS, _SAMPLE_CELLS, _MIN_ROWS = 6000, 300_000, 100
_ROUNDS = 40
_QUICK = {"eta": 0.35, "max_depth": 6, "max_bin": 128, "subsample": 1.0, "colsample_bynode": 1.0}
_MAX_COLUMNS = 2
_LATE = 0.2, 0.5  # shares of the rows: a recent change shows in the first, a slow one in the second
_WORSE = 0.25  # of the score


def time_leak(job: TrainingJob) -> list[str]:
    """Warn if quick trees do much worse on the latest rows when they have seen none like them."""
    columns = _time_features(job.encoding.schema)
    if not columns or job.encoding.label.task == "ranking":
        return []
    width = job.validation.training.x.shape[1] * job.n_outputs
    size = int(np.clip(_SAMPLE_CELLS // width, 5 * _MIN_ROWS, _SAMPLE_ROWS))
    rows = job.validation.training.sample(size)
    if len(rows) < _MIN_ROWS or current().from_first(job.out_of_time()):
        return []
    with alone():
        for (name, index), share in product(list(columns.items())[:_MAX_COLUMNS], _LATE):
            if ratio := _forward_ratio(job, rows, feature_values(rows.x, index), share):
                return [
                    f"The rows were split at random, but the target changes with {name!r}: in a "
                    f"quick trial, the {display_name(job.metric)} on the latest rows was "
                    f"{ratio:.1f} times as large when none of their dates had been seen. If the "
                    f"model is for later dates, give --time {shlex.quote(name)}."
                ]
    return []


def _time_features(schema: Schema) -> dict[str, int]:
    """Return the columns that may say when a row arose, each with its feature."""
    columns, numeric = {}, {column.name for column in schema.columns if column.is_numeric}
    for index, feature in enumerate(schema.features):
        words = words_in(feature.column)
        is_named_so = feature.column in numeric and words & {"date", "timestamp"}
        is_time = feature.date_part == "elapsed" or is_named_so
        if is_time and not words & {"birth", "birthday", "birthdate", "born", "dob"}:
            columns[feature.column] = index
    return columns


def _forward_ratio(job: TrainingJob, rows: Rows, times: Array, share: float) -> float | None:
    known = np.sort(times[~np.isnan(times)])
    if len(known) < 0.9 * len(times):
        return None
    late = np.flatnonzero(times > known[int(len(known) * (1 - share))])
    early, seen, scored = np.setdiff1d(np.arange(len(rows)), late), late[::2], rows.take(late[1::2])
    if len(scored) < 10:
        return None
    if rows.weights is not None and not all(rows.weights[i].any() for i in (early, late[1::2])):
        return None

    def outputs(positions: Array) -> Array:
        fold = Fold(rows.take(positions), scored, np.arange(len(scored)))
        boosting = CVBooster(job, [fold], [{**job.parameters, **_QUICK}], 1)
        for number in range(_ROUNDS):
            boosting.step(number)
        return boosting.predictions()

    both = np.union1d(early, seen)
    as_many = both[np.linspace(0, len(both) - 1, len(early)).astype(np.intp)]
    mixed, forward = outputs(as_many), outputs(early)
    score = job.evaluator.score(job.metric, scored, mixed, forward)
    if not (score.model > 0 and score.constant > (1 + _WORSE) * score.model):
        return None
    is_sure = score.lead > job.evaluator.noise(job.metric, scored, mixed, forward)
    return score.constant / score.model if is_sure else None
