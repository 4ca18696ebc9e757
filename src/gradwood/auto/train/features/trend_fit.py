"""Fits a line through time to each series, clear of the seasons."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradwood.auto.data import exact_sums
from gradwood.auto.data.dataset import Rows
from gradwood.auto.data.times import is_plausible
from gradwood.auto.model.derived.features import widened
from gradwood.auto.model.derived.trend import Trend, TrendShape, series_keys
from gradwood.auto.prepare.folds import Fold
from gradwood.auto.train.job import TrainingJob
from gradwood.matrix.forms import Matrix, blocks, to_dense
from gradwood.runtime.arrays import Array
from gradwood.runtime.workers import current

_MAX_ROWS = 1_000_000
_YEAR = 365.25
_RECENT = 0.12  # of the time covered: the half-life of the rows' weights in a recent slope
_SEASON_PENALTY = 0.02
_POOLING = (
    0.05  # each series' slope gets this much of an average series' evidence for the common one
)
_NO_FLOOR = -3e38


class TrendRecipe(NamedTuple):
    """
    is_relative  the line is fitted to logarithms, so that growth is a share of the level
    pooling      how far a series' future slope goes from its own towards the common one
    damping      the share of that slope that is followed
    """

    is_relative: bool
    pooling: float = 0.0
    damping: float = 0.9


class TrendFit:
    """The lines that some training rows give, from which recipes make trends."""

    def __init__(self, job: TrainingJob, rows: Rows, is_relative: bool) -> None:
        assert job.timeline is not None and job.timeline.feature is not None
        self._features = (job.timeline.feature, *job.timeline.series)
        rows = rows.with_features(self._features).sample(_MAX_ROWS)
        x = to_dense(rows.x)
        weights = (np.ones(len(rows)) if rows.weights is None else rows.weights) * is_plausible(
            x[:, 0]
        )
        x, labels, weights = (values[weights > 0] for values in (x, rows.labels, weights))
        if not len(x):
            x, labels, weights = np.zeros((1, x.shape[1]), np.float32), np.ones(1), np.ones(1)
        times = x[:, 0].astype(np.float64)
        start, end = float(times.min()), float(times.max())
        floor = 0.0 if labels.min() >= 0 and not job.has_log_link else _NO_FLOOR
        if is_relative:  # the shift is for zeros
            labels = np.log(labels + (labels.min() <= 0) * max(0.1 * labels.mean(), 1e-30))
        keys = series_keys(x, range(1, x.shape[1]))
        keys, ids, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        has_seasons = job.timeline.has_dates and end - start >= _YEAR
        waves = [wave(2 * np.pi * k * times / _YEAR) for k in (1, 2) for wave in (np.sin, np.cos)]
        columns = np.array([times - end, labels, *waves * has_seasons])
        half_life = max(_RECENT * (end - start), _YEAR * has_seasons, 1e-30)
        heights, slopes = _regress(columns, ids, weights)
        _, recent = _regress(columns, ids, weights * 0.5 ** ((end - times) / half_life))

        self._keys = keys[is_kept := sizes >= job.settings.min_level_rows]
        self._lines = np.column_stack([heights, slopes, (slopes + recent) / 2])[[*is_kept, True]]
        self._shape = TrendShape(start, end, is_relative and not job.has_log_link, floor, 0.0)
        errors = labels - heights[ids] - slopes[ids] * columns[0]
        #: How far the lines move over all the rows' time, in units of their errors.
        self.strength = (end - start) * np.sqrt(np.mean(slopes[ids] ** 2)) / (errors.std() + 1e-30)
        own = replace(self.trend(TrendRecipe(is_relative)), features=tuple(range(x.shape[1])))
        self._shape = self._shape._replace(centre=float(own.compute(x).mean(dtype=np.float64)))

    def trend(self, recipe: TrendRecipe) -> Trend:
        lines = self._lines.copy()
        lines[:, 2] += recipe.pooling * (lines[-1, 2] - lines[:, 2])
        lines[:, 2] *= recipe.damping
        return Trend(self._features, self._keys, lines.astype(np.float32), self._shape)


def fit_trend(job: TrainingJob, rows: Rows, recipe: TrendRecipe) -> Trend:
    """All workers take rank 0's, since processors differ in the last bit of a logarithm."""
    return current().from_first(TrendFit(job, rows, recipe.is_relative).trend(recipe))


def with_trend(fold: Fold, trend: Trend) -> Fold:
    """Return the fold with the trend as its rows' margins, and as their last feature."""

    def followed(rows: Rows) -> Rows:
        margins = rows.allocate(len(rows), np.float32)
        for span, block in blocks(rows.x):
            margins[span] = trend.compute(to_dense(block))[:, 0]

        def widen(x: Matrix, positions: Array | slice) -> Array:
            wide = widened(x, 1)
            wide[:, -1] = margins[positions]
            return wide

        return replace(rows.map_features(widen, rows.x.shape[1] + 1), margins=margins)

    # The trend is far off for a row with no time or a stray one, which trees would learn from.
    rows, (start, end, *_) = fold.training, trend.shape
    is_dated, room = rows.allocate(len(rows), bool), (end - start) / 100
    for span, block in blocks(rows.x):
        times = to_dense(block)[:, trend.features[0]]
        is_dated[span] = (start - room <= times) & (times <= end + room)
    if 0 < exact_sums.count(rows, is_dated.__getitem__) < rows.total:
        given = rows.weights
        weights = rows.column(lambda at: is_dated[at] * (1 if given is None else given[at]), float)
        rows = replace(rows, weights=weights)
    return replace(fold, training=followed(rows), held_out=followed(fold.held_out))


def _regress(columns: Array, ids: Array, weights: Array) -> tuple[Array, Array]:
    """Return each series' height at time 0 and its slope, and last those common to all.

    `columns` are the times, the labels, and any waves, whose effect is taken out of both.
    """

    def sums(values: Array) -> Array:
        return np.bincount(ids, values * weights)

    sizes = sums(np.ones(len(ids))) + 1e-30
    means = np.array([sums(column) / sizes for column in columns])
    centred, moments = columns - means[:, ids], np.empty((len(sizes), len(columns), len(columns)))
    for i, j in zip(*np.triu_indices(len(columns)), strict=True):
        moments[:, i, j] = moments[:, j, i] = sums(centred[i] * centred[j])
    for wave in range(2, len(columns)):  # Gaussian elimination
        pivots = moments[:, wave, wave] + _SEASON_PENALTY * sizes
        moments -= moments[:, :, wave, None] * moments[:, None, wave] / pivots[:, None, None]
    spreads, products = moments[:, 0, 0], moments[:, 0, 1]
    prior = _POOLING * spreads.mean() + 1e-30
    common = products.sum() / (spreads.sum() + 1e-30)
    slopes = (products + prior * common) / (spreads + prior)
    height = np.average(means[1] - common * means[0], weights=sizes)
    return np.append(means[1] - slopes * means[0], height), np.append(slopes, common)
