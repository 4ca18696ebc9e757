"""Chooses the training loss that suits the requested metric."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradwood.auto.data import exact_sums
from gradwood.auto.data.baseline import Baseline, quantile
from gradwood.auto.data.dataset import Rows
from gradwood.auto.options.settings import TrainSettings
from gradwood.auto.options.tasks import TASKS
from gradwood.boost.data.dmatrix import DMatrix
from gradwood.boost.trainable import RoundObjective
from gradwood.metrics import get_metric
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, Option

# These fit a target less an offset as they would the target itself.
_SHIFT_INVARIANT = (
    *("reg:squarederror", "reg:absoluteerror"),
    *("reg:pseudohubererror", "reg:quantileerror"),
)
_OBJECTIVES = {
    "mae": "reg:absoluteerror",
    "mape": "reg:absoluteerror",
    "mphe": "reg:pseudohubererror",
    "rmsle": "reg:tweedie",  # for its log link alone: `MetricLoss` supplies the gradients
    "poisson-nloglik": "count:poisson",
    "gamma-deviance": "reg:gamma",
    "gamma-nloglik": "reg:gamma",
    "tweedie-nloglik": "reg:tweedie",
    "map": "rank:map",
}
_SAMPLE_ROWS = 10_000


def parameters_for(settings: TrainSettings, task: str, rows: Rows) -> dict[str, Any]:
    """Return the objective whose optimum is the metric's, if it is not the task's default."""
    metric, given = settings.objective_metric, settings.parameters
    name, _, argument = (metric or "").removesuffix("-").partition("@")
    objective = _OBJECTIVES.get(name)
    if task == "ranking" and name == "auc":
        objective = "rank:pairwise"
    if objective == "reg:pseudohubererror" and _spread(rows) > given.get("huber_slope", 1.0):
        objective = "reg:absoluteerror"  # much the same loss, with hessians that don't vanish
    if objective is None or given.get("objective", objective) != objective:
        return {}
    if not _takes_labels(objective, rows):
        if name in ("map", "rmsle"):  # these may still be defined, and will say so if not
            return {}
        need = "above 0" if objective == "reg:gamma" else "of 0 or more"
        raise GradwoodError(
            Option("metric", metric),
            f" needs labels {need}, and the target has others. Choose another: "
            "tweedie-nloglik@1.5 takes zeros, and rmse or mae any number.",
        )
    parameters: dict[str, Any] = {"objective": objective}
    if name == "rmsle":
        parameters["max_delta_step"] = 2.0  # a leaf of zero labels would run off to minus infinity
    elif name == "tweedie-nloglik" and argument:
        get_metric(f"{name}@{argument}")  # refuses an argument that is no number
        if 1 <= float(argument) < 2:
            parameters["tweedie_variance_power"] = float(argument)
    return parameters


def is_shift_invariant(settings: TrainSettings, task: str, rows: Rows) -> bool:
    """Return whether an offset may be subtracted from the target before training."""
    if task not in ("regression", "quantile"):
        return False
    parameters = {**parameters_for(settings, task, rows), **settings.parameters}
    objective = parameters.get("objective", "reg:squarederror")
    return objective in _SHIFT_INVARIANT and settings.metric != "mape"


def _spread(rows: Rows) -> float:
    labels = rows.without_features().sample(_SAMPLE_ROWS).labels
    return float(np.abs(labels - quantile(labels, 0.5)).mean())


def _takes_labels(objective: str, rows: Rows) -> bool:
    def is_invalid(span: slice) -> Array:
        labels = rows.labels[span]
        if objective == "rank:map":
            return (labels != 0) & (labels != 1)
        return labels <= 0 if objective == "reg:gamma" else labels < 0

    return objective in _SHIFT_INVARIANT or not exact_sums.count(rows, is_invalid)


def stopping_metric(metric: str, task: str, parameters: Mapping[str, Any]) -> str:
    """Error rates and areas move in steps, and can peak before any probability has moved."""
    smooth = TASKS[task].metrics[0]
    if task == "survival":
        return "cox-nloglik" if parameters["objective"] == "survival:cox" else "aft-nloglik"
    if metric == "r2":
        return "rmse"
    if task not in ("binary", "multiclass") or metric == smooth:
        return metric
    if parameters.get("scale_pos_weight", 1) != 1:  # which makes the log loss worse on purpose
        return metric if metric.startswith("auc") else "auc"
    return smooth


@dataclass(frozen=True)
class MetricLoss:
    """What training adds to the objective, for a metric that no objective matches alone.

    metric  the one that the objective was chosen for, or ""
    start   that metric's best constant, for the first prediction
    """

    metric: str = ""
    start: float | None = None

    @classmethod
    def of(cls, metric: str, baseline: Baseline) -> "MetricLoss":
        start = baseline.by_metric.get(metric)
        return cls(metric, max(start, 1e-6) if metric == "rmsle" and start is not None else start)

    @property
    def parameters(self) -> dict[str, float]:
        return {} if self.start is None else {"base_score": self.start}

    def reweight(self, rows: Rows) -> Rows:
        """A relative error is an absolute one, with each row weighted by 1 / |label|."""
        if self.metric != "mape" or self.start is None:
            return rows
        start, weights = abs(self.start), rows.weights

        def relative(span: slice) -> Array:
            factors = start / np.maximum(np.abs(rows.labels[span]), 1e-6 * start)
            return factors if weights is None else factors * weights[span]

        return replace(rows, weights=rows.column(relative, np.float64))

    @property
    def gradients(self) -> RoundObjective | None:
        """The custom objective, if one is needed."""
        return self._squared_log_error if self.metric == "rmsle" and self.start else None

    def _squared_log_error(self, _: int, margins: Array, data: DMatrix) -> tuple[Array, Array]:
        """Gauss-Newton under a log link. The built-in one has no link, and stalls on big labels."""
        assert self.start is not None
        logs = np.logaddexp(0, margins.astype(np.float64))  # log(1 + prediction)
        errors, slopes = logs - np.log1p(data.get_label().astype(np.float64)), -np.expm1(-logs)
        # Hessians start at 1, which the default penalties suit.
        scaled = slopes * (1 + 1 / self.start) ** 2
        scaled *= weights if (weights := data.get_weight()).size else 1
        return errors * scaled, slopes * scaled
