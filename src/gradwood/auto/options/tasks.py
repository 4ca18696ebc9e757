"""The tasks: one entry each, with its valid objectives and metrics."""

from typing import NamedTuple

from gradwood.metrics.table import suggest_metric
from gradwood.runtime.errors import GradwoodError, Option


class Task(NamedTuple):
    """The first objective and metric are the defaults. `metrics` are always reported."""

    objectives: tuple[str, ...]
    metrics: tuple[str, ...]
    other_metrics: tuple[str, ...]


#: Scores of the predicted labels. Of several classes, they are means over the classes.
LABEL_METRICS = ("precision", "recall", "f1", "balanced_accuracy")
_SPELLINGS = dict.fromkeys(("balanced", "balanced-accuracy", "balanced accuracy"), LABEL_METRICS[3])
_SPELLINGS |= {"r²": "r2", "c-index": "concordance"}
_NUMBER_METRICS = (
    *("rmse", "mae", "r2", "mape", "rmsle", "mphe"),
    *("poisson-nloglik", "gamma-deviance", "gamma-nloglik", "tweedie-nloglik"),
)
_REGRESSION_OBJECTIVES = (
    *("reg:squarederror", "reg:absoluteerror", "reg:pseudohubererror", "reg:squaredlogerror"),
    *("reg:logistic", "reg:gamma", "reg:tweedie"),
)

QUANTITY_TASKS = ("regression", "count", "quantile")
TASKS = {
    "binary": Task(("binary:logistic",), ("logloss", "error", "auc", *LABEL_METRICS), ("aucpr",)),
    "multiclass": Task(
        ("multi:softprob",), ("mlogloss", "merror", *LABEL_METRICS), ("auc", "aucpr")
    ),
    "regression": Task(_REGRESSION_OBJECTIVES, ("rmse", "mae", "r2"), _NUMBER_METRICS),
    "count": Task(("count:poisson", "reg:tweedie"), ("poisson-nloglik", "rmse"), _NUMBER_METRICS),
    "quantile": Task(("reg:quantileerror",), ("quantile",), ()),
    "ranking": Task(
        ("rank:ndcg", "rank:pairwise", "rank:map"), ("ndcg@10",), ("ndcg", "map", "pre", "auc")
    ),
    "survival": Task(("survival:cox", "survival:aft"), ("concordance",), ()),
}


def task_of(objective: str | None) -> str | None:
    return next((name for name, task in TASKS.items() if objective in task.objectives), None)


def implies_classes(metric: str | None) -> bool | None:
    """Return whether a metric is for classes or for numbers, or None if it could be either."""
    name = (metric or "").partition("@")[0]
    for task in (TASKS["binary"], TASKS["multiclass"]):
        if name in (*task.metrics, *task.other_metrics):
            return True
    return False if name in _NUMBER_METRICS else None


def metric_name(metric: object) -> str:
    if not isinstance(metric, str):
        raise GradwoodError(
            Option("metric"),
            f" is the name of a score, such as 'auc' or 'mae', not {metric!r}. For a custom "
            "function, use gradwood.Learner or gradwood.xgb.",
        )
    name = metric.strip().lower()
    return _SPELLINGS.get(name, name)


def choose_metrics(task: str, first: str | None) -> list[str]:
    """Return the metrics to report, starting with the requested one."""
    _, reported, others = TASKS[task]
    if first is None:
        return list(reported)
    first = metric_name(first)
    if task == "multiclass" and first in ("logloss", "error"):
        first = f"m{first}"
    known = list(dict.fromkeys(name.partition("@")[0] for name in (*reported, *others)))
    if first.partition("@")[0].removesuffix("-") not in known:
        advice = f"{suggest_metric(first, known)} Choose from {', '.join(known)}."
        raise GradwoodError(Option("metric", first), f" is not valid for a {task} model.", advice)
    return list(dict.fromkeys([first, *reported]))
