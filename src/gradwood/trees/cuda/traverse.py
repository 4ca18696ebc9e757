"""Predict on the GPU: a thread takes a row down every tree, adding in the CPU's order."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numba import cuda

from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array, S
from gradwood.trees.cuda.compiling import Kernel, device_function, from_cpu
from gradwood.trees.cuda.matrix import DeviceMatrix
from gradwood.trees.cuda.memory import DeviceArray, upload
from gradwood.trees.predict import traverse
from gradwood.trees.predict.forest import Forest
from gradwood.trees.tree import LEAF

_goes_right, _last_not_above = from_cpu(traverse.goes_right), from_cpu(traverse.last_not_above)

_uploaded: WeakKeyDictionary[Forest, tuple[DeviceArray, ...]] = WeakKeyDictionary()


def add_margins(forest: Forest, x: Any, margin: DeviceArray, begin: int, end: int | None) -> None:
    """Add trees [begin, end) to (n_outputs, n_rows) margins. Absent columns are missing."""
    if forest not in _uploaded:
        flat = forest._flat
        _uploaded[forest] = tuple(
            map(upload, (flat.nodes, flat.values, flat.categories, flat.heads))
        )
    trees = *_uploaded[forest], begin, forest.n_trees if end is None else end
    if isinstance(x, SparseRows):
        _walk_sparse.over(x.shape[0], *map(upload, x[:3]), *trees, margin)
    else:
        cells = x.cells if isinstance(x, DeviceMatrix) else upload(x)
        _walk_dense.over(x.shape[0], cells, *trees, margin)


@Kernel
def _walk_dense(
    x: Array,
    nodes: Array,
    values: Array,
    categories: Array,
    heads: Array,
    begin: int,
    end: int,
    margin: Array,
) -> None:
    for row in range(cuda.grid(1), len(x), cuda.gridsize(1)):
        for tree in range(begin, end):
            at = S(heads[tree, 0])
            while nodes[at].left != LEAF:
                feature = nodes[at].feature
                value = x[row, feature] if feature < x.shape[1] else np.float32(np.nan)
                at = _child(nodes[at], value, categories)
            _add_leaf(values[at], margin, heads[tree, 1], row)


@Kernel
def _walk_sparse(
    starts: Array,
    columns: Array,
    cells: Array,
    nodes: Array,
    values: Array,
    categories: Array,
    heads: Array,
    begin: int,
    end: int,
    margin: Array,
) -> None:
    for row in range(cuda.grid(1), len(starts) - 1, cuda.gridsize(1)):
        first, size = starts[row], starts[row + 1] - starts[row]
        for tree in range(begin, end):
            at = S(heads[tree, 0])
            while nodes[at].left != LEAF:
                entry = _last_not_above(columns, first, size, nodes[at].feature)
                stored = size > 0 and columns[entry] == nodes[at].feature
                at = _child(nodes[at], cells[entry] if stored else np.float32(np.nan), categories)
            _add_leaf(values[at], margin, heads[tree, 1], row)


@device_function
def _child(node: Any, value: float, categories: Array) -> int:
    return S(node.right if _goes_right(node, value, categories) else node.left)


@device_function
def _add_leaf(values: Array, margin: Array, output: int, row: int) -> None:
    for k in range(len(values)):
        margin[output + k, row] += values[k]
