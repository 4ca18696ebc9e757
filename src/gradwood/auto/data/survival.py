"""A survival time and its event, as the engine and the rest of training take them."""

from dataclasses import replace
from typing import Any

import numpy as np

from gradwood.auto.data.dataset import Rows
from gradwood.runtime.arrays import Array

_SAMPLE_ROWS = 100_000


def with_events(rows: Rows, has_event: Array) -> Rows:
    """Turn labels that are times into `durations`, and martingale residuals into the labels."""
    times, instant = rows.labels, _instant(rows)

    def signed(span: slice) -> Array:
        return np.where(has_event[span], 1, -1) * np.maximum(times[span], instant)

    rows = replace(rows, durations=rows.column(signed, np.float64))
    sample = replace(rows.without_features(), queries=None).sample(_SAMPLE_ROWS)
    moments, hazards = hazard_steps(sample.columns["durations"])
    expected = np.append(0, np.cumsum(hazards))

    def residuals(span: slice) -> Array:
        return has_event[span] - expected[np.searchsorted(moments, np.abs(signed(span)), "right")]

    return replace(rows, labels=rows.column(residuals, np.float64))


def survival_bounds(rows: Rows, name: str) -> dict[str, Any]:
    """Return the lower and upper bounds on any survival times, by `name` with that word in it."""
    if (durations := rows.durations) is None:
        return {}
    upper = np.where(durations > 0, durations, np.inf)
    return {name.format("lower"): np.abs(durations), name.format("upper"): upper}


def hazard_steps(durations: Array) -> tuple[Array, Array]:
    """Return the distinct times, and at each the share of those at risk who have the event."""
    moments, places, counts = np.unique(np.abs(durations), return_inverse=True, return_counts=True)
    return moments, np.bincount(places, durations > 0) / np.cumsum(counts[::-1])[::-1]


def _instant(rows: Rows) -> float:
    """A time of 0 has no sign and no logarithm, so it counts as half of the shortest other."""
    times = rows.labels
    shortest = rows.cutoff(lambda span: np.where(times[span] > 0, times[span], np.inf), 1)
    return max(shortest / 2, 1e-30) if shortest < np.inf else 1.0
