"""Train on a Ray Dataset or a Spark DataFrame, and score one, on the cluster that holds it."""

from importlib import import_module
from numbers import Integral
from types import ModuleType
from typing import Any

from gradwood.auto.fit import fit as fit_table
from gradwood.auto.model.model import Model
from gradwood.auto.options.reading import check_keywords
from gradwood.runtime.errors import GradwoodError

__all__ = ["fit", "predict"]

#: A package whose tables are taken, and the module here that serves it.
_CLUSTERS = {"ray": "ray_data", "pyspark": "spark"}


def fit(table: Any, target: str, *, workers: Any, **options: Any) -> Model:
    """Return the model of `gradwood.fit`, trained by `workers` tasks with a share of rows each.

    `options` are that function's, and `valid` is a table of the same kind. With Ray, `workers`
    may be a `ScalingConfig`, and `run_config` goes to Ray Train.
    """
    cluster, valid = _cluster_of(table), options.pop("valid", None)
    known = [*(fit_table.__kwdefaults__ or ()), *cluster.OPTIONS]
    # A task would find these too, but only once the cluster has read the rows.
    reading: Any = {name: value for name, value in options.items() if name not in known}
    check_keywords(reading, known)
    if isinstance(workers, Integral) and (workers := int(workers)) < 1:
        raise GradwoodError(f"workers must be 1 or more, not {workers}.")
    if valid is not None and _cluster_of(valid) is not cluster:
        raise TypeError(f"valid must be a {type(table).__name__}, as the training rows are.")
    tables = {"table": table} | ({} if valid is None else {"valid": valid})
    return cluster.fit(tables, workers, {"target": target, **options})


def predict(model: Model, table: Any, *, interval: float | None = None) -> Any:
    """Return a lazy table of the same kind, with the columns of `predict_table` added."""
    if not isinstance(model, Model):
        raise TypeError(f"Give a model from fit or gradwood.load, not a {type(model).__name__}.")
    return _cluster_of(table).predict(model, table, interval)


def _cluster_of(table: Any) -> ModuleType:
    for kind in type(table).__mro__:
        package = kind.__module__.partition(".")[0]
        if package in _CLUSTERS and kind.__name__ in ("Dataset", "DataFrame"):
            return import_module(f"{__name__}.{_CLUSTERS[package]}")
    raise TypeError(
        f"Give a Ray Dataset or a Spark DataFrame, not a {type(table).__name__}. Files and other "
        "frames go to gradwood.fit and Model.predict."
    )
