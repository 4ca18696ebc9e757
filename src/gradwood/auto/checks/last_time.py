"""Warns of a sudden change at the last time, which a forecast would carry on."""

import numpy as np

from gradwood.auto.train.job import TrainingJob
from gradwood.runtime.arrays import Array

_MIN_TIMES = 12
_SUDDEN = 3  # times the largest earlier change


def sudden_ending(job: TrainingJob, outputs: Array) -> list[str]:
    """The rows can't show whether the level has moved, or the last period is just incomplete."""
    rows, task = job.validation.held_out, job.encoding.label.task
    if job.timeline is None or job.refit is None or task not in ("regression", "count"):
        return []
    times, errors = rows.columns["times"], rows.labels - outputs[:, 0].astype(np.float64)
    counted = np.isfinite(times) & (True if rows.weights is None else rows.weights > 0)
    _, ids, sizes = np.unique(times[counted], return_inverse=True, return_counts=True)
    if len(sizes) < _MIN_TIMES:
        return []
    changes = np.diff(np.bincount(ids, errors[counted]) / sizes)
    if not abs(changes[-1]) > _SUDDEN * np.abs(changes[:-1]).max() > 0:
        return []
    return [
        f"The target {'falls' if changes[-1] < 0 else 'rises'} far more at the last "
        f"{job.timeline.column!r} than at any other, and forecasts may carry that on. If that "
        "period is incomplete or mistaken, leave its rows out."
    ]
