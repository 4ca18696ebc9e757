"""Thresholds halfway between the values that they separate, as tree_method="exact" places them."""

import numpy as np

from gradwood.matrix.forms import Matrix, cells_of
from gradwood.runtime.arrays import Array, S
from gradwood.runtime.kernels.jit import kernel
from gradwood.runtime.threads import run_over_range
from gradwood.runtime.workers import current
from gradwood.trees.predict.traverse import FlatMatrix, sparse_value, tree_leaves
from gradwood.trees.topology import ancestry
from gradwood.trees.tree import LEAF, Tree

_ROWS_FOR_A_THREAD = 10_000


def with_midpoints(tree: Tree, x: Matrix, threads: int) -> Tree:
    """Return the tree with each threshold centred among all workers' rows. None changes sides."""
    nodes = tree.nodes.copy()
    splits = np.flatnonzero(nodes["left"] != LEAF)
    parents = ancestry(nodes["left"], nodes["right"]).parent
    features = np.ascontiguousarray(nodes["feature"][parents])
    cells, leaves = cells_of(x), tree_leaves(tree, x, threads)

    def ranges(start: int, stop: int) -> Array:
        bounds = np.full((len(nodes), 2), [np.inf, -np.inf], np.float32)
        _widen_ranges(cells, leaves[start:stop], parents, features, start, bounds)
        return bounds

    local = [ranges(0, 0), *run_over_range(ranges, x.shape[0], threads, _ROWS_FOR_A_THREAD)]
    gathered = np.concatenate(current().gather(np.array(local)))
    below = gathered[:, nodes["left"][splits], 1].max(axis=0)
    above = gathered[:, nodes["right"][splits], 0].min(axis=0)
    with np.errstate(invalid="ignore"):  # a side with only missing values has no range
        middle = ((below.astype(np.float64) + above) / 2).astype(np.float32)
    movable = np.isfinite(middle) & (nodes["set_size"][splits] == 0)
    # Between neighbouring floats the middle may round down, and would send `below` right.
    nodes["threshold"][splits[movable]] = np.where(middle > below, middle, above)[movable] + 0
    return tree._replace(nodes=nodes)


@kernel
def _widen_ranges(
    x: FlatMatrix, leaves: Array, parents: Array, features: Array, start: int, ranges: Array
) -> None:
    """Have ranges[node] cover its rows' values of features[node], on which its parent splits."""
    cells, starts, columns, row_step, column_step, _ = x
    for row in range(start, start + len(leaves)):
        node = S(leaves[row - start])
        while node:
            if len(starts):
                value = sparse_value((cells, starts, columns), row, features[node])
            else:
                value = cells[row * row_step + features[node] * column_step]
            if value < ranges[node, 0]:
                ranges[node, 0] = value
            if value > ranges[node, 1]:
                ranges[node, 1] = value
            node = parents[node]
