"""Trees to and from the file's arrays.

A block of trees is handled as one long array of nodes, since a NumPy call for each tree and check
would take far longer than the file's decoding. What is read is safe to give to any kernel.
"""

import re
from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from gradwood.boost.formats.xgboost.fields import MAX_INT32, Fields, packed
from gradwood.boost.formats.xgboost.records import Ragged, RecordBlocks, Records
from gradwood.boost.model.tree_ensemble import reachable_nodes
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.predict.traverse import CATEGORY_LIMIT
from gradwood.trees.topology import ancestry, spans, starts_of
from gradwood.trees.tree import LEAF, NODE, Tree

#: The file's mark for the root's parent and for a deleted node's feature.
_NONE = MAX_INT32
_COUNT = re.compile("[1-9][0-9]{0,8}").fullmatch
#: A block has about this many nodes, so that its arrays stay in the cache.
BLOCK_NODES = 2**15


class _NodeIndex(NamedTuple):
    """Where trees lie among the joined nodes: by tree, `sizes` and `roots`; by node, `tree`."""

    first: int  # the number of the block's first tree
    sizes: Array
    roots: Array
    tree: Array

    @classmethod
    def of(cls, first: int, sizes: Sequence[int]) -> "_NodeIndex":
        counts = np.array(sizes, np.int64)
        return cls(first, counts, starts_of(counts), np.repeat(np.arange(len(counts)), counts))

    def refuse(self, wrong: Array, complaint: str, nodes: Array | None = None) -> None:
        """Raise for the first true entry of `wrong`, which is about all nodes or those listed."""
        if wrong.any():
            node = wrong.argmax() if nodes is None else nodes[wrong.argmax()]
            tree = self.tree[node]
            place = f"node {node - self.roots[tree]} of tree {self.first + tree}"
            raise GradwoodError(f"{place} {complaint}")

    def is_spanned_by(self, splits: Array) -> bool:
        """Return whether the splits have as many children as there are nodes below the roots."""
        return 2 * len(splits) + len(self.roots) == len(self.tree)


class _Block:
    """Checked access to the objects of consecutive trees."""

    def __init__(self, entries: Records | list[Any], first: int) -> None:
        self.entries, self.first = entries, first

    @cached_property
    def records(self) -> list[Fields]:
        return [Fields(each, f"tree {i}") for i, each in enumerate(self.entries, self.first)]

    def column(
        self,
        key: str,
        dtype: type | None = None,
        sizes: list[int] | None = None,
        optional: Container[int] = (),
        ignored: Container[int] = (),
    ) -> tuple[Array, list[int]]:
        """Return each tree's array, joined, and their sizes. It has floats if `dtype` is float32.

        Zeros stand for the arrays of `ignored` trees, and for those that `optional` trees lack.
        """
        stored = self.entries.columns.get(key) if isinstance(self.entries, Records) else None
        values, found, code = None, [], "d" if dtype is np.float32 else "q"
        if isinstance(stored, Ragged) and (code == "d" or stored.dtype.kind != "f"):
            values, found = stored.joined(), stored.sizes
        elif isinstance(stored, list) and set(map(type, stored)) == {list}:
            values, found = packed(stored, code), list(map(len, stored))
        if values is not None and sizes in (None, found):
            return values.astype(dtype or values.dtype.newbyteorder("=")), found
        # Tree by tree, which also names what is wrong.
        read, parts = Fields.floats if dtype is np.float32 else Fields.integers, []
        for index, record in enumerate(self.records):
            size = None if sizes is None else sizes[index]
            is_absent = index in ignored or (index in optional and key not in record)
            parts.append(np.zeros(size or 0, np.int8) if is_absent else read(record, key, size))
        return np.concatenate(parts, dtype=dtype), list(map(len, parts))


def _blocks(sizes: Sequence[int], widths: Sequence[int]) -> Iterator[slice]:
    """Divide trees into blocks, in each of which all leaves have one width."""
    start, n_nodes = 0, 0
    for stop, size in enumerate(sizes, 1):
        n_nodes += size
        if stop == len(sizes) or n_nodes >= BLOCK_NODES or widths[stop] != widths[start]:
            yield slice(start, stop)
            start, n_nodes = stop, 0


def _split(values: Array, sizes: list[int]) -> list[Array]:
    return [values[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def _gathered(codes: Array, starts: Array, sizes: Array) -> Array:
    """Return the given ranges of `codes`, joined. Usually that is how they lie already."""
    is_joined = (starts == starts_of(sizes)).all()
    return codes[: sizes.sum()] if is_joined else codes[spans(starts, sizes)]


def read_trees(entries: Records | list[Any], n_features: int, n_outputs: int) -> list[Tree]:
    if not entries:
        return []
    if isinstance(entries, list):
        entries = Records.of(entries)
    if isinstance(entries, Records) and (sizes := _plain_sizes(entries)):
        widths = [1] * len(sizes)
    else:
        entries = _in_order(list(entries))
        shapes = [_shape(record, n_outputs) for record in _Block(entries, 0).records]
        sizes, widths = map(list, zip(*shapes, strict=True))
    if min(widths) != max(widths) and sum(sizes) * n_outputs > 2**26:
        raise GradwoodError("it mixes scalar and vector leaves on too large a scale")
    trees = []
    for rows in _blocks(sizes, widths):
        block = _Block(entries[rows], rows.start)
        trees += _read_block(block, sizes[rows], widths[rows.start], n_features)
    return trees


def _plain_sizes(trees: Records) -> list[int]:
    """Return the declared counts of nodes, if all is in order and the leaves are scalars."""
    match trees.columns:
        case {
            "id": list(ids),
            "tree_param": Records(columns={"num_nodes": [*counts], "size_leaf_vector": [*widths]}),
        } if (
            all(type(each) is int and each == index for index, each in enumerate(ids))
            and all(type(width) is str and width in ("0", "1") for width in widths)
            and all(type(count) is str and _COUNT(count) for count in counts)
        ):
            return list(map(int, counts))
    return []


def _in_order(entries: list[Any]) -> list[Any]:
    """Sort trees by their `id`, which is what places them for XGBoost."""
    by_id = {}
    for index, record in enumerate(_Block(entries, 0).records):
        tree_id = record.count("id", len(entries) - 1, default=index)
        if tree_id in by_id:
            raise record.error("id", "repeats that of another tree")
        by_id[tree_id] = record.entries
    return [by_id[index] for index in range(len(entries))]


def _read_block(block: _Block, sizes: list[int], width: int, n_features: int) -> list[Tree]:
    def column(key: str, dtype: type | None = None, optional: bool = False) -> Array:
        return block.column(key, dtype, sizes, range(len(sizes)) if optional else ())[0]

    # These bear out the declared sizes before anything is allocated for them.
    left, right = column("left_children", np.int64), column("right_children", np.int64)
    joined = _NodeIndex.of(block.first, sizes)
    is_split = _reachable_splits(left, right, joined)
    feature = column("split_indices")
    outside = (feature < 0) | (feature >= n_features)
    joined.refuse(is_split & outside, f"splits on a feature that is not among the {n_features}")
    conditions = column("split_conditions", np.float32)
    split_type = column("split_type", optional=True)
    joined.refuse(is_split & (split_type != 0) & (split_type != 1), "has an unknown split_type")
    is_categorical = is_split & (split_type == 1)

    nodes = np.zeros(len(left), NODE)
    nodes["left"], nodes["right"] = np.where(is_split, left, LEAF), np.where(is_split, right, LEAF)
    nodes["feature"] = feature * is_split
    # Nothing is below NaN, just as nothing is below minus infinity.
    nodes["threshold"] = np.where(is_split & ~is_categorical, np.fmax(conditions, -np.inf), 0)
    nodes["default_left"] = (column("default_left") != 0) & is_split
    # XGBoost 2 saved no statistics for vector leaves.
    nodes["gain"] = column("loss_changes", np.float32, optional=width > 1)
    nodes["cover"] = column("sum_hessian", np.float32, optional=width > 1)
    sets = _read_sets(block, nodes, is_categorical, joined)

    if width == 1:
        values = _split(np.where(is_split, np.float32(0), conditions)[:, None], sizes)
        weights = _split(column("base_weights", np.float32)[:, None], sizes)
    else:
        vectors = [_read_vectors(record, width) for record in block.records]
        values, weights = map(list, zip(*vectors, strict=True))
    return list(map(Tree, _split(nodes, sizes), values, weights, sets))


def _shape(record: Fields, n_outputs: int) -> tuple[int, int]:
    """Return a tree's count of nodes and the width of its leaves."""
    declared = Fields(record.child("tree_param").entries, record.where)
    size, width = declared.count("num_nodes"), max(declared.count("size_leaf_vector", default=1), 1)
    if size == 0:
        raise GradwoodError(f"{record.where} has no nodes")
    if width not in (1, n_outputs):
        raise GradwoodError(f"{record.where} has leaves of {width} values for {n_outputs} outputs")
    return size, width


def _reachable_splits(left: Array, right: Array, joined: _NodeIndex) -> Array:
    """Check that the nodes form trees, and mark the splits that can be reached from a root."""
    is_split = left != LEAF
    splits = np.flatnonzero(is_split)
    tree, children = joined.tree[splits], np.array([left[splits], right[splits]])
    first, last, root = np.minimum(*children), np.maximum(*children), joined.roots[tree]
    outside = (first < 0) | (last >= joined.sizes[tree])
    joined.refuse(outside, "has a child that is out of range", splits)
    joined.refuse(first == 0, "leads back to the root, in a cycle", splits)
    n_parents = np.bincount((children + root).ravel(), minlength=len(left))
    joined.refuse(n_parents > 1, "is the child of two nodes, or lies in a cycle")
    if joined.is_spanned_by(splits) and (first + root > splits).all():
        return is_split  # each node but a root has an earlier one as its parent
    root = joined.roots[joined.tree]
    top = ancestry(np.where(is_split, left + root, LEAF), right + root).top
    joined.refuse(n_parents[top] > 0, "lies in a cycle")
    return is_split & (top == root)


def _read_sets(
    block: _Block, nodes: Array, is_categorical: Array, joined: _NodeIndex
) -> list[Array]:
    """Point the categorical nodes at their sets, and return each tree's sets, joined."""
    n_trees = len(joined.roots)
    owner, n_listed = block.column("categories_nodes", np.int64, optional=range(n_trees))
    if not len(owner) and not is_categorical.any():
        return [np.empty(0, np.int32)] * n_trees
    ignored = {index for index, count in enumerate(n_listed) if not count}
    start = block.column("categories_segments", np.int64, n_listed, ignored=ignored)[0]
    size = block.column("categories_sizes", np.int64, n_listed, ignored=ignored)[0]
    code, code_counts = block.column("categories", ignored=ignored)
    tree, n_codes = np.repeat(np.arange(n_trees), n_listed), np.array(code_counts)
    stray = (owner < 0) | (owner >= joined.sizes[tree])
    if stray.any():
        raise block.records[tree[stray.argmax()]].error("categories_nodes", "is out of range")
    owner += joined.roots[tree]
    live = nodes["left"][owner] != LEAF  # a pruned split may leave its set behind
    tree, owner, start, size = tree[live], owner[live], start[live], size[live]
    n_sets = np.bincount(owner, minlength=len(nodes))
    joined.refuse(n_sets != is_categorical, "has a split_type that disagrees with categories_nodes")
    outside = (start < 0) | (size < 1) | (start > n_codes[tree]) | (size > n_codes[tree] - start)
    joined.refuse(outside, "has a set of categories that is empty or out of range", owner)
    totals = np.bincount(tree, size, n_trees).astype(np.int64)
    joined.refuse((totals > n_codes)[tree], "has a set of categories that overlaps another", owner)

    code, start = _gathered(code, start + starts_of(n_codes)[tree], size), starts_of(size)
    if code.min(initial=0) < 0 or code.max(initial=0) >= CATEGORY_LIMIT:
        invalid, owners = (code < 0) | (code >= CATEGORY_LIMIT), np.repeat(owner, size)
        joined.refuse(invalid, f"has a category outside 0 to {CATEGORY_LIMIT - 1}", owners)
    falls = code[1:] < code[:-1]
    falls[start[1:] - 1] = False  # from one set to the next
    if falls.any():
        code = code[np.lexsort((code, np.repeat(start, size)))]
    nodes["set_start"][owner] = start - starts_of(totals)[tree]
    nodes["set_size"][owner] = size
    return _split(code.astype(np.int32, copy=False), totals.tolist())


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


def write_trees(trees: Sequence[Tree], n_features: int, mark: str = "") -> RecordBlocks:
    """Return the trees' objects in blocks. `mark` is added to the first one's `num_deleted`."""
    sizes, widths = [len(tree.nodes) for tree in trees], [tree.values.shape[1] for tree in trees]
    blocks = (
        _write_block(trees[rows], rows.start, n_features, "" if rows.start else mark)
        for rows in _blocks(sizes, widths)
    )
    return RecordBlocks(len(sizes), blocks)


def _write_block(trees: Sequence[Tree], first: int, n_features: int, mark: str) -> Records:
    sizes, width = [len(tree.nodes) for tree in trees], trees[0].values.shape[1]
    joined = _NodeIndex.of(first, sizes)
    nodes = np.frombuffer(b"".join([tree.nodes.tobytes() for tree in trees]), NODE)
    left, right, root = nodes["left"].copy(), nodes["right"].copy(), np.repeat(joined.roots, sizes)
    has_children = left != LEAF
    deleted = np.zeros(len(nodes), bool)
    if not joined.is_spanned_by(np.flatnonzero(has_children)):
        deleted = ancestry(np.where(has_children, left + root, LEAF), right + root).top != root
    is_split = has_children & ~deleted

    # XGBoost mispredicts if siblings are not neighbours, and has no deleted nodes in vector trees.
    unfit = is_split & (right != left + 1) | deleted & (width > 1)
    if unfit.any():
        chosen = set(joined.tree[unfit].tolist())
        fitted = [_renumbered(tree) if i in chosen else tree for i, tree in enumerate(trees)]
        return _write_block(fitted, first, n_features, mark)

    splits, parents = np.flatnonzero(is_split), np.zeros(len(nodes), np.int32)
    children = left[splits] + root[splits]
    parents[children] = parents[children + 1] = (splits - root[splits]).astype(np.int32)
    parents[joined.roots] = _NONE if width == 1 else -1
    is_categorical = is_split & (nodes["set_size"] > 0)
    values = np.concatenate([tree.values for tree in trees], dtype=np.float32)
    weights = np.concatenate([tree.weights for tree in trees], dtype=np.float32)
    is_grown_leaf = ~has_children & ~deleted
    is_grown_leaf[joined.roots] &= width > 1  # up to 3.1, XGBoost predicts from a vector's weights
    weights = np.where(is_grown_leaf[:, None], values, weights)
    feature = nodes["feature"] * is_split
    left[deleted], right[~is_split], feature[deleted] = LEAF, LEAF, _NONE
    by_node = {
        "left_children": left,
        "right_children": right,
        "parents": parents,
        "split_indices": feature,
        "split_conditions": np.where(is_split, nodes["threshold"], values[:, 0]),
        "split_type": is_categorical.view(np.uint8),
        "default_left": (deleted | is_split & (nodes["default_left"] != 0)).view(np.uint8),
        "loss_changes": nodes["gain"],
        "sum_hessian": nodes["cover"],
    }
    arrays = _written_sets(trees, nodes, np.flatnonzero(is_categorical), joined)
    arrays["base_weights"] = Ragged.split(weights, [size * width for size in sizes])
    if width > 1:
        leaves = np.flatnonzero(~is_split)
        n_leaves = np.bincount(joined.tree[leaves])
        right[leaves] = spans(np.zeros_like(n_leaves), n_leaves)
        by_node["split_conditions"][leaves] = 0
        arrays["leaf_weights"] = Ragged.split(values[leaves], (n_leaves * width).tolist())
    arrays |= {key: Ragged.split(column, sizes) for key, column in by_node.items()}

    count = len(trees)
    n_deleted = list(map(str, np.bincount(joined.tree[deleted], minlength=count).tolist()))
    n_deleted[0] += mark
    declared = Records(
        count,
        {
            "num_deleted": n_deleted,
            "num_feature": [str(n_features)] * count,
            "num_nodes": list(map(str, sizes)),
            "size_leaf_vector": [str(width)] * count,
        },
    )
    return Records(count, {**arrays, "id": [*range(first, first + count)], "tree_param": declared})


def _written_sets(
    trees: Sequence[Tree], nodes: Array, owners: Array, joined: _NodeIndex
) -> dict[str, Ragged]:
    tree, sizes = joined.tree[owners], nodes["set_size"][owners].astype(np.int64)
    first_codes = starts_of(np.array([len(each.categories) for each in trees]))
    codes = np.concatenate([each.categories for each in trees], dtype=np.int32)
    codes = _gathered(codes, nodes["set_start"][owners] + first_codes[tree], sizes)
    n_sets = np.bincount(tree, minlength=len(trees)).tolist()
    n_codes = np.bincount(tree, sizes, len(trees)).astype(np.int64)
    return {
        "categories": Ragged.split(codes, n_codes.tolist()),
        "categories_nodes": Ragged.split((owners - joined.roots[tree]).astype(np.int32), n_sets),
        "categories_segments": Ragged.split(starts_of(sizes) - starts_of(n_codes)[tree], n_sets),
        "categories_sizes": Ragged.split(sizes, n_sets),
    }


def _renumbered(tree: Tree) -> Tree:
    """Return the reachable part of a tree, numbered level by level."""
    order = reachable_nodes(tree)
    nodes = tree.nodes[order]
    splits = np.flatnonzero(nodes["left"] != LEAF)
    nodes["left"][splits] = 1 + 2 * np.arange(len(splits))
    nodes["right"][splits] = nodes["left"][splits] + 1
    return Tree(nodes, tree.values[order], tree.weights[order], tree.categories)
