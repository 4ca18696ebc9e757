"""DART: each round fits what is left when some trees are dropped, then shares out their weight."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gradwood.boost.model.model import ModelData
from gradwood.runtime.counter_rng import key_for, uniforms


def dropped_trees(model: ModelData, values: Mapping[str, Any]) -> list[int]:
    """Return the trees that the next round leaves out, which follow from the seed and the round."""
    if not model.tree_scales:
        return []
    scales = np.array(model.tree_scales, np.float32).astype(np.float64)
    key = key_for(values["seed"], "dropout", model.n_rounds)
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


def without(model: ModelData, dropped: list[int]) -> ModelData:
    """Return the model with these trees weighing nothing.

    Its margins are summed afresh: subtracting from a cache would round otherwise after a resume.
    """
    scales = list(model.tree_scales or ())
    for index in dropped:
        scales[index] = 0.0
    return replace(model, tree_scales=scales)


def rescale(
    scales: list[float], dropped: list[int], values: Mapping[str, Any]
) -> tuple[list[float], float]:
    """Return the old trees' scales after the round, and the scale of its new trees."""
    rate = values["eta"]
    count = len(dropped) if values["normalize_type"] == "tree" else 1
    shrunk = np.array(scales, np.float32)  # as the model file holds them
    shrunk[dropped] *= np.float32(count / (count + rate))
    return shrunk.tolist(), float(np.float32(1 / (count + rate)))
