"""For each task, the net's loss and the link from margins to predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gradwood.runtime.arrays import Array

NET_TASKS = ("binary", "multiclass", "regression", "count", "quantile")
_MAX_LOG_COUNT = 20.0  # over the mean; the exponential must not overflow


@dataclass(frozen=True)
class NetTarget:
    """The net learns (label - center) / spread. Margins are (folds, members, outputs, rows).

    Predictions stay within `bounds`, so that a net can't give a negative price, say.

    `metric` names a loss that replaces the task's default: mae, mape, mphe (whose slope is
    `slope`) or rmsle. The others are minimised by the mean, as the task's is. For rmsle the net
    learns log1p(label), since the scale of a long tail would drown the small labels.
    """

    task: str
    bounds: tuple[float, float] = (0.0, 1.0)
    center: float = 0.0
    spread: float = 1.0
    quantiles: tuple[float, ...] = ()
    metric: str = ""
    slope: float = 1.0

    @classmethod
    def learn(
        cls, task: str, labels: Array, weights: Array | None, quantiles: Sequence[float] = ()
    ) -> "NetTarget":
        mean = float(np.average(labels, weights=weights))
        variance = float(np.average((labels - mean) ** 2, weights=weights))
        return cls.of(task, mean, variance, (labels.min(), labels.max()), quantiles)

    @classmethod
    def of(
        cls,
        task: str,
        mean: float,
        variance: float,
        bounds: tuple[float, float],
        quantiles: Sequence[float],
    ) -> "NetTarget":
        if task in ("binary", "multiclass"):
            return cls(task)
        low, high = map(float, bounds)
        if task == "count":
            return cls(task, (0.0, high), 0.0, mean or 1e-6)
        return cls(task, (low, high), mean, math.sqrt(variance) or 1e-30, tuple(quantiles))

    def scaled(self, labels: Array) -> Tensor:
        center, spread = self.center, self.spread
        if self.metric == "rmsle":
            labels, (center, spread) = np.log1p(labels, dtype=np.float64), self._log_scale()
        return torch.from_numpy(((labels - center) / spread).astype(np.float32))

    def _log_scale(self) -> tuple[float, float]:
        return math.log1p(self.center), math.log1p(self.spread / (1 + self.center))

    def margin_of(self, constant: Sequence[float]) -> Tensor:
        """Return the margins that give this prediction."""
        scaled = self.scaled(np.array(constant))
        if self.metric == "rmsle":
            return scaled
        if self.task == "binary":
            return scaled.logit(1e-6)
        return scaled.clamp(min=1e-6).log() if self.task in ("multiclass", "count") else scaled

    def losses(self, margins: Tensor, scaled: Tensor) -> Tensor:
        """Return (folds, rows): the members' mean loss, so that each learns independently."""
        labels = scaled[:, None, None].expand(-1, margins.shape[1], -1, -1)
        if self.metric == "rmsle":
            loss = (margins - labels).square()
        elif self.metric in ("mae", "mape", "mphe"):
            loss = self._errors(margins, labels)
        elif self.task == "binary":
            loss = functional.binary_cross_entropy_with_logits(margins, labels, reduction="none")
        elif self.task == "multiclass":
            loss = -margins.log_softmax(2).gather(2, labels.long())
        elif self.task == "count":
            loss = _safe_exp(margins) - labels * margins
        elif self.task == "quantile":
            errors = labels - margins
            loss = errors * (margins.new_tensor(self.quantiles)[:, None] - (errors < 0).float())
        else:
            loss = (margins - labels).square()
        return loss.mean(dim=(1, 2))

    def _errors(self, margins: Tensor, labels: Tensor) -> Tensor:
        if self.task == "count":
            margins = _safe_exp(margins)
        errors, truth = margins - labels, self.center + self.spread * labels
        if self.metric == "mape":
            return errors.abs() * self.spread / truth.abs().clamp(min=1e-6 * self.spread)
        if self.metric == "mphe":
            return (errors.square() + (self.slope / self.spread) ** 2).sqrt()
        return errors.abs()

    def predictions(self, margins: Tensor) -> Tensor:
        """Return (folds, rows, outputs) in float64: the mean of the members' predictions."""
        values = margins.double()
        if self.metric == "rmsle":
            center, spread = self._log_scale()
            return (center + spread * values.mean(1).mT).expm1().clamp(*self.bounds)
        if self.task == "binary":
            values = values.sigmoid()
        elif self.task == "multiclass":
            values = values.softmax(2)
        elif self.task == "count":
            values = values.clamp(max=_MAX_LOG_COUNT).exp()
        elif self.task == "quantile":
            values = values.sort(2).values  # so that they never cross
        return (self.center + self.spread * values.mean(1).mT).clamp(*self.bounds)


def _safe_exp(margins: Tensor) -> Tensor:
    """Past the limit, follow the exponential's tangent, which still has a gradient."""
    return margins.clamp(max=_MAX_LOG_COUNT).exp() * (1 + (margins - _MAX_LOG_COUNT).relu())
