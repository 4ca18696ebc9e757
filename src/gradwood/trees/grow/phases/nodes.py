"""Add nodes to the growing tree, and keep its open leaves in order."""

import numpy as np

from gradwood.runtime.arrays import Array, S
from gradwood.runtime.kernels.jit import inline, subroutine
from gradwood.runtime.kernels.top_k import list_in_order
from gradwood.trees.grow.phases.split import score_of, weight_of
from gradwood.trees.grow.phases.state import NONE, GrowthState, Nodes, SplitCriteria
from gradwood.trees.grow.settings import GrowthSettings
from gradwood.trees.tree import LEAF


@subroutine
def start_leaf(nodes: Nodes, node: int, parent: int, scales: Array, params: GrowthSettings) -> None:
    """Make a leaf of a node whose sums and bounds are set."""
    score = cover = 0.0
    for k in range(len(scales)):
        g, h = nodes.sums[node, k, 0] / scales[k, 0], nodes.sums[node, k, 1] / scales[k, 1]
        weight = weight_of(g, h, nodes.bounds[node, k, 0], nodes.bounds[node, k, 1], params)
        nodes.weights[node, k] = weight
        nodes.values[node, k] = np.float32(weight) * np.float32(params.eta)
        if params.number_leaves:
            nodes.values[node, k] = node
        score, cover = score + score_of(g, h, weight, params), cover + h
    leaf, info, split = nodes.tree[node], nodes.states[node], nodes.splits.records[node]
    leaf.left = leaf.right = LEAF
    leaf.feature = leaf.set_start = leaf.set_size = leaf.default_left = 0
    leaf.threshold, leaf.gain, leaf.cover = 0.0, 0.0, cover
    info.parent, info.partitioned, info.score = parent, False, score
    info.depth = 0 if parent == NONE else nodes.states[parent].depth + 1
    # Until the node is searched, its split holds the score that a real one must beat.
    split.feature, split.score = NONE, score + params.min_gain
    heavy = cover > 0 and cover >= 2 * params.min_child_weight * len(scales)
    if params.min_data_in_leaf:
        heavy &= nodes.sums[node, -1, 1] // 2 >= params.min_data_in_leaf
    info.splittable = heavy and (params.max_depth == 0 or info.depth < params.max_depth)


@subroutine
def split_leaf(state: GrowthState, criteria: SplitCriteria, nodes: Nodes, node: int) -> None:
    """Give a leaf the two children of its best split."""
    params, features, edges, scales, monotone, _, _ = criteria
    split, parent, left = nodes.splits.records[node], nodes.tree[node], state.n_nodes
    start, members = features[split.feature].start, nodes.splits.sets[node]
    state.n_nodes += 2
    parent.left, parent.right, parent.feature = left, left + 1, split.feature
    parent.default_left, parent.gain = split.default_left, split.gain
    if split.set_size:
        parent.set_start, parent.set_size = state.n_codes, split.set_size
        state.n_codes += split.set_size
        codes = nodes.categories[parent.set_start :]
        list_in_order(members, split.set_size, codes)
        for i in range(split.set_size):
            codes[i] = edges[start + codes[i] - 1]
    else:
        parent.threshold = edges[start + split.bin]

    for k in range(nodes.sums.shape[1]):
        for part in range(2):
            nodes.sums[left, k, part] = nodes.splits.left_sums[node, k, part]
            nodes.sums[left + 1, k, part] = nodes.sums[node, k, part] - nodes.sums[left, k, part]
    for k in range(len(scales)):
        for part in range(2):
            nodes.bounds[left, k, part] = nodes.bounds[node, k, part]
            nodes.bounds[left + 1, k, part] = nodes.bounds[node, k, part]
    for child in range(left, left + 2):
        start_leaf(nodes, child, node, scales, params[0])
        nodes.states[child].slot = NONE
    if monotone[split.feature] and not split.set_size:
        rising = S(monotone[split.feature] > 0)
        for k in range(len(scales)):
            middle = (np.float64(nodes.weights[left, k]) + nodes.weights[left + 1, k]) / 2
            nodes.bounds[left, k, rising] = nodes.bounds[left + 1, k, 1 - rising] = middle


@inline
def _goes_first(splits: Array, leafwise: bool, node: int, other: int) -> bool:
    """Depth-wise and leaf-wise growth differ only in this order."""
    if leafwise and splits[node].gain != splits[other].gain:
        return splits[node].gain > splits[other].gain
    return node < other


@subroutine
def push_open(state: GrowthState, leafwise: bool, heap: Array, splits: Array, node: int) -> None:
    at = state.n_open
    state.n_open += 1
    while at > 0 and _goes_first(splits, leafwise, node, heap[(at - 1) >> 1]):
        heap[at] = heap[(at - 1) >> 1]
        at = (at - 1) >> 1
    heap[at] = node


@subroutine
def pop_open(state: GrowthState, leafwise: bool, heap: Array, splits: Array) -> int:
    state.n_open -= 1
    first, last, at = heap[0], heap[state.n_open], 0
    while 2 * at + 1 < state.n_open:
        child = 2 * at + 1
        if child + 1 < state.n_open and _goes_first(splits, leafwise, heap[child + 1], heap[child]):
            child += 1
        if _goes_first(splits, leafwise, last, heap[child]):
            break
        heap[at], at = heap[child], child
    heap[at] = last
    return first
