"""One decision tree, as flat arrays."""

from typing import NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array

LEAF = -1

#: Node 0 is the root, and a leaf has `left == LEAF`. A missing value follows `default_left`.
#: With `set_size == 0` a row goes left if `x < threshold`. Otherwise it goes right if its
#: category is among `categories[set_start : set_start + set_size]`, which ascend.
NODE = np.dtype(
    [
        ("left", np.int32),
        ("right", np.int32),
        ("feature", np.int32),
        ("threshold", np.float32),
        ("set_start", np.int32),
        ("set_size", np.int32),
        ("default_left", np.int32),
        ("gain", np.float32),
        ("cover", np.float32),
    ],
    align=True,
)


class Tree(NamedTuple):
    """A tree that is never changed once built. Its width is 1 unless leaves are vectors."""

    nodes: Array  # (n_nodes,) NODE. In a pruned tree some may be unreachable from the root.
    values: Array  # (n_nodes, width) float32: what a leaf adds to the margin, with learning rate
    # (n_nodes, width) float32: each node's weight before the learning rate. A leaf's is not used,
    # and a model file has its value in that place.
    weights: Array
    categories: Array  # (n_codes,) int32: the sets of all categorical splits, joined
