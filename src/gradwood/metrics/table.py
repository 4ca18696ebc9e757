"""Every metric, one entry each. A metric's code is imported when it is first asked for."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from gradwood.metrics.labels import Labels
from gradwood.metrics.settings import Parameters
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.errors import GradwoodError, suggest

#: Takes float32 predictions as (n_outputs, n_rows), their labels and a number of threads.
ScoreFn = Callable[[Array, Labels, int], float]
#: The smallest part that can be scored alone. Workers sum rows or queries, and gather a table.
ScoringUnit = Literal["row", "query", "table"]


class MetricSpec(NamedTuple):
    """A metric's name, parsed: `ndcg@5-` has the argument 5 and a minus."""

    name: str
    argument: float | None
    minus: bool
    parameters: Parameters


class MetricEntry(NamedTuple):
    """`builder` names a function in this package that turns a MetricSpec into a ScoreFn."""

    builder: str
    maximize: bool = False
    argument: str = ""  # what a number after "@" means
    minus: bool = False  # whether a trailing "-" scores a query with nothing relevant as 0
    unit: ScoringUnit = "row"


_ranking = partial(MetricEntry, maximize=True, argument="cut-off", minus=True, unit="query")

METRICS = {
    "rmse": MetricEntry("pointwise.rmse"),
    "rmsle": MetricEntry("pointwise.rmsle"),
    "mae": MetricEntry("pointwise.mae"),
    "mape": MetricEntry("pointwise.mape"),
    "mphe": MetricEntry("pointwise.mphe"),
    "quantile": MetricEntry("pointwise.quantile"),
    "expectile": MetricEntry("pointwise.expectile"),
    "poisson-nloglik": MetricEntry("pointwise.poisson_nloglik"),
    "gamma-nloglik": MetricEntry("pointwise.gamma_nloglik"),
    "gamma-deviance": MetricEntry("pointwise.gamma_deviance"),
    "tweedie-nloglik": MetricEntry("pointwise.tweedie_nloglik", argument="variance power"),
    "logloss": MetricEntry("pointwise.logloss"),
    "error": MetricEntry("pointwise.error", argument="threshold"),
    "mlogloss": MetricEntry("multiclass.mlogloss"),
    "merror": MetricEntry("multiclass.merror"),
    "auc": MetricEntry("curves.auc", maximize=True, unit="table"),
    "aucpr": MetricEntry("curves.aucpr", maximize=True, unit="table"),
    "ams": MetricEntry("curves.ams", maximize=True, argument="share of rows", unit="table"),
    "ndcg": _ranking("ranking.ndcg"),
    "map": _ranking("ranking.average_precision"),
    "pre": _ranking("ranking.precision"),
    "cox-nloglik": MetricEntry("survival.cox_nloglik", unit="table"),
    "aft-nloglik": MetricEntry("survival.aft_nloglik"),
    "interval-regression-accuracy": MetricEntry("survival.interval_accuracy", maximize=True),
}


@dataclass(frozen=True)
class Metric:
    """A score of predictions, under the name that logs print."""

    name: str
    maximize: bool
    _score: ScoreFn
    _unit: ScoringUnit

    def __call__(self, predictions: npt.ArrayLike, labels: Labels, threads: int = 1) -> float:
        """Score predictions of shape (n_rows,) or (n_rows, n_outputs). No rows score NaN."""
        columns = read_only(np.asarray(predictions).T, np.float32)
        if columns.ndim == 1:
            columns = columns[None]
        if columns.ndim != 2 or columns.shape[1] != labels.n_rows or not len(columns):
            raise GradwoodError(
                f"{self.name} got predictions of shape {np.shape(predictions)} and labels for "
                f"{labels.n_rows} rows. Every row that is scored needs a label."
            )
        if not labels.all_rows:
            return math.nan
        needs_all = self._unit == "table" or (self._unit == "query" and labels.groups is None)
        if labels.workers.size > 1 and needs_all:
            columns, labels = labels.gathered(columns), labels.all_labels
        return self._score(columns, labels, threads)


def get_metric(name: str, parameters: Parameters | None = None) -> Metric:
    """Return the metric of this name, such as "rmse", "error@0.7" or "ndcg@10-"."""
    base, at, text = name.removesuffix("-").partition("@")
    entry = METRICS.get(base)
    if entry is None or (name.endswith("-") and not entry.minus):
        hint = suggest_metric(base, METRICS)
        raise GradwoodError(
            f"Unknown metric {name!r}.{hint} The metrics are: {', '.join(METRICS)}."
        )
    argument = _argument(name, text, entry) if at else None
    if base == "error" and argument is not None:
        name = base if argument == 0.5 else f"{base}@{argument:g}"
    module, function = entry.builder.split(".")
    build = getattr(import_module(f"{__package__}.{module}"), function)
    spec = MetricSpec(name, argument, name.endswith("-"), parameters or {})
    return Metric(name, entry.maximize, build(spec), entry.unit)


def suggest_metric(name: str, known: Collection[str]) -> str:
    """Return a hint at the known metric that was meant, or ""."""
    rates = [repr(rate) for rate in ("error", "merror") if rate in known]
    if rates and name in ("acc", "accuracy"):
        return f" Use {' or '.join(rates)}, which is 1 - accuracy."
    return suggest(name, known)


def _argument(name: str, text: str, entry: MetricEntry) -> float:
    if not entry.argument:
        raise GradwoodError(f"The metric {name!r} takes nothing after '@'. Remove that part.")
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise GradwoodError(f"In the metric {name!r}, the {entry.argument} must be a number.")
    return value


def require_outputs(name: str, predictions: Array, count: int) -> None:
    if len(predictions) != count:
        raise GradwoodError(
            f"{name} needs {count} prediction(s) for each row and got {len(predictions)}. Choose "
            "a metric that suits the objective: mlogloss, merror or auc for several classes."
        )
