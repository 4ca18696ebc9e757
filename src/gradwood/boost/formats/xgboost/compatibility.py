"""XGBoost's older releases must predict from a file what gradwood does, or refuse to load it."""

from dataclasses import replace

import numpy as np

from gradwood.boost.model.model import BoostedModel
from gradwood.boost.objectives.links import MIN_PROBABILITY
from gradwood.runtime.arrays import Array
from gradwood.trees.tree import LEAF

#: Up to 3.0 XGBoost refuses a tree's count with text after it, and quotes the text in its error.
#: Later releases read the number and stop.
NEEDS_3_1 = " (this model needs XGBoost 3.1 or later)"
#: Up to 3.2 it checks the name of the forest inside dart, and would mispredict its vector leaves.
NEEDS_3_3 = " (this model needs XGBoost 3.3 or later)"


def base_scores(model: BoostedModel) -> Array:
    """Return one score if it serves every output. Up to 3.0, XGBoost takes a list for 0.5."""
    scores = np.asarray(model.base_score, np.float32).reshape(-1)
    if model.objective in ("binary:logistic", "reg:logistic"):  # it doesn't clip them itself
        scores = np.clip(scores, np.float32(MIN_PROBABILITY), np.float32(1 - MIN_PROBABILITY))
    # gblinear starts every output from the first one's score.
    return scores[:1] if model.body.booster == "gblinear" or (scores == scores[0]).all() else scores


def needs_3_1(model: BoostedModel) -> bool:
    """Return whether XGBoost 3.0 and older would predict something else."""
    may_cross = model.objective == "reg:quantileerror" and model.n_outputs > 1  # they don't sort
    return may_cross or len(base_scores(model)) > 1


def with_one_base_score(model: BoostedModel) -> BoostedModel:
    """Return a multiclass forest with each class's base score added to its first tree's leaves.

    XGBoost 3.0 and older can load that. It predicts the same, but not with a base margin or from
    its later rounds alone, so it suits an export and not a model that is being saved.
    """
    if not (model.objective.startswith("multi:") and model.body.trees and needs_3_1(model)):
        return model
    body = model.tree_body
    trees, remaining = list(body.trees), np.array(model.base_score, np.float32)
    for index, (tree, output) in enumerate(zip(body.trees, body.outputs, strict=True)):
        scores = remaining[output : output + tree.values.shape[1]]
        scale = np.float32(body.scales[index] if body.scales else 1)
        if scores.any() and scale:
            is_leaf = (tree.nodes["left"] == LEAF)[:, None]
            trees[index] = tree._replace(values=tree.values + is_leaf * (scores / scale))
            scores[:] = 0
    return replace(model, body=replace(body, trees=trees), base_score=remaining)
