"""The tasks: one entry each, with the objectives that serve it and the metrics that judge it."""

from typing import NamedTuple

from gradwood.metrics.table import suggest_metric
from gradwood.runtime.errors import GradwoodError, suggest


class Task(NamedTuple):
    """The first objective is the default, and the first metric stops training by default."""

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


def choose_metrics(task: str, first: str | None) -> list[str]:
    """Return the metrics to report, led by the one asked for."""
    _, usual, others = TASKS[task]
    if first is None:
        return list(usual)
    first = first.strip().lower()
    if task == "multiclass" and first in ("logloss", "error"):
        first = f"m{first}"
    known = list(dict.fromkeys(name.partition("@")[0] for name in (*usual, *others)))
    if first.partition("@")[0].removesuffix("-") not in known:
        raise GradwoodError(
            f"--metric {first!r} does not judge a {task} model.{suggest_metric(first, known)} "
            f"Choose from {', '.join(known)}."
        )
    return list(dict.fromkeys([first, *usual]))
