"""Every metric, one entry each. A metric's code is imported when it is first asked for."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib import import_module
from typing import Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from gradwood.metrics.labels import Labels
from gradwood.metrics.settings import Parameters
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.errors import GradwoodError, suggest

#: Takes float32 predictions as (n_outputs, n_rows), their labels and a number of threads.
Score = Callable[[Array, Labels, int], float]
#: The least that is scored on its own. Workers add up their units, or gather a whole table.
Unit = Literal["row", "query", "table"]


class Request(NamedTuple):
    """A metric's name taken apart: `ndcg@5-` has the argument 5 and a minus."""

    name: str
    argument: float | None
    minus: bool
    parameters: Parameters


class Entry(NamedTuple):
    """`builder` names a function in this package that turns a Request into a Score."""

    builder: str
    maximize: bool = False
    argument: str = ""  # what a number after "@" means
    minus: bool = False  # whether a trailing "-" scores a query with nothing relevant as 0
    unit: Unit = "row"


METRICS = {
    "rmse": Entry("pointwise.rmse"),
    "rmsle": Entry("pointwise.rmsle"),
    "mae": Entry("pointwise.mae"),
    "mape": Entry("pointwise.mape"),
    "mphe": Entry("pointwise.mphe"),
    "quantile": Entry("pointwise.quantile"),
    "expectile": Entry("pointwise.expectile"),
    "poisson-nloglik": Entry("pointwise.poisson_nloglik"),
    "gamma-nloglik": Entry("pointwise.gamma_nloglik"),
    "gamma-deviance": Entry("pointwise.gamma_deviance"),
    "tweedie-nloglik": Entry("pointwise.tweedie_nloglik", argument="variance power"),
    "logloss": Entry("pointwise.logloss"),
    "error": Entry("pointwise.error", argument="threshold"),
    "mlogloss": Entry("multiclass.mlogloss"),
    "merror": Entry("multiclass.merror"),
    "auc": Entry("curves.auc", maximize=True, unit="table"),
    "aucpr": Entry("curves.aucpr", maximize=True, unit="table"),
    "ams": Entry("curves.ams", maximize=True, argument="share of rows", unit="table"),
    "ndcg": Entry("ranking.ndcg", maximize=True, argument="cut-off", minus=True, unit="query"),
    "map": Entry(
        "ranking.average_precision", maximize=True, argument="cut-off", minus=True, unit="query"
    ),
    "pre": Entry("ranking.precision", maximize=True, argument="cut-off", minus=True, unit="query"),
    "cox-nloglik": Entry("survival.cox_nloglik", unit="table"),
    "aft-nloglik": Entry("survival.aft_nloglik"),
    "interval-regression-accuracy": Entry("survival.interval_accuracy", maximize=True),
}


@dataclass(frozen=True)
class Metric:
    """A score of predictions, under the name that logs print."""

    name: str
    maximize: bool
    _score: Score
    _unit: Unit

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
        if (
            labels.workers.size > 1
            and self._unit != "row"
            and (self._unit == "table" or labels.groups is None)
        ):
            columns, labels = labels.gathered(columns), labels.whole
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
    request = Request(name, argument, name.endswith("-"), parameters or {})
    return Metric(name, entry.maximize, build(request), entry.unit)


def suggest_metric(name: str, known: Collection[str]) -> str:
    """Return a hint at the known metric that was meant, or ""."""
    rates = [repr(rate) for rate in ("error", "merror") if rate in known]
    if rates and name in ("acc", "accuracy"):
        return f" Use {' or '.join(rates)}, which is 1 - accuracy."
    return suggest(name, known)


def _argument(name: str, text: str, entry: Entry) -> float:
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
