"""A model to and from the nested objects that both file formats hold."""

from typing import Any

import numpy as np

from gradwood.boost.formats.xgboost.categories import read_categories, write_categories
from gradwood.boost.formats.xgboost.compatibility import (
    NEEDS_3_1,
    NEEDS_3_3,
    base_scores,
    needs_3_1,
)
from gradwood.boost.formats.xgboost.fields import Fields
from gradwood.boost.formats.xgboost.records import Records
from gradwood.boost.formats.xgboost.trees import read_trees, write_trees
from gradwood.boost.model.linear import LinearModel
from gradwood.boost.model.model import BoostedModel, FeatureInfo
from gradwood.boost.model.tree_ensemble import TreeEnsemble
from gradwood.runtime.arrays import Array

#: The XGBoost release whose layout is written.
VERSION = (3, 4, 0)

#: A file merely declares these two sizes, and memory is later taken in proportion to them.
MAX_FEATURES = 2**28
MAX_OUTPUTS = 2**20
#: Up to this, either may exceed what the trees show, as in files that were widened or cut down.
_MAX_UNCHECKED = 2**16

_POSITION_BIASES = ("ti+", "tj-")


def to_document(model: BoostedModel) -> dict[str, Any]:
    objective = {"name": model.objective, **model.objective_state}
    if model.objective == "reg:squaredlogerror":  # XGBoost 2.1 requires this
        objective.setdefault("reg_loss_param", {"scale_pos_weight": "1"})
    for key in objective.keys() & _POSITION_BIASES:
        objective[key] = np.asarray(objective[key], np.float32)
    scores = list(map(_scientific, base_scores(model)))
    learner = {
        "attributes": model.attributes,
        "feature_names": list(model.features.names),
        "feature_types": list(model.features.types),
        "gradient_booster": _write_booster(model),
        "learner_model_param": {
            "base_score": scores[0] if len(scores) == 1 else f"[{','.join(scores)}]",
            "boost_from_average": str(int(model.boost_from_average)),
            "num_class": str(model.n_classes),
            "num_feature": str(model.n_features),
            "num_target": str(model.n_targets),
        },
        "objective": objective,
    }
    return {"learner": learner, "version": VERSION}


def _scientific(value: np.float32) -> str:
    return np.format_float_scientific(value, trim="-", exp_digits=1).upper().replace("+", "")


def _write_booster(model: BoostedModel) -> dict[str, Any]:
    body = model.body
    if isinstance(body, LinearModel):
        flat = body.weights.astype(np.float32).ravel()
        return {"name": "gblinear", "model": {"boosted_rounds": body.n_rounds, "weights": flat}}
    trees = write_trees(body.trees, model.n_features, NEEDS_3_1 if needs_3_1(model) else "")
    gbtree = {
        "name": "gbtree",
        "model": {
            "cats": write_categories(model.features.categories),
            "gbtree_model_param": {
                "num_parallel_tree": str(body.n_parallel),
                "num_trees": str(len(body.trees)),
            },
            "iteration_indptr": body.round_bounds,
            "tree_info": body.outputs,
            "trees": trees,
        },
    }
    if body.scales is None:
        return gbtree
    if any(tree.values.shape[1] > 1 for tree in body.trees):
        gbtree["name"] = f"gbtree{NEEDS_3_3}"
    # The older of dart's two layouts: XGBoost 3.2 opens the newer one but ignores its weights.
    return {"name": "dart", "gbtree": gbtree, "weight_drop": list(map(float, body.scales))}


def from_document(document: Any) -> BoostedModel:
    top = Fields(document, "the file")
    if "Model" in top:  # XGBoost's snapshots hold the model beside its configuration
        top = top.child("Model")
    learner = top.child("learner")
    declared = learner.child("learner_model_param")
    objective = learner.child("objective")
    n_features = declared.count("num_feature", MAX_FEATURES)
    names, types = learner.texts("feature_names"), learner.texts("feature_types")
    for key, listed in ("feature_names", names), ("feature_types", types):
        if len(listed) not in (0, n_features):
            raise learner.error(key, f"has {len(listed)} entries for {n_features} features")
    model = BoostedModel(
        features=FeatureInfo(n_features, names, types),
        n_classes=declared.count("num_class", MAX_OUTPUTS, default=0),
        n_targets=max(declared.count("num_target", MAX_OUTPUTS, default=1), 1),
        boost_from_average=bool(declared.count("boost_from_average", default=1)),
        objective=objective.text("name"),
        objective_state=_read_objective_state(objective),
        attributes=learner.child("attributes", {}).as_texts(),
    )
    if model.n_classes > 1 and model.n_targets > 1:
        raise declared.error("num_target", "is above 1, and so is num_class")
    model.base_score = _read_base_score(declared, model.n_outputs)

    booster = learner.child("gradient_booster")
    if (name := booster.text("name")) == "gblinear":
        body, shape = booster.child("model"), (n_features + 1, model.n_outputs)
        weights = body.floats("weights", shape[0] * shape[1]).astype(np.float32).reshape(shape)
        model.body = LinearModel(weights, body.count("boosted_rounds", default=0))
    elif name in ("gbtree", "dart"):
        nested = name == "dart" and "gbtree" in booster
        body = (booster.child("gbtree") if nested else booster).child("model")
        model.body = forest = _read_forest(body, n_features, model.n_outputs)
        holder = booster if nested or "weight_drop" in booster else body  # 3.4 moved it to the body
        if name == "dart" or len(holder.floats("weight_drop", default=[])):
            scales = holder.floats("weight_drop", len(forest.trees))
            forest.scales = scales.astype(np.float32).tolist()
        categories = read_categories(body.child("cats", {}), n_features, top.entries.get("version"))
        model.features = FeatureInfo(n_features, names, types, categories)
    else:
        raise booster.error("name", "is not gbtree, dart or gblinear")
    return model


def _read_objective_state(objective: Fields) -> dict[str, Any]:
    parameters: dict[str, Any] = {}
    for key, value in objective.entries.items():
        if key in _POSITION_BIASES:
            parameters[key] = objective.floats(key).astype(np.float32).tolist()
        elif isinstance(value, dict) and key.isascii():
            parameters[key] = objective.child(key).as_texts()
        elif key.endswith("_param"):
            raise objective.error(key, "is not an object")
    return parameters


def _read_base_score(declared: Fields, n_outputs: int) -> Array:
    text = declared.text("base_score")
    try:
        scores = np.array([float(part) for part in text.strip(" []()").split(",")], np.float32)
    except ValueError:
        raise declared.error("base_score", "is not a number or a list of numbers") from None
    if len(scores) not in (1, n_outputs):
        raise declared.error("base_score", f"has {len(scores)} entries for {n_outputs} outputs")
    if not np.isfinite(scores).all():
        raise declared.error("base_score", "is not finite")
    return np.broadcast_to(scores, n_outputs).copy()


def _read_forest(body: Fields, n_features: int, n_outputs: int) -> TreeEnsemble:
    declared, stored = body.child("gbtree_model_param"), body.entries.get("trees")
    entries = stored if isinstance(stored, Records) else body.items("trees")
    n_trees = len(entries)
    if declared.count("num_trees") != n_trees:
        raise declared.error("num_trees", f"disagrees with the {n_trees} trees that follow")
    n_parallel = max(declared.count("num_parallel_tree", default=1), 1)
    trees = read_trees(entries, n_features, n_outputs)
    widths = [tree.values.shape[1] for tree in trees]
    outputs = body.integers("tree_info", n_trees).tolist()
    for index, (width, output) in enumerate(zip(widths, outputs, strict=True)):
        if not 0 <= output <= n_outputs - width:
            raise body.error("tree_info", f"gives tree {index} an output that is out of range")

    # Refuse sizes that the trees contradict: a prediction takes memory in proportion to them.
    if trees and n_outputs > max(_MAX_UNCHECKED, sum(widths)):
        raise body.error("trees", f"are too few for the {n_outputs} outputs it declares")
    if trees and n_features > _MAX_UNCHECKED:
        declared = Fields(next(iter(entries[-1:])), "the last tree").child("tree_param")
        if declared.count("num_feature") != n_features:
            raise declared.error("num_feature", f"disagrees with the model's {n_features}")

    if "iteration_indptr" in body:
        bounds = body.integers("iteration_indptr").tolist() or [0]
        if bounds[0] != 0 or bounds[-1] != n_trees or bounds != sorted(bounds):
            raise body.error("iteration_indptr", f"does not rise from 0 to the {n_trees} trees")
    else:
        per_round = n_parallel * n_outputs // (widths[0] if trees else 1)
        bounds = [*range(0, n_trees, per_round), n_trees]
    return TreeEnsemble(trees, outputs, bounds, n_parallel)
