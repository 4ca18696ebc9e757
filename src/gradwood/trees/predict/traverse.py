"""The plain walk: each row follows its own path down each tree."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gradwood.matrix.forms import NO_COLUMNS, NO_STARTS, Matrix, cells_of
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.kernels.jit import compiled_for, inline, kernel
from gradwood.runtime.kernels.vectors import choose, stack_array
from gradwood.runtime.threads import run_blocks
from gradwood.trees.tree import LEAF, NODE, Tree

#: Paths that are followed side by side, so that the processor overlaps their loads.
LANES = 128
CATEGORY_LIMIT = 2**24

#: In pairs of a row and a tree: what is worth waking a thread for, and what one call may do
#: before it returns to Python, where Ctrl-C is heard.
_SMALLEST_JOB, _LARGEST_JOB = 8_000, 2_000_000

_CACHED_NODES = 6_000

#: A node's five words in `links`: its feature, marked if categorical; its threshold; and the links
#: for going left, going right and a missing value. A link is twice the place of a node's first
#: word, plus one unless that is a leaf. A leaf links to itself.
_LINK, _HAS_SET = 5, 2**31

_ROW_WORDS = 16
_FILTER_WORDS = LANES * _ROW_WORDS

_U, _FLOAT32 = np.uint64, np.dtype(np.float32)


NO_MARGINS, NO_LEAVES = np.empty(0, np.float32), np.empty(0, np.int32)
_ONE_TREE = read_only(np.zeros((1, 2)), np.int32)


class FlatTrees(NamedTuple):
    """Trees laid end to end, with children and category sets numbered across all of them.

    nodes       (n_nodes,) NODE
    values      (n_nodes, width) float32, scaled
    categories  (n_codes,) int32
    heads       (n_trees, 2) int32: each tree's root, and the first output that it adds to
    links       (n_nodes * 5,) uint32: the nodes again, in the form that is quickest to follow
    """

    nodes: Array
    values: Array
    categories: Array
    heads: Array
    links: Array


def flat_trees(nodes: Array, values: Array, categories: Array, heads: Array) -> FlatTrees:
    nodes, links = read_only(nodes, NODE), np.empty(len(nodes) * _LINK, np.uint32)
    _link(nodes, links)
    return FlatTrees(
        nodes,
        read_only(values, np.float32),
        read_only(categories, np.int32),
        read_only(heads, np.int32),
        links,
    )


def add_tree(tree: Tree, x: Matrix, margin: Array, scale: float = 1.0, threads: int = 1) -> None:
    """Add one tree's scaled values to `margin`, a contiguous (width, n_rows) float32 array."""
    n_rows, width = x.shape[0], tree.values.shape[1]
    check_margin(margin, n_rows * width)
    row_step, output_step = (width, 1) if margin.flags.fnc else (1, n_rows)
    flat = margin.ravel("K")
    walk_rows(x, _flat(tree, scale), 0, 1, flat, row_step, output_step, NO_LEAVES, threads)


def tree_leaves(tree: Tree, x: Matrix, threads: int = 1) -> Array:
    """Return the node at which each row ends."""
    leaves = np.empty(x.shape[0], np.int32)
    walk_rows(x, _flat(tree, 1.0), 0, 1, NO_MARGINS, 0, 0, leaves, threads)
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
    """`walk_rows` for one dense row, where a microsecond of Python is a tenth of the time."""
    cells = row.astype(_FLOAT32).ravel()
    cells.setflags(write=False)
    layout = NO_STARTS, NO_COLUMNS, 0, 1, len(cells)
    _unchecked_walk()(cells, *layout, *trees, begin, end, 0, 0, margins, 0, 1, NO_LEAVES, 0, 1)


@cache
def _unchecked_walk() -> Callable[..., None]:
    trees = flat_trees(np.empty(0, NODE), np.empty((0, 1)), NO_COLUMNS, _ONE_TREE)
    inputs = *cells_of(np.empty((1, 1), np.float32)), *trees
    return compiled_for(_walk, *inputs, 0, 0, 0, 0, NO_MARGINS, 0, 0, NO_LEAVES, 0, 0)


def walk_rows(
    x: Matrix,
    trees: FlatTrees,
    begin: int,
    end: int,
    margins: Array,
    row_step: int,
    output_step: int,
    leaves: Array,
    threads: int,
) -> None:
    """Add trees [begin, end) to the flat `margins`; or, unless it is empty, fill `leaves`."""
    inputs, outputs = (*cells_of(x), *trees), (margins, row_step, output_step, leaves)
    n_rows, n_trees = x.shape[0], end - begin
    if n_rows * n_trees <= 2 * _SMALLEST_JOB:
        _walk(*inputs, begin, end, n_trees, 0, *outputs, 0, n_rows)
        return
    # Many rows go through a few trees, which stay in the cache, before the next few are begun.
    group = max(_CACHED_NODES * len(trees.heads) // len(trees.nodes), 1)

    def job(start: int, stop: int) -> None:
        for first in range(begin, end, group):
            last = min(first + group, end)
            _walk(*inputs, first, last, n_trees, first - begin, *outputs, start, stop)

    share = max(-(-n_rows // threads), _SMALLEST_JOB // n_trees)
    run_blocks(job, n_rows, min(share, max(_LARGEST_JOB // n_trees, LANES)), threads)


@inline
def last_not_above(ascending: Array, start: Any, size: Any, wanted: Any) -> int:
    """Search size >= 1 entries from `start`, which is also the answer if all are above."""
    while size > 1:
        half = size >> 1
        start = choose(ascending[_U(start + half)] <= wanted, start + half, start)
        size -= half
    return start


@inline
def goes_right(node: Any, value: float, categories: Array) -> bool:
    """The one rule by which a value leaves a split."""
    right = value >= node.threshold
    if node.set_size != 0:
        code = np.int64(value) if (value >= 0) & (value < CATEGORY_LIMIT) else -1
        at = last_not_above(categories, np.int64(node.set_start), np.int64(node.set_size), code)
        right = categories[_U(at)] == code
    return right | ((value != value) & (node.default_left == 0))


@inline
def _filter_word(row: int, column: Any) -> np.uint64:
    return _U((row & (LANES - 1)) * _ROW_WORDS + (column >> 6 & (_ROW_WORDS - 1)))


@kernel
def _link(nodes: Array, links: Array) -> None:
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
    cells: Array,
    starts: Array,
    columns: Array,
    row_step: int,
    column_step: int,
    n_columns: int,
    nodes: Array,
    values: Array,
    categories: Array,
    heads: Array,
    links: Array,
    begin: int,
    end: int,
    leaves_row_step: int,
    leaves_offset: int,
    margins: Array,
    margin_row_step: int,
    margin_output_step: int,
    leaves: Array,
    start: int,
    stop: int,
) -> None:
    """Take rows [start, stop) through trees [begin, end).

    The matrix is as `cells_of` gives it, and the trees are `FlatTrees`, without cycles (not
    checked). If `leaves` is empty, leaf values are added to `margins` in the order of the trees.
    Otherwise it receives the leaves' numbers within their trees.

    A lane is a pair of a row and a tree: many rows in one tree, or a few rows in many.
    """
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
            for entry in range(starts[_U(row)], starts[_U(row + 1)]):
                column = np.int64(columns[_U(entry)])
                stored[_filter_word(row, column)] |= 1 << (column & 63)

        for first_tree in range(begin, end, LANES // n_rows):
            last_tree = min(first_tree + LANES // n_rows, end)
            n_lanes = 0
            for tree in range(first_tree, last_tree):
                root = 2 * _LINK * heads[_U(tree), 0]
                for row in range(first_row, first_row + n_rows):
                    at[_U(n_lanes)], lane_of[_U(n_lanes)] = root, n_lanes
                    row_of[_U(n_lanes)] = row * row_step
                    n_lanes += 1

            while n_lanes:
                n_moving = 0
                for lane in range(n_lanes):
                    here, row = _U(at[lane] >> 1), row_of[lane]
                    feature = np.int64(links[here])
                    if feature < n_dense_columns:
                        value = cells[_U(row + feature * column_step)]
                        threshold = np.uint32(links[here + _U(1)]).view(np.float32)
                        way = (value >= threshold) + 2 * (value != value)
                    else:
                        feature, value = feature & (_HAS_SET - 1), np.float32(np.nan)
                        if not is_sparse:
                            if feature < n_columns:
                                value = cells[_U(row + feature * column_step)]
                        elif stored[_filter_word(row, feature)] >> (feature & 63) & 1:
                            first, after = starts[_U(row)], starts[_U(row + 1)]
                            found = _U(last_not_above(columns, first, after - first, feature))
                            value = cells[found] if columns[found] == feature else value
                        way = np.int64(goes_right(nodes[here // _U(_LINK)], value, categories))
                    link = at[lane] = links[here + _U(2 + way)]
                    n_moving += link & 1
                # Lanes that have arrived idle for a while. Dropping them in the loop above would
                # make each store's address wait for the lanes before.
                if 3 * n_moving <= 2 * n_lanes:
                    for lane in range(n_lanes):
                        ends[lane_of[lane]] = at[lane] // (2 * _LINK)
                    n_before, n_lanes = n_lanes if n_moving else 0, 0
                    for lane in range(n_before):
                        link, kept = at[lane], _U(n_lanes)
                        at[kept], lane_of[kept], row_of[kept] = link, lane_of[lane], row_of[lane]
                        n_lanes += link & 1

            for tree in range(first_tree, last_tree):
                first_lane = (tree - first_tree) * n_rows
                for row in range(n_rows if len(leaves) else 0):
                    cell = (first_row + row) * leaves_row_step + leaves_offset + tree - begin
                    leaves[_U(cell)] = ends[_U(first_lane + row)] - heads[_U(tree), 0]
                for output in range(0 if len(leaves) else values.shape[1]):
                    offset = (heads[_U(tree), 1] + output) * margin_output_step
                    for row in range(n_rows):
                        cell = (first_row + row) * margin_row_step + offset
                        margins[_U(cell)] += values[ends[_U(first_lane + row)], output]
