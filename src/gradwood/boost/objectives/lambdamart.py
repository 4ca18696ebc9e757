"""LambdaMART's kernels: the pairs of one query, and the loop over queries.

A query is laid out in `work`, a float32 table with a column for each row, best score first. For
every measure, swapping the rows at ranks i < j changes it by

    min(|GAIN[i] - GAIN[j]|, gain_cap) * |EARLY[i] - LATE[j]|

so one loop over pairs serves all three.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32, uint64

from gradwood.boost.objectives.formulas import MIN_HESSIAN, at_least
from gradwood.metrics.order import row_of
from gradwood.runtime import counter_rng
from gradwood.runtime.arrays import Array
from gradwood.runtime.kernels.exp_log import ONE, ZERO, exp32, log1p64, softplus64
from gradwood.runtime.kernels.jit import inline
from gradwood.runtime.kernels.templates import formula

NDCG, MAP, PAIRWISE = range(3)

# Rows of `work`. LAMBDA_SUM adds up |gradient| over the pairs in which a row is the earlier.
SCORE, GAIN, EARLY, LATE, GRADIENT, HESSIAN, LAMBDA_SUM = range(7)
# One more row holds a strip of the top rows: _STRIP cells of each row above, then the latest pairs.
# With their distances fixed, LLVM vectorises without testing dozens of arrays for overlap.
WORK_ROWS = 8
_STRIP = 32
_PAIR_G, _PAIR_H = 7, 8
_LANES = 8
SPARE_COLUMNS = 9 * _STRIP

_LN2 = math.log(2)
_mix = inline(counter_rng.mix)


class Queries(NamedTuple):
    """What stays the same from round to round.

    bounds     (n_queries + 1,)
    gains      (n_rows,) float32, in the order of the labels
    scales     (n_queries,) 1 / the ideal discounted gain
    weights    (n_queries,) with a mean of 1
    discounts  (longest query,)
    ideal      (n_rows,) keys that list each query's rows by label
    """

    bounds: Array
    gains: Array
    scales: Array
    weights: Array
    discounts: Array
    ideal: Array


class Query(NamedTuple):
    keys: Array  # its rows, best score first
    ideal: Array  # and by label
    ranks: Array  # scratch
    begin: int
    gain_cap: float32
    by_gap: bool
    key: uint64  # of the random pairs


class Pairing(NamedTuple):
    measure: int
    sampled: bool
    pair_limit: int  # the top rows to pair with all others, or the pairs to draw for each row
    normalize: bool
    by_score_gap: bool


class PositionBias(NamedTuple):
    """Position bias. Both arrays are empty unless it is being corrected.

    propensities  (2, n_positions) float32: of a click, and of none, relative to the first position
    costs    (2, n_rows) float64, updated: each row's loss as the better and as the worse of pairs
    """

    propensities: Array
    costs: Array


@inline
def _pair(
    gap: float32, gain_gap: float32, discount_gap: float32, gain_cap: float32, by_gap: bool
) -> tuple[float32, float32, float32]:
    """Return the earlier row's gradient, both rows' hessian, and the measure's change on a swap.

    The three gaps are the differences in SCORE, in GAIN, and of EARLY from LATE.
    """
    delta = (abs(gain_gap) if abs(gain_gap) < gain_cap else gain_cap) * abs(discount_gap)
    delta /= gap + float32(0.01) if by_gap else ONE
    odds = exp32(-gap if gap < float32(60) else float32(-60))  # subnormal numbers are slow
    p_ordered = ONE / (ONE + odds)
    p_swapped = odds * p_ordered
    hessian = float32(2) * at_least(p_ordered * p_swapped, MIN_HESSIAN) * delta
    return (-p_swapped if gain_gap > ZERO else p_ordered) * delta, hessian, delta


@inline
def _cell(row: int, i: int) -> uint64:
    return uint64(row * _STRIP + i)


@inline
def top_pairs(work: Array, query: Query, pairing: Pairing, bias: PositionBias) -> None:
    """Pair each top row with all below it, one distance at a time: that has no running sum."""
    keys, _, _, _, gain_cap, by_gap, _ = query
    strip, top = work[WORK_ROWS - 1], min(pairing.pair_limit, keys.size)
    for first in range(0, top, _STRIP):
        height = min(_STRIP, top - first)
        for row in range(LAMBDA_SUM + 1):
            for i in range(height):
                strip[_cell(row, i)] = work[row, first + i] if row < GRADIENT else ZERO
        for later in range(first + 1, keys.size):
            count = min(height, keys.size - later)
            padded = (count + _LANES - 1) & -_LANES
            for i in range(padded):
                j = uint64(later + i)
                gap = strip[_cell(SCORE, i)] - work[SCORE, j]
                gain_gap = strip[_cell(GAIN, i)] - work[GAIN, j]
                discount_gap = strip[_cell(EARLY, i)] - work[LATE, j]
                gradient, hessian, _ = _pair(gap, gain_gap, discount_gap, gain_cap, by_gap)
                strip[_cell(_PAIR_G, i)] = gradient if i < count else ZERO
                strip[_cell(_PAIR_H, i)] = hessian if i < count else ZERO
            for i in range(padded):
                gradient, hessian = strip[_cell(_PAIR_G, i)], strip[_cell(_PAIR_H, i)]
                strip[_cell(GRADIENT, i)] += gradient
                strip[_cell(HESSIAN, i)] += hessian
                strip[_cell(LAMBDA_SUM, i)] += abs(gradient)
                work[GRADIENT, uint64(later + i)] -= gradient
                work[HESSIAN, uint64(later + i)] += hessian
        for row in range(GRADIENT, LAMBDA_SUM + 1):
            for i in range(height):
                work[row, first + i] += strip[_cell(row, i)]


@inline
def _partner(ranks: Array, ideal: Array, place: int, past: int, draw: uint64) -> int:
    """Return the rank of a random row outside ideal[place:past]."""
    others = uint64(ideal.size - (past - place))
    chosen = np.int64(((draw >> uint64(32)) * others) >> uint64(32))
    return ranks[row_of(ideal[chosen if chosen < place else chosen + past - place])]


@inline
def _add_debiased(work: Array, query: Query, i: int, j: int, bias: PositionBias) -> None:
    """Add one pair. A row's position is its place in the query as the data lists it."""
    keys, _, _, begin, gain_cap, by_gap, _ = query
    gap, gain_gap = work[SCORE, i] - work[SCORE, j], work[GAIN, i] - work[GAIN, j]
    gradient, hessian, delta = _pair(
        gap, gain_gap, work[EARLY, i] - work[LATE, j], gain_cap, by_gap
    )
    if bias.propensities.size:
        high, low = (i, j) if gain_gap > ZERO else (j, i)
        better, worse = np.int64(row_of(keys[high])), np.int64(row_of(keys[low]))
        if max(better, worse) < bias.propensities.shape[1]:
            clicked, passed = bias.propensities[0, better], bias.propensities[1, worse]
            cost = softplus64(np.float64(work[SCORE, high] - work[SCORE, low])) * delta
            if passed > MIN_HESSIAN:
                bias.costs[0, begin + better] += cost / passed
            if clicked > MIN_HESSIAN:
                bias.costs[1, begin + worse] += cost / clicked
            if min(clicked, passed) > MIN_HESSIAN:
                gradient, hessian = gradient / (clicked * passed), hessian / (clicked * passed)
    work[GRADIENT, i] += gradient
    work[GRADIENT, j] -= gradient
    work[HESSIAN, i] += hessian
    work[HESSIAN, j] += hessian
    work[LAMBDA_SUM, i] += abs(gradient)


@inline
def debiased_top_pairs(work: Array, query: Query, pairing: Pairing, bias: PositionBias) -> None:
    for i in range(min(pairing.pair_limit, query.keys.size)):
        for j in range(i + 1, query.keys.size):
            if work[GAIN, i] != work[GAIN, j]:
                _add_debiased(work, query, i, j, bias)


@inline
def sampled_pairs(work: Array, query: Query, pairing: Pairing, bias: PositionBias) -> None:
    """Pair each row with random rows of other labels."""
    keys, ideal, ranks, begin, _, _, key = query
    for rank in range(keys.size):
        ranks[row_of(keys[rank])] = rank
    place = 0
    while place < ideal.size:
        past = place + 1  # ideal[place:past] share a label
        while past < ideal.size and ideal[past] >> 32 == ideal[place] >> 32:
            past += 1
        for member in range(place, past if past - place < ideal.size else place):
            row = row_of(ideal[member])
            rank, row_key = ranks[row], _mix(key, uint64(begin) + row)
            for sample in range(pairing.pair_limit):
                other = _partner(ranks, ideal, place, past, _mix(row_key, uint64(sample)))
                i, j = min(rank, other), max(rank, other)
                _add_debiased(work, query, i, j, bias)
        place = past


@inline
def _lay_out(
    work: Array,
    keys: Array,
    scores: Array,
    gains: Array,
    by_rank: Array,
    scale: float,
    measure: int,
) -> bool:
    """Fill `work` for one query, and return whether all its scores are finite."""
    finite = True
    hits = harmonic = 0.0  # the relevant rows so far, and the sum of 1 / rank over them
    for rank in range(keys.size):
        score, gain = scores[row_of(keys[rank])], gains[row_of(keys[rank])]
        finite &= abs(score) < np.inf
        work[SCORE, rank], work[GAIN, rank] = score, gain
        if measure == MAP:
            work[LATE, rank] = ((hits + gain) / (rank + 1) - harmonic) * scale
            harmonic += gain / (rank + 1)
            work[EARLY, rank] = ((hits + 1) / (rank + 1) - harmonic) * scale
            hits += gain
        else:
            work[EARLY, rank] = by_rank[rank] * scale if measure == NDCG else 1.0
            work[LATE, rank] = by_rank[rank] * scale if measure == NDCG else 0.0
    for sums in range(GRADIENT, LAMBDA_SUM + 1):
        for rank in range(keys.size):
            work[sums, rank] = 0
    return finite


def fill_queries(
    scores: Array,
    keys: Array,
    queries: Queries,
    pairing: Pairing,
    bias: PositionBias,
    key: uint64,
    work: Array,
    ranks: Array,
    out: Array,
    first: int,
    last: int,
) -> None:
    """Write the gradients of queries first to last. `formula` is one of the three pairings.

    work   (WORK_ROWS, longest query + SPARE_COLUMNS) scratch
    ranks  (longest query,) int64 scratch
    out    (2 * n_rows,)
    """
    gain_cap = ONE if pairing.measure == PAIRWISE else float32(np.inf)
    for query in range(first, last):
        begin, end = queries.bounds[query], queries.bounds[query + 1]
        if begin == end:
            continue
        order, ideal, gains = keys[begin:end], queries.ideal[begin:end], queries.gains[begin:end]
        scale, measure = queries.scales[query], pairing.measure
        finite = _lay_out(work, order, scores[begin:end], gains, queries.discounts, scale, measure)
        by_gap = pairing.by_score_gap and work[SCORE, 0] != work[SCORE, end - begin - 1]
        formula(work, Query(order, ideal, ranks, begin, gain_cap, by_gap, key), pairing, bias)

        factor = queries.weights[query] if finite else np.nan
        if pairing.normalize and pairing.sampled:
            factor /= pairing.pair_limit
        elif pairing.normalize:
            lambda_sum = 0.0
            for rank in range(min(pairing.pair_limit, order.size)):
                lambda_sum += 2.0 * work[LAMBDA_SUM, rank]
            factor *= log1p64(lambda_sum) / (_LN2 * lambda_sum) if lambda_sum > 0 else 1.0
        pairs = out[2 * begin : 2 * end]
        for rank in range(order.size):
            cell = uint64(2) * row_of(order[rank])
            pairs[cell] = work[GRADIENT, rank] * factor
            pairs[cell + uint64(1)] = work[HESSIAN, rank] * factor
