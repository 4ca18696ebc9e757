"""The lowest levels of deep trees, which each row descends on its own.

Testing every split on every row doubles in cost with each level, and a byte numbers only 256
leaves. So a tree's tail, the splits within some passes of its leaves, is cut off from its top.
"""

from typing import NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array, U
from gradwood.runtime.kernels.jit import inline, kernel
from gradwood.trees.predict.rankings import BLOCK, HIGHEST, SplitTests
from gradwood.trees.tree import LEAF

MAX_LEAVES = 256
_MAX_PASSES = 40

#: Rough processor cycles for each row: a split or a match in the top, a pass without and with
#: categorical splits, and entering a tail.
SPLIT_COST, MATCH_COST, _PASS_COST, _SET_PASS_COST, _ENTRY_COST = 0.03, 0.12, 3.0, 5.0, 1.5


class Tails(NamedTuple):
    """Nodes whose children are adjacent. A leaf fails its test, and is its own left child."""

    tests: Array  # (n,) uint64: the left child << 32 | the line's offset | the limit's byte
    sets: Array  # (n,) uint32: where a categorical split's match starts in `members`, or 0
    members: Array  # uint8: an empty set, then the matches


class Cut(NamedTuple):
    """For each tree: the passes through its tail, whether that has sets, and the cost of both."""

    passes: Array
    has_sets: Array
    costs: Array


def breadth_first(nodes: Array, roots: Array) -> tuple[Array, Array, Array]:
    """Return the reachable nodes tree by tree, their left children's places, and the roots'."""
    order, left = np.empty((2, len(nodes)), np.int64)
    starts = np.empty(len(roots) + 1, np.int64)
    _list_breadth_first(nodes, roots.astype(np.int64), order, left, starts)
    return order[: starts[-1]], left[: starts[-1]], starts


def passes_below(left: Array, n_matches: Array) -> Array:
    """Return the most tests that a row can meet from each node down."""
    heights = np.zeros(len(left), np.int64)
    _fill_heights(left, n_matches, heights)
    return heights


def choose_cut(tree: Array, heights: Array, n_matches: Array, roots: Array) -> Cut:
    """Return the cheapest cut of each tree. If every top has too many leaves, all is tail."""
    n_trees, passes = tree[-1] + 1, np.arange(_MAX_PASSES + 1)
    cells = tree * (_MAX_PASSES + 2) + np.minimum(heights, _MAX_PASSES + 1)

    def in_top(weights: Array | None) -> Array:
        counts = np.bincount(cells, weights, n_trees * (_MAX_PASSES + 2)).reshape(n_trees, -1)
        return np.cumsum(counts[:, :0:-1], axis=1)[:, ::-1]

    splits, matches = in_top(None), in_top(n_matches)
    has_sets = matches < matches[:, :1]
    costs = SPLIT_COST * splits + MATCH_COST * matches + _ENTRY_COST * (passes > 0)
    costs += passes * np.where(has_sets, _SET_PASS_COST, _PASS_COST)
    costs[splits >= MAX_LEAVES] = np.inf
    best = np.arange(n_trees), costs.argmin(axis=1)
    fits = np.isfinite(costs[best])
    return Cut(
        np.where(fits, best[1], heights[roots]),
        has_sets[best] | ~fits,
        np.where(fits, costs[best], heights[roots] * _SET_PASS_COST),
    )


def make_tails(left: Array, tests: SplitTests) -> tuple[Tails, Array]:
    """Return the nodes in the form that `descend` follows, and the node that each one stands for.

    A split with several matches becomes a chain. Each further match adds a pair: itself as the
    left child of the match before, and a copy of the split's right child.
    """
    n_nodes, owners = len(left), tests.match_nodes
    is_further = np.diff(owners, prepend=-1) == 0
    further = np.flatnonzero(is_further)
    places = np.where(is_further, n_nodes + 2 * np.cumsum(is_further) - 2, owners)
    pairs = np.stack([owners[further], left[owners[further]] + 1], axis=1)
    source = np.concatenate([np.arange(n_nodes), pairs.ravel()])

    children = np.where(left == LEAF, np.arange(n_nodes), left)[source]
    words = (tests.lines * BLOCK + (tests.limits & 255))[source]
    sets = np.zeros(len(source), np.uint32)
    children[places[further - 1]] = places[further]
    words[places] = tests.match_lines * BLOCK + HIGHEST
    sets[places] = 16 * np.arange(1, len(owners) + 1)
    words |= children << 32
    copies = slice(n_nodes + 1, None, 2)
    words[copies], sets[copies] = words[source[copies]], sets[source[copies]]
    members = np.append(np.zeros(16, np.uint8), tests.match_members.view(np.uint8))
    return Tails(words.view(np.uint64), sets, members), source


@inline
def descend(tails: Tails, table: Array, at: Array, n_rows: int, has_sets: bool) -> None:
    """Move each row from its node in `at` to a child. Rows are independent, so loads overlap."""
    tests, sets, members = tails
    if has_sets:
        for row in range(U(n_rows)):
            test, start = tests[at[row]], U(sets[at[row]])
            rank = table[(test & U(0xFFFFFF00)) + row]
            is_member = members[start + U(rank & 15)] >> (rank >> 4 & 7) & 1
            at[row] = (test >> U(32)) + U((rank > np.int8(test)) | is_member)
    else:
        for row in range(U(n_rows)):
            test = tests[at[row]]
            at[row] = (test >> U(32)) + U(table[(test & U(0xFFFFFF00)) + row] > np.int8(test))


@kernel
def _list_breadth_first(
    nodes: Array, roots: Array, order: Array, left: Array, starts: Array
) -> None:
    """No node may have two parents (not checked)."""
    end = starts[0] = 0
    for tree in range(len(roots)):
        at, order[end] = end, roots[tree]
        end += 1
        while at < end:
            node = nodes[order[at]]
            left[at] = LEAF
            if node.left != LEAF:
                left[at], order[end], order[end + 1] = end, node.left, node.right
                end += 2
            at += 1
        starts[tree + 1] = end


@kernel
def _fill_heights(left: Array, n_matches: Array, heights: Array) -> None:
    for node in range(len(left) - 1, -1, -1):
        if left[node] != LEAF:
            below = max(heights[left[node]], heights[left[node] + 1])
            heights[node] = below + max(n_matches[node], 1)
