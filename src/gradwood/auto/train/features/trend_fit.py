"""Fits a line through time to each series, clear of the seasons."""

from dataclasses import replace
from typing import Literal

import numpy as np

from gradwood.auto.data import exact_sums
from gradwood.auto.data.dataset import Rows
from gradwood.auto.data.times import is_plausible, stretches
from gradwood.auto.model.derived.features import widened
from gradwood.auto.model.derived.trend import Trend, TrendShape, series_keys
from gradwood.auto.prepare.folds import Fold
from gradwood.auto.train.job import TrainingJob
from gradwood.matrix.forms import Matrix, blocks, to_dense
from gradwood.runtime.arrays import Array
from gradwood.runtime.workers import current

_MAX_ROWS = 1_000_000
_YEAR = 365.25
_RECENT = 0.06  # of the time covered: the half-life of the rows' weights in a recent slope
_SEASON_PENALTY = 0.02
_POOLING = 0.05  # each slope gets this much of an average series' evidence for the common one
_STRETCHES = 8
_HALVING_RATIO = 2.0  # a slope is halved if its square is this many times its variance
_NO_FLOOR = -3e38


#: An exponential trend is a line through logarithms, so that growth is a share of the level.
TrendForm = Literal["linear", "exponential"]


class TrendFit:
    """The trend that some training rows give."""

    def __init__(self, job: TrainingJob, rows: Rows, form: TrendForm) -> None:
        assert job.timeline is not None and job.timeline.feature is not None
        features, is_relative = (job.timeline.feature, *job.timeline.series), form == "exponential"
        rows = rows.with_features(features).sample(_MAX_ROWS)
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
        heights, slopes, wiggles = _regress(columns, ids, weights)
        recent = _regress(columns, ids, weights * 0.5 ** ((end - times) / half_life))[1]
        # Their geometric mean fades out as a series levels off or turns.
        future = np.sign(slopes) * np.sqrt(np.maximum(slopes * recent, 0))
        by_stretch = _Stretches(times, wiggles, ids, weights)
        future *= by_stretch.steadiness(future[:-1])

        is_kept = sizes >= job.settings.min_level_rows
        lines = np.column_stack([heights, slopes, future])[[*is_kept, True]].astype(np.float32)
        shape = TrendShape(start, end, is_relative and not job.has_log_link, floor, 0.0)
        own = Trend(tuple(range(x.shape[1])), keys[is_kept], lines, shape)
        shape = shape._replace(centre=float(own.compute(x).mean(dtype=np.float64)))
        self.trend = replace(own, features=features, shape=shape)
        errors = labels - heights[ids] - slopes[ids] * columns[0]
        self.wander = by_stretch.wander
        #: How far the lines move over all the rows' time, in units of their errors.
        self.strength = (end - start) * np.sqrt(np.mean(slopes[ids] ** 2)) / (errors.std() + 1e-30)
        now, later = (own.heights(x, time) for time in (end, end + (end - start) / 4))
        #: How far they go on, over a quarter as long again.
        self.reach = float(np.abs(later - now).mean())


def fit_trend(job: TrainingJob, rows: Rows, form: TrendForm) -> Trend:
    """All workers take rank 0's, since processors differ in the last bit of a logarithm."""
    return current().from_first(TrendFit(job, rows, form).trend)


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


class _Stretches:
    """A line's errors, added up for each series in each of a few stretches of time."""

    def __init__(self, times: Array, errors: Array, ids: Array, weights: Array) -> None:
        taken, places = np.unique(stretches(times, _STRETCHES), return_inverse=True)
        count = len(taken)
        cells = ids * count + places
        sizes, at, levels, squares = (
            np.bincount(cells, it * weights, (ids.max() + 1) * count).reshape(-1, count)
            for it in (1, times, errors, errors**2)
        )
        #: The share of the squared error that lasts through a stretch: near 0 if the line is true.
        self.wander = float((levels**2 / (sizes + 1e-300)).sum() / (squares.sum() + 1e-300))
        with np.errstate(invalid="ignore", divide="ignore"):
            self._steps = np.ma.masked_invalid(np.diff(levels / sizes) / np.diff(at / sizes))

    def steadiness(self, slopes: Array) -> Array:
        """Return the share of each slope to follow, and last the share of the common one.

        A wandering series has a slope by chance. What gives it away is that the slope from one
        stretch to the next varies by as much.
        """
        variances = self._steps.var(axis=1, ddof=1) / np.maximum(self._steps.count(axis=1), 1)
        totals = slopes**2 + _HALVING_RATIO * variances + 1e-60
        shares = slopes**2 / totals
        if not shares.count():
            return np.full(len(slopes) + 1, 0.5)
        usual = (shares * totals).sum() / totals.sum()  # so that flat series have little say
        return (np.append(shares.filled(usual), usual) + usual) / 2


def _regress(columns: Array, ids: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Return each series' height at time 0 and its slope, and each row's error.

    The last height and slope are common to all series.
    `columns` are the times, the labels, and any waves, whose effect is taken out of both.
    """

    def sums(values: Array) -> Array:
        return np.bincount(ids, values * weights)

    sizes = sums(np.ones(len(ids))) + 1e-30
    means = np.array([sums(column) / sizes for column in columns])
    centred, moments = columns - means[:, ids], np.empty((len(sizes), len(columns), len(columns)))
    for i, j in zip(*np.triu_indices(len(columns)), strict=True):
        moments[:, i, j] = moments[:, j, i] = sums(centred[i] * centred[j])
    penalties = _SEASON_PENALTY * sizes[:, None, None] * np.eye(len(columns) - 2)
    effects = np.linalg.solve(moments[:, 2:, 2:] + penalties, moments[:, 2:, :2])
    spreads, products = (moments[:, 0, :2] - (moments[:, 2:, :1] * effects).sum(axis=1)).T
    prior = _POOLING * spreads.mean() + 1e-30
    common = products.sum() / (spreads.sum() + 1e-30)
    slopes = (products + prior * common) / (spreads + prior)
    height = np.average(means[1] - common * means[0], weights=sizes)
    seasons = (effects[:, :, 1] - slopes[:, None] * effects[:, :, 0])[ids].T * centred[2:]
    errors = centred[1] - slopes[ids] * centred[0] - seasons.sum(axis=0)
    return np.append(means[1] - slopes * means[0], height), np.append(slopes, common), errors
