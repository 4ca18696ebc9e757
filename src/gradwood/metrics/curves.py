"""Threshold-sweep metrics: ROC AUC, PR AUC and AMS."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from gradwood.metrics.labels import Labels, class_numbers, one_target
from gradwood.metrics.order import (
    ideal_keys,
    longest_query,
    over_sorted_queries,
    row_of,
    sorted_keys,
)
from gradwood.metrics.sums import UNWEIGHTED, block_sum
from gradwood.metrics.table import MetricSpec, ScoreFn, require_outputs
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.exp_log import log1p64
from gradwood.runtime.kernels.jit import inline, kernel
from gradwood.runtime.kernels.templates import formula, specialise
from gradwood.runtime.threads import run_over_range

_GRAIN = 16384


def _sweep(keys: Array, truth: Array, weights: Array) -> tuple[float, float, float]:
    """Return the sum of a formula's areas over the thresholds, and the weight of each class."""
    area = true = false = new_true = new_false = 0.0
    for rank in range(keys.size):
        row = row_of(keys[rank])
        weight = np.float64(weights[row]) if weights.size else 1.0
        new_true += weight * truth[row]
        new_false += weight * (1.0 - truth[row])
        if rank + 1 == keys.size or keys[rank + 1] >> 32 != keys[rank] >> 32:  # the ties end
            area += formula(true, false, new_true, new_false)
            true, false = true + new_true, false + new_false
            new_true = new_false = 0.0
    return area, true, false


@inline
def _trapezoid(true: float, _: float, new_true: float, new_false: float) -> float:
    return new_false * (true + 0.5 * new_true)


@inline
def _precision_integral(true: float, false: float, new_true: float, new_false: float) -> float:
    """Integrate precision over the true positives, as false ones arrive in step with them."""
    if new_true == 0:
        return 0.0
    seen, new = true + false, new_true + new_false
    share = new_true / new
    head_start = (true - share * seen) * log1p64(new / seen) if seen > 0 else 0.0
    return share * (new_true + head_start)


def _area(
    segment: Callable[..., Any], keys: Array, truth: Array, weights: Array
) -> tuple[float, float]:
    """Return the area under one curve (NaN if a class is absent) and the positives' weight."""
    area, true, false = specialise(_sweep, segment)(keys, truth, weights)
    if not (true > 0 and false > 0):
        return math.nan, true
    return min(area / (true * false if segment is _trapezoid else true), 1.0), true


def _unit_labels(labels: Labels, needed_by: str) -> Array:
    labels.require((labels.columns >= 0) & (labels.columns <= 1), needed_by, "from 0 to 1")
    return labels.columns


def _over_outputs(
    name: str, segment: Callable[..., Any], predictions: Array, labels: Labels, threads: int
) -> float:
    """Average over the targets or, with one label and several outputs, each class against all."""
    by_class = len(predictions) > 1 and labels.n_targets == 1
    if by_class:
        truth = labels.derive(class_numbers, len(predictions), name)
    else:
        require_outputs(name, predictions, labels.n_targets)
        truth = labels.derive(_unit_labels, name)

    def curve(k: int) -> tuple[float, float]:
        positive = read_only(truth == k, np.float32) if by_class else truth[k]
        return _area(segment, sorted_keys(predictions[k]), positive, labels.row_weights)

    grain = _GRAIN // labels.n_rows + 1
    parts = run_over_range(
        lambda a, b: [*map(curve, range(a, b))], len(predictions), threads, grain
    )
    areas, positives = np.concatenate(parts).T
    if np.isnan(areas).any():
        return math.nan
    weights = positives if by_class and segment is _trapezoid else None
    return float(np.average(areas, weights=weights))


@kernel
def _fill_concordance(
    keys: Array, ideal: Array, bounds: Array, scratch: Array, out: Array, first: int, last: int
) -> None:
    """For each query, the share of pairs in the ideal order that the scores agree with.

    scratch  (3, longest query + 1) int64. A Fenwick tree counts the rows met so far by their
             level, which is the same for equal scores, so a query takes n log n steps.
    """
    level_of, tree, met = scratch[0], scratch[1], scratch[2]
    for query in range(first, last):
        begin, size = bounds[query], bounds[query + 1] - bounds[query]
        levels = 0
        for rank in range(size):
            levels += rank == 0 or keys[begin + rank] >> 32 != keys[begin + rank - 1] >> 32
            level_of[row_of(keys[begin + rank])] = levels
            tree[levels] = met[levels] = 0
        agreed = 0.0
        for rank in range(size):
            level = level_of[row_of(ideal[begin + rank])]
            agreed += 0.5 * met[level]
            met[level] += 1
            node = level - 1
            while node > 0:
                agreed += tree[node]
                node -= node & -node
            while level <= levels:
                tree[level] += 1
                level += level & -level
        out[query] = agreed / (0.5 * size * (size - 1)) if size >= 3 else np.nan


def _over_queries(
    name: str, segment: Callable[..., Any], predictions: Array, labels: Labels, threads: int
) -> float:
    """Return the plain mean over those queries that have a curve."""
    require_outputs(name, predictions, 1)
    truth, bounds = one_target(labels, name), labels.query_bounds
    areas = np.empty(len(bounds) - 1)

    def concordance(keys: Array, first: int, last: int) -> None:
        scratch = np.empty((3, labels.derive(longest_query) + 1), np.int64)
        _fill_concordance(keys, labels.derive(ideal_keys), bounds, scratch, areas, first, last)

    def curves(keys: Array, first: int, last: int) -> None:
        labels.derive(_unit_labels, name)
        for query in range(first, last):
            rows = slice(bounds[query], bounds[query + 1])
            areas[query] = _area(segment, keys[rows], truth[rows], UNWEIGHTED)[0]

    job = concordance if segment is _trapezoid else curves
    over_sorted_queries(job, predictions[0], labels, threads)
    valid = areas[~np.isnan(areas)]
    return block_sum(valid) / valid.size if valid.size else math.nan


def _area_under(name: str, segment: Callable[..., Any]) -> ScoreFn:
    def score(predictions: Array, labels: Labels, threads: int) -> float:
        if np.isnan(predictions).any():
            return math.nan
        average = _over_outputs if labels.groups is None else _over_queries
        area = average(name, segment, predictions, labels, threads)
        if math.isnan(area):
            cause = "a class is absent" if labels.groups is None else "no query has a curve"
            warnings.warn(f"{name} is NaN: {cause} in the rows that are scored.", stacklevel=3)
        return area

    return score


def auc(spec: MetricSpec) -> ScoreFn:
    return _area_under(spec.name, _trapezoid)


def aucpr(spec: MetricSpec) -> ScoreFn:
    return _area_under(spec.name, _precision_integral)


def ams(spec: MetricSpec) -> ScoreFn:
    """Approximate median significance of the top share of rows; for 0, at the best threshold."""
    share = spec.argument
    if share is None or not 0 <= share <= 1:
        raise GradwoodError(f"{spec.name!r} needs a share of rows from 0 to 1, as in ams@0.15.")

    def score(predictions: Array, labels: Labels, threads: int) -> float:
        require_outputs(spec.name, predictions, 1)
        if np.isnan(predictions).any():
            return math.nan
        count = labels.n_rows
        top = int(np.float32(share) * np.float32(count)) or count
        keys = sorted_keys(predictions[0])
        rows = keys[: min(top, count - 1)] & 0xFFFFFFFF
        weights = labels.row_weights[rows] if labels.row_weights.size else np.ones(rows.size)
        is_signal = one_target(labels, spec.name)[rows] > 0.5
        signal = np.cumsum(weights * is_signal, dtype=np.float64)
        background = np.cumsum(weights * ~is_signal, dtype=np.float64) + 10
        squares = 2 * ((signal + background) * np.log1p(signal / background) - signal)
        squares = squares[np.diff(keys >> 32) != 0] if top >= count else squares[-1:]
        return math.sqrt(squares.max(initial=0))

    return score
