"""Metrics of the order in which each query's rows are scored."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradwood.metrics.labels import Labels, one_target
from gradwood.metrics.order import longest_query, over_sorted_queries, row_of
from gradwood.metrics.settings import flag
from gradwood.metrics.sums import block_sum, ratio
from gradwood.metrics.table import MetricSpec, ScoreFn, require_outputs
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.exp_log import log64
from gradwood.runtime.kernels.jit import inline, kernel
from gradwood.runtime.kernels.templates import formula, specialise

ALL_ROWS = 2**32 - 1
TOP_ROWS = 32
_LN2 = math.log(2)


def graded_gains(labels: Labels, exponential: bool, needed_by: str) -> Array:
    """Return each row's NDCG gain."""
    grades, values = one_target(labels, needed_by), labels.columns
    if not exponential:
        labels.require((values >= 0) & (values < np.inf), needed_by, "0 or more")
        return grades
    valid = (values >= 0) & (values <= 31) & (values == np.floor(values))
    expected = "whole numbers from 0 to 31 (Set `ndcg_exp_gain` to False for any others)"
    labels.require(valid, needed_by, expected)
    return read_only((1 << grades.astype(np.int64)) - 1, np.float32)


def binary_gains(labels: Labels, needed_by: str) -> Array:
    relevant = one_target(labels, needed_by)
    labels.require((labels.columns == 0) | (labels.columns == 1), needed_by, "0 or 1")
    return relevant


@kernel
def _fill_discounts(out: Array) -> None:
    for rank in range(out.size):
        out[rank] = _LN2 / log64(rank + 2.0)


def discounts(labels: Labels) -> Array:
    """Return 1 / log2(rank + 1) for each rank that occurs."""
    out = np.empty(labels.derive(longest_query))
    _fill_discounts(out)
    return out


def _score_queries(
    keys: Array,
    gains: Array,
    bounds: Array,
    discount: Array,
    cutoff: int,
    out: Array,
    first: int,
    last: int,
) -> None:
    for query in range(first, last):
        begin, end = bounds[query], bounds[query + 1]
        out[query] = formula(keys[begin:end], gains[begin:end], discount, min(cutoff, end - begin))


def _per_query(
    measure: Callable[..., Any], scores: Array, gains: Array, labels: Labels, top: int, threads: int
) -> Array:
    bounds, discount = labels.query_bounds, labels.derive(discounts)
    out, score = np.empty(len(bounds) - 1), specialise(_score_queries, measure)

    def job(keys: Array, first: int, last: int) -> None:
        score(keys, gains, bounds, discount, top, out, first, last)

    over_sorted_queries(job, scores, labels, threads)
    return out


@inline
def _discounted_gain(keys: Array, gains: Array, discount: Array, top: int) -> float:
    total = 0.0
    for rank in range(top):
        total += gains[row_of(keys[rank])] * discount[rank]
    return total


def ideal_gains(labels: Labels, exponential: bool, cutoff: int, needed_by: str) -> Array:
    """Return the greatest discounted gain that each query allows."""
    gains = labels.derive(graded_gains, exponential, needed_by)
    return _per_query(_discounted_gain, gains, gains, labels, cutoff, 1)


@inline
def _average_precision(keys: Array, relevant: Array, _: Array, top: int) -> float:
    """Return -1 if nothing is relevant."""
    hits, total = 0.0, 0.0
    for rank in range(top):
        hit = relevant[row_of(keys[rank])]
        hits += hit
        total += hit * hits / (rank + 1)
    for rank in range(top, keys.size):
        hits += relevant[row_of(keys[rank])]
    return total / min(hits, top) if hits else -1.0


@inline
def _precision(keys: Array, relevant: Array, _: Array, top: int) -> float:
    hits = 0.0
    for rank in range(top):
        hits += relevant[row_of(keys[rank])]
    return hits / max(top, 1)


def total_query_weight(labels: Labels) -> float:
    return block_sum(labels.query_weights, labels.workers)


def _cutoff(spec: MetricSpec) -> int:
    if spec.argument is None:
        # As in XGBoost, only the default metric of an objective that samples pairs sees all rows.
        sampled = spec.parameters.get("lambdarank_pair_method") == "mean"
        return ALL_ROWS if sampled and not spec.parameters.get("eval_metric") else TOP_ROWS
    if spec.argument < 1 or not spec.argument.is_integer():
        raise GradwoodError(f"The cut-off in {spec.name!r} must be a whole number, 1 or more.")
    return int(min(spec.argument, ALL_ROWS))


def _mean_over_queries(
    spec: MetricSpec, per_query: Callable[..., Array], weigh_empty: bool = True
) -> ScoreFn:
    """per_query(scores, labels, cutoff, threads) is negative for a query with nothing relevant."""
    cutoff, empty = _cutoff(spec), 0.0 if spec.minus else 1.0

    def score(predictions: Array, labels: Labels, threads: int) -> float:
        require_outputs(spec.name, predictions, 1)
        weights = labels.query_weights
        values = per_query(predictions[0], labels, cutoff, threads)
        terms = np.where(values < 0, empty * weights if weigh_empty else empty, values * weights)
        if np.isnan(predictions).any():
            terms[:] = math.nan
        total = block_sum(terms, labels.workers)
        return min(ratio(total, labels.derive(total_query_weight)), 1.0)

    return score


def ndcg(spec: MetricSpec) -> ScoreFn:
    exponential = flag(spec.parameters, "ndcg_exp_gain", True)

    def per_query(scores: Array, labels: Labels, cutoff: int, threads: int) -> Array:
        gains = labels.derive(graded_gains, exponential, spec.name)
        ideal = labels.derive(ideal_gains, exponential, cutoff, spec.name)
        dcg = _per_query(_discounted_gain, scores, gains, labels, cutoff, threads)
        return np.divide(dcg, ideal, out=np.full_like(dcg, -1), where=ideal > 0)

    return _mean_over_queries(spec, per_query, weigh_empty=False)  # to agree with XGBoost


def _of_binary_labels(spec: MetricSpec, measure: Callable[..., Any]) -> ScoreFn:
    def per_query(scores: Array, labels: Labels, cutoff: int, threads: int) -> Array:
        relevant = labels.derive(binary_gains, spec.name)
        return _per_query(measure, scores, relevant, labels, cutoff, threads)

    return _mean_over_queries(spec, per_query)


def average_precision(spec: MetricSpec) -> ScoreFn:
    return _of_binary_labels(spec, _average_precision)


def precision(spec: MetricSpec) -> ScoreFn:
    return _of_binary_labels(spec, _precision)
