"""Chooses the rows to hold out. Each function returns a mask of them, or each row's fold."""

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.keyed import key_for, uniforms


def held_out_share(n_rows: int) -> float:
    """A fifth of a small table, for a steady score; a tenth of a large one, up to 100,000 rows."""
    return min(max(0.1, min(0.2, 2000 / n_rows)), 100_000 / n_rows)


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
    """Deal rows to folds in the order of their labels. A row that none holds out gets -1."""
    order, parts = _by_label(labels, seed, classes), np.full(len(labels), -1, np.int8)
    turns = np.arange(len(order))
    if not classes:  # shuffled within each hand, or the first fold's labels would all be lower
        draws = uniforms(key_for(seed, "hands"), turns)
        order = order[np.argsort(turns // count + draws, kind="stable")]
    parts[order] = turns % count
    return parts


def group_folds(groups: Array, labels: Array, count: int, seed: int) -> Array:
    """Deal whole groups to folds, by their mean labels. Groups are numbered from 0."""
    sizes = np.bincount(groups)
    dealt = np.flatnonzero(sizes <= len(groups) / 2)  # without a huge one, little is left to learn
    parts = np.full(len(sizes), -1, np.int8)
    means = np.bincount(groups, labels) / sizes
    parts[dealt] = stratified_folds(means[dealt], count, seed, classes=False)
    return parts[groups]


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
    means = np.bincount(groups, labels) / sizes
    held = stratified(means, share, seed, classes=False)
    if sizes[held].sum() > len(groups) / 2:  # one huge group would leave little to learn from
        held[sizes.argmax()] = False
        held[sizes.argmin()] = True
    return held[groups]


def latest(times: Array, share: float, groups: Array | None = None) -> Array:
    """Hold out the latest rows. Equal times, and groups, stay on one side; NaN counts as early."""
    times = np.where(np.isnan(times), -np.inf, times)
    if groups is not None:
        ends = np.full(groups.max() + 1, -np.inf)
        np.maximum.at(ends, groups, times)
        times = ends[groups]
    moments, counts = np.unique(times, return_counts=True)
    if len(moments) < 2:
        return np.zeros(len(times), bool)
    rows_from = len(times) - np.cumsum(counts)[:-1]
    return times >= moments[1 + np.abs(rows_from - share * len(times)).argmin()]
