"""A node's optimal weight and its score, from its gradient sum G and hessian sum H."""

from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.trees.grow.settings import GrowthSettings


def best_weight(g: float, h: float, low: float, high: float, settings: GrowthSettings) -> float:
    """Return the weight in [low, high] that lowers the regularised loss most."""
    shrunk = abs(g) - settings.reg_alpha
    weight = (shrunk if g < 0 else -shrunk) / (h + settings.reg_lambda if h > 0 else 1.0)
    weight = weight if (h > 0) & (shrunk > 0) else 0.0
    step = settings.max_delta_step
    if step > 0:
        weight = step if weight > step else -step if weight < -step else weight
    return high if weight > high else low if weight < low else weight


def score_at(g: Any, h: Any, weight: Any, settings: GrowthSettings) -> Any:
    """Return twice the fall in the regularised loss that a weight brings."""
    penalty = (h + settings.reg_lambda) * weight * weight + 2 * settings.reg_alpha * abs(weight)
    return -(2 * g * weight + penalty)


def leaf_weight(g: Array, h: Array, settings: GrowthSettings) -> Array:
    """`best_weight` for arrays of sums, without bounds."""
    return np.vectorize(best_weight, [np.float64])(g, h, -np.inf, np.inf, settings)


def node_score(g: Array, h: Array, settings: GrowthSettings) -> Array:
    """Return each node's score; a split's gain is its children's scores less the parent's."""
    return score_at(g, h, leaf_weight(g, h, settings), settings)
