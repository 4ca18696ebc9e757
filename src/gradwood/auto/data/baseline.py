"""The best predictions that ignore the features, to compare a model's scores with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradwood.auto.data.dataset import Rows
from gradwood.metrics.sums import block_sum, sums_by
from gradwood.runtime.arrays import Array
from gradwood.tables import Label

_SAMPLE_ROWS, _QUANTILE_ROWS = 200_000, 1_000_000


@dataclass(frozen=True)
class Baseline:
    """Constants in the form of the model's outputs, so without the target's offset.

    default    the classes' shares, the mean or the quantiles
    by_metric  for each metric whose best constant is not the mean
    """

    default: Sequence[float]
    by_metric: Mapping[str, float] = field(default_factory=dict)

    def guess(self, metric: str) -> Sequence[float]:
        if metric.startswith("error@"):  # the commoner class, whatever the threshold
            return [float(self.default[0] > 0.5)]
        return [self.by_metric[metric]] if metric in self.by_metric else self.default


def baseline_of(label: Label, rows: Rows, parameters: Mapping[str, Any], offset: float) -> Baseline:
    if label.classes:
        classes = rows.column(rows.labels.__getitem__, np.int16)
        sums = sums_by(classes, rows.weights, len(label.classes), rows.workers)
        sums = np.where(sums > 0, sums, 0.5)  # an unseen class is unlikely, not impossible
        shares = (sums / sums.sum()).tolist()
        return Baseline(shares[1:] if label.task == "binary" else shares)
    if label.task == "survival":
        return Baseline(np.ravel(parameters["base_score"]).tolist())
    if levels := parameters.get("quantile_alpha"):
        sample = rows.without_features().sample(_QUANTILE_ROWS)
        return Baseline([quantile(sample.labels, level, sample.weights) for level in levels])
    if rows.weights is None:
        mean = block_sum(rows.labels, rows.workers) / rows.total
    else:
        total_weight = block_sum(rows.weights, rows.workers)
        mean = block_sum(rows.labels, rows.workers, rows.weights) / total_weight
    if label.task == "ranking":
        return Baseline([mean])
    sample = rows.without_features().sample(_SAMPLE_ROWS)
    return Baseline([mean], _by_metric(sample, offset, parameters.get("huber_slope", 1.0)))


def quantile(values: Array, level: float, weights: Array | None = None) -> float:
    return float(np.quantile(values, level, weights=weights, method="inverted_cdf"))


def _by_metric(rows: Rows, offset: float, slope: float) -> dict[str, float]:
    labels, targets = rows.labels, rows.labels + offset
    weights = np.ones(len(rows)) if rows.weights is None or not rows.weights.any() else rows.weights
    best = {"mae": quantile(labels, 0.5, rows.weights if weights is rows.weights else None)}
    best["mphe"] = _huber_location(labels, weights, slope)
    if np.abs(targets).min() > 1e-38:
        best["mape"] = quantile(labels, 0.5, weights / np.abs(targets))
    if targets.min() > -1:
        best["rmsle"] = float(np.expm1(np.average(np.log1p(targets), weights=weights))) - offset
    # Rounded as the metrics round them, so that no last bit depends on the processor.
    return {metric: float(np.float32(value)) for metric, value in best.items()}


def _huber_location(labels: Array, weights: Array, slope: float) -> float:
    """Minimise the pseudo-Huber loss by bisection on its gradient."""
    low, high = labels.min(), labels.max()
    for _ in range(32):
        residuals = labels - (middle := (low + high) / 2)
        gradient = (weights * residuals / np.sqrt(slope * slope + residuals * residuals)).sum()
        low, high = (middle, high) if gradient > 0 else (low, middle)
    return float(middle)
