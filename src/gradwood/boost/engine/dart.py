"""DART: each round fits what is left when some trees are dropped, then shares out their weight."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gradwood.boost.model.tree_ensemble import TreeEnsemble
from gradwood.runtime.counter_rng import key_for, uniforms


def dropped_trees(body: TreeEnsemble, values: Mapping[str, Any]) -> list[int]:
    """Return the trees that the next round leaves out, which follow from the seed and the round."""
    if not body.scales:
        return []
    scales = np.array(body.scales, np.float32).astype(np.float64)
    key = key_for(values["seed"], "dropout", body.n_rounds)
    draws = uniforms(key, np.arange(len(scales) + 2))
    if draws[0] < values["skip_drop"]:
        return []
    weighted = values["sample_type"] == "weighted" and scales.sum() > 0
    weights = scales / scales.mean() if weighted else np.ones(len(scales))
    dropped = np.flatnonzero(draws[2:] < values["rate_drop"] * weights).tolist()
    if dropped or not values["one_drop"]:
        return dropped
    running = np.cumsum(weights)
    return [int(np.searchsorted(running[:-1], draws[1] * running[-1], "right"))]


def without_dropped(body: TreeEnsemble, values: Mapping[str, Any]) -> TreeEnsemble | None:
    """Return the trees with a scale of 0 for those that the next round drops, if it drops any.

    Their margins are summed afresh: subtracting from a cache would round otherwise after a resume.
    """
    if not (dropped := dropped_trees(body, values)):
        return None
    scales = np.array(body.scales)
    scales[dropped] = 0
    return replace(body, scales=scales.tolist())


def rescaled(
    body: TreeEnsemble, dropped: list[int], values: Mapping[str, Any]
) -> tuple[TreeEnsemble, float]:
    """Return the old trees with their scales after the round, and the scale of its new trees."""
    rate = values["eta"]
    count = len(dropped) if values["normalize_type"] == "tree" else 1
    shrunk = np.array(body.scales, np.float32)  # as the model file holds them
    shrunk[dropped] *= np.float32(count / (count + rate))
    return replace(body.copy(), scales=shrunk.tolist()), float(np.float32(1 / (count + rate)))
