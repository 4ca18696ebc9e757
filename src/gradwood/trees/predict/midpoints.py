"""Thresholds halfway between the values that they part, as tree_method="exact" places them."""

import numpy as np

from gradwood.matrix.forms import Matrix, cells_of
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.kernels.jit import kernel
from gradwood.runtime.threads import run_over_range
from gradwood.runtime.workers import current
from gradwood.trees.predict.traverse import tree_leaves
from gradwood.trees.tree import LEAF, Tree

_ROWS_FOR_A_THREAD = 10_000


def with_midpoints(tree: Tree, x: Matrix, threads: int) -> Tree:
    """Return the tree with each threshold centred among all workers' rows. None changes sides."""
    nodes = tree.nodes.copy()
    splits = np.flatnonzero(nodes["left"] != LEAF)
    parents = np.zeros(len(nodes), np.int32)
    parents[nodes["left"][splits]] = parents[nodes["right"][splits]] = splits
    features = np.ascontiguousarray(nodes["feature"][parents])
    cells, leaves = cells_of(x)[:5], read_only(tree_leaves(tree, x, threads), np.int32)

    def ranges(start: int, stop: int) -> Array:
        found = np.full((len(nodes), 2), [np.inf, -np.inf], np.float32)
        _widen_ranges(*cells, leaves, parents, features, start, stop, found)
        return found

    own = [ranges(0, 0), *run_over_range(ranges, x.shape[0], threads, _ROWS_FOR_A_THREAD)]
    every = np.concatenate(current().gather(np.array(own)))
    below = every[:, nodes["left"][splits], 1].max(axis=0)
    above = every[:, nodes["right"][splits], 0].min(axis=0)
    with np.errstate(invalid="ignore"):  # a side with only missing values has no range
        middle = ((below.astype(np.float64) + above) / 2).astype(np.float32)
    movable = np.isfinite(middle) & (nodes["set_size"][splits] == 0)
    # Between neighbouring floats the middle may round down, and would send `below` right.
    nodes["threshold"][splits[movable]] = np.where(middle > below, middle, above)[movable] + 0
    return tree._replace(nodes=nodes)


@kernel
def _widen_ranges(
    cells: Array,
    starts: Array,
    columns: Array,
    row_step: int,
    column_step: int,
    leaves: Array,
    parents: Array,
    features: Array,
    start: int,
    stop: int,
    ranges: Array,
) -> None:
    """Have ranges[node] cover its rows' values of features[node], on which its parent splits."""
    for row in range(start, stop):
        node = leaves[row]
        while node:
            value = np.float32(np.nan)
            if len(starts):
                low, high = starts[row], starts[row + 1]
                while low < high:
                    middle = (low + high) >> 1
                    if columns[middle] < features[node]:
                        low = middle + 1
                    else:
                        high = middle
                if low < starts[row + 1] and columns[low] == features[node]:
                    value = cells[low]
            else:
                value = cells[row * row_step + features[node] * column_step]
            if value < ranges[node, 0]:
                ranges[node, 0] = value
            if value > ranges[node, 1]:
                ranges[node, 1] = value
            node = parents[node]
