"""Chooses the rows to hold out. Each function returns a mask of them, or each row's fold.

Those that take arrays need all the rows at hand. Those that take Rows handle large tables too.
"""

import math

import numpy as np

from gradwood.auto.data import exact_sums
from gradwood.auto.data.dataset import ByRow, Rows
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for, uniforms

MAX_HELD_OUT = 100_000
_ROUND_ROBIN_GROUPS = 10_000


def held_out_share(n_rows: int) -> float:
    """A fifth of a small table, for a steady score; a tenth of a large one, up to 100,000 rows."""
    return min(max(0.1, min(0.2, 2000 / n_rows)), MAX_HELD_OUT / n_rows)


def stratified(labels: Array, share: float, seed: int, *, classes: bool) -> Array:
    """Hold out evenly spaced rows in the order of their labels, shuffled among equals."""
    order = _by_label(labels, seed, classes)
    held = np.zeros(len(labels), bool)
    if len(order) > 1:
        count = max(1, round(share * len(order)))
        offset = uniforms(key_for(seed, "offset"), np.zeros(1))[0]
        held[order[((np.arange(count) + offset) * len(order) / count).astype(np.intp)]] = True
    return held


def stratified_folds(labels: Array, count: int, seed: int, *, classes: bool) -> Array:
    """Assign rows to folds round-robin, in label order. A row that none holds out gets -1."""
    order, fold_ids = _by_label(labels, seed, classes), np.full(len(labels), -1, np.int8)
    turns = np.arange(len(order))
    if not classes:  # shuffled within each round, or the first fold's labels would all be lower
        draws = uniforms(key_for(seed, "hands"), turns)
        order = order[np.argsort(turns // count + draws, kind="stable")]
    fold_ids[order] = turns % count
    return fold_ids


def group_folds(groups: Array, labels: Array, count: int, seed: int) -> Array:
    """Assign whole groups to folds, by their mean labels. Groups are numbered from 0."""
    sizes = np.bincount(groups)
    eligible = np.flatnonzero(sizes <= len(groups) / 2)  # a huge one is needed for training
    fold_ids = np.full(len(sizes), -1, np.int8)
    means = np.bincount(groups, labels) / sizes
    fold_ids[eligible] = stratified_folds(means[eligible], count, seed, classes=False)
    return fold_ids[groups]


def _by_label(labels: Array, seed: int, classes: bool) -> Array:
    """Return the rows that may be held out, by label and shuffled among equals."""
    order = np.argsort(uniforms(key_for(seed, "split"), np.arange(len(labels))))
    order = order[np.argsort(labels[order], kind="stable")]
    if classes:  # the only row of its class is needed for learning
        order = order[np.bincount(labels.astype(np.intp))[labels[order].astype(np.intp)] > 1]
    return order


def by_group(groups: Array, labels: Array, share: float, seed: int) -> Array:
    """Hold out whole groups, spread over their mean labels. Groups are numbered from 0."""
    sizes = np.bincount(groups)
    held = stratified(np.bincount(groups, labels) / sizes, share, seed, classes=False)
    if sizes[held].sum() > len(groups) / 2:  # one huge group would leave little to learn from
        held[sizes.argmax()], held[sizes.argmin()] = False, True
    return held[groups]


def latest(rows: Rows, times: Array, count: float) -> Array:
    """Hold out the latest rows. Equal times, and groups, stay on one side; NaN counts as early."""

    def ages(span: slice) -> Array:
        return np.where(np.isnan(times[span]), np.inf, -times[span])

    if (groups := rows.groups) is None:
        return _lowest(rows, ages, count)
    # A group is as late as its last row, so only the groups of the latest rows can be held out.
    cutoff = rows.cutoff(ages, math.ceil(count))
    late = rows.positions(lambda span: ages(span) <= cutoff)
    gathered = rows.workers.gather((groups[late], times[late]))
    owners, late_times = map(np.concatenate, zip(*gathered, strict=True))
    known, indices = np.unique(owners, return_inverse=True)
    ends = np.full(len(known), -np.inf)
    np.fmax.at(ends, indices, late_times)

    def group_ages(span: slice) -> Array:
        indices = np.searchsorted(known, groups[span]) % len(known)
        return np.where(known[indices] == groups[span], -ends[indices], np.inf)

    return _lowest(rows, group_ages, count)


def at_random(rows: Rows, count: float, seed: int, n_classes: int) -> Array:
    """Hold out rows, or whole groups, by a keyed random number for each."""
    held = _lowest(rows, rows.draws(key_for(seed, "split"), rows.groups), count)
    if rows.groups is None:
        _keep_classes(rows, held, 0, 2, n_classes)
    elif exact_sums.count(rows, held.__getitem__) > rows.total / 2:  # a huge group was drawn
        np.logical_not(held, out=held)
    return held


def random_folds(rows: Rows, count: int, seed: int, n_classes: int) -> Array:
    """Assign rows, or whole groups, to folds by keyed random numbers. A row in none gets -1."""
    draws = rows.draws(key_for(seed, "split"), rows.groups)
    if rows.groups is None:
        fold_ids = rows.column(lambda span: draws(span) * count, np.int8)
        _keep_classes(rows, fold_ids, -1, count, n_classes)
        return fold_ids
    # Chance alone would share out a few groups unevenly, so the first ones go round-robin.
    first = np.empty(0)
    for span in rows.spans():
        first = np.union1d(first, draws(span))[:_ROUND_ROBIN_GROUPS]
    first = np.unique(np.concatenate(rows.workers.gather(first)))[:_ROUND_ROBIN_GROUPS]

    def assign(span: slice) -> Array:
        values = draws(span)
        return np.where(values <= first[-1], np.searchsorted(first, values), values * 2**40) % count

    return rows.column(assign, np.int8)


def _keep_classes(rows: Rows, ids: Array, kept: int, count: int, n_classes: int) -> None:
    """Set the fold to `kept` for each class whose rows all lie in one of the `count` folds."""
    if not n_classes:
        return
    labels = rows.labels
    sizes = exact_sums.sums(rows, lambda span: labels[span] * count + ids[span], n_classes * count)
    confined = np.count_nonzero(sizes.reshape(n_classes, count), axis=1) == 1
    for span in rows.spans() if confined.any() else ():
        ids[span][confined[labels[span].astype(np.intp)]] = kept


def _lowest(rows: Rows, values: ByRow, count: float) -> Array:
    """Mark about `count` rows with the lowest values, but never all. Equals stay on one side."""
    cutoff = rows.cutoff(values, math.ceil(count))
    up_to = rows.column(lambda span: values(span) <= cutoff, bool)
    below = rows.column(lambda span: values(span) < cutoff, bool)
    more, fewer = (exact_sums.count(rows, mask.__getitem__) for mask in (up_to, below))
    return below if more == rows.total or (fewer and count - fewer < more - count) else up_to
