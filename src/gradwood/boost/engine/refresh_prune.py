"""The updaters that revise a tree rather than grow one: `refresh` and `prune`."""

import numpy as np

from gradwood.matrix.forms import Matrix
from gradwood.metrics.sums import sums_by
from gradwood.runtime.arrays import Array
from gradwood.runtime.workers import current
from gradwood.trees.grow.gain import leaf_weight, node_score
from gradwood.trees.grow.settings import GrowthSettings
from gradwood.trees.predict.forest import tree_leaves
from gradwood.trees.tree import LEAF, Tree


def splits_by_depth(tree: Tree) -> list[Array]:
    """Return the splits that the root reaches, one array for each depth."""
    left, right = tree.nodes["left"], tree.nodes["right"]
    levels, level = [], np.zeros(1, np.int32)
    while (level := level[left[level] != LEAF]).size:
        levels.append(level)
        level = np.concatenate([left[level], right[level]])
    return levels


def refresh(
    tree: Tree, x: Matrix, gradients: Array, settings: GrowthSettings, leaves: bool, threads: int
) -> Tree:
    """Return the tree with the covers, gains and weights that all workers' rows give it.

    gradients  (width, n_rows, 2), for the tree's outputs
    leaves     whether the leaves take their new values
    """
    nodes = tree.nodes.copy()
    ends = tree_leaves(tree, x, threads)
    sums = np.array(
        [[sums_by(ends, part, len(nodes), current()) for part in pairs.T] for pairs in gradients]
    ).T  # (n_nodes, 2, width)
    levels = splits_by_depth(tree)
    for level in reversed(levels):
        sums[level] = sums[nodes["left"][level]] + sums[nodes["right"][level]]
    weights = np.asarray(leaf_weight(sums[:, 0], sums[:, 1], settings), np.float32)
    scores = node_score(sums[:, 0], sums[:, 1], settings).sum(axis=1)
    for level in levels:
        children = scores[nodes["left"][level]] + scores[nodes["right"][level]]
        nodes["gain"][level] = children - scores[level]
    nodes["cover"] = sums[:, 1].sum(axis=1)
    values = tree.values
    if leaves:
        is_leaf = (nodes["left"] == LEAF)[:, None]
        values = np.where(is_leaf, weights * np.float32(settings.eta), values)
    return Tree(nodes, values, weights, tree.categories)


def prune(tree: Tree, settings: GrowthSettings) -> Tree:
    """Return the tree without the lowest splits that gain less than gamma or lie too deep."""
    nodes, values = tree.nodes.copy(), tree.values.copy()
    left, right = nodes["left"], nodes["right"]
    for depth, level in reversed(list(enumerate(splits_by_depth(tree)))):
        lowest = (left[left[level]] == LEAF) & (left[right[level]] == LEAF)
        too_deep = 0 < settings.max_depth <= depth
        too_weak = nodes["gain"][level] < max(settings.gamma, settings.min_gain)
        cut = level[lowest & (too_weak | too_deep)]
        left[cut] = right[cut] = LEAF
        nodes["set_size"][cut] = nodes["gain"][cut] = 0
        values[cut] = tree.weights[cut] * np.float32(settings.eta)
    return Tree(nodes, values, tree.weights, tree.categories)
