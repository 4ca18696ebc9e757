"""Scores what a forecast has to beat: each series' last value, and that of the same season."""

from collections.abc import Callable

import numpy as np

from gradwood.auto.data.dataset import Rows
from gradwood.auto.model.derived.trend import series_keys
from gradwood.auto.prepare.folds import Fold
from gradwood.auto.train.job import TrainingJob
from gradwood.matrix.forms import to_dense
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import mix

_MAX_ROWS = 1_000_000  # the latest that are looked at
_HOUR, _DAY = 3600, 86400

#: Gives each time's place in a cycle.
_Season = Callable[[Array], Array]


def naive_forecasts(job: TrainingJob, metric: str) -> dict[str, float]:
    """Return the scores of the last value and of the best season's, by their descriptions.

    Like the model, they know nothing of a fold's own period.
    """
    if job.timeline is None or job.encoding.label.task not in ("regression", "count"):
        return {}
    folds = [_narrowed(fold, job.timeline.series) for fold in job.validation.folds]
    seasons = _seasons(folds[0].training.columns["times"]) if job.timeline.has_dates else {}

    def score(season: _Season | None) -> float:
        outputs = np.empty((len(job.validation.held_out), 1), np.float32)
        for fold in folds:
            guesses = np.full(len(fold.held_out), job.baseline.guess(metric)[0])
            guesses = _last_values(fold, np.zeros_like, guesses)
            outputs[fold.positions, 0] = _last_values(fold, season, guesses) if season else guesses
        if metric.endswith(("nloglik", "deviance")) or "@" in metric:  # 0 would be infinitely wrong
            outputs = np.maximum(outputs, np.float32(0.01 * job.baseline.default[0]))
        return job.evaluator.score(metric, job.validation.held_out, outputs).model

    scores = {"the last value": score(None)}
    by_season = {name: score(season) for name, season in seasons.items()}
    scores |= sorted(by_season.items(), key=lambda item: item[1], reverse=metric == "r2")[:1]
    return {name: value for name, value in scores.items() if np.isfinite(value)}


def _narrowed(fold: Fold, series: tuple[int, ...]) -> Fold:
    """Keep the latest training rows, and only the features that name the series."""

    def narrow(rows: Rows) -> Rows:
        return rows.with_features(series) if series else rows.without_features()

    rows, times = narrow(fold.training), fold.training.columns["times"]
    earliest = -rows.cutoff(lambda span: np.nan_to_num(-times[span], nan=np.inf), _MAX_ROWS)
    rows = rows.where(lambda span: times[span] >= earliest).sample(2 * _MAX_ROWS)
    return Fold(rows, narrow(fold.held_out), fold.positions)


def _seasons(seconds: Array) -> dict[str, _Season]:
    steps = np.diff(np.unique(seconds))
    step, span = (np.median(steps), steps.sum()) if len(steps) else (0, 0)
    seasons: dict[str, _Season] = {}
    if step < _DAY <= span:
        seasons["the last value at the same hour"] = lambda times: times // _HOUR % 24
    if step < 7 * _DAY <= span:
        unit = _HOUR if step < _DAY else _DAY
        seasons["the last value on the same weekday"] = lambda times: times % (7 * _DAY) // unit
    if step < 28 * _DAY and span >= 364 * _DAY:
        seasons["the value 52 weeks before"] = lambda times: times // _DAY % 364
    if 28 * _DAY <= step < 300 * _DAY:
        seasons["the last value in the same month"] = lambda times: (
            times.astype("datetime64[s]").astype("datetime64[M]").astype(np.int64) % 12
        )
    return seasons


def _last_values(fold: Fold, season: _Season, otherwise: Array) -> Array:
    """Return the mean label at the last time of each held-out row's series and season."""

    def keys_of(rows: Rows) -> Array:
        series = series_keys(to_dense(rows.x), range(rows.x.shape[1])).view(np.uint64)
        places = season(np.nan_to_num(rows.columns["times"])).astype(np.int64)
        return mix(mix(np.uint64(0), series), places.view(np.uint64))

    rows, wanted = fold.training, keys_of(fold.held_out)
    if not len(rows):
        return otherwise
    keys, ids = np.unique(keys_of(rows), return_inverse=True)
    last = np.full(len(keys), -np.inf)
    np.maximum.at(last, ids, rows.columns["times"])
    is_last = rows.columns["times"] == last[ids]
    means = np.bincount(ids, rows.labels * is_last) / np.bincount(ids, is_last)
    places = np.searchsorted(keys, wanted) % len(keys)
    return np.where(keys[places] == wanted, means[places], otherwise)
