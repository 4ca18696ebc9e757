"""Interventional SHAP values: a feature that is left out takes a background row's value.

For one row and one background row, only the splits at which they part matter. A leaf that needs a
features from the row and b from the background gives each of the first its value times
(a - 1)! b! / (a + b)!, and takes a! (b - 1)! / (a + b)! of it from each of the others.
"""

import numpy as np

from gradwood.matrix.forms import Matrix
from gradwood.runtime.arrays import Array, U
from gradwood.runtime.kernels.jit import kernel
from gradwood.runtime.threads import run_blocks, stop_if_abandoned
from gradwood.trees.predict.shap import LANES, columns_of
from gradwood.trees.predict.traverse import FlatTrees, goes_right
from gradwood.trees.tree import LEAF

_UNDECIDED, _FROM_ROW, _FROM_BACKGROUND = range(3)
#: Trees that one call of the kernel takes before it returns to Python, which handles Ctrl-C.
_TREES_PER_CALL = 64


def explain_against(
    trees: FlatTrees, x: Matrix, background: Matrix, out: Array, threads: int
) -> None:
    """Fill `out` (n_rows, n_outputs, n_features or more) with the mean over the background."""
    splits = np.flatnonzero(trees.nodes["left"] != LEAF)
    slots = np.zeros(len(trees.nodes), np.int64)
    features, slots[splits] = np.unique(trees.nodes["feature"][splits], return_inverse=True)
    count, forest = background.shape[0], (*trees[:3], slots)

    def rows_of(matrix: Matrix, start: int, stop: int) -> Array:
        return columns_of(matrix, start, stop, features).T[: stop - start].copy()

    others = [rows_of(background, at, min(at + LANES, count)) for at in range(0, count, LANES)]

    def explain_block(start: int, stop: int) -> None:
        rows, sums = rows_of(x, start, stop), np.zeros((stop - start, out.shape[1], len(features)))
        scratch = np.zeros((3, len(features)), np.int64), np.ones(len(features) + 1)
        for first in range(0, len(trees.heads), _TREES_PER_CALL):
            heads = trees.heads[first : first + _TREES_PER_CALL]
            for part in others:
                stop_if_abandoned()
                _add_pairs(rows, part, forest, heads, *scratch, sums)
        out[start:stop, :, features] = sums / count

    run_blocks(explain_block, x.shape[0], LANES, threads)


@kernel
def _add_pairs(
    rows: Array,
    others: Array,
    forest: tuple[Array, ...],
    heads: Array,
    path: Array,
    shares: Array,
    sums: Array,
) -> None:
    """Add every pair's SHAP values to `sums` (rows, outputs, slots). Rows are (n, slots).

    path    (3, slots) zeros: each slot's source; and for each parting so far, its slot and the
            child that the background takes
    shares  (slots + 1,) a! b! / (a + b)! after each parting; 1 before the first
    """
    (nodes, values, categories, slots), source, parted, pending = forest, path[0], path[1], path[2]
    for tree in range(len(heads)):
        output = U(heads[tree, 1])
        for pair in range(len(rows) * len(others)):
            row, other = divmod(pair, len(others))
            at, depth, from_row = np.int64(heads[tree, 0]), 0, 0
            while True:
                node = nodes[U(at)]
                if node.left != LEAF:
                    slot = U(slots[U(at)])
                    right = goes_right(node, rows[U(row), slot], categories)
                    other_right = goes_right(node, others[U(other), slot], categories)
                    if source[slot] == _FROM_BACKGROUND:
                        right = other_right
                    elif source[slot] == _UNDECIDED and right != other_right:
                        source[slot], parted[depth] = _FROM_ROW, slot
                        pending[depth] = node.left if right else node.right
                        depth, from_row = depth + 1, from_row + 1
                        shares[depth] = shares[depth - 1] * from_row / depth
                    at = np.int64(node.right if right else node.left)
                    continue
                gain = shares[depth] / max(from_row, 1)
                loss = -shares[depth] / max(depth - from_row, 1)
                for column in range(values.shape[1]):
                    value, credit = values[U(at), column], sums[U(row), output + U(column)]
                    for level in range(depth):
                        slot = U(parted[level])
                        credit[slot] += value * (gain if source[slot] == _FROM_ROW else loss)
                while depth and source[U(parted[depth - 1])] == _FROM_BACKGROUND:
                    depth -= 1
                    source[U(parted[depth])] = _UNDECIDED
                if not depth:
                    break
                source[U(parted[depth - 1])], at = _FROM_BACKGROUND, pending[depth - 1]
                from_row -= 1
                shares[depth] = shares[depth - 1] * (depth - from_row) / depth
