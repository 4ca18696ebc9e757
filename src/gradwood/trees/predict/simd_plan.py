"""A forest rewritten as a list of steps on bytes, for the SIMD kernel.

The kernel works out every row's leaf by testing every split on whole lines of ranks, from the
leaves up. That does far more tests than traversal, but dozens with each instruction and with no
branch. In a deep tree that goes for its top alone, whose leaves lead into its tail.
"""

from typing import NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.trees.predict.rankings import (
    BLOCK,
    FIRST_MATCH,
    FIRST_RANKING,
    Rankings,
    SplitTests,
    rank_splits,
)
from gradwood.trees.predict.tails import (
    MAX_LEAVES,
    Cut,
    Tails,
    breadth_first,
    choose_cut,
    make_tails,
    passes_below,
)
from gradwood.trees.predict.traverse import FlatTrees
from gradwood.trees.topology import ancestry, levels, starts_of
from gradwood.trees.tree import LEAF

#: A step is a row of int32: its KIND, the offset of the line that it writes, and its operands.
#: SUBTREE  numbers the leaves under up to three levels. Its seven splits, in heap order, send
#:          right what is above LIMITS in LINES; the lowest four have LEAVES as their left leaf.
#: JOIN     is one higher split: the target keeps its leaves, or takes those of the next line.
#: MATCH    writes 0 where the rank in LINES is in the 128-bit set at MEMBERS, else line LINES + 1.
#: ADD      adds the values from LEAVES on, by the leaves in the target, to the output at LINES.
#: DESCEND  enters the tail at the entries from LEAVES on, by the leaves in the target, and makes
#:          PASSES through it, with sets if HAS_SETS.
#: ADD_TAIL is ADD by the nodes that DESCEND has reached.
SUBTREE, JOIN, MATCH, ADD, DESCEND, ADD_TAIL = range(6)
KIND, TARGET, LINES, LIMITS, LEAVES, STEP_SIZE = 0, 1, 2, 9, 16, 20
MEMBERS, PASSES, HAS_SETS = LEAVES, LINES, LIMITS

#: Rough processor cycles for each row: adding a value, a ranking, and one level of traversal.
_ADD_COST, _RANKING_COST, _LEVEL_COST = 0.9, 7.0, 5.0
_GROUP_BYTES = 400_000


class SimdPlan(NamedTuple):
    rankings: Rankings
    steps: Array  # (n_steps, STEP_SIZE) int32
    tree_steps: Array  # (n_trees + 1,) where each tree's steps start
    values: Array  # float32, by output: the tops' leaves from left to right, then the tails' nodes
    entries: Array  # uint32: for each leaf of a top, its node in the tails
    tails: Tails
    costs: Array  # (n_trees + 1,) cycles for each row that the trees before take
    traversal_costs: Array  # likewise, without the plan
    group_size: int  # how many trees fit the second-level cache
    n_lines: int
    n_outputs: int

    def cost(self, begin: int, end: int) -> float:
        overhead = len(self.rankings.features) * _RANKING_COST + 2 * self.n_outputs
        return self.costs[end] - self.costs[begin] + overhead

    def beats_traversal(self, begin: int, end: int) -> bool:
        return self.cost(begin, end) < self.traversal_costs[end] - self.traversal_costs[begin]


class _NodeLayout(NamedTuple):
    """For each node of the tops: what it has below it, and where it stands in its tree."""

    left: Array  # the right child follows it
    tree: Array
    parent: Array
    depth: Array
    height: Array
    n_leaves: Array
    first_leaf: Array  # the number of leaves to its left
    right_turns: Array  # on the way from the root: how many finished subtrees wait beside it


def plan_simd(trees: FlatTrees, n_outputs: int) -> SimdPlan | None:
    """Return the plan, or None for a forest that is too large for it."""
    order, left, starts = breadth_first(trees.nodes, trees.heads[:, 0])
    tree = np.repeat(np.arange(len(trees.heads)), np.diff(starts))
    rankings, tests = rank_splits(trees.nodes.take(order), trees.categories)
    n_matches = np.bincount(tests.match_nodes, minlength=len(left))
    heights = passes_below(left, n_matches)
    cut = choose_cut(tree, heights, n_matches, starts[:-1])

    passes = cut.passes[tree]
    top_splits = np.flatnonzero(heights > passes)
    top = np.sort(np.concatenate([starts[:-1], left[top_splits], left[top_splits] + 1]))
    is_split = heights[top] > passes[top]
    layout = _lay_out(np.where(is_split, np.searchsorted(top, left[top]), LEAF), tree[top])
    leaves = top[~is_split]
    leaves = leaves[np.argsort(tree[leaves] * MAX_LEAVES + layout.first_leaf[~is_split])]

    deep, numbers = np.flatnonzero(passes), np.cumsum(passes > 0) - 1
    has_children = heights[deep] > 0
    tails, source = make_tails(
        np.where(has_children, numbers[left[deep]], LEAF), tests.of_splits(deep, has_children)
    )
    values = trees.values.take(order[np.concatenate([leaves, deep[source]])], axis=0).T
    first_result = FIRST_RANKING + 2 * len(rankings.features)
    n_lines = first_result + int(layout.right_turns.max()) + 1
    if max(values.size, len(tails.members), n_lines * BLOCK) >= 2**31:
        return None

    top_steps, heads = _top_steps(layout, tests.of_splits(top, is_split), first_result)
    leaf_steps, roots = _leaf_steps(layout, cut, trees.heads[:, 1], values.shape, first_result)
    # Children come before their parent; the stable sort keeps the steps of one node in order.
    at = np.concatenate([heads, roots])
    after_leaf = layout.first_leaf[at] + layout.n_leaves[at]
    sequence = np.argsort(
        (layout.tree[at] << 20) + (after_leaf << 10) - layout.depth[at], kind="stable"
    )
    # Traversal's mean depth is taken as that of a balanced tree, which flatters it if anything.
    traversal_costs = _LEVEL_COST * np.log2((np.diff(starts) + 1) / 2) + 2 * len(values)
    size = sum(part.nbytes for part in (top_steps, values, *tails))
    return SimdPlan(
        rankings,
        steps=np.concatenate([top_steps, leaf_steps])[sequence],
        tree_steps=np.searchsorted(layout.tree[at[sequence]], np.arange(len(starts))),
        values=values.ravel(),
        entries=numbers[leaves].astype(np.uint32),
        tails=tails,
        costs=np.append(0, np.cumsum(cut.costs + _ADD_COST * len(values))),
        traversal_costs=np.append(0, np.cumsum(traversal_costs)),
        group_size=max(_GROUP_BYTES * len(cut.passes) // size, 1),
        n_lines=n_lines,
        n_outputs=n_outputs,
    )


def _lay_out(left: Array, tree: Array) -> _NodeLayout:
    right = left + 1
    parent, _, depth = ancestry(left, right)
    height, first_leaf, right_turns = np.zeros((3, len(left)), np.int64)
    n_leaves = np.ones(len(left), np.int64)
    splits = levels(depth, np.flatnonzero(left != LEAF))
    for level in reversed(splits):
        height[level] = 1 + np.maximum(height[left[level]], height[right[level]])
        n_leaves[level] = n_leaves[left[level]] + n_leaves[right[level]]
    for level in splits:
        first_leaf[left[level]] = first_leaf[level]
        first_leaf[right[level]] = first_leaf[level] + n_leaves[left[level]]
        right_turns[left[level]] = right_turns[level]
        right_turns[right[level]] = right_turns[level] + 1
    return _NodeLayout(left, tree, parent, depth, height, n_leaves, first_leaf, right_turns)


def _top_steps(layout: _NodeLayout, tests: SplitTests, first_result: int) -> tuple[Array, Array]:
    """Return the steps that number the tops' leaves, and the node that each is for."""
    n_nodes, is_high = len(layout.left), layout.height > 3
    heads = np.flatnonzero(is_high | is_high[layout.parent] | (layout.depth == 0))

    # A leaf stands in for both of its missing children, and sends everything left.
    left = layout.left[:, None]
    children = np.where(left == LEAF, np.arange(n_nodes)[:, None], left + np.arange(2))
    second = children[heads]
    third = children[second].reshape(-1, 4)
    heap = np.hstack([heads[:, None], second, third])
    owners, in_step = tests.match_nodes, ~is_high[heads, None] | (np.arange(7) == 0)
    user, position = np.nonzero(in_step & (np.bincount(owners, minlength=n_nodes)[heap] > 0))
    lines, head_of = tests.lines.copy(), np.full(n_nodes, -1)
    matched = heap[user, position]
    lines[matched], head_of[matched] = FIRST_MATCH + position, heads[user]

    splits = np.zeros((len(heads), STEP_SIZE), np.int32)
    splits[:, KIND] = np.where(is_high[heads], JOIN, SUBTREE)
    splits[:, TARGET] = (first_result + layout.right_turns[heads]) * BLOCK
    splits[:, LINES:LIMITS] = lines[heap] * BLOCK
    splits[:, LIMITS:LEAVES] = tests.limits[heap]
    splits[:, LEAVES:] = layout.first_leaf[third]

    matches = np.zeros((len(owners), STEP_SIZE), np.int32)
    matches[:, KIND], matches[:, TARGET] = MATCH, lines[owners] * BLOCK
    matches[:, LINES] = tests.match_lines * BLOCK
    matches[:, LINES + 1] = matches[:, TARGET] * (np.diff(owners, prepend=-1) == 0)
    matches[:, MEMBERS:] = tests.match_members
    return np.concatenate([matches, splits]), np.concatenate([head_of[owners], heads])


def _leaf_steps(
    layout: _NodeLayout, cut: Cut, outputs: Array, shape: tuple[int, ...], first_result: int
) -> tuple[Array, Array]:
    """Return the steps from the tops' leaves to the totals, and the root that each is for."""
    (width, n_values), roots, is_deep = shape, np.flatnonzero(layout.depth == 0), cut.passes > 0
    n_leaves, columns = layout.n_leaves[roots], np.arange(width)[:, None]
    steps = np.zeros((1 + width, len(roots), STEP_SIZE), np.int32)
    steps[..., TARGET] = first_result * BLOCK
    descents, adds = steps[0], steps[1:]
    descents[:, KIND], descents[:, LEAVES] = DESCEND, starts_of(n_leaves)
    descents[:, PASSES], descents[:, HAS_SETS] = cut.passes, cut.has_sets
    adds[..., KIND] = np.where(is_deep, ADD_TAIL, ADD)
    adds[..., LINES] = (outputs + columns) * BLOCK
    adds[..., LEAVES] = np.where(is_deep, n_leaves.sum(), starts_of(n_leaves)) + columns * n_values
    return (
        np.concatenate([descents[is_deep], *adds]),
        np.concatenate([roots[is_deep], np.tile(roots, width)]),
    )
