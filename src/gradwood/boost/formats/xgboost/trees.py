"""Trees to and from the file's arrays.

All trees are handled as one long array of nodes, since a NumPy call for each tree and check would
take far longer than the file's decoding. What is read is safe to give to any kernel.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gradwood.boost.formats.xgboost.fields import MAX_INT32, Fields
from gradwood.boost.model.tree_ensemble import reachable_nodes
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.predict.traverse import CATEGORY_LIMIT
from gradwood.trees.topology import ancestry, spans, starts_of
from gradwood.trees.tree import LEAF, NODE, Tree

#: The file's mark for the root's parent and for a deleted node's feature.
_NONE = MAX_INT32


class _NodeIndex(NamedTuple):
    """Where trees lie among the joined nodes: by tree, `sizes` and `roots`; by node, `tree`."""

    sizes: Array
    roots: Array
    tree: Array

    @classmethod
    def of(cls, sizes: Sequence[int]) -> "_NodeIndex":
        counts = np.array(sizes, np.int64)
        return cls(counts, starts_of(counts), np.repeat(np.arange(len(counts)), counts))

    def refuse(self, wrong: Array, complaint: str, nodes: Array | None = None) -> None:
        """Raise for the first true entry of `wrong`, which is about all nodes or those listed."""
        if wrong.any():
            node = wrong.argmax() if nodes is None else nodes[wrong.argmax()]
            tree = self.tree[node]
            raise GradwoodError(f"node {node - self.roots[tree]} of tree {tree} {complaint}")


def _split(values: Array, sizes: Array) -> list[Array]:
    return [values[start:stop] for start, stop in pairwise([0, *np.cumsum(sizes).tolist()])]


def read_trees(entries: list[Any], n_features: int, n_outputs: int) -> list[Tree]:
    if not entries:
        return []
    records = [Fields(entry, f"tree {index}") for index, entry in enumerate(entries)]
    sizes, widths = zip(*(_shape(record, n_outputs) for record in records), strict=True)
    if min(widths) != max(widths) and sum(sizes) * n_outputs > 2**26:
        raise GradwoodError("it mixes scalar and vector leaves on too large a scale")
    joined = _NodeIndex.of(sizes)

    def column(key: str, dtype: type, optional: Sequence[bool] = ()) -> Array:
        read = Fields.floats if dtype is np.float32 else Fields.integers
        parts = [
            np.zeros(size, dtype)
            if optional and optional[index] and key not in record
            else read(record, key, size)
            for index, (record, size) in enumerate(zip(records, sizes, strict=True))
        ]
        return np.concatenate(parts, dtype=dtype)

    left, right = column("left_children", np.int64), column("right_children", np.int64)
    is_split = _reachable_splits(left, right, joined)
    feature = column("split_indices", np.int64)
    outside = (feature < 0) | (feature >= n_features)
    joined.refuse(is_split & outside, f"splits on a feature that is not among the {n_features}")
    conditions = column("split_conditions", np.float32)
    split_type = column("split_type", np.int64, optional=[True] * len(sizes))
    joined.refuse(is_split & (split_type != 0) & (split_type != 1), "has an unknown split_type")
    is_categorical = is_split & (split_type == 1)

    nodes = np.zeros(len(left), NODE)
    nodes["left"], nodes["right"] = np.where(is_split, left, LEAF), np.where(is_split, right, LEAF)
    nodes["feature"] = feature * is_split
    # Nothing is below NaN, just as nothing is below minus infinity.
    nodes["threshold"] = np.where(is_split & ~is_categorical, np.fmax(conditions, -np.inf), 0)
    nodes["default_left"] = (column("default_left", np.int64) != 0) & is_split
    is_vector = [width > 1 for width in widths]  # XGBoost 2 saved no statistics for these
    nodes["gain"] = column("loss_changes", np.float32, optional=is_vector)
    nodes["cover"] = column("sum_hessian", np.float32, optional=is_vector)
    sets = _read_sets(records, nodes, is_categorical, joined)

    scalars = _split(np.where(is_split, np.float32(0), conditions)[:, None], joined.sizes)
    trees = []
    for record, width, part, values, categories in zip(
        records, widths, _split(nodes, joined.sizes), scalars, sets, strict=True
    ):
        if width == 1:
            weights = record.floats("base_weights", len(part)).astype(np.float32)[:, None]
        else:
            values, weights = _read_vectors(record, width)
        trees.append(Tree(part, values, weights, categories))
    return trees


def _shape(record: Fields, n_outputs: int) -> tuple[int, int]:
    """Return a tree's count of nodes and the width of its leaves."""
    declared = Fields(record.child("tree_param").entries, record.where)
    size, width = declared.count("num_nodes"), max(declared.count("size_leaf_vector", default=1), 1)
    if size == 0:
        raise GradwoodError(f"{record.where} has no nodes")
    if width not in (1, n_outputs):
        raise GradwoodError(f"{record.where} has leaves of {width} values for {n_outputs} outputs")
    # Seen before anything is allocated for the declared size.
    record.entries["left_children"] = record.integers("left_children", size)
    return size, width


def _reachable_splits(left: Array, right: Array, joined: _NodeIndex) -> Array:
    """Check that the nodes form trees, and mark the splits that can be reached from a root."""
    is_split = left != LEAF
    size, root = joined.sizes[joined.tree], joined.roots[joined.tree]
    outside = (np.minimum(left, right) < 0) | (np.maximum(left, right) >= size)
    joined.refuse(is_split & outside, "has a child that is out of range")
    joined.refuse(is_split & ((left == 0) | (right == 0)), "leads back to the root, in a cycle")
    left, right = np.where(is_split, left + root, LEAF), right + root
    n_parents = np.bincount(np.concatenate([left[is_split], right[is_split]]), minlength=len(left))
    joined.refuse(n_parents > 1, "is the child of two nodes, or lies in a cycle")
    top = ancestry(left, right).top
    joined.refuse(n_parents[top] > 0, "lies in a cycle")
    return is_split & (top == root)


def _read_sets(
    records: list[Fields], nodes: Array, is_categorical: Array, joined: _NodeIndex
) -> list[Array]:
    """Point the categorical nodes at their sets, and return each tree's sets, joined."""
    owners, starts, sizes, codes = [], [], [], []
    for record in records:
        listed = record.entries.get("categories_nodes", [])
        if isinstance(listed, list | np.ndarray) and not len(listed):
            owners.append(np.empty(0, np.int64))
            codes.append(owners[-1])
            continue
        owners.append(record.integers("categories_nodes"))
        starts.append(record.integers("categories_segments", len(owners[-1])))
        sizes.append(record.integers("categories_sizes", len(owners[-1])))
        codes.append(record.integers("categories"))
    tree = np.repeat(np.arange(len(records)), [len(part) for part in owners])
    n_codes = np.array([len(part) for part in codes])
    owner, start, size, code = (
        np.concatenate([np.empty(0, np.int64), *parts], dtype=np.int64)
        for parts in (owners, starts, sizes, codes)
    )
    stray = (owner < 0) | (owner >= joined.sizes[tree])
    if stray.any():
        raise records[tree[stray.argmax()]].error("categories_nodes", "is out of range")
    owner += joined.roots[tree]
    live = nodes["left"][owner] != LEAF  # a pruned split may leave its set behind
    tree, owner, start, size = tree[live], owner[live], start[live], size[live]
    n_sets = np.bincount(owner, minlength=len(nodes))
    joined.refuse(n_sets != is_categorical, "has a split_type that disagrees with categories_nodes")
    outside = (start < 0) | (size < 1) | (start > n_codes[tree]) | (size > n_codes[tree] - start)
    joined.refuse(outside, "has a set of categories that is empty or out of range", owner)
    totals = np.bincount(tree, size, len(records)).astype(np.int64)
    joined.refuse((totals > n_codes)[tree], "has a set of categories that overlaps another", owner)

    code = code[spans(start + starts_of(n_codes)[tree], size)]
    member_of = np.repeat(np.arange(len(owner)), size)
    invalid = (code < 0) | (code >= CATEGORY_LIMIT)
    joined.refuse(invalid, f"has a category outside 0 to {CATEGORY_LIMIT - 1}", owner[member_of])
    ascending = np.sort(member_of * CATEGORY_LIMIT + code, kind="stable") % CATEGORY_LIMIT
    nodes["set_start"][owner] = starts_of(size) - starts_of(totals)[tree]
    nodes["set_size"][owner] = size
    return _split(ascending.astype(np.int32), totals)


def _read_vectors(record: Fields, width: int) -> tuple[Array, Array]:
    """Return the values and weights of a tree with vector leaves."""
    is_leaf = record.integers("left_children") == LEAF
    shape, n_leaves = (len(is_leaf), width), int(is_leaf.sum())
    if "leaf_weights" not in record:  # XGBoost 2
        weights = record.floats("base_weights", shape[0] * width).astype(np.float32).reshape(shape)
        return np.where(is_leaf[:, None], weights, np.float32(0)), weights
    table = record.floats("leaf_weights", n_leaves * width).reshape(n_leaves, width)
    rows = record.integers("right_children")[is_leaf]
    if rows.min() < 0 or rows.max() >= n_leaves:
        raise record.error("right_children", "points outside leaf_weights")
    values = np.zeros(shape, np.float32)
    values[is_leaf] = table[rows]
    weights = record.floats("base_weights")
    if len(weights) % len(is_leaf):
        raise record.error("base_weights", f"has {len(weights)} entries for {len(is_leaf)} nodes")
    # A tree that was grown on a reduced gradient has weights of that gradient's width.
    is_full = len(weights) == values.size
    return values, weights.astype(np.float32).reshape(shape) if is_full else values


def write_trees(trees: Sequence[Tree], n_features: int) -> list[dict[str, Any]]:
    if not trees:
        return []
    joined = _NodeIndex.of([len(tree.nodes) for tree in trees])
    nodes = np.frombuffer(b"".join(tree.nodes.tobytes() for tree in trees), NODE)
    root = joined.roots[joined.tree]
    has_children = nodes["left"] != LEAF
    family = ancestry(np.where(has_children, nodes["left"] + root, LEAF), nodes["right"] + root)
    deleted = family.top != root
    is_split = has_children & ~deleted
    is_vector = np.array([tree.values.shape[1] > 1 for tree in trees])

    # XGBoost mispredicts if siblings are not neighbours, and has no deleted nodes in vector trees.
    unfit = is_split & (nodes["right"] != nodes["left"] + 1) | deleted & is_vector[joined.tree]
    if unfit.any():
        chosen = set(joined.tree[unfit].tolist())
        fitted = [_renumbered(tree) if i in chosen else tree for i, tree in enumerate(trees)]
        return write_trees(fitted, n_features)

    is_categorical = is_split & (nodes["set_size"] > 0)
    parents = np.where(deleted, 0, family.parent - root)
    parents[joined.roots] = np.where(is_vector, -1, _NONE)
    first_values = np.concatenate([tree.values[:, 0] for tree in trees], dtype=np.float32)
    first_weights = np.concatenate([tree.weights[:, 0] for tree in trees], dtype=np.float32)
    is_grown_leaf = ~has_children & ~deleted & (np.arange(len(nodes)) != root)
    columns = {
        "base_weights": np.where(is_grown_leaf, first_values, first_weights),
        "left_children": np.where(is_split, nodes["left"], LEAF),
        "right_children": np.where(is_split, nodes["right"], LEAF),
        "parents": parents.astype(np.int32),
        "split_indices": np.where(deleted, _NONE, nodes["feature"] * is_split),
        "split_conditions": np.where(is_split, nodes["threshold"], first_values),
        "split_type": is_categorical.astype(np.uint8),
        "default_left": (deleted | is_split & (nodes["default_left"] != 0)).astype(np.uint8),
        "loss_changes": nodes["gain"],
        "sum_hessian": nodes["cover"],
    }
    by_tree = {key: _split(values, joined.sizes) for key, values in columns.items()}
    by_tree |= _written_sets(trees, nodes, np.flatnonzero(is_categorical), joined)
    n_deleted = np.bincount(joined.tree[deleted], minlength=len(trees)).tolist()

    records = []
    for index, tree in enumerate(trees):
        record: dict[str, Any] = {key: parts[index] for key, parts in by_tree.items()}
        record["id"] = index
        record["tree_param"] = {
            "num_deleted": str(n_deleted[index]),
            "num_feature": str(n_features),
            "num_nodes": str(len(tree.nodes)),
            "size_leaf_vector": str(tree.values.shape[1]),
        }
        if is_vector[index]:
            leaves = np.flatnonzero(tree.nodes["left"] == LEAF)
            record["right_children"][leaves] = np.arange(len(leaves))
            record["split_conditions"][leaves] = 0
            record["leaf_weights"] = tree.values[leaves].astype(np.float32, copy=False).ravel()
            weights = tree.weights.astype(np.float32)
            weights[leaves] = tree.values[leaves]  # up to 3.1, XGBoost predicts from these
            record["base_weights"] = weights.ravel()
        records.append(record)
    return records


def _written_sets(
    trees: Sequence[Tree], nodes: Array, owners: Array, joined: _NodeIndex
) -> dict[str, list[Array]]:
    tree, sizes = joined.tree[owners], nodes["set_size"][owners].astype(np.int64)
    first_codes = starts_of(np.array([len(each.categories) for each in trees]))
    codes = np.concatenate([each.categories for each in trees], dtype=np.int32)
    codes = codes[spans(nodes["set_start"][owners] + first_codes[tree], sizes)]
    n_sets = np.bincount(tree, minlength=len(trees))
    n_codes = np.bincount(tree, sizes, len(trees)).astype(np.int64)
    return {
        "categories": _split(codes, n_codes),
        "categories_nodes": _split((owners - joined.roots[tree]).astype(np.int32), n_sets),
        "categories_segments": _split(starts_of(sizes) - starts_of(n_codes)[tree], n_sets),
        "categories_sizes": _split(sizes, n_sets),
    }


def _renumbered(tree: Tree) -> Tree:
    """Return the reachable part of a tree, numbered level by level."""
    order = reachable_nodes(tree)
    nodes = tree.nodes[order]
    splits = np.flatnonzero(nodes["left"] != LEAF)
    nodes["left"][splits] = 1 + 2 * np.arange(len(splits))
    nodes["right"][splits] = nodes["left"][splits] + 1
    return Tree(nodes, tree.values[order], tree.weights[order], tree.categories)
