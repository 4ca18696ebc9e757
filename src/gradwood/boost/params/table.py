"""The table of parameters. Validation, the saved configuration and the docs all read it."""

import reprlib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from gradwood.boost.objectives.softmax import NUM_CLASS
from gradwood.boost.objectives.table import OBJECTIVES
from gradwood.boost.param_types import (
    DIRECTIONS,
    FEATURE_GROUPS,
    FLAG,
    NAME,
    NAMES,
    NON_NEGATIVE,
    PROBABILITY,
    Parameter,
    choice,
    integer,
    number,
    numbers,
)
from gradwood.runtime.errors import GradwoodError, suggest

#: A mapping, or pairs in which `eval_metric` may repeat.
Arguments = Mapping[str, Any] | Iterable[tuple[str, Any]]


_DEVICES = ("cpu", "cuda", "cuda:0", "gpu", "gpu:0")
_DEVICE = NAME._replace(allowed="`cpu` or `cuda`")
_FRACTION = number(0, 1, above=True)
_NO_EFFECT = "Tunes XGBoost's implementation; accepted, and has no effect."


def _declared(ranking: bool) -> tuple[Parameter, ...]:
    """Return the objectives' parameters, but for the two that other sections list."""
    chosen = [each for each in OBJECTIVES.values() if (each.task == "ranking") == ranking]
    by_name = {p.name: p for each in chosen for block in each.parameters.values() for p in block}
    return tuple(p for p in by_name.values() if p.name not in ("num_class", "max_delta_step"))


# fmt: off
SECTIONS: dict[str, tuple[Parameter, ...]] = {
    "General": (
        Parameter("booster", "gbtree", choice("gbtree", "dart", "gblinear"),
                  "Trees, trees with dropout, or a linear model."),
        Parameter("objective", "reg:squarederror", NAME,
                  "The loss to minimise. Its default is `multi:softmax` if `num_class` is set."),
        Parameter("eval_metric", (), NAMES,
                  "Metrics for evaluation sets. If unset, the objective's default."),
        Parameter("disable_default_eval_metric", False, FLAG,
                  "Leave out the objective's default metric."),
        Parameter("base_score", None, numbers(number()),
                  "The prediction before any round. If unset, estimated from the labels."),
        Parameter("boost_from_average", True, FLAG,
                  "If false, an unset `base_score` is 0.5 rather than estimated."),
        NUM_CLASS,
        Parameter("num_target", 1, integer(1, 2**20),
                  "The number of outputs of a custom objective, if the labels don't show it."),
        Parameter("seed", 0, integer(), "The seed of all sampling.", "random_state"),
        Parameter("nthread", 0, integer(),
                  "Threads; 0 or less means all. The model never depends on it.", "n_jobs"),
        Parameter("device", "cpu", _DEVICE, "Where to train and predict. See [GPU](../gpu.md)."),
        Parameter("verbosity", 1, integer(0, 3), "0 silences the warning about unknown names."),
        Parameter("validate_parameters", True, FLAG, "Warn of unknown parameter names."),
    ),
    "Trees": (
        Parameter("eta", 0.3, NON_NEGATIVE,
                  "The learning rate. Its default is 0.5 for `gblinear`.", "learning_rate"),
        Parameter("gamma", 0.0, NON_NEGATIVE,
                  "The minimum gain that a split needs.", "min_split_loss"),
        Parameter("lambda", 1.0, NON_NEGATIVE,
                  "The L2 penalty on weights. Its default is 0 for `gblinear`.", "reg_lambda"),
        Parameter("alpha", 0.0, NON_NEGATIVE, "The L1 penalty on weights.", "reg_alpha"),
        Parameter("max_depth", 6, integer(0), "The depth of a tree; 0 means no limit."),
        Parameter("max_leaves", 0, integer(0), "The leaves of a tree; 0 means no limit."),
        Parameter("grow_policy", "depthwise", choice("depthwise", "lossguide"),
                  "Grow a level at a time, or always at the leaf that gains most."),
        Parameter("min_child_weight", 1.0, NON_NEGATIVE, "The minimum sum of hessians in a child."),
        Parameter("max_delta_step", None, NON_NEGATIVE,
                  "The largest leaf weight; 0 means no limit. If unset, 0.7 for `count:poisson` "
                  "and otherwise 0."),
        Parameter("subsample", 1.0, _FRACTION, "The fraction of rows that each tree sees."),
        Parameter("sampling_method", "uniform", choice("uniform", "gradient_based"),
                  "Sample rows evenly, or in proportion to the size of their gradients."),
        Parameter("colsample_bytree", 1.0, _FRACTION, "The fraction of features for each tree."),
        Parameter("colsample_bylevel", 1.0, _FRACTION,
                  "The fraction of a tree's features per level."),
        Parameter("colsample_bynode", 1.0, _FRACTION,
                  "The fraction of a level's features per node."),
        Parameter("max_bin", 256, integer(2), "The maximum number of bins for a numeric feature."),
        Parameter("max_thresholds", 0, integer(0),
                  "A node tries only this many thresholds of each numeric feature, evenly spaced "
                  "from a random start, which smooths the model; 0 tries all. XGBoost lacks it."),
        Parameter("min_data_in_leaf", 0, integer(0),
                  "The minimum number of rows in a child; 0 means no limit. A row counts once if "
                  "the tree sampled it and its weight is above zero. Counting slows training. "
                  "XGBoost lacks it.", "min_child_samples"),
        Parameter("refit_leaves", False, FLAG,
                  "`subsample` applies only to the choice of splits, and the leaves take their "
                  "values from all the rows. XGBoost lacks it."),
        Parameter("split_projections", 0, integer(0),
                  "Grow one tree for all the outputs, with splits chosen on this many random sums "
                  "of their gradients; 0 means not to. It implies vector leaves and "
                  "`refit_leaves`. XGBoost lacks it."),
        Parameter("tree_method", "auto", choice("auto", "hist", "approx", "exact"),
                  "All four run on the histogram grower. `exact` then moves each threshold halfway "
                  "between the values that it separates."),
        Parameter("num_parallel_tree", 1, integer(1),
                  "Trees for each output in each round, which share the learning rate."),
        Parameter("monotone_constraints", (), DIRECTIONS,
                  "Make predictions fall (-1) or rise (1) with a feature."),
        Parameter("interaction_constraints", (), FEATURE_GROUPS,
                  "Groups of features that may share a path from root to leaf."),
        Parameter("max_cat_to_onehot", 4, integer(1),
                  "With fewer categories than this, a split sets one against the rest."),
        Parameter("max_cat_threshold", 64, integer(1), "Limits the categories in a split's set."),
        Parameter("multi_strategy", "one_output_per_tree",
                  choice("one_output_per_tree", "multi_output_tree"),
                  "A tree for each output, or one tree with vector leaves."),
        Parameter("updater", (), NAMES,
                  "Steps of a round: a grower, `refresh`, `prune`. For `gblinear`, `shotgun` or "
                  "`coord_descent`."),
        Parameter("process_type", "default", choice("default", "update"),
                  "`update` passes a model's trees through `refresh` or `prune`, a round at a "
                  "time, and grows none."),
        Parameter("refresh_leaf", True, FLAG,
                  "Whether `refresh` sets leaf values as well as gains and covers."),
        Parameter("default_direction", "learn", choice("learn"),
                  "The side that missing values take is always learned."),
    ),
    "Dropout": (
        Parameter("rate_drop", 0.0, PROBABILITY,
                  "The probability that a tree is dropped for a round."),
        Parameter("one_drop", False, FLAG, "Always drop at least one tree."),
        Parameter("skip_drop", 0.0, PROBABILITY, "The probability that a round drops nothing."),
        Parameter("sample_type", "uniform", choice("uniform", "weighted"),
                  "Drop trees evenly, or in proportion to their weights."),
        Parameter("normalize_type", "tree", choice("tree", "forest"),
                  "A new tree weighs as much as one dropped tree, or as all of them."),
    ),
    "Linear model": (
        Parameter("feature_selector", "cyclic",
                  choice("cyclic", "shuffle", "random", "greedy", "thrifty"),
                  "The order in which weights are updated."),
        Parameter("top_k", 0, integer(0),
                  "Features per round for `greedy` and `thrifty`; 0 is all."),
        Parameter("tolerance", 0.0, NON_NEGATIVE,
                  "Stop updating once no weight moves further than this in a round."),
    ),
    "Objectives": _declared(ranking=False),
    "Ranking": _declared(ranking=True),
    "Accepted for compatibility": (
        Parameter("seed_per_iteration", False, FLAG,
                  "Random draws always depend on just the seed and the round."),
        Parameter("sparse_threshold", 0.2, PROBABILITY, _NO_EFFECT),
        Parameter("opt_dense_col", 1.0, PROBABILITY, _NO_EFFECT),
        Parameter("max_cached_hist_node", None, integer(), _NO_EFFECT),
        Parameter("debug_synchronize", False, FLAG, _NO_EFFECT),
        Parameter("fail_on_invalid_gpu_id", False, FLAG,
                  "In `gradwood.xgb`, raise rather than use the CPU where there is no GPU."),
    ),
}
# fmt: on

#: Every parameter, under its name and under its alias.
PARAMETERS = {
    name: parameter
    for section in SECTIONS.values()
    for parameter in section
    for name in (parameter.name, parameter.alias)
    if name
}

_DEFAULTS = {p.name: p.default for p in PARAMETERS.values() if p.default is not None}
_LINEAR_DEFAULTS = {"eta": 0.5, "lambda": 0.0}
_FOR_A_GPU = " For a GPU, set device='cuda'."
#: For names and values that XGBoost's scripts have, and whose nearest spelling would mislead.
_HINTS = {
    **dict.fromkeys(("n_estimators", "num_boost_round"), " Give the number of rounds to `train`."),
    **dict.fromkeys(("gpu_id", "predictor", "gpu_hist"), _FOR_A_GPU),
}


def parse_parameters(arguments: Arguments, *, strict: bool = True) -> dict[str, Any]:
    """Return checked values under their main names, leaving out any that are None.

    An unknown name is an error if `strict`, and is otherwise left out.
    """
    parsed: dict[str, Any] = {}
    # As in XGBoost, of a name and its alias the later in the alphabet wins: `learning_rate`.
    for name, value in sorted(as_pairs(arguments), key=lambda pair: pair[0]):
        if name not in PARAMETERS:
            if strict:
                raise GradwoodError(_unknown(name))
        elif value is not None:
            parameter = PARAMETERS[name]
            hint = _HINTS.get(value, "") if isinstance(value, str) else ""
            value = parameter.kind.checked(value, f"parameter {name!r}", hint)
            if name == "eval_metric":
                value = tuple(dict.fromkeys((*parsed.get(name, ()), *value)))
            parsed[parameter.name] = value
    if parsed.get("device", "cpu") not in _DEVICES:
        raise GradwoodError(
            f"Invalid argument for `device`: device={parsed['device']!r} is not available. Use "
            "'cpu' or 'cuda', and choose among GPUs with CUDA_VISIBLE_DEVICES."
        )
    return parsed


def as_pairs(arguments: Arguments) -> list[tuple[str, Any]]:
    """Return (name, value) pairs from a mapping or from pairs."""
    try:
        pairs = arguments.items() if isinstance(arguments, Mapping) else arguments
        return [(str(name), value) for name, value in pairs]
    except (TypeError, ValueError):
        raise TypeError(
            f"Parameters are a dict or a list of (name, value), not {reprlib.repr(arguments)}."
        ) from None


def warn_of_unknown(pairs: Iterable[tuple[str, Any]]) -> None:
    """Warn once for each name that is not in the table."""
    for name, value in pairs:
        if name not in PARAMETERS and value is not None:
            warnings.warn(f"{_unknown(name)} It is not used.", UserWarning, stacklevel=4)


_WITH_PROJECTIONS = {"refit_leaves": True, "multi_strategy": "multi_output_tree"}


def with_defaults(parsed: Mapping[str, Any]) -> dict[str, Any]:
    """Add the defaults. A parameter whose default is None stays absent."""
    linear = _LINEAR_DEFAULTS if parsed.get("booster") == "gblinear" else {}
    classes = {"objective": "multi:softmax"} if parsed.get("num_class", 0) > 1 else {}
    implied = _WITH_PROJECTIONS if parsed.get("split_projections") else {}
    for name, value in implied.items():
        if parsed.get(name, value) != value:
            raise GradwoodError(
                f"split_projections needs {name}={value}, and it is {parsed[name]}. Change one."
            )
    return {**_DEFAULTS, **linear, **classes, **implied, **parsed}


def _unknown(name: str) -> str:
    return f"Unknown parameter {name!r}.{_HINTS.get(name) or suggest(name, PARAMETERS)}"
