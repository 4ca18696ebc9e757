"""The defaults for trees, and the user's changes to them. They depend on a table's shape alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradwood.auto.data import exact_sums, losses
from gradwood.auto.data.dataset import Rows
from gradwood.auto.options.net import NET_KINDS, check_changes
from gradwood.auto.options.tasks import TASKS, check_task, metric_name
from gradwood.boost.param_types import FLAG, ParameterType, integer, number
from gradwood.boost.params.table import PARAMETERS, parse_parameters
from gradwood.matrix.row_view import RowView
from gradwood.runtime.errors import GradwoodError, import_extra, suggest
from gradwood.tables import Feature, Label
from gradwood.trees.cuda import require_gpu, require_one_worker

MODELS = ("trees", "net", "blend")
EFFORTS = ("normal", "fast")
MAX_ROUNDS = 3000
_FOLDS = 5
_MAX_FOLDED_ROWS, _MAX_FOLDED_CELLS = 150_000, 30_000_000

# These are not the engine's, so its table lacks them. The aliases are XGBoost's.
_OWN_KINDS: dict[str, ParameterType] = {
    "rounds": integer(1),
    "patience": integer(1),
    "folds": integer(1, 100),
    "target_means": FLAG,
    "pairs": integer(0, 1000),
    "min_level_rows": integer(1),
    "race": FLAG,
    "hide_categories": FLAG,
}
_OWN_NAMES = {
    **{name: name for name in _OWN_KINDS},
    **dict.fromkeys(("n_estimators", "num_boost_round", "num_round"), "rounds"),
    "early_stopping_rounds": "patience",
}
_NOT_FOR_USERS = (
    *("num_class", "num_target", "process_type", "disable_default_eval_metric"),
    *("feature_selector", "top_k", "tolerance"),
    *("expectile_alpha", "aft_loss_distribution", "aft_loss_distribution_scale"),
)
# The start of a parameter's name, and a part of the name of each objective or metric that reads it.
_READERS = {
    "scale_pos_weight": ("logistic",),
    "huber_slope": ("huber", "mphe"),
    "tweedie_variance_power": ("reg:tweedie",),
    "lambdarank_": ("rank:",),
    "ndcg_exp_gain": ("rank:",),
}
_RULED_OUT = (
    ("monotone_constraints", "pairs"),
    ("interaction_constraints", "pairs"),
    ("interaction_constraints", "target_means"),
)


@dataclass(frozen=True)
class Request:
    """What the user asked for, checked before any data is read."""

    task: str | None
    metric: str | None
    seed: int
    threads: int | None
    model: str
    effort: str
    time_limit: float | None
    parameters: Mapping[str, Any]
    net_parameters: Mapping[str, Any]
    rounds: int = MAX_ROUNDS
    patience: int = 30
    folds: int | None = None  # None leaves it to the table's size
    target_means: bool = True
    pairs: int | None = None  # likewise
    min_level_rows: int = 3
    race: bool = True
    hide_categories: bool | None = None  # None leaves it to the race
    refit: bool = True
    positive: Any = None
    #: 1 to finish a run from a checkpoint of version 1, with the defaults that it began with.
    version: int = 2

    @property
    def races(self) -> bool:
        return self.race and self.effort != "fast"

    @property
    def aim(self) -> str | None:
        """The metric that chooses the objective."""
        return self.metric if self.version > 1 else None


def read_request(
    changes: Mapping[str, Any],
    task: str | None,
    metric: str | None,
    seed: int,
    threads: int | None,
    model: str = "trees",
    effort: str = "normal",
    time_limit: float | None = None,
) -> Request:
    for flag, value, choices in (("--model", model, MODELS), ("--effort", effort, EFFORTS)):
        if value not in choices:
            raise GradwoodError(
                f"{flag} is one of {', '.join(choices)}, not {value!r}."
                f"{suggest(str(value), choices)}"
            )
    metric = None if metric is None else metric_name(metric)
    if time_limit is not None:
        time_limit = _parse("--time-limit", number(0, above=True), time_limit)
    known, own = [*PARAMETERS, *_OWN_NAMES, *NET_KINDS], {}
    for name, value in changes.items():
        if not is_parameter(name):
            raise GradwoodError(f"Unknown parameter {name!r}.{suggest(str(name), known)}")
        if name in _NOT_FOR_USERS or (name, value) == ("booster", "gblinear"):
            raise GradwoodError(f"{name}={value} cannot be set here. Use gradwood.xgb for that.")
        if name in _OWN_NAMES:
            kind = _OWN_KINDS[_OWN_NAMES[name]]
            own[_OWN_NAMES[name]] = _parse(f"parameter {name!r}", kind, value)
    check_changes(changes, model)
    for_net = {
        name: _parse(f"parameter {name!r}", kind, changes[name])
        for name, kind in NET_KINDS.items()
        if name in changes
    }
    if model != "trees":
        import_extra("torch", "torch", f"--model {model}")
    given = {**parse_parameters({"seed": seed, "nthread": threads}), **_for_engine(changes)}
    if given.get("device", "cpu") != "cpu":
        require_one_worker()
        require_gpu()
    task = implied_task(changes) if task is None else task
    if task is not None:
        check_task(task)
    if "quantile_alpha" in given and task != "quantile":
        raise GradwoodError(f"quantile_alpha is for --task quantile, not {task}.")
    if named := given.pop("eval_metric", ()):
        if metric not in (None, named[-1]):
            raise GradwoodError(f"--metric is {metric} and eval_metric {named[-1]}. Give one.")
        metric = named[-1]  # as in XGBoost, the last one stops training
    # A derived feature would let a column act in ways that its constraint forbids.
    for constraint, name in _RULED_OUT:
        if given.get(constraint):
            if own.get(name):
                raise GradwoodError(f"{name} cannot keep to {constraint}. Leave one of them out.")
            own[name] = 0
    if own.get("hide_categories") and not own.get("target_means", True):
        raise GradwoodError("hide_categories needs target means. Leave it out.")
    seed, threads = given.pop("seed", 0), given.pop("nthread", None)
    return Request(task, metric, seed, threads, model, effort, time_limit, given, for_net, **own)


def is_parameter(name: str) -> bool:
    return name in PARAMETERS or name in _OWN_NAMES or name in NET_KINDS


def implied_task(changes: Mapping[str, Any]) -> str | None:
    given = _for_engine(changes)
    if "quantile_alpha" in given:
        return "quantile"
    return next((name for name in TASKS if given.get("objective") in TASKS[name].objectives), None)


def fold_count(request: Request, label: Label, rows: Rows) -> int:
    """Return the folds to ask for. A large table gains little from more than one."""
    if request.folds is not None:
        return request.folds
    if isinstance(rows.x, RowView):
        return 1
    stored = rows.x.size if isinstance(rows.x, np.ndarray) else len(rows.x.values)
    cells = stored * (len(label.classes) if label.task == "multiclass" else 1)
    small = len(rows) <= _MAX_FOLDED_ROWS and cells <= _MAX_FOLDED_CELLS
    return _FOLDS if small and request.effort != "fast" else 1


def tree_parameters(
    request: Request, label: Label, features: Sequence[Feature], rows: Rows, offset: float = 0.0
) -> dict[str, Any]:
    """Return the engine's parameters: the defaults for these rows, under the user's changes."""
    objectives = TASKS[label.task].objectives
    n_outputs = len(label.classes) if label.task == "multiclass" else 1
    # A lower rate gains a little accuracy for proportionally more rounds, which large jobs feel.
    work = rows.total * n_outputs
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
        # Most rows are soon sure not to be of a class, and then its hessians are tiny.
        parameters.update({"num_class": n_outputs, "lambda": 0.3, "min_child_weight": 0.01})
    elif label.task == "quantile":
        parameters["quantile_alpha"] = (0.1, 0.5, 0.9)
    elif label.task == "ranking" and exact_sums.count(
        rows, lambda span: ~np.isin(rows.labels[span], np.arange(32))
    ):
        parameters["ndcg_exp_gain"] = False  # 2 ** label suits only small grades
    aimed = losses.parameters_for(request.aim, label.task, rows, request.parameters)
    parameters.update({**aimed, **request.parameters})
    if parameters["objective"] not in objectives and not aimed:
        raise GradwoodError(
            f"The objective {parameters['objective']!r} does not serve --task {label.task}."
            f"{suggest(parameters['objective'], objectives)} Choose from {', '.join(objectives)}."
        )
    _refuse_unused(request, parameters["objective"])
    if label.task == "quantile":
        parameters["quantile_alpha"] = sorted(set(parameters["quantile_alpha"]))
    if offset and "base_score" in parameters:
        parameters["base_score"] = np.subtract(parameters["base_score"], offset).tolist()
    return _with_feature_numbers(parameters, [feature.name for feature in features])


def own_changes(request: Request) -> dict[str, Any]:
    """Return what was asked for besides the engine's parameters, as `--set` would take it."""
    names = ("patience", "target_means", "min_level_rows")
    found = {
        it: getattr(request, it) for it in names if getattr(request, it) != getattr(Request, it)
    }
    return found | ({"eval_metric": request.metric} if request.metric else {})


def _refuse_unused(request: Request, objective: str) -> None:
    in_use = f"{objective} {request.metric}"
    for name in request.parameters:
        for start, readers in _READERS.items():
            if name.startswith(start) and not any(reader in in_use for reader in readers):
                raise GradwoodError(
                    f"{name} has no effect with the objective {objective}. Leave it out, or set "
                    "an objective that uses it."
                )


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


def _for_engine(changes: Mapping[str, Any]) -> dict[str, Any]:
    return parse_parameters({name: changes[name] for name in changes if name in PARAMETERS})


def _parse(subject: str, kind: ParameterType, value: Any) -> Any:
    try:
        return kind.parse(value)
    except (KeyError, OverflowError, TypeError, ValueError):
        raise GradwoodError(
            f"Invalid value {value!r} for {subject}: it must be {kind.allowed}."
        ) from None
