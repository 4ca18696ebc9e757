"""Turns a run's held-out errors into those that its prediction intervals rest on."""

from dataclasses import replace

import numpy as np

from gradwood.auto.data import exact_sums
from gradwood.auto.model.derived.trend import Trend, series_keys
from gradwood.auto.model.members.blend import Blend
from gradwood.auto.model.scores.conformal import BAND_ROWS, LevelChange, Residuals
from gradwood.auto.model.scores.horizon import Horizon, Persistence
from gradwood.auto.prepare.timeline import Timeline
from gradwood.auto.train.job import TrainingJob
from gradwood.matrix.forms import to_dense, to_host
from gradwood.runtime.arrays import Array

_TINY = 1e-38
_PANEL_BAND_ROWS = 50  # its series may differ a hundredfold in size, and so in their errors


def residuals_of(
    job: TrainingJob, blend: Blend, outputs: Array, ending: LevelChange | None
) -> Residuals | None:
    if job.encoding.label.task not in ("regression", "count"):
        return None
    held_out, predicted = job.validation.held_out, outputs[:, 0]
    if job.settings.version < 3:
        return Residuals.of(held_out, predicted, signed=False)
    rows, floor = job.validation.training, -job.encoding.offset
    has_negatives = exact_sums.count(rows, lambda span: rows.labels[span] < floor)
    kept_floor = floor + 0.0 if not has_negatives and held_out.labels.min() >= floor else None
    if job.timeline is None:
        return Residuals.of(held_out, predicted, kept_floor)
    trend = blend.first.derived.trend
    residuals = _forward_residuals(job, job.timeline, trend, predicted, kept_floor)
    return replace(residuals, ending=ending)


def _forward_residuals(
    job: TrainingJob,
    timeline: Timeline,
    trend: Trend | None,
    predicted: Array,
    floor: float | None,
) -> Residuals:
    rows, periods = job.validation.held_out, [fold.positions for fold in job.validation.folds]
    if rows.weights is not None:
        periods = [period[rows.weights[period] > 0] for period in periods]
    errors = rows.labels - predicted.astype(np.float64)
    errors *= 1 if rows.exposures is None else np.sqrt(rows.exposures)
    names = rows.with_features(timeline.series) if timeline.series else rows.without_features()
    series = series_keys(to_dense(names.x), range(len(timeline.series)))
    persistence = Persistence.of(rows.columns["times"], series, errors, periods)
    horizon, is_refitted = None, job.refit is not None
    if (time := timeline.feature) is not None:
        horizon = Horizon.of(to_host(rows.x), time, periods, persistence.growth, is_refitted)
    factor = persistence.allowance * (horizon.narrowing if horizon else 1)
    if horizon and trend and trend.shape.is_exponential:  # errors then grow with the level
        x, end = to_dense(rows.x), trend.shape.end
        now, later = (trend.heights(x, at) for at in (end, end + horizon.period))
        rises = np.fmax(now / (trend.compute(x)[:, 0] + _TINY), 1)
        rows, predicted = replace(rows, labels=rows.labels * rises), predicted * rises
        horizon = horizon.compounded(float(later.sum() / (now.sum() + _TINY)))
    band_rows = _PANEL_BAND_ROWS if timeline.series else BAND_ROWS
    residuals = Residuals.of(rows, predicted, floor, persistence.shows_skew, band_rows)
    return replace(residuals.scaled(factor), horizon=horizon)
