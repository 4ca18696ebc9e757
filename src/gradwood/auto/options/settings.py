"""The training settings: the user's options and `set` parameters, parsed and validated."""

import ast
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradwood.auto.options.fit_options import FitOptions
from gradwood.auto.options.net import NET_PARAMETERS, check_model_parameters
from gradwood.auto.options.tasks import TASKS, metric_name, task_of
from gradwood.boost.param_types import FLAG, ParameterType, integer, number
from gradwood.boost.params.table import PARAMETERS, parse_parameters
from gradwood.loop.callback import Callback
from gradwood.runtime.errors import GradwoodError, Option, import_extra, suggest
from gradwood.trees.cuda import require_gpu, require_one_worker

#: The members of each kind of model.
MODELS = {"trees": ["trees"], "net": ["net"], "blend": ["trees", "net"]}
MAX_ROUNDS = 3000
#: What an entry of `mix` may turn on or off, besides setting the engine's parameters.
SWITCHES = ("pairs", "hide_categories")
TIME_PARAMETERS = ("trend", "keep_last_time")
_MIXABLE = (
    *("eta", "max_depth", "max_bin", "max_thresholds", "lambda", "min_child_weight"),
    *("colsample_bynode", *SWITCHES),
)
_HIGH_EFFORT_PATIENCE = 75  # its rate is lower


def _mix(value: Any) -> tuple[dict[str, Any], ...]:
    if str(value).lower() in ("0", "false"):
        return ()
    changes = list(map(dict, ast.literal_eval(value) if isinstance(value, str) else value))
    if not all(name in _MIXABLE for change in changes for name in change):
        raise ValueError
    kinds = {name: FLAG if name in SWITCHES else PARAMETERS[name].kind for name in _MIXABLE}
    return tuple({name: kinds[name].parse(it[name]) for name in it} for it in changes)


# The parameters that are fields of `TrainSettings`, and XGBoost's names for some of them.
_FIT_PARAMETERS: dict[str, ParameterType] = {
    "rounds": integer(1),
    "patience": integer(1),
    "folds": integer(1, 100),
    "target_means": FLAG,
    "value_means": FLAG,
    "pairs": integer(0, 1000),
    "min_level_rows": integer(1),
    "race": FLAG,
    "hide_categories": FLAG,
    "mix": ParameterType(f"false, or a list of changes to {', '.join(_MIXABLE)}", _mix),
    "trend": FLAG,
    "keep_last_time": FLAG,
}
_ALIASES = dict.fromkeys(("n_estimators", "num_boost_round", "num_round"), "rounds")
_ALIASES["early_stopping_rounds"] = "patience"
PARAMETER_NAMES = (*PARAMETERS, *_FIT_PARAMETERS, *_ALIASES, *NET_PARAMETERS)

_UNSUPPORTED = (
    *("num_class", "num_target", "process_type", "disable_default_eval_metric"),
    *("feature_selector", "top_k", "tolerance"),
    "expectile_alpha",
)
# A derived feature would let a column act in ways that its constraint forbids.
_INCOMPATIBLE = (
    ("monotone_constraints", "pairs"),
    ("interaction_constraints", "pairs"),
    ("interaction_constraints", "target_means"),
)


@dataclass(frozen=True)
class TrainSettings:
    """Checkpoints store these by field name, so renaming a field needs a migration."""

    task: str | None = None
    metric: str | None = None
    seed: int = 0
    threads: int | None = None
    model: str = "trees"
    effort: str = "normal"
    time_limit: float | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)  # the boosting engine's
    net_parameters: Mapping[str, Any] = field(default_factory=dict)
    rounds: int = MAX_ROUNDS
    patience: int = 30
    folds: int | None = None  # None leaves it to the table's size
    target_means: bool = True
    value_means: bool | None = None  # only False makes a difference
    pairs: int | None = None  # None leaves it to the search
    min_level_rows: int = 3
    race: bool = True  # whether to search for tree settings
    hide_categories: bool | None = None  # None leaves it to that search
    mix: Sequence[Mapping[str, Any]] | None = None  # changes that the folds take in turn; likewise
    trend: bool | None = None  # None leaves it to validation
    keep_last_time: bool | None = None  # never False, which checkpoints would tell from None
    refit: bool = True
    positive: Any = None
    callbacks: Sequence[Callback] = ()
    #: Lower to finish a run from an earlier version's checkpoint, with the defaults that it had.
    version: int = 3

    @property
    def searches(self) -> bool:
        return self.race and self.effort != "fast" and not self.mix

    @property
    def objective_metric(self) -> str | None:
        """The metric that chooses the objective."""
        return self.metric if self.version > 1 else None

    def non_defaults(self) -> dict[str, Any]:
        """Return the settings to record beside the engine's parameters, as `set` takes them."""
        names = "patience", "target_means", "value_means", "min_level_rows", *TIME_PARAMETERS
        given = {name: vars(self)[name] for name in names}
        changed = {name: value for name, value in given.items() if value != vars(type(self))[name]}
        return changed | ({"eval_metric": self.metric} if self.metric else {})


def read_settings(options: FitOptions) -> TrainSettings:
    options = options.with_defaults()
    changes, time_limit = dict(options.set or {}), options.time_limit
    model, effort = str(options.model), str(options.effort)
    if options.device not in (None, "cpu"):
        changes["device"] = options.device
    _check_choice("model", model, list(MODELS))
    _check_choice("effort", effort, ("normal", "fast", "high"))
    metric = None if options.metric is None else metric_name(options.metric)
    if time_limit is not None:
        time_limit = number(0, above=True).checked(time_limit, "the time limit")
    for name, value in changes.items():
        if name not in PARAMETER_NAMES:
            raise GradwoodError(f"Unknown parameter {name!r}.{suggest(str(name), PARAMETER_NAMES)}")
        if name in _UNSUPPORTED or (name, value) == ("booster", "gblinear"):
            raise GradwoodError(f"{name}={value} cannot be set here. Use gradwood.xgb for that.")
    fields = _parse_all(changes, _FIT_PARAMETERS)
    check_model_parameters(changes, model)
    fields["net_parameters"] = _parse_all(changes, NET_PARAMETERS)
    if "net" in MODELS[model]:
        import_extra("torch", "torch", "Training a net")
    engine = parse_parameters({"seed": options.seed, "nthread": options.threads})
    engine |= _engine_parameters(changes)
    if engine.get("device", "cpu") != "cpu":
        require_one_worker()
        require_gpu()
    task = implied_task(changes) if options.task is None else options.task
    if task is None and options.event is not None:
        task = "survival"
    if (task == "survival") != (options.event is not None):
        advice = ", the column that says whether each time ended in the event, go together."
        raise GradwoodError(Option("task", "survival"), " and ", Option("event"), advice)
    if options.exposure is not None and task not in (None, "count", "regression"):
        raise GradwoodError(Option("exposure"), f" is for counts and amounts, not for {task}.")
    if task is not None:
        _check_choice("task", task, TASKS)
    if "quantile_alpha" in engine and task != "quantile":
        raise GradwoodError("quantile_alpha is for ", Option("task", "quantile"), f", not {task}.")
    if named := engine.pop("eval_metric", ()):
        if metric not in (None, named[-1]):
            advice = f" differs from eval_metric={named[-1]}. Give one."
            raise GradwoodError(Option("metric", metric), advice)
        metric = named[-1]  # as in XGBoost, the last one stops training
    for constraint, name in _INCOMPATIBLE:
        if engine.get(constraint):
            if fields.get(name):
                raise GradwoodError(f"{name} cannot keep to {constraint}. Leave one of them out.")
            fields[name] = 0
    for name in "hide_categories", "value_means":
        if fields.get(name) and not fields.get("target_means", True):
            raise GradwoodError(f"{name} needs target means. Leave it out.")
    if fields.get("folds", 1) > 1 and options.valid is not None:
        raise GradwoodError(Option("valid"), " makes one split. Leave out the parameter folds.")
    if fields.get("trend") and options.time is None:
        raise GradwoodError("A trend needs ", Option("time"), ", the column that it follows.")
    fields["keep_last_time"] = fields.get("keep_last_time") or None
    if fields["keep_last_time"] and options.time is None:
        raise GradwoodError("keep_last_time needs ", Option("time"), ".")
    if effort == "high":
        fields.setdefault("patience", _HIGH_EFFORT_PATIENCE)
    callbacks = list(options.callbacks) if isinstance(options.callbacks, Iterable) else None
    if callbacks is None or not all(isinstance(callback, Callback) for callback in callbacks):
        raise GradwoodError("callbacks is a list of gradwood.loop.Callback objects.")
    fields |= {"refit": bool(options.refit), "positive": options.positive, "callbacks": callbacks}
    seed, threads = engine.pop("seed", 0), engine.pop("nthread", None)
    return TrainSettings(task, metric, seed, threads, model, effort, time_limit, engine, **fields)


def implied_task(changes: Mapping[str, Any]) -> str | None:
    engine = _engine_parameters(changes)
    return "quantile" if "quantile_alpha" in engine else task_of(engine.get("objective"))


def _check_choice(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        rule = f" is one of {', '.join(choices)}, not {value!r}.{suggest(str(value), choices)}"
        raise GradwoodError(Option(option), rule)


def _engine_parameters(changes: Mapping[str, Any]) -> dict[str, Any]:
    return parse_parameters({name: changes[name] for name in changes if name in PARAMETERS})


def _parse_all(changes: Mapping[str, Any], types: Mapping[str, ParameterType]) -> dict[str, Any]:
    """Parse the changes that `types` lists, under their canonical names."""
    return {
        canonical: types[canonical].checked(value, f"parameter {name!r}")
        for name, value in changes.items()
        if (canonical := _ALIASES.get(name, name)) in types
    }
