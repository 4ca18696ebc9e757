"""Find each node's best split in its histogram.

Numeric and categorical features differ only in their candidates, each given by the sums on its
left side. Ties go to the lower feature and then to the earlier candidate, as in XGBoost.
"""

from typing import NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array, S, U
from gradwood.runtime.kernels.intrinsics import bits_of, choose, flat, random_bits, to_float
from gradwood.runtime.kernels.jit import inline, subroutine
from gradwood.runtime.kernels.top_k import list_in_order, select_lowest, sort_key
from gradwood.trees.binning.binned_matrix import FeatureBins
from gradwood.trees.grow.gain import best_weight, score_at
from gradwood.trees.grow.phases.state import (
    NONE,
    GrowthState,
    NodeBatch,
    Nodes,
    SplitBuffers,
    SplitCriteria,
    SplitInfo,
    Splits,
)
from gradwood.trees.grow.settings import GrowthSettings

weight_of, score_of = inline(best_weight), inline(score_at)

_SLACK = 1 + 1e-9  # covers the rounding between a candidate's bound and its score
_TINY = 1e-100
_THRESHOLD_DRAWS = -(2**42)  # clear of the draws for rows and features


class SplitContext(NamedTuple):
    """What searching one node needs. `bounds` and `scales` are (width, 2)."""

    histograms: Array  # (channels, n_bins + 1, 2) int64
    sums: Array  # (channels, 2) int64
    bounds: Array
    scales: Array
    params: GrowthSettings
    number: int
    key: int


@subroutine
def search_splits(
    state: GrowthState,
    criteria: SplitCriteria,
    nodes: Nodes,
    batch: NodeBatch,
    buffers: SplitBuffers,
    task: int,
) -> None:
    """Finish and search this task's equal share of the jobs' bins, into its `batch.candidates`."""
    params, features, scales = criteria.params[0], criteria.features, criteria.scales
    n_bins = features[-1].start + features[-1].size if len(features) else 1
    total = state.n_jobs * n_bins
    low, high = total * task // state.tasks, total * (task + 1) // state.tasks
    best, first = batch.candidates, task * len(batch.nodes)
    for position in range(state.n_batch):
        best.records[first + position].feature = NONE
        best.records[first + position].score = nodes.splits.records[batch.nodes[position]].score

    for index in range(low // n_bins, (high + n_bins - 1) // n_bins):
        job = batch.jobs[index]
        for j in range(len(features)):
            feature = features[j]
            if not (low <= index * n_bins + feature.start < high and batch.allowed[-1, j]):
                continue
            _finish_histograms(batch, nodes.states, index, feature)
            for position in (job.built_position, job.derived_position):
                if position == NONE or not batch.allowed[position, j]:
                    continue
                number = batch.nodes[position]
                histograms = batch.histograms[nodes.states[number].slot]
                sums, bounds = nodes.sums[number], nodes.bounds[number]
                node = SplitContext(histograms, sums, bounds, scales, params, number, state.key)
                sign = criteria.monotone[j]
                search_feature(node, feature, j, sign, buffers, best, first + position)


@inline
def search_feature(
    node: SplitContext,
    feature: FeatureBins,
    j: int,
    sign: int,
    out: SplitBuffers,
    best: Splits,
    at: int,
) -> None:
    """If feature j has a split that beats best[at], put it there. `sign` is its constraint."""
    left_sums, split = out.left_sums, best.records[at]
    if feature.categorical:
        half = _category_candidates(node, feature, out)
        count, sign = 2 * half, 0
    else:
        if node.params.max_thresholds:
            draw = random_bits(random_bits(U(node.key), U(_THRESHOLD_DRAWS + node.number)), U(j))
            half = _random_candidates(node, feature, draw, left_sums, out.order)
        else:
            half = _threshold_candidates(node.histograms, feature, left_sums, out.order)
        count = _missing_left_candidates(node, half, left_sums)
    winner, score = _best_candidate(left_sums, count, node, sign, split.score, out.scores)
    if winner != NONE:
        split.feature, split.score = j, score
        for k in range(len(left_sums)):
            best.left_sums[at, k, 0] = left_sums[k, 0, winner]
            best.left_sums[at, k, 1] = left_sums[k, 1, winner]
        _set_split(split, best.sets[at], feature, node.params, out.order, half, winner)


@inline
def copy_best(splits: Splits, first: int, stop: int, step: int, out: Splits, at: int) -> None:
    """Of the splits in range(first, stop, step), copy the first with the top score to out[at]."""
    winner = first
    for other in range(first, stop, step):
        if splits.records[other].score > splits.records[winner].score:
            winner = other
    out.records[at] = splits.records[winner]
    if splits.records[winner].feature != NONE:
        for k in range(out.left_sums.shape[1]):
            for part in range(2):
                out.left_sums[at, k, part] = splits.left_sums[winner, k, part]
        for i in range(splits.records[winner].set_size):
            out.sets[at, i] = splits.sets[winner, i]


@inline
def _finish_histograms(batch: NodeBatch, states: Array, index: int, feature: FeatureBins) -> None:
    """Add the spare slots to a job's histogram, and subtract it to get its sibling's."""
    job, histograms = batch.jobs[index], batch.histograms
    first, last = U(2 * feature.start), U(2 * (feature.start + feature.size))
    for k in range(histograms.shape[1]):
        built = flat(histograms[states[job.built].slot, k])
        for task in range(len(batch.spare_jobs)):
            if batch.spare_jobs[task] == index:
                spare = flat(histograms[len(batch.free_slots) + task, k])
                for b in range(first, last):
                    built[b] += spare[b]
        if job.derived != NONE:
            derived = flat(histograms[states[job.derived].slot, k])
            for b in range(first, last):
                derived[b] -= built[b]


@inline
def _threshold_candidates(
    histograms: Array, feature: FeatureBins, left_sums: Array, order: Array
) -> int:
    """List a cut after each bin, with missing values on the right. The bins go in `order`.

    Return their number. A cut after an empty bin repeats the one before, and so never wins.
    Leaving such cuts out pays only where missing values would double the list.
    """
    any_missing = (histograms[0, feature.start, 0] | histograms[0, feature.start, 1]) != 0
    if len(left_sums) == 1 and (any_missing or feature.in_csr):
        histogram = flat(histograms[0])[2 * feature.start :]
        left_g, left_h = left_sums[0, 0], left_sums[0, 1]
        occupied, g, h = U(0), 0, 0
        for b in range(U(1), U(feature.size)):
            bin_g, bin_h = histogram[U(2) * b], histogram[U(2) * b + U(1)]
            g, h = g + bin_g, h + bin_h
            left_g[occupied], left_h[occupied], order[occupied] = g, h, b
            occupied += U((bin_g | bin_h) != 0)
        return S(occupied)
    count = feature.size - 1
    for k in range(len(left_sums)):
        histogram = flat(histograms[k])[2 * feature.start + 2 :]
        left_g, left_h, g, h = left_sums[k, 0], left_sums[k, 1], 0, 0
        for i in range(U(count)):
            g, h = g + histogram[U(2) * i], h + histogram[U(2) * i + U(1)]
            left_g[i], left_h[i] = g, h
    for i in range(U(count)):
        order[i] = i + U(1)
    return count


@inline
def _random_candidates(
    node: SplitContext, feature: FeatureBins, draw: int, left_sums: Array, order: Array
) -> int:
    """As `_threshold_candidates`, but list only a few cuts, spaced evenly over the node's occupied
    range from a random start, and the one after its last bin."""
    histograms, params = node.histograms, node.params
    low, high = feature.size, 0
    for k in range(len(left_sums)):
        histogram, first, last = flat(histograms[k])[2 * feature.start :], 1, feature.size - 1
        while first < low and (histogram[U(2 * first)] | histogram[U(2 * first + 1)]) == 0:
            first += 1
        while last > high and (histogram[U(2 * last)] | histogram[U(2 * last + 1)]) == 0:
            last -= 1
        low, high = first, last
    if high < low:
        return 0
    gaps = high - low
    count = gaps if gaps < params.max_thresholds else params.max_thresholds
    step, start = gaps / _at_least(count, 1.0), S(draw >> U(44)) * 2.0**-20
    for i in range(count):
        order[i] = low + S((i + start) * step)
    order[count] = high
    for k in range(len(left_sums)):
        histogram, g, h, begin = flat(histograms[k])[2 * feature.start :], 0, 0, low
        for i in range(count + 1):
            for b in range(U(begin), U(order[i] + 1)):
                g, h = g + histogram[U(2) * b], h + histogram[U(2) * b + U(1)]
            left_sums[k, 0, i], left_sums[k, 1, i], begin = g, h, order[i] + 1
    return count + 1


@inline
def _missing_left_candidates(node: SplitContext, half: int, left_sums: Array) -> int:
    """If any values are missing, list the cuts again with them on the left, from the top down.

    Return the number of candidates in all.
    """
    any_missing = False
    for k in range(len(left_sums) if half else 0):
        for part in range(2):
            any_missing |= left_sums[k, part, half - 1] != node.sums[k, part]
    if not any_missing:
        return half
    for k in range(len(left_sums)):
        for part in range(2):
            left = left_sums[k, part]
            missing = node.sums[k, part] - left[half - 1]
            for i in range(half - 1):
                left[U(half + i)] = left[U(half - 2 - i)] + missing
            left[2 * half - 1] = missing
    return 2 * half


@subroutine
def _category_candidates(node: SplitContext, feature: FeatureBins, buffers: SplitBuffers) -> int:
    """List sets of categories to send right, in two halves. Return the size of a half.

    Few categories go one at a time, without and then with the missing values. Of many, the sets
    grow from the lowest weight up, then from the highest down, and missing values stay left.
    """
    (left_sums, order, keys, weights), params = buffers, node.params
    n, start = feature.size - 1, feature.start
    one_hot = n < params.max_cat_to_onehot
    half = n if one_hot else (n if n < params.max_cat_threshold else params.max_cat_threshold) - 1
    if half <= 0:
        return 0
    if one_hot:
        for i in range(n):
            order[i] = order[half + i] = i + 1
    else:
        _weigh_categories(node, start, n, weights)
        for i in range(U(n)):
            keys[i] = sort_key(weights[i], S(i) + 1)
        if n > 2 * half:  # only the two ends matter
            select_lowest(keys[:n], half)
            select_lowest(keys[half:n], n - 2 * half)
            list_in_order(keys, half, order)
            list_in_order(keys[n - half :], half, order[n - half :])
        else:
            list_in_order(keys, n, order)
        for i in range(half):
            keys[i] = order[n - 1 - i]
        for i in range(half):
            order[half + i] = keys[i]
    for k in range(len(left_sums)):
        for part in range(2):
            left, total = left_sums[k, part], node.sums[k, part]
            present = 0
            for i in range(2 * half):
                in_bin = node.histograms[k, start + order[i], part]
                if one_hot:
                    left[i] = (total if i < half else present) - in_bin
                    present += in_bin if i < half else 0
                else:
                    left[i] = (total if i == 0 or i == half else left[i - 1]) - in_bin
    return half


@inline
def _weigh_categories(node: SplitContext, start: int, n: int, out: Array) -> None:
    """Write each category's weight; for vector leaves, projected on the node's weight."""
    histograms, params = node.histograms, node.params
    for i in range(n):
        out[i] = 0.0
    for k in range(len(node.scales)):
        histogram = flat(histograms[k])[2 * start + 2 :]
        g_unit, h_unit = 1 / node.scales[k, 0], 1 / node.scales[k, 1]
        along = 1.0
        if len(node.scales) > 1 and node.sums[k, 0] != 0:
            g, h = node.sums[k, 0] * g_unit, node.sums[k, 1] * h_unit
            along = weight_of(g, h, -np.inf, np.inf, params)
        for i in range(U(n)):
            g = to_float(histogram[U(2) * i]) * g_unit
            h = to_float(histogram[U(2) * i + U(1)]) * h_unit
            out[i] += along * weight_of(g, h, -np.inf, np.inf, params)


@inline
def _best_candidate(
    left_sums: Array, count: int, node: SplitContext, sign: int, to_beat: float, bounds: Array
) -> tuple[int, float]:
    """Return the first candidate with the highest score above `to_beat`, or NONE, and the score.

    Constraints can only lower a score. A vectorised pass therefore bounds every candidate by its
    score without them, and the full rule is applied only to the few that could still win.
    """
    top, params, width = 0, node.params, len(node.scales)
    for k in range(width):
        g_scale, h_scale = node.scales[k, 0], node.scales[k, 1]
        g_all, h_all = to_float(node.sums[k, 0]), to_float(node.sums[k, 1])
        alpha, ridge = params.reg_alpha * g_scale, params.reg_lambda * h_scale
        minimum = params.min_child_weight * h_scale
        minimum = -np.inf if width > 1 else minimum if minimum > 1 else 1.0
        unit = h_scale / (g_scale * g_scale) * _SLACK
        left_g, left_h = left_sums[k, 0], left_sums[k, 1]
        if width == 1 and alpha == 0:
            # Most features have no candidate that could win, and showing that needs no division.
            needed, hopeful = to_beat / unit, 0
            for i in range(U(count)):
                gl, hl = to_float(left_g[i]), to_float(left_h[i])
                gr, hr = g_all - gl, h_all - hl
                dl, dr = hl + ridge, hr + ridge
                beats = gl * gl * dr + gr * gr * dl >= dl * dr * needed
                hopeful += beats & ((hl if hl < hr else hr) >= minimum)
            if not hopeful:
                return NONE, to_beat
        for i in range(U(count)):
            gl, hl = to_float(left_g[i]), to_float(left_h[i])
            hr = h_all - hl
            tl, tr = _at_least(abs(gl) - alpha, 0.0), _at_least(abs(g_all - gl) - alpha, 0.0)
            dl, dr = _at_least(hl + ridge, _TINY), _at_least(hr + ridge, _TINY)
            bound = (tl * tl * dr + tr * tr * dl) / (dl * dr) * unit
            bound = choose((hl >= minimum) & (hr >= minimum), bound, 0.0)
            bounds[i] = bound = bound + bounds[i] if k else bound
            top = bits_of(bound) if bits_of(bound) > top else top
    if params.min_data_in_leaf:
        top = 0
        for i in range(U(count)):
            bounds[i] = bound = choose(_has_enough_rows(left_sums, i, node), bounds[i], 0.0)
            top = bits_of(bound) if bits_of(bound) > top else top
    if top <= bits_of(to_beat) and to_beat >= 0:
        return NONE, to_beat

    favourite = 0
    while favourite < count and bits_of(bounds[U(favourite)]) != top:
        favourite += 1
    floor = _score(left_sums, favourite, node, sign) if favourite < count else to_beat
    floor, winner = _at_least(floor, to_beat), NONE
    for i in range(count):
        if bounds[i] >= floor and not _repeats(left_sums, i):
            score = _score(left_sums, i, node, sign)
            if score > to_beat:
                winner, to_beat, floor = i, score, _at_least(floor, score)
    return winner, to_beat


@inline
def _has_enough_rows(left_sums: Array, candidate: int, node: SplitContext) -> bool:
    channel, minimum = len(node.scales), node.params.min_data_in_leaf
    left = left_sums[channel, 1, candidate]
    return (left >= minimum) & (node.sums[channel, 1] - left >= minimum)


@inline
def _repeats(left_sums: Array, i: int) -> bool:
    same = i > 0
    for k in range(len(left_sums) if i else 0):
        for part in range(2):
            same &= left_sums[k, part, i] == left_sums[k, part, i - 1]
    return same


@inline
def _at_least(value: float, minimum: float) -> float:
    return value if value > minimum else minimum


@subroutine
def _score(left_sums: Array, candidate: int, node: SplitContext, sign: int) -> float:
    """Return the sum of both children's scores, or -inf for a split that is not allowed."""
    params, score, left_cover, right_cover = node.params, 0.0, 0.0, 0.0
    if params.min_data_in_leaf and not _has_enough_rows(left_sums, candidate, node):
        return -np.inf
    for k in range(len(node.scales)):
        g, h = left_sums[k, 0, candidate], left_sums[k, 1, candidate]
        gl, gr = g / node.scales[k, 0], (node.sums[k, 0] - g) / node.scales[k, 0]
        hl, hr = h / node.scales[k, 1], (node.sums[k, 1] - h) / node.scales[k, 1]
        left = weight_of(gl, hl, node.bounds[k, 0], node.bounds[k, 1], params)
        right = weight_of(gr, hr, node.bounds[k, 0], node.bounds[k, 1], params)
        if sign * (right - left) < 0:
            return -np.inf
        score += score_of(gl, hl, left, params) + score_of(gr, hr, right, params)
        left_cover, right_cover = left_cover + hl, right_cover + hr
    cover = (left_cover if left_cover < right_cover else right_cover) / len(node.scales)
    return score if cover > 0 and cover >= params.min_child_weight else -np.inf


@inline
def _set_split(
    split: SplitInfo,
    members: Array,
    feature: FeatureBins,
    params: GrowthSettings,
    order: Array,
    half: int,
    winner: int,
) -> None:
    """Turn a candidate's number into a split."""
    second = winner >= half
    if not feature.categorical:
        split.set_size, split.default_left = 0, second
        above = 2 * half - 1 - winner
        if not second:
            split.bin = order[winner]
        elif params.max_thresholds:
            split.bin = order[above - 1] if above else 0
        else:
            split.bin = order[above] - 1
        return
    one_hot = feature.size - 1 < params.max_cat_to_onehot
    first = winner if one_hot else half if second else 0
    split.set_size, split.default_left = winner + 1 - first, not (one_hot and second)
    for i in range(split.set_size):
        members[i] = order[first + i]
