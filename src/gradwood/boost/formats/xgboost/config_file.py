"""The configuration as JSON, laid out as XGBoost's `save_config` lays it out."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from gradwood.boost.formats.xgboost.fields import Fields
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.param_types import as_text
from gradwood.boost.params.identity import INCIDENTAL
from gradwood.boost.params.resolved import (
    LOSS_PARAMETERS,
    METRIC_BLOCKS,
    READ_BY_METRICS,
    Configuration,
)
from gradwood.boost.params.table import PARAMETERS, SECTIONS
from gradwood.runtime.errors import GradwoodError

_VERSION = [3, 2, 0]  # the release of XGBoost whose layout this follows

_GENERIC = (*INCIDENTAL, "fail_on_invalid_gpu_id", "seed", "seed_per_iteration")
_LEARNER = ("booster", "disable_default_eval_metric", "multi_strategy", "objective")
_ELSEWHERE = ("multi_strategy", "num_parallel_tree", "process_type", "tree_method", "updater")
_TREE = tuple(each.name for each in SECTIONS["Trees"] if each.name not in _ELSEWHERE)
_DROPOUT = tuple(each.name for each in SECTIONS["Dropout"])
_LINEAR = ("alpha", "eta", "feature_selector", "lambda", "top_k")
_OTHERS = (*LOSS_PARAMETERS, "boost_from_average", "num_target")
_PLACED = ("objective", "max_delta_step", "num_class")
_GROWERS = {"approx": "grow_histmaker", "exact": "grow_colmaker"}
# XGBoost's load_config requires each updater's block.
_UPDATER_BLOCKS, _HIST_BLOCK = {"grow_colmaker": "colmaker_train_param"}, "hist_train_param"


def write_config(
    configuration: Configuration, given: Mapping[str, Any], model: BoostedModel
) -> str:
    """Return every parameter as text, with the model's dimensions beside them."""
    values = configuration.values | {
        "max_delta_step": configuration.max_delta_step,
        "objective": configuration.objective.name,
    }
    rng_state = f"{values['seed']} {model.n_rounds}"
    learner = {
        "generic_param": _block(values, _GENERIC) | {"rng_state": rng_state},
        "gradient_booster": _booster(values, model),
        "learner_model_param": {
            "base_score": f"[{','.join(map(str, model.base_score))}]",
            "boost_from_average": as_text(model.boost_from_average),
            "num_class": str(model.n_classes),
            "num_feature": str(model.n_features),
            "num_target": str(model.n_targets),
        },
        "learner_train_param": _block(values, _LEARNER),
        "metrics": [_metric(metric.name, values) for metric in configuration.metrics],
        "objective": {"name": values["objective"], **configuration.objective.saved_state()},
    }
    # What only a metric or a custom objective reads has no place in the objective's block.
    placed = {*_PLACED, *dict(_parameters_in(learner["objective"]))}
    if others := tuple(name for name in _OTHERS if name in given and name not in placed):
        learner["other_param"] = _block(values, others)
    return json.dumps({"learner": learner, "version": _VERSION}, sort_keys=True)


def _block(values: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, str]:
    spellings = [(name, each) for name in names for each in (name, PARAMETERS[name].alias) if each]
    return {spelling: as_text(values[name]) for name, spelling in spellings}


def _metric(name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    block, names = METRIC_BLOCKS.get(name.removesuffix("-").partition("@")[0], ("", ()))
    return {"name": name} | ({block: _block(values, names)} if names else {})


def _booster(values: Mapping[str, Any], model: BoostedModel) -> dict[str, Any]:
    if values["booster"] == "gblinear":
        updater = as_text(values["updater"]) or "shotgun"
        return {
            "name": "gblinear",
            "gblinear_train_param": _block(values, ("tolerance",)) | {"updater": updater},
            "updater": {"linear_train_param": _block(values, _LINEAR)},
        }
    steps = values["updater"] or (_GROWERS.get(values["tree_method"], "grow_quantile_histmaker"),)
    directions = as_text(values["monotone_constraints"]) or "()"
    gbtree = {
        "name": "gbtree",
        "dart_train_param": _block(values, _DROPOUT),
        "gbtree_model_param": _block(values, ("num_parallel_tree",))
        | {"num_trees": str(len(model.body.trees))},
        "gbtree_train_param": _block(values, ("process_type", "tree_method"))
        | {"updater": as_text(steps), "updater_seq": as_text(steps)},
        "specified_updater": bool(values["updater"]),
        "tree_train_param": _block(values, _TREE) | {"monotone_constraints": directions},
        "updater": [{"name": step, _UPDATER_BLOCKS.get(step, _HIST_BLOCK): {}} for step in steps],
    }
    # Up to 3.2, XGBoost looks for dart's forest inside it.
    return gbtree | {"name": "dart", "gbtree": gbtree} if values["booster"] == "dart" else gbtree


def read_config(text: str | bytes, fitted: bool) -> dict[str, Any]:
    """Return the parameters in a configuration that gradwood or XGBoost wrote."""
    try:
        document = json.loads(text) if isinstance(text, str | bytes | bytearray) else None
        learner = Fields(document, "the text").child("learner")
        dimensions, metrics = learner.child("learner_model_param"), learner.items("metrics")
        booster = learner.child("gradient_booster")
        first = ("learner_model_param", "metrics", "objective")
        rest = {key: node for key, node in learner.entries.items() if key not in first}
        # Later entries win, and the objective's block holds only float32's digits.
        parameters: dict[str, Any] = {
            name: text for name, text in _parameters_in(metrics) if name in READ_BY_METRICS
        }
        parameters |= _parameters_in([learner.child("objective").entries, rest])
        parameters["eval_metric"] = [
            each if isinstance(each, str) else Fields(each, "a metric").text("name")
            for each in metrics
        ]
        if not booster.child("gbtree", booster.entries).entries.get("specified_updater", True):
            parameters.pop("updater", None)
        if not fitted:
            parameters["num_class"] = dimensions.text("num_class")
            is_fixed = dimensions.entries.get("boost_from_average") == "0"
            if is_fixed and "boost_from_average" not in parameters:
                parameters["base_score"] = dimensions.text("base_score")
    except (ValueError, RecursionError) as error:
        raise GradwoodError(
            f"This is not a configuration ({error}). Pass the text that save_config returned."
        ) from None
    return parameters


def _parameters_in(node: Any) -> Iterator[tuple[str, str]]:
    if isinstance(node, list):
        for item in node:
            yield from _parameters_in(item)
    elif isinstance(node, dict):
        for name, value in node.items():
            if isinstance(value, str) and name in PARAMETERS:
                yield name, value
            else:
                yield from _parameters_in(value)
