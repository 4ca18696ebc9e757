"""A forest rewritten as a list of steps on bytes, for the SIMD kernel.

A value matters only by its rank among the forest's thresholds for its feature, and a rank fits a
byte. The kernel keeps a table of such bytes, one line for each ranking and one column for each row
of a block, and works out every row's leaf by testing every split on whole lines, from the leaves
up. That does far more tests than traversal, but dozens with each instruction and with no branch.
"""

from typing import NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.trees.predict.traverse import FlatTrees
from gradwood.trees.topology import ancestry, levels, spans, starts_of
from gradwood.trees.tree import LEAF

#: Rows in a block: the lines of a typical forest then stay in the first-level cache.
BLOCK = 512
MAX_LEAVES = 256

#: A step is a row of int32: its KIND, the offset of the line that it writes, and its operands.
#: SUBTREE numbers the leaves under up to three levels. Its seven splits, in heap order, send
#:         right what is above LIMITS in LINES; the lowest four have LEAVES as their left leaf.
#: JOIN    is one higher split: the target keeps its leaves, or takes those of the next line.
#: MATCH   writes 0 where the rank in LINES is in the 128-bit set at MEMBERS, else line LINES + 1.
#: ADD     adds the values from LEAVES on, by the leaves in the target, to the output at LINES.
SUBTREE, JOIN, MATCH, ADD = range(4)
KIND, TARGET, LINES, LIMITS, LEAVES, STEP_SIZE = 0, 1, 2, 9, 16, 20
MEMBERS = LEAVES

#: Ranks are stored less 128, as not every processor compares unsigned bytes.
LOWEST, HIGHEST = -128, 127

#: Thresholds in one ranking; a feature with more has several. A category c lies between the
#: thresholds c and c + 1, and its ranks must leave 127 free to stand for a missing value.
_MAX_THRESHOLDS, _MAX_CATEGORIES = 255, 125

#: The table's first lines: one that holds -1, one for each split of a SUBTREE to match into, then
#: the leaves of finished subtrees. The rankings follow, with missing values lowest, then highest.
_FIRST_MATCH, _FIRST_RESULT = 1, 8

#: Rough processor cycles for each row: a step of each kind, a ranking, and one level of traversal.
_STEP_COSTS, _RANKING_COST, _LEVEL_COST = np.array([0.17, 0.06, 0.12, 0.9]), 7.0, 5.0


class SimdPlan(NamedTuple):
    features: Array  # (n_rankings,) int64
    thresholds: Array  # (n_rankings, 272) float32: 256 that ascend, padded with NaN; every 16th
    steps: Array  # (n_steps, STEP_SIZE) int32
    tree_steps: Array  # (n_trees + 1,) where each tree's steps start
    leaf_values: Array  # float32, by output within a leaf, then tree, then leaf from left to right
    savings: Array  # (n_trees + 1,) cycles for each row that the trees before save over traversal
    too_large: Array  # the trees with more leaves than a byte can number, which must be traversed
    first_ranking: int
    n_outputs: int

    def runs(self, begin: int, end: int) -> list[tuple[int, int]]:
        """Return the runs of trees in [begin, end) for which SIMD beats traversal."""
        breaks = self.too_large[(begin <= self.too_large) & (self.too_large < end)]
        firsts, lasts = np.append(begin, breaks + 1), np.append(breaks, end)
        overhead = len(self.features) * _RANKING_COST + 2 * self.n_outputs
        wins = self.savings[lasts] - self.savings[firsts] > overhead
        return list(zip(firsts[wins].tolist(), lasts[wins].tolist(), strict=True))


class _NodeLayout(NamedTuple):
    """For each node: what it has below it, and where it stands in its tree."""

    tree: Array  # -1 if the node cannot be reached
    parent: Array
    depth: Array
    height: Array
    n_leaves: Array
    first_leaf: Array  # the number of leaves to its left
    right_turns: Array  # on the way from the root: how many finished subtrees wait beside it


class _SplitTests(NamedTuple):
    """For each node, the line and limit that decide it; for each MATCH, its node and operands."""

    lines: Array
    limits: Array
    match_nodes: Array
    match_lines: Array
    match_members: Array


def plan_simd(trees: FlatTrees, n_outputs: int) -> SimdPlan | None:
    """Return the plan, or None for a forest that is too large for bytes."""
    nodes, roots = trees.nodes, trees.heads[:, 0]
    sizes = np.diff(roots, append=len(nodes))
    is_split = nodes["left"] != LEAF
    too_large = np.add.reduceat(is_split, roots, dtype=np.int64) >= MAX_LEAVES
    if too_large.all():
        return None
    if too_large.any():  # each keeps its place as a lone leaf, which is never run
        nodes = nodes.copy()
        nodes["left"][np.repeat(too_large, sizes)] = LEAF
        trees = trees._replace(nodes=nodes)
    layout = _lay_out(nodes, roots)
    first_ranking = _FIRST_RESULT + int(layout.right_turns.max()) + 1
    features, thresholds, tests = _rankings(trees, first_ranking)

    leaves = np.flatnonzero((nodes["left"] == LEAF) & (layout.tree >= 0))
    leaves = leaves[np.argsort(layout.tree[leaves] * MAX_LEAVES + layout.first_leaf[leaves])]
    leaf_values = np.ascontiguousarray(trees.values[leaves].T).ravel()
    if max(len(leaf_values), (first_ranking + 2 * len(features)) * BLOCK) >= 2**27:
        return None
    steps, step_trees = _steps(trees, layout, tests)

    # Traversal's mean depth is taken as that of a balanced tree, which flatters it if anything.
    walk_costs = _LEVEL_COST * np.log2(layout.n_leaves[roots]) + 2 * trees.values.shape[1]
    costs = np.bincount(step_trees, _STEP_COSTS[steps[:, KIND]])
    savings = np.concatenate([[0], np.cumsum(walk_costs - costs)])
    tree_steps = np.searchsorted(step_trees, np.arange(len(roots) + 1))
    arrays = features, thresholds, steps, tree_steps, leaf_values, savings
    return SimdPlan(*arrays, np.flatnonzero(too_large), first_ranking, n_outputs)


def _lay_out(nodes: Array, roots: Array) -> _NodeLayout:
    left, right = nodes["left"].astype(np.int64), nodes["right"].astype(np.int64)
    parent, top, depth = ancestry(left, right)
    tree = np.full(len(nodes), -1)
    tree[roots] = np.arange(len(roots))
    height, first_leaf, right_turns = np.zeros((3, len(nodes)), np.int64)
    n_leaves = np.ones(len(nodes), np.int64)
    splits = levels(depth, np.flatnonzero(left != LEAF))
    for level in reversed(splits):
        height[level] = 1 + np.maximum(height[left[level]], height[right[level]])
        n_leaves[level] = n_leaves[left[level]] + n_leaves[right[level]]
    for level in splits:
        first_leaf[left[level]] = first_leaf[level]
        first_leaf[right[level]] = first_leaf[level] + n_leaves[left[level]]
        right_turns[left[level]] = right_turns[level]
        right_turns[right[level]] = right_turns[level] + 1
    return _NodeLayout(tree[top], parent, depth, height, n_leaves, first_leaf, right_turns)


def _keys(features: Array, values: Array) -> Array:
    """Pack features and float32 values into integers that sort as the pairs do."""
    bits = values.astype(np.float32).view(np.int32).astype(np.int64)
    return (features.astype(np.int64) << 32) + np.where(bits < 0, ~bits, bits + 2**31)


def _group(keys: Array, stride: int, overlap: int) -> tuple[Array, Array, Array, Array]:
    """Divide each feature's distinct thresholds into rankings that start `stride` apart.

    Return the rankings' features and thresholds, and each key's ranking and position in it.
    """
    distinct, of_key = np.unique(keys, return_inverse=True)
    feature, ordered = distinct >> 32, distinct & 0xFFFFFFFF
    value = np.where(ordered < 2**31, ~ordered, ordered - 2**31).astype(np.int32).view(np.float32)
    index = np.arange(len(distinct)) - np.searchsorted(feature, feature)
    position = index % stride
    ranking = np.cumsum(position == 0) - 1
    thresholds = np.full((np.count_nonzero(position == 0), 256), np.nan, np.float32)
    thresholds[ranking, position] = value
    if overlap:
        continued = (position == 0) & (index > 0)
        thresholds[ranking[continued] - 1, stride] = value[continued]
    return feature[position == 0], thresholds, ranking[of_key], position[of_key]


def _rankings(trees: FlatTrees, first_ranking: int) -> tuple[Array, Array, _SplitTests]:
    nodes = trees.nodes
    is_split, has_set = nodes["left"] != LEAF, nodes["set_size"] > 0
    numeric, categorical = np.flatnonzero(is_split & ~has_set), np.flatnonzero(is_split & has_set)
    keys = _keys(nodes["feature"][numeric], nodes["threshold"][numeric])
    features, thresholds, ranking, position = _group(keys, _MAX_THRESHOLDS, overlap=0)

    sizes = nodes["set_size"][categorical]
    owners = np.repeat(categorical, sizes)
    codes = trees.categories[spans(nodes["set_start"][categorical], sizes)]
    # Sets repeat the same few categories, so these are ranked once each.
    pairs = np.repeat(nodes["feature"][categorical].astype(np.int64) << 32, sizes) + codes
    known = np.unique(pairs)
    keys = np.concatenate([_keys(known >> 32, (known & 0xFFFFFFFF) + edge) for edge in (0, 1)])
    set_features, set_thresholds, set_ranking, set_place = _group(keys, _MAX_CATEGORIES, overlap=1)
    of_code = np.searchsorted(known, pairs)
    set_ranking, set_rank = (set_ranking + len(features))[of_code], (set_place + 1)[of_code]

    features = np.concatenate([features, set_features])
    thresholds = np.concatenate([thresholds, set_thresholds])
    half = first_ranking + len(features) * (nodes["default_left"] == 0)
    lines, limits = np.zeros(len(nodes), np.int64), np.full(len(nodes), HIGHEST)
    lines[numeric], limits[numeric] = half[numeric] + ranking, LOWEST + position
    limits[categorical] = -1

    # One MATCH for each ranking that a set reaches into. Rank r is bit r >> 4 of byte r & 15.
    is_first = np.diff(owners * len(features) + set_ranking, prepend=-1) != 0
    members = np.zeros((np.count_nonzero(is_first), 128), bool)
    members[np.cumsum(is_first) - 1, (set_rank & 15) * 8 + (set_rank >> 4)] = True
    members[:, 127] = True
    packed = np.packbits(members, axis=1, bitorder="little").view(np.int32)
    match_nodes = owners[is_first]
    match_lines = half[match_nodes] + set_ranking[is_first]
    tests = _SplitTests(lines, limits, match_nodes, match_lines, packed)
    return features, np.hstack([thresholds, thresholds[:, 15::16]]), tests


def _steps(trees: FlatTrees, layout: _NodeLayout, tests: _SplitTests) -> tuple[Array, Array]:
    """Return the steps in order, and the tree of each."""
    nodes, roots, width = trees.nodes, trees.heads[:, 0], trees.values.shape[1]
    is_high = layout.height > 3
    heads_step = (layout.tree >= 0) & (is_high | is_high[layout.parent] | (layout.depth == 0))
    heads = np.flatnonzero(heads_step)

    # A leaf stands in for both of its missing children, and sends everything left.
    children = np.stack([nodes["left"], nodes["right"]], axis=1)
    children = np.where(children[:, :1] == LEAF, np.arange(len(nodes))[:, None], children)
    second = children[heads]
    third = children[second].reshape(-1, 4)
    heap = np.hstack([heads[:, None], second, third])
    in_step = ~is_high[heads, None] | (np.arange(7) == 0)
    user, position = np.nonzero(in_step & (nodes["set_size"][heap] > 0) & (layout.height[heap] > 0))
    lines, head_of = tests.lines.copy(), np.full(len(nodes), -1)
    matched = heap[user, position]
    lines[matched], head_of[matched] = _FIRST_MATCH + position, heads[user]

    splits = np.zeros((len(heads), STEP_SIZE), np.int32)
    splits[:, KIND] = np.where(is_high[heads], JOIN, SUBTREE)
    splits[:, TARGET] = (_FIRST_RESULT + layout.right_turns[heads]) * BLOCK
    splits[:, LINES:LIMITS] = lines[heap] * BLOCK
    splits[:, LIMITS:LEAVES] = tests.limits[heap]
    splits[:, LEAVES:] = layout.first_leaf[third]

    live = head_of[tests.match_nodes] >= 0
    owners = tests.match_nodes[live]
    matches = np.zeros((len(owners), STEP_SIZE), np.int32)
    matches[:, KIND], matches[:, TARGET] = MATCH, lines[owners] * BLOCK
    matches[:, LINES] = tests.match_lines[live] * BLOCK
    matches[:, LINES + 1] = matches[:, TARGET] * (np.diff(owners, prepend=-1) == 0)
    matches[:, MEMBERS:] = tests.match_members[live]

    n_leaves, columns = layout.n_leaves[roots], np.arange(width)[:, None]
    adds = np.zeros((width * len(roots), STEP_SIZE), np.int32)
    adds[:, KIND], adds[:, TARGET] = ADD, _FIRST_RESULT * BLOCK
    adds[:, LINES] = (trees.heads[:, 1] + columns).ravel() * BLOCK
    adds[:, LEAVES] = (starts_of(n_leaves) + columns * n_leaves.sum()).ravel()

    # Children come before their parent; the stable sort keeps the kinds of one node in this order.
    at = np.concatenate([head_of[owners], heads, np.tile(roots, width)])
    after_leaf = layout.first_leaf[at] + layout.n_leaves[at]
    keys = (layout.tree[at] << 20) + (after_leaf << 10) - layout.depth[at]
    order = np.argsort(keys, kind="stable")
    return np.concatenate([matches, splits, adds])[order], layout.tree[at[order]]
