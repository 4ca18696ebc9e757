"""Choose the features that a node may split on."""

import math
from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array, S, U
from gradwood.runtime.kernels.intrinsics import random_bits
from gradwood.runtime.kernels.jit import subroutine
from gradwood.runtime.kernels.top_k import index_in, select_lowest, sort_key
from gradwood.trees.grow.phases.state import NodeBatch, Nodes, SplitCriteria

# Rows draw at their own index, so the other draws count down from far above any row.
_TREE_DRAW: Any = np.int64(-1)
_LEVEL_DRAWS, _NODE_DRAWS = -(2**40), -(2**41)


@subroutine
def _sample(allowed: Array, share: float, weights: Array, key: int, draw: int, keys: Array) -> None:
    """Keep a share of the allowed features, at least one, drawn by weight without replacement."""
    if share >= 1:
        return
    draw_key, available = random_bits(U(key), U(draw)), 0
    for j in range(len(allowed)):
        if allowed[j]:
            value = (S(random_bits(draw_key, U(j)) >> U(11)) + 1) * 2.0**-53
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
    key: int, criteria: SplitCriteria, nodes: Nodes, batch: NodeBatch, position: int, keys: Array
) -> None:
    """Set batch.allowed[position]. The root also draws the tree's features."""
    params, weights, groups = criteria.params[0], criteria.feature_weights, criteria.groups
    node, allowed, by_tree = batch.nodes[position], batch.allowed[position], batch.allowed[-1]
    if node == 0:
        for j in range(len(by_tree)):
            by_tree[j] = 1
        _sample(by_tree, params.colsample_bytree, weights, key, _TREE_DRAW, keys)
    for j in range(len(allowed)):
        allowed[j] = by_tree[j]
    level = _LEVEL_DRAWS + nodes.states[node].depth
    _sample(allowed, params.colsample_bylevel, weights, key, level, keys)
    _sample(allowed, params.colsample_bynode, weights, key, _NODE_DRAWS + node, keys)
    if node == 0 or len(groups) == 0:
        return
    # Interactions allow the features above the node, and every group that holds all of those.
    for j in range(len(allowed)):
        keys[j] = 0
    for group in range(len(groups)):
        above, holds_all = node, True
        while above > 0:
            above = nodes.states[above].parent
            keys[nodes.tree[above].feature] = 1
            holds_all &= groups[group, nodes.tree[above].feature] > 0
        for j in range(len(allowed) if holds_all else 0):
            keys[j] += groups[group, j]
    for j in range(len(allowed)):
        allowed[j] &= keys[j] > 0
