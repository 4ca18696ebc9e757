"""Random trees and rows that meet on every awkward value, and a walk in plain Python."""

import numpy as np

from gradwood.matrix.sparse import SparseRows
from gradwood.trees.tree import LEAF, NODE, Tree

#: The last two features are categorical: one with a few codes, one with many far apart.
N_FEATURES = 6
CODES = {4: np.arange(7), 5: np.r_[np.arange(300), np.arange(1000, 2000, 7), 2**24 - 1]}
EDGES = np.float32([-np.inf, -3.4e38, -1e-45, -0.0, 0.0, 1e-45, 3.4e38, np.inf])
NUMBERS = np.r_[np.linspace(-3, 3, 700, dtype=np.float32), np.tile(EDGES, 6)]


def random_tree(rng, n_leaves, width=1, chain=False, shuffle=False):
    """Split random leaves, or always a new one for a chain. `shuffle` scrambles the numbering."""
    size = 2 * n_leaves - 1
    numbers = np.r_[0, 1 + (rng.permutation(size - 1) if shuffle else np.arange(size - 1))]
    nodes = np.zeros(size, NODE)
    nodes["left"] = nodes["right"] = LEAF
    nodes["cover"][0] = 1000
    leaves, categories = [0], []
    for left, right in numbers[1:].reshape(-1, 2):
        node = nodes[leaves.pop(-1 if chain else rng.integers(len(leaves)))]
        node["left"], node["right"], node["gain"] = left, right, rng.random()
        node["feature"], node["default_left"] = rng.integers(N_FEATURES), rng.integers(2)
        if (codes := CODES.get(int(node["feature"]))) is None:
            node["threshold"] = rng.choice(NUMBERS)
        else:
            members = np.unique(rng.choice(codes, rng.integers(1, len(codes))))
            node["set_start"], node["set_size"] = len(categories), len(members)
            categories.extend(members)
        nodes["cover"][left] = node["cover"] * rng.uniform(0.1, 0.9)
        nodes["cover"][right] = node["cover"] - nodes["cover"][left]
        leaves += rng.permutation([left, right]).tolist()
    weights = rng.standard_normal((size, width), np.float32)
    values = np.where(nodes["left"][:, None] == LEAF, weights * np.float32(0.3), np.float32(0))
    return Tree(nodes, values, weights, np.array(categories, np.int32))


def random_rows(rng, n_rows):
    x = rng.choice(NUMBERS, (n_rows, N_FEATURES))
    for feature, codes in CODES.items():
        odd = [-1, -0.5, -0.0, 1.5, 7, 2**24, 1e30, np.inf, -np.inf]
        x[:, feature] = np.where(
            rng.random(n_rows) < 0.8, rng.choice(codes, n_rows), rng.choice(odd, n_rows)
        )
    x[rng.random(x.shape) < 0.15] = np.nan
    return x


def as_sparse(x):
    rows, columns = np.nonzero(~np.isnan(x))
    starts = np.searchsorted(rows, np.arange(len(x) + 1))
    return SparseRows(starts, columns.astype(np.int32), x[rows, columns], x.shape)


def child_of(tree, number, row):
    left, right, feature, threshold, start, size, default_left, *_ = tree.nodes[number].item()
    value = float(row[feature])
    if np.isnan(value):
        return left if default_left else right
    if size:
        members = tree.categories[start : start + size]
        return right if 0 <= value < 2**24 and int(value) in members else left
    return left if value < threshold else right


def leaf_of(tree, row):
    number = 0
    while tree.nodes["left"][number] != LEAF:
        number = child_of(tree, number, row)
    return number
