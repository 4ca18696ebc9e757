"""Predict on the GPU: a thread takes a row down every tree, adding in the CPU's order."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numba import cuda

from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array, S
from gradwood.runtime.kernels.templates import formula
from gradwood.trees.cuda.compiling import from_cpu, specialise
from gradwood.trees.cuda.matrix import DeviceMatrix
from gradwood.trees.cuda.memory import DeviceArray, upload
from gradwood.trees.predict.forest import Forest
from gradwood.trees.predict.traverse import goes_right, sparse_value
from gradwood.trees.tree import LEAF

_goes_right = from_cpu(goes_right)

_uploaded: WeakKeyDictionary[Forest, tuple[DeviceArray, ...]] = WeakKeyDictionary()


def add_margins(forest: Forest, x: Any, margin: DeviceArray, begin: int, end: int | None) -> None:
    """Add trees [begin, end) to (n_outputs, n_rows) margins. Absent columns are missing."""
    if forest not in _uploaded:
        flat = forest._flat
        arrays = flat.nodes, flat.values, flat.categories, flat.heads
        _uploaded[forest] = tuple(map(upload, arrays))
    value_at: Callable[..., object]
    if isinstance(x, SparseRows):
        value_at, cells = sparse_value, tuple(map(upload, (x.values, x.starts, x.columns)))
    else:
        value_at, cells = _dense_value, x.cells if isinstance(x, DeviceMatrix) else upload(x)
    trees = _uploaded[forest], begin, forest.n_trees if end is None else end
    specialise(_walk, from_cpu(value_at)).over(x.shape[0], cells, *trees, margin)


def _dense_value(x: Array, row: int, feature: int) -> np.float32:
    return x[row, feature] if feature < x.shape[1] else np.float32(np.nan)


def _walk(x: DeviceArray, trees: tuple[Array, ...], begin: int, end: int, margin: Array) -> None:
    """A template, whose `formula` reads a cell of `x`."""
    nodes, values, categories, heads = trees
    for row in range(cuda.grid(1), margin.shape[1], cuda.gridsize(1)):
        for tree in range(begin, end):
            at = S(heads[tree, 0])
            while nodes[at].left != LEAF:
                node = nodes[at]
                right = _goes_right(node, formula(x, row, node.feature), categories)
                at = S(node.right if right else node.left)
            for k in range(values.shape[1]):
                margin[heads[tree, 1] + k, row] += values[at, k]
