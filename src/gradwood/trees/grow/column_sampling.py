"""Choose the features that a node may split on."""

import math
from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array, S, U
from gradwood.runtime.counter_rng import mix
from gradwood.runtime.kernels.jit import inline, subroutine
from gradwood.trees.grow.state import Constraints, Nodes
from gradwood.trees.grow.top_k import index_in, select_lowest, sort_key

_mix = inline(mix)

# Rows draw at their own index, so the other draws count down from far above any row.
TREE_DRAW: Any = np.int64(-1)
_LEVEL_DRAWS, _NODE_DRAWS = -(2**40), -(2**41)


@subroutine
def sample_features(
    allowed: Array, share: float, weights: Array, key: int, draw: int, keys: Array
) -> None:
    """Keep a share of the allowed features, at least one, drawn by weight without replacement."""
    if share >= 1:
        return
    draw_key, available = _mix(U(key), U(draw)), 0
    for j in range(len(allowed)):
        if allowed[j]:
            value = (S(_mix(draw_key, U(j)) >> U(11)) + 1) * 2.0**-53
            if len(weights):  # the lowest of these exponential values are a weighted sample
                value = -math.log(value) / (weights[j] if weights[j] > 1e-6 else 1e-6)
            keys[available] = sort_key(value, j)
            available += 1
    wanted = int(np.float32(share) * np.float32(available))
    wanted = wanted if wanted else 1
    select_lowest(keys[:available], wanted)
    for i in range(wanted, available):
        allowed[index_in(keys[i])] = 0


@subroutine
def allow_features(
    key: int,
    rules: Any,
    constraints: Constraints,
    nodes: Nodes,
    node: int,
    by_tree: Array,
    allowed: Array,
    keys: Array,
) -> None:
    """Narrow the tree's features by level, by node, and to those that may interact here."""
    for j in range(len(allowed)):
        allowed[j] = by_tree[j]
    weights, level = constraints.feature_weights, _LEVEL_DRAWS + nodes.notes[node].depth
    sample_features(allowed, rules.colsample_bylevel, weights, key, level, keys)
    sample_features(allowed, rules.colsample_bynode, weights, key, _NODE_DRAWS + node, keys)
    if node == 0 or len(constraints.groups) == 0:
        return
    # Open to the node: the features above it, and every group that holds all of those.
    for j in range(len(allowed)):
        keys[j] = 0
    for group in range(len(constraints.groups)):
        above, holds_all = node, True
        while above > 0:
            above = nodes.notes[above].parent
            keys[nodes.tree[above].feature] = 1
            holds_all &= constraints.groups[group, nodes.tree[above].feature] > 0
        for j in range(len(allowed) if holds_all else 0):
            keys[j] += constraints.groups[group, j]
    for j in range(len(allowed)):
        allowed[j] &= keys[j] > 0
