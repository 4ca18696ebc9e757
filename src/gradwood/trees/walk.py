"""The plain walk: each row follows its own path down each tree."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.jit import inline, kernel
from gradwood.runtime.threads import run_parallel
from gradwood.runtime.vectors import stack_array
from gradwood.trees.matrix import Matrix, SparseRows
from gradwood.trees.tree import LEAF, NODE, Tree

#: Paths that are followed side by side, so that the processor overlaps their loads.
LANES = 128
CATEGORY_LIMIT = 2**24

#: In pairs of a row and a tree: what is worth waking a thread for, and what one call may do
#: before it returns to Python, where Ctrl-C is heard.
_SMALLEST_JOB, _LARGEST_JOB = 8_000, 1_000_000

_U = np.uint64


def frozen(values: Array, dtype: Any) -> Array:
    """`read_only` for an array that is expected to have the right type, in a third of the time."""
    view = np.ascontiguousarray(values, dtype).view()
    if not view.flags.aligned:
        view = view.copy()
    view.setflags(False)
    return view


NO_STARTS, NO_COLUMNS = frozen(np.empty(0), np.int64), frozen(np.empty(0), np.int32)
NO_MARGINS, NO_LEAVES = np.empty(0, np.float32), np.empty(0, np.int32)
_ONE_TREE = frozen(np.zeros((1, 2)), np.int32)


class FlatTrees(NamedTuple):
    """Trees laid end to end, with children and category sets numbered across all of them.

    nodes       (n_nodes,) NODE
    values      (n_nodes, width) float32, scaled
    categories  (n_codes,) int32
    heads       (n_trees, 2) int32: each tree's root, and the first output that it adds to
    """

    nodes: Array
    values: Array
    categories: Array
    heads: Array


def add_tree(tree: Tree, x: Matrix, margin: Array, scale: float = 1.0, threads: int = 1) -> None:
    """Add one tree's scaled values to `margin`, a contiguous (width, n_rows) float32 array."""
    n_rows = x.shape[0]
    check_margin(margin, n_rows * tree.values.shape[1])
    walk_rows(x, _flat(tree, scale), 0, 1, margin.ravel(), 1, n_rows, NO_LEAVES, threads)


def tree_leaves(tree: Tree, x: Matrix, threads: int = 1) -> Array:
    """Return the node at which each row ends."""
    leaves = np.empty(x.shape[0], np.int32)
    walk_rows(x, _flat(tree, 1.0), 0, 1, NO_MARGINS, 0, 0, leaves, threads)
    return leaves


def check_margin(margin: Array, size: int) -> None:
    """Refuse an array that a kernel could not safely add `size` margins to."""
    if margin.size != size or margin.dtype != np.float32 or not margin.flags.carray:
        raise ValueError(f"Margins must be {size} contiguous, writable float32 values.")


def _flat(tree: Tree, scale: float) -> FlatTrees:
    values = tree.values if scale == 1 else tree.values * np.float32(scale)
    return FlatTrees(
        frozen(tree.nodes, NODE),
        frozen(values, np.float32),
        frozen(tree.categories, np.int32),
        _ONE_TREE,
    )


def cells_of(x: Matrix) -> tuple[Array, Array, Array, int, int, int]:
    """Return (cells, starts, columns, row_step, column_step, n_columns), as kernels take them."""
    n_rows, n_columns = x.shape
    if isinstance(x, SparseRows):
        index = frozen(x.starts, np.int64), frozen(x.columns, np.int32)
        return frozen(x.values, np.float32), *index, 0, 0, int(n_columns)
    if x.flags.fnc:
        return frozen(x.T.ravel(), np.float32), NO_STARTS, NO_COLUMNS, 1, n_rows, n_columns
    return frozen(x.ravel(), np.float32), NO_STARTS, NO_COLUMNS, n_columns, 1, n_columns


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
    """Run `walk` over all rows of `x`, for trees [begin, end)."""
    arguments = (*cells_of(x), *trees, begin, end, margins, row_step, output_step, leaves)
    n_rows, n_trees = x.shape[0], end - begin
    if n_rows * n_trees <= 2 * _SMALLEST_JOB:
        walk(*arguments, 0, n_rows)
        return
    share = max(-(-n_rows // threads), _SMALLEST_JOB // n_trees)
    block = min(share, max(_LARGEST_JOB // n_trees, LANES))
    run_blocks(lambda start, stop: walk(*arguments, start, stop), n_rows, block, threads)


def run_blocks(job: Callable[[int, int], None], size: int, block: int, threads: int) -> None:
    """Call job(start, stop) on each block of range(size); an error or Ctrl-C stops all threads."""
    pending = list(range(0, size, block))[::-1]

    def work(_: int) -> None:
        try:
            while True:
                try:
                    start = pending.pop()
                except IndexError:
                    return
                job(start, min(start + block, size))
        finally:
            pending.clear()

    run_parallel(work, min(threads, len(pending)))


@inline
def last_not_above(ascending: Array, start: int, size: int, wanted: int) -> int:
    """Search size >= 1 entries from `start`, which is also the answer if all are above."""
    while size > 1:
        half = size >> 1
        start += half * (ascending[_U(start + half)] <= wanted)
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


@kernel
def walk(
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
    begin: int,
    end: int,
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
    Otherwise it is (n_rows * (end - begin),) and receives the leaves' numbers within their trees.

    A lane is a pair of a row and a tree: many rows in one tree, or a few rows in many.
    """
    at, row_of = stack_array(LANES, np.uint32), stack_array(LANES, np.int64)
    moving = stack_array(LANES, np.uint32)
    first_row = start
    while first_row < stop:
        n_rows = min(LANES, stop - first_row)
        first_tree = begin
        while first_tree < end:
            n_trees = min(LANES // n_rows, end - first_tree)
            n_moving = 0
            for tree in range(n_trees):
                root = heads[_U(first_tree + tree), 0]
                for row in range(n_rows):
                    lane = _U(tree * n_rows + row)
                    at[lane], row_of[lane] = root, first_row + row
                    moving[_U(n_moving)] = lane
                    n_moving += nodes[_U(root)].left != LEAF

            while n_moving:
                n_before, n_moving = n_moving, 0
                for index in range(n_before):
                    lane = _U(moving[index])
                    node, row = nodes[at[lane]], row_of[lane]
                    value = np.float32(np.nan)
                    if len(starts):
                        first = starts[_U(row)]
                        size = starts[_U(row + 1)] - first
                        if size > 0:
                            entry = _U(last_not_above(columns, first, size, np.int64(node.feature)))
                            value = cells[entry] if columns[entry] == node.feature else value
                    elif node.feature < n_columns:
                        value = cells[_U(row * row_step + node.feature * column_step)]
                    right = goes_right(node, value, categories)
                    child = node.left + right * (node.right - node.left)
                    at[lane] = child
                    moving[_U(n_moving)] = lane
                    n_moving += nodes[_U(child)].left != LEAF

            for tree in range(first_tree, first_tree + n_trees):
                lane = _U((tree - first_tree) * n_rows)
                if len(leaves):
                    for row in range(n_rows):
                        cell = (first_row + row) * (end - begin) + tree - begin
                        leaves[_U(cell)] = at[lane + _U(row)] - heads[_U(tree), 0]
                    continue
                for output in range(values.shape[1]):
                    offset = (heads[_U(tree), 1] + output) * margin_output_step
                    for row in range(n_rows):
                        cell = (first_row + row) * margin_row_step + offset
                        margins[_U(cell)] += values[at[lane + _U(row)], output]
            first_tree += n_trees
        first_row += n_rows
