"""The tasks: one entry each, with the objectives that serve it and the metrics that judge it."""

from typing import NamedTuple

from gradwood.metrics.table import suggest_metric
from gradwood.runtime.errors import GradwoodError, suggest


class Task(NamedTuple):
    """The first objective is the default, and the first metric leads by default."""

    objectives: tuple[str, ...]
    metrics: tuple[str, ...]
    other_metrics: tuple[str, ...]


_FOR_NUMBERS = (
    "rmse",
    "mae",
    "mape",
    "rmsle",
    "mphe",
    "poisson-nloglik",
    "gamma-deviance",
    "gamma-nloglik",
    "tweedie-nloglik",
)

TASKS = {
    "binary": Task(("binary:logistic",), ("logloss", "error", "auc"), ("aucpr",)),
    "multiclass": Task(("multi:softprob",), ("mlogloss", "merror"), ("auc", "aucpr")),
    "regression": Task(
        (
            "reg:squarederror",
            "reg:absoluteerror",
            "reg:pseudohubererror",
            "reg:squaredlogerror",
            "reg:logistic",
            "reg:gamma",
            "reg:tweedie",
        ),
        ("rmse", "mae"),
        _FOR_NUMBERS,
    ),
    "count": Task(("count:poisson", "reg:tweedie"), ("poisson-nloglik", "rmse"), _FOR_NUMBERS),
    "quantile": Task(("reg:quantileerror",), ("quantile",), ()),
    "ranking": Task(
        ("rank:ndcg", "rank:pairwise", "rank:map"), ("ndcg@10",), ("ndcg", "map", "pre", "auc")
    ),
}


def check_task(task: str) -> None:
    if task not in TASKS:
        raise GradwoodError(
            f"There is no task {task!r}.{suggest(str(task), TASKS)} "
            f"--task is one of {', '.join(TASKS)}."
        )


def metric_name(metric: object) -> str:
    if not isinstance(metric, str):
        raise GradwoodError(
            f"--metric is the name of a score, such as 'auc' or 'mae', not {metric!r}. For a "
            "function of your own, use gradwood.Learner or gradwood.xgb."
        )
    return metric.strip().lower()


def implies_classes(metric: str | None) -> bool | None:
    """Say whether a metric is for classes or for numbers, or None if it doesn't tell."""
    name = (metric or "").partition("@")[0]
    of_classes = {
        it for task in ("binary", "multiclass") for part in TASKS[task][1:] for it in part
    }
    return True if name in of_classes else False if name in _FOR_NUMBERS else None


def choose_metrics(task: str, first: str | None) -> list[str]:
    """Return the metrics to report, led by the one asked for."""
    _, usual, others = TASKS[task]
    if first is None:
        return list(usual)
    first = metric_name(first)
    if task == "multiclass" and first in ("logloss", "error"):
        first = f"m{first}"
    known = list(dict.fromkeys(name.partition("@")[0] for name in (*usual, *others)))
    if first.partition("@")[0].removesuffix("-") not in known:
        raise GradwoodError(
            f"--metric {first!r} does not judge a {task} model.{suggest_metric(first, known)} "
            f"Choose from {', '.join(known)}."
        )
    return list(dict.fromkeys([first, *usual]))
