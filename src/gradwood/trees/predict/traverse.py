"""Tree traversal: each row follows its own path down each tree."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np

from gradwood.matrix.forms import NO_COLUMNS, Matrix, cells_of
from gradwood.runtime.arrays import Array, U, read_only
from gradwood.runtime.kernels.intrinsics import flat, last_not_above, prefetch, stack_array
from gradwood.runtime.kernels.jit import compiled_for, inline, kernel
from gradwood.runtime.threads import run_blocks
from gradwood.trees.tree import LEAF, NODE, Tree

#: Paths that are followed side by side, so that the processor overlaps their loads.
LANES = 128
CATEGORY_LIMIT = 2**24

#: In pairs of a row and a tree: what is worth waking a thread for, and what one call may do
#: before it returns to Python, which handles Ctrl-C.
_SMALLEST_JOB, _LARGEST_JOB = 8_000, 2_000_000

_CACHED_NODES = 6_000

#: A node's five words in `links`: its feature, marked if categorical; its threshold; and the links
#: for going left, going right and a missing value. A link is twice the index of a node's first
#: word, plus one unless that is a leaf. A leaf links to itself.
_LINK, _HAS_SET = 5, 2**31

_ROW_WORDS = 16
_FILTER_WORDS = LANES * _ROW_WORDS

_FLOAT32, _NAN = np.dtype(np.float32), cast(float, np.float32(np.nan))
NO_MARGINS, NO_LEAVES = np.empty(0, np.float32), np.empty(0, np.int32)
_ONE_TREE = read_only(np.zeros((1, 2)), np.int32)

#: A matrix as `cells_of` gives it.
FlatMatrix = tuple[Array, Array, Array, int, int, int]


class FlatTrees(NamedTuple):
    """Trees laid end to end, with children and category sets numbered across all of them."""

    nodes: Array  # (n_nodes,) NODE
    values: Array  # (n_nodes, width) float32, scaled
    categories: Array  # (n_codes,) int32
    heads: Array  # (n_trees, 2) int32: each tree's root, and the first output that it adds to
    links: Array  # (n_nodes * 5,) uint32: the nodes again, in the form that is quickest to follow


class Destination(NamedTuple):
    """Flat margins to add to or, unless `leaves` is empty, where leaf numbers go, tree by tree."""

    margins: Array
    row_step: int
    output_step: int
    leaves: Array = NO_LEAVES


def flat_trees(nodes: Array, values: Array, categories: Array, heads: Array) -> FlatTrees:
    nodes, links = read_only(nodes, NODE), np.empty(len(nodes) * _LINK, np.uint32)
    _link(nodes, links)
    integers = read_only(categories, np.int32), read_only(heads, np.int32)
    return FlatTrees(nodes, read_only(values, np.float32), *integers, links)


def add_tree(tree: Tree, x: Matrix, margin: Array, scale: float = 1.0, threads: int = 1) -> None:
    """Add one tree's scaled values to `margin`, a contiguous (width, n_rows) float32 array."""
    n_rows, width = x.shape[0], tree.values.shape[1]
    check_margin(margin, n_rows * width)
    steps = (width, 1) if margin.flags.fnc else (1, n_rows)
    walk_rows(x, _flat(tree, scale), 0, 1, Destination(margin.ravel("K"), *steps), threads)


def tree_leaves(tree: Tree, x: Matrix, threads: int = 1) -> Array:
    """Return the node at which each row ends."""
    return find_leaves(x, _flat(tree, 1.0), 0, 1, threads).ravel()


def find_leaves(x: Matrix, trees: FlatTrees, begin: int, end: int, threads: int) -> Array:
    """Return the node at which each row ends in trees [begin, end), as (n_rows, trees) int32."""
    leaves = np.empty((x.shape[0], end - begin), np.int32)
    out = Destination(NO_MARGINS, end - begin, 0, leaves.ravel())
    walk_rows(x, trees, begin, end, out, threads)
    return leaves


def check_margin(margin: Array, size: int) -> None:
    """Refuse an array that a kernel could not safely add `size` margins to."""
    flags = margin.flags
    if margin.size != size or margin.dtype != _FLOAT32 or not (flags.forc and flags.behaved):
        raise ValueError(f"Margins must be {size} contiguous, writable float32 values.")


def _flat(tree: Tree, scale: float) -> FlatTrees:
    values = tree.values if scale == 1 else tree.values * np.float32(scale)
    return flat_trees(tree.nodes, values, tree.categories, _ONE_TREE)


def walk_row(row: Array, trees: FlatTrees, begin: int, end: int, margins: Array) -> None:
    """`walk_rows` for one dense row, where a microsecond of Python is a sixth of the time."""
    compiled_walk_one()(np.ascontiguousarray(row, _FLOAT32), trees, begin, end, margins)


@cache
def compiled_walk_one() -> Callable[..., None]:
    row = read_only(np.zeros((1, 1)), np.float32)
    return compiled_for(_walk_one, row, _no_trees(), 0, 0, NO_MARGINS)


@cache
def _compiled_walk() -> Callable[..., None]:
    """`cells_of`, `flat_trees` and `check_margin` fix the types, so no call need work them out."""
    x = cells_of(np.empty((1, 1), np.float32))
    return compiled_for(_walk, x, _no_trees(), 0, 0, Destination(NO_MARGINS, 0, 0), 0, 0)


def _no_trees() -> FlatTrees:
    return flat_trees(np.empty(0, NODE), np.empty((0, 1)), NO_COLUMNS, _ONE_TREE)


def walk_rows(
    x: Matrix, trees: FlatTrees, begin: int, end: int, out: Destination, threads: int
) -> None:
    """Take every row through trees [begin, end)."""
    walk, cells, n_rows, n_trees = _compiled_walk(), cells_of(x), x.shape[0], end - begin
    if n_rows * n_trees <= 2 * _SMALLEST_JOB:
        walk(cells, trees, begin, end, out, 0, n_rows)
        return
    # Many rows go through a few trees, which stay in the cache, before the next few are begun.
    group = max(_CACHED_NODES * len(trees.heads) // len(trees.nodes), 1)

    def job(start: int, stop: int) -> None:
        for first in range(begin, end, group):
            part = Destination(*out[:3], out.leaves[first - begin :])
            walk(cells, trees, first, min(first + group, end), part, start, stop)

    share = max(-(-n_rows // threads), _SMALLEST_JOB // n_trees)
    run_blocks(job, n_rows, min(share, max(_LARGEST_JOB // n_trees, LANES)), threads)


@inline
def sparse_value(x: tuple[Array, ...], row: int, feature: int) -> float:
    """Return a cell of (values, starts, columns), or NaN if it is not stored."""
    values, starts, columns = x
    size = starts[row + 1] - starts[row]
    at = last_not_above(columns, starts[row], size, feature)
    return values[at] if size and columns[at] == feature else _NAN


@inline
def goes_right(node: Any, value: float, categories: Array) -> bool:
    """The decision rule of a split, as NODE describes it."""
    right = value >= node.threshold
    if node.set_size != 0:
        code = np.int64(value) if (value >= 0) & (value < CATEGORY_LIMIT) else -1
        at = last_not_above(categories, np.int64(node.set_start), np.int64(node.set_size), code)
        right = categories[U(at)] == code
    return right | ((value != value) & (node.default_left == 0))


@inline
def _filter_word(row: int, column: Any) -> np.uint64:
    return U((row & (LANES - 1)) * _ROW_WORDS + (column >> 6 & (_ROW_WORDS - 1)))


@kernel
def _link(nodes: Array, links: Array) -> None:
    """Fill `links` (n_nodes * 5,) from nodes whose children are in range (not checked)."""
    for number in range(len(nodes)):
        node, first = nodes[number], number * _LINK
        feature, left, right = 0, 2 * first, 2 * first
        if node.left != LEAF:
            feature = node.feature + _HAS_SET * (node.set_size != 0)
            left = 2 * _LINK * node.left + (nodes[node.left].left != LEAF)
            right = 2 * _LINK * node.right + (nodes[node.right].left != LEAF)
        links[first], links[first + 1] = feature, np.float32(node.threshold).view(np.uint32)
        links[first + 2], links[first + 3] = left, right
        links[first + 4] = left if node.default_left else right


@kernel
def _walk(
    x: FlatMatrix, trees: FlatTrees, begin: int, end: int, out: Destination, start: int, stop: int
) -> None:
    """Take rows [start, stop) through trees [begin, end), which have no cycles (not checked).

    Leaf values are added in the order of the trees, so the bits don't depend on the batch.
    A lane is a pair of a row and a tree: many rows in one tree, or a few rows in many.
    """
    cells, starts, columns, row_step, column_step, n_columns = x
    nodes, values, categories, heads, links = trees
    margins, out_row_step, output_step, leaves = out
    ends = stack_array(LANES, np.uint32)
    # Of the lanes still under way: the link, the lane, and the row (if dense, its first cell).
    at, lane_of = stack_array(LANES, np.uint32), stack_array(LANES, np.uint32)
    row_of = stack_array(LANES, np.int64)
    # For each sparse row, a bit for each stored column's hash: most searches need not be made.
    stored = stack_array(_FILTER_WORDS, np.int64)
    is_sparse = len(starts) > 0
    n_dense_columns = 0 if is_sparse else min(n_columns, _HAS_SET)
    for first_row in range(start, stop, LANES):
        n_rows = min(LANES, stop - first_row)
        for row in range(first_row, first_row + n_rows if is_sparse else 0):
            for word in range(_ROW_WORDS):
                stored[_filter_word(row, word << 6)] = 0
            for entry in range(starts[U(row)], starts[U(row + 1)]):
                column = np.int64(columns[U(entry)])
                stored[_filter_word(row, column)] |= 1 << (column & 63)

        for first_tree in range(begin, end, LANES // n_rows):
            last_tree = min(first_tree + LANES // n_rows, end)
            n_lanes = 0
            for tree in range(first_tree, last_tree):
                root = 2 * _LINK * heads[U(tree), 0]
                for row in range(first_row, first_row + n_rows):
                    at[U(n_lanes)], lane_of[U(n_lanes)] = root, n_lanes
                    row_of[U(n_lanes)] = row * row_step
                    n_lanes += 1

            while n_lanes:
                n_moving = 0
                for lane in range(n_lanes):
                    here, row = U(at[lane] >> 1), row_of[lane]
                    feature = np.int64(links[here])
                    if feature < n_dense_columns:
                        value = cells[U(row + feature * column_step)]
                        threshold = np.uint32(links[here + U(1)]).view(np.float32)
                        branch = (value >= threshold) + 2 * (value != value)
                    else:
                        feature, value = feature & (_HAS_SET - 1), np.float32(np.nan)
                        if not is_sparse:
                            if feature < n_columns:
                                value = cells[U(row + feature * column_step)]
                        elif stored[_filter_word(row, feature)] >> (feature & 63) & 1:
                            first, after = starts[U(row)], starts[U(row + 1)]
                            entry_at = U(last_not_above(columns, first, after - first, feature))
                            value = cells[entry_at] if columns[entry_at] == feature else value
                        branch = np.int64(goes_right(nodes[here // U(_LINK)], value, categories))
                    link = at[lane] = links[here + U(2 + branch)]
                    n_moving += link & 1
                # Lanes that have arrived idle for a while. Dropping them in the loop above would
                # make each store's address wait for the lanes before.
                if 3 * n_moving <= 2 * n_lanes:
                    for lane in range(n_lanes):
                        ends[lane_of[lane]] = at[lane] // (2 * _LINK)
                    n_before, n_lanes = n_lanes if n_moving else 0, 0
                    for lane in range(n_before):
                        link, kept = at[lane], U(n_lanes)
                        at[kept], lane_of[kept], row_of[kept] = link, lane_of[lane], row_of[lane]
                        n_lanes += link & 1

            for tree in range(first_tree, last_tree):
                first_lane = (tree - first_tree) * n_rows
                for row in range(n_rows if len(leaves) else 0):
                    cell = (first_row + row) * out_row_step + tree - begin
                    leaves[U(cell)] = ends[U(first_lane + row)] - heads[U(tree), 0]
                by_row = output_step == 1 and values.shape[1] > 1 and not len(leaves)
                for row in range(n_rows if by_row else 0):  # a vector leaf lies as its margins do
                    leaf = flat(values)[ends[U(first_lane + row)] * values.shape[1] :]
                    of_row = margins[(first_row + row) * out_row_step + heads[U(tree), 1] :]
                    for output in range(U(values.shape[1])):
                        of_row[U(output)] += leaf[U(output)]
                for output in range(0 if len(leaves) or by_row else values.shape[1]):
                    offset = (heads[U(tree), 1] + output) * output_step
                    for row in range(n_rows):
                        cell = (first_row + row) * out_row_step + offset
                        margins[U(cell)] += values[ends[U(first_lane + row)], output]


@kernel
def _walk_one(row: Array, trees: FlatTrees, begin: int, end: int, margins: Array) -> None:
    """`_walk` for a (1, n_columns) row, in about half the time. A lane is a tree."""
    nodes, values, categories, heads, links = trees
    cells, at, ends = flat(row), stack_array(LANES, np.uint32), stack_array(LANES, np.uint32)
    lane_of, n_columns = stack_array(LANES, np.uint32), U(min(row.size, _HAS_SET))
    for first_tree in range(begin, end, LANES):
        n_lanes = n_trees = min(LANES, end - first_tree)
        for lane in range(n_trees):
            at[lane], lane_of[lane] = 2 * _LINK * heads[U(first_tree + lane), 0], lane
        while n_lanes:
            n_moving = 0
            for lane in range(n_lanes):
                here = U(at[lane] >> 1)
                feature = U(links[here])
                if feature < n_columns:
                    value = cells[feature]
                    threshold = np.uint32(links[here + U(1)]).view(np.float32)
                    branch = (value >= threshold) + 2 * (value != value)
                else:
                    feature &= U(_HAS_SET - 1)
                    value = cells[feature] if feature < n_columns else _NAN
                    branch = np.int64(goes_right(nodes[here // U(_LINK)], value, categories))
                link = at[lane] = links[here + U(2 + branch)]
                prefetch(links, U(link >> 1))  # deep trees don't fit the cache
                n_moving += link & 1
            if 3 * n_moving <= 2 * n_lanes:
                n_before, n_lanes = n_lanes, 0
                for lane in range(n_before):
                    link, tree, kept = at[lane], lane_of[lane], U(n_lanes)
                    ends[tree], at[kept], lane_of[kept] = link, link, tree
                    n_lanes += link & 1
        if len(margins) == 1:  # the sum stays in a register
            total = margins[0]
            for lane in range(n_trees):
                total += flat(values)[ends[lane] // np.uint32(2 * _LINK)]
            margins[0] = total
            continue
        for lane in range(n_trees):
            leaf, first_output = ends[lane] // (2 * _LINK), heads[U(first_tree + lane), 1]
            for output in range(values.shape[1]):
                margins[U(first_output + output)] += values[U(leaf), output]
