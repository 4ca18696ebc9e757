"""The defaults for trees, and the user's changes to them. They depend on a table's shape alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradwood.auto.rows import Rows
from gradwood.auto.tasks import TASKS, check_task
from gradwood.boost.parameters import PARAMETERS, parse_parameters
from gradwood.boost.parsing import whole
from gradwood.runtime.errors import GradwoodError, suggest
from gradwood.tables import Feature, Label

MOST_ROUNDS = 3000
PATIENCE = 50

# These belong to the loop, so the engine's table lacks them. The aliases are XGBoost's.
_LOOP_NAMES = {
    **dict.fromkeys(("rounds", "n_estimators", "num_boost_round", "num_round"), "rounds"),
    **dict.fromkeys(("patience", "early_stopping_rounds"), "patience"),
}
_NOT_FOR_USERS = ("num_class", "num_target", "process_type", "disable_default_eval_metric")


@dataclass(frozen=True)
class Request:
    """What the user asked for, checked before any data is read."""

    task: str | None
    metric: str | None
    seed: int
    threads: int | None
    rounds: int
    patience: int
    parameters: Mapping[str, Any]


def read_request(
    changes: Mapping[str, Any],
    task: str | None,
    metric: str | None,
    seed: int,
    threads: int | None,
) -> Request:
    known = [*PARAMETERS, *_LOOP_NAMES]
    loop = {"rounds": MOST_ROUNDS, "patience": PATIENCE}
    for name, value in changes.items():
        if name not in known:
            raise GradwoodError(f"Unknown parameter {name!r}.{suggest(str(name), known)}")
        if name in _NOT_FOR_USERS or (name, value) == ("booster", "gblinear"):
            raise GradwoodError(f"{name}={value} cannot be set here. Use gradwood.xgb for that.")
        if name in _LOOP_NAMES:
            loop[_LOOP_NAMES[name]] = _count(name, value)
    given = {
        **parse_parameters({"seed": seed, "nthread": threads}),
        **parse_parameters({name: changes[name] for name in changes if name in PARAMETERS}),
    }
    if task is None and "quantile_alpha" in given:
        task = "quantile"
    elif task is None and "objective" in given:
        task = next((name for name in TASKS if given["objective"] in TASKS[name].objectives), None)
    if task is not None:
        check_task(task)
    if "quantile_alpha" in given and task != "quantile":
        raise GradwoodError(f"quantile_alpha is for --task quantile, not {task}.")
    if named := given.pop("eval_metric", ()):
        metric = named[-1]  # as in XGBoost, the last one stops training
    seed, threads = given.pop("seed", 0), given.pop("nthread", None)
    return Request(task, metric, seed, threads, loop["rounds"], loop["patience"], given)


def tree_parameters(
    request: Request, label: Label, features: Sequence[Feature], rows: Rows
) -> dict[str, Any]:
    """Return the engine's parameters: the defaults for these rows, under the user's changes."""
    objectives = TASKS[label.task].objectives
    n_outputs = len(label.classes) if label.task == "multiclass" else 1
    # A lower rate gains a little accuracy for proportionally more rounds, which large jobs feel.
    work = len(rows) * n_outputs
    parameters: dict[str, Any] = {
        "objective": objectives[0],
        "eta": 0.05 if work < 100_000 else 0.1 if work < 2_000_000 else 0.2,
        "max_depth": 6,
        "subsample": 0.8,
        # Of a handful of features, too small a share would often leave a node nothing useful.
        "colsample_bynode": 0.4 if len(features) >= 8 else 0.7 if len(features) >= 3 else 1.0,
        "lambda": 3.0,
        "min_child_weight": 0.1,
        "seed": request.seed,
    }
    if label.task == "multiclass":
        parameters["num_class"] = n_outputs
    elif label.task == "quantile":
        parameters["quantile_alpha"] = (0.1, 0.5, 0.9)
    elif label.task == "ranking" and not np.isin(rows.labels, np.arange(32)).all():
        parameters["ndcg_exp_gain"] = False  # 2 ** label suits only small grades
    parameters.update(request.parameters)
    if parameters["objective"] not in objectives:
        raise GradwoodError(
            f"The objective {parameters['objective']!r} does not serve --task {label.task}."
            f"{suggest(parameters['objective'], objectives)} Choose from {', '.join(objectives)}."
        )
    if label.task == "quantile":
        parameters["quantile_alpha"] = sorted(set(parameters["quantile_alpha"]))
    return _with_feature_numbers(parameters, [feature.name for feature in features])


def _with_feature_numbers(parameters: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Turn the names in constraints into positions, since the engine's matrix has no names."""

    def place(feature: str | int) -> int:
        if isinstance(feature, str) and feature not in names:
            raise GradwoodError(
                f"A constraint names {feature!r}, which is not a feature.{suggest(feature, names)}"
            )
        return names.index(feature) if isinstance(feature, str) else feature

    if isinstance(signs := parameters.get("monotone_constraints"), dict):
        by_place = {place(name): sign for name, sign in signs.items()}
        parameters["monotone_constraints"] = [by_place.get(i, 0) for i in range(len(names))]
    if groups := parameters.get("interaction_constraints"):
        parameters["interaction_constraints"] = [list(map(place, group)) for group in groups]
    return parameters


def _count(name: str, value: Any) -> int:
    kind = whole(1)
    try:
        return kind.parse(value)
    except (OverflowError, TypeError, ValueError):
        raise GradwoodError(
            f"Invalid value {value!r} for parameter {name!r}: it must be {kind.allowed}."
        ) from None
