"""Target means and counts for the levels of categorical features, and of pairs of them.

No row's label ever reaches its own features. The saved tables come from all training rows, but a
fold sees only means of its own training rows, and each of those only means from other parts.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from gradwood.auto.derived import LevelTable, level_keys, widened
from gradwood.auto.rows import Rows, dense
from gradwood.auto.validation import Fold, Validation
from gradwood.runtime.arrays import Array
from gradwood.runtime.keyed import key_for, uniforms
from gradwood.runtime.threads import run_parallel, thread_count
from gradwood.tables import Feature

FEW_LEVELS = 8  # up to this many, trees split a feature's levels well enough by themselves
MOST_MEANS = 8  # of several classes, the commonest have a mean each
_PAIRED_LEVELS = 50
_MOST_PAIR_FEATURES, _MOST_PAIR_CELLS = 100, 20_000_000
_PRIOR_ROWS = 5.0  # each level is given this many more rows, at the overall mean
_PARTS = 10


def encode_folds(
    validation: Validation,
    features: Sequence[Feature],
    n_classes: int,
    seed: int,
    threads: int | None = None,
) -> tuple[list[LevelTable], list[Fold]]:
    """Return the tables to save, and the folds with the tables' features after their own."""
    rows = validation.training
    n_means = min(n_classes, MOST_MEANS) if n_classes > 2 else 1
    chosen = _choose(features, len(rows), n_means)
    if not chosen:
        return [], validation.folds
    x, width = dense(rows.x), n_means + 1
    outcomes = _outcomes(rows, n_classes, n_means)
    units = np.arange(len(rows)) if rows.groups is None else rows.groups
    inner = (uniforms(key_for(seed, "means"), units) * _PARTS).astype(np.intp)
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    matrices = [
        [widened(part.x, width * len(chosen)) for part in (fold.training, fold.held_out)]
        for fold in validation.folds
    ]
    tables: dict[int, LevelTable] = {}

    def encode(index: int) -> None:
        keys, levels = _number(level_keys(x, chosen[index]))
        counts = np.bincount(levels)
        others = counts[levels] - _own_count(levels, rows.groups)
        overall, apart = _means(levels, len(keys), inner, outcomes, weights)
        values = np.column_stack([overall, counts]).astype(np.float32)
        table = tables[index] = LevelTable(chosen[index], keys, values)
        own = slice(x.shape[1] + index * width, x.shape[1] + (index + 1) * width)
        for k, (training, held_out) in enumerate(matrices):
            if validation.parts is None:
                training[:, own] = np.column_stack([apart, others])
                held_out[:, own] = table.look_up(held_out)
                continue
            held = validation.parts == k
            overall, apart = _means(levels, len(keys), inner, outcomes, weights * ~held)
            training[:, own] = np.column_stack([apart, others])[~held]
            held_out[:, own] = np.column_stack([overall[levels[held]], others[held]])

    shares = min(thread_count(threads), len(chosen))
    run_parallel(lambda share: list(map(encode, range(share, len(chosen), shares))), shares)
    folds = [
        Fold(replace(fold.training, x=training), replace(fold.held_out, x=held_out), fold.places)
        for fold, (training, held_out) in zip(validation.folds, matrices, strict=True)
    ]
    return [tables[index] for index in range(len(chosen))], folds


def _choose(features: Sequence[Feature], n_rows: int, n_means: int) -> list[tuple[int, ...]]:
    """Return the features that get a table, then as many pairs as the table's size allows."""
    sizes = [len(feature.categories) for feature in features]
    singles = [index for index, size in enumerate(sizes) if size > FEW_LEVELS]
    many = sorted((i for i in singles if sizes[i] > _PAIRED_LEVELS), key=lambda i: sizes[i])
    most = min(_MOST_PAIR_FEATURES, _MOST_PAIR_CELLS // n_rows) // (n_means + 1)
    # Pairs with the fewest levels come first, since theirs repeat the most.
    pairs = sorted(combinations(many[: most + 1], 2), key=lambda it: sizes[it[0]] * sizes[it[1]])
    return [*((index,) for index in singles), *pairs[:most]]


def _outcomes(rows: Rows, n_classes: int, n_means: int) -> Array:
    """Return (n_means, rows): what is averaged."""
    if n_classes <= 2:
        return rows.labels[None]
    counts = np.bincount(rows.labels.astype(np.intp), minlength=n_classes)
    return np.sort(np.argsort(-counts, kind="stable")[:n_means])[:, None] == rows.labels


def _number(keys: Array) -> tuple[Array, Array]:
    """Return the distinct keys, and each row's place among them."""
    if keys.max() > len(keys):
        return np.unique(keys, return_inverse=True)
    seen = np.bincount(keys) > 0  # far quicker than sorting
    return np.flatnonzero(seen), (np.cumsum(seen) - 1)[keys]


def _own_count(levels: Array, groups: Array | None) -> Array | int:
    """Return what a row adds to its level's count, with its group. A new row would add nothing."""
    if groups is None:
        return 1
    _, cells = _number(groups * (levels.max() + 1) + levels)
    return np.bincount(cells)[cells]


def _means(
    levels: Array, n_levels: int, inner: Array, outcomes: Array, weights: Array
) -> tuple[Array, Array]:
    """Return each level's smoothed means, and each row's as the other parts give them."""
    cells = inner * n_levels + levels

    def totals(amounts: Array) -> tuple[Array, Array]:
        by_part = np.bincount(cells, amounts, _PARTS * n_levels)
        whole = by_part.reshape(_PARTS, n_levels).sum(axis=0)
        return whole, whole[levels] - by_part[cells]

    mass, mass_apart = (total + _PRIOR_ROWS for total in totals(weights))
    sums = [totals(weights * (it - np.average(it, weights=weights))) for it in outcomes]
    return (
        np.column_stack([whole / mass for whole, _ in sums]),
        np.column_stack([apart / mass_apart for _, apart in sums]),
    )
