"""LightGBM's trees as ours. A tree's splits keep their numbers, and its leaves follow them.

All trees are handled as one long array. What is read is safe to give to any kernel.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradwood.boost.formats.lightgbm.sections import DamageError, Section, count_in, numbers_in
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.predict.traverse import CATEGORY_LIMIT
from gradwood.trees.topology import ancestry, spans, starts_of
from gradwood.trees.tree import LEAF, NODE, Tree

# A split's decision_type has two flags, and above them what counts as missing.
_CATEGORICAL, _DEFAULT_LEFT = 1, 2
_NONE_MISSING, _ZERO_MISSING, _NAN_MISSING = range(3)
#: LightGBM takes any value this small for zero.
_TINY = float(np.float32(1e-35))


class ReadTrees(NamedTuple):
    """Trees, and the features that need more than the trees say."""

    trees: list[Tree]
    categorical: set[int]
    zero_is_missing: set[int]  # their zeros must be given to the trees as NaN
    nan_is_not_zero: set[int]
    thresholds: dict[int, Array]  # by feature, ascending, as float64
    beyond_float32: set[int]  # they have thresholds that float32 can't tell apart


def read_trees(entries: Sequence[Section], n_features: int, scale: float) -> ReadTrees:
    """Leaves are multiplied by `scale`."""
    if any(tree.get("is_linear", "0") != "0" for tree in entries):
        raise GradwoodError(
            "it has linear leaves (linear_tree=True), which gradwood can't predict with. Use "
            "LightGBM, or train without them."
        )
    n_leaves = [count_in(tree, "num_leaves", f"tree {i}") for i, tree in enumerate(entries)]
    _refuse(np.equal(n_leaves, 0), "has no leaves")
    n_splits = [count - 1 for count in n_leaves]

    def of_splits(key: str, dtype: type) -> Array:
        return numbers_in(entries, key, n_splits, dtype)

    # These bear out the declared sizes before anything is allocated for them.
    leaf_values = numbers_in(entries, "leaf_value", n_leaves, np.float64)
    children = np.stack([of_splits("left_child", np.int64), of_splits("right_child", np.int64)])
    counts = np.array(n_splits, np.int64)
    sizes, owner = 2 * counts + 1, np.repeat(np.arange(len(counts)), counts)
    roots = starts_of(sizes)
    splits, leaves = spans(roots, counts), spans(roots + counts, counts + 1)
    children = _node_numbers(children, counts[owner], roots[owner], splits, int(sizes.sum()))

    feature, kind = of_splits("split_feature", np.int64), of_splits("decision_type", np.int64)
    threshold, missing = of_splits("threshold", np.float64), kind >> 2
    _refuse((feature < 0) | (feature >= n_features), "splits on a feature that does not exist")
    _refuse((missing < 0) | (missing > _NAN_MISSING), "has an unknown decision_type")
    by_set = (kind & _CATEGORICAL) > 0
    limit = _first_on_the_right(threshold)
    zero_goes_left, default_left = limit > 0, (kind & _DEFAULT_LEFT) > 0

    nodes = np.zeros(sizes.sum(), NODE)
    nodes["left"] = nodes["right"] = LEAF
    # A set goes left in LightGBM, and right here. Missing values go the other way.
    nodes["left"][splits], nodes["right"][splits] = np.where(by_set, children[::-1], children)
    nodes["feature"][splits] = feature
    nodes["threshold"][splits] = np.where(by_set, 0, limit)
    nodes["default_left"][splits] = by_set | np.where(
        missing == _NONE_MISSING, zero_goes_left, default_left
    )
    nodes["gain"][splits] = of_splits("split_gain", np.float64)
    nodes["cover"][splits] = of_splits("internal_count", np.int64)  # rows, as its SHAP values use
    n_counted = [count + 1 if count else 0 for count in n_splits]  # a lone leaf may have no count
    counted = spans(roots + counts, np.array(n_counted, np.int64))
    nodes["cover"][counted] = numbers_in(entries, "leaf_count", n_counted, np.int64)
    _refuse(nodes["cover"] < 0, "has a negative count")
    sets = _read_sets(entries, nodes, splits[by_set], owner[by_set], threshold[by_set])

    values = np.zeros((len(nodes), 1), np.float32)
    values[leaves, 0] = leaf_values * scale
    _refuse(~np.isfinite(values), "has a leaf that is beyond float32")
    trees = [
        Tree(nodes[root:end], values[root:end], values[root:end], codes)
        for root, end, codes in zip(roots.tolist(), (roots + sizes).tolist(), sets, strict=True)
    ]

    def features_where(chosen: Array) -> set[int]:
        return set(np.unique(feature[chosen]).tolist())

    thresholds = _by_feature(feature[~by_set], threshold[~by_set])
    unlike_zero = nodes["default_left"][splits] != zero_goes_left
    return ReadTrees(
        trees,
        categorical=features_where(by_set),
        zero_is_missing=features_where(~by_set & (missing == _ZERO_MISSING) & unlike_zero),
        nan_is_not_zero=features_where(by_set | (missing == _NAN_MISSING) & unlike_zero),
        thresholds=thresholds,
        beyond_float32={at for at, each in thresholds.items() if _are_merged(each)},
    )


def _refuse(wrong: Array, complaint: str) -> None:
    if wrong.any():
        raise DamageError(f"a tree {complaint}")


def _node_numbers(children: Array, n_splits: Array, root: Array, splits: Array, size: int) -> Array:
    """Check that the children (2, splits) form trees, and number them from each one's root."""
    _refuse((children >= n_splits) | (~children > n_splits), "has a child that is out of range")
    numbers = np.where(children < 0, n_splits + ~children, children)
    n_parents = np.bincount((numbers + root).ravel(), minlength=size)
    _refuse((numbers == 0) | (n_parents[numbers + root] > 1), "reaches a node by two paths")
    left, right = np.full((2, size), LEAF)
    left[splits], right[splits] = numbers + root
    _refuse(ancestry(left, right).top[splits] != root, "has a cycle")
    return numbers


def _first_on_the_right(threshold: Array) -> Array:
    """Return the least float32 that fails `x <= threshold`, since our splits are `x < limit`."""
    is_tiny = (threshold >= -_TINY) & (threshold < _TINY)
    beside_zero = np.where(threshold < 0, np.nextafter(-_TINY, -1), _TINY)
    exact = np.where(is_tiny, beside_zero, threshold)
    nearest = exact.astype(np.float32)
    return np.where(nearest > exact, nearest, np.nextafter(nearest, np.float32(np.inf)))


def _by_feature(feature: Array, threshold: Array) -> dict[int, Array]:
    """Leave out the thresholds that only part zero, or missing values, from the rest."""
    kept = np.flatnonzero((abs(threshold) > _TINY) & (abs(threshold) < np.finfo(np.float32).max))
    kept = kept[np.argsort(feature[kept])]
    features, starts = np.unique(feature[kept], return_index=True)
    runs = map(np.unique, np.split(threshold[kept], starts)[1:])
    return dict(zip(features.tolist(), runs, strict=True))


def _are_merged(thresholds: Array) -> bool:
    return not np.diff(_first_on_the_right(thresholds)).all()


def _read_sets(
    entries: Sequence[Section], nodes: Array, splits: Array, owner: Array, index: Array
) -> list[Array]:
    """Point categorical `splits` at their sets, and return each tree's sets, joined.

    A split's threshold is the `index` of its set, which is a run of 32-bit words of flags.
    """
    n_sets = np.bincount(owner, minlength=len(entries))
    _refuse(
        index != spans(np.zeros_like(n_sets), n_sets), "has its sets of categories out of order"
    )
    n_bounds = np.where(n_sets, n_sets + 1, 0)
    bounds = numbers_in(entries, "cat_boundaries", n_bounds.tolist(), np.int64)
    starts = spans(starts_of(n_bounds), n_sets)
    n_words = bounds[starts + 1] - bounds[starts]
    wrong = (n_words < 1) | (n_words > CATEGORY_LIMIT // 32) | (index == 0) & (bounds[starts] != 0)
    _refuse(wrong, f"has a set of categories that is empty, or goes beyond {CATEGORY_LIMIT:,}")
    per_tree = np.bincount(owner, n_words, len(entries)).astype(np.int64)
    words = numbers_in(entries, "cat_threshold", per_tree.tolist(), np.int64)
    _refuse((words < 0) | (words >= 2**32), "has a cat_threshold beyond 32 bits")
    bits = np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))
    first_bits = 32 * starts_of(n_words)
    sizes = np.diff(np.searchsorted(bits, first_bits), append=len(bits))
    _refuse(sizes == 0, "has an empty set of categories")
    totals = np.bincount(owner, sizes, len(entries)).astype(np.int64)
    nodes["set_start"][splits] = starts_of(sizes) - starts_of(totals)[owner]
    nodes["set_size"][splits] = sizes
    codes = (bits - np.repeat(first_bits, sizes)).astype(np.int32)
    return np.split(codes, np.cumsum(totals))[:-1]
