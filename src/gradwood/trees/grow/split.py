"""Find each node's best split in its histogram.

Numeric and categorical features differ only in the candidates that they offer: the sums on the
left side of each. Ties go to the lower feature and then to the earlier candidate, as in XGBoost.
"""

from typing import Any, NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array, S, U
from gradwood.runtime.counter_rng import mix
from gradwood.runtime.kernels.jit import inline, subroutine
from gradwood.trees.grow.gain import best_weight, score_at
from gradwood.trees.grow.state import NONE, Batch, Nodes, Scratch
from gradwood.trees.grow.top_k import list_in_order, select_lowest, sort_key
from gradwood.trees.intrinsics import bits_of, flat, to_float

weight_of, score_of, _mix = inline(best_weight), inline(score_at), inline(mix)

_SLACK = 1 + 1e-9  # covers the rounding between a candidate's bound and its score
_TINY = 1e-100
_THRESHOLD_DRAWS = -(2**42)  # clear of the draws for rows and features


class _Node(NamedTuple):
    """What scoring a split needs: each is (width, 2)."""

    sums: Array
    bounds: Array
    scales: Array


@subroutine
def search_splits(
    state: Any,
    rules: Any,
    features: Array,
    monotone: Array,
    scales: Array,
    nodes: Nodes,
    batch: Batch,
    scratch: Scratch,
    task: int,
) -> None:
    """Complete and search this task's equal share of the jobs' bins."""
    n_bins = features[-1].start + features[-1].size if len(features) else 1
    total = state.n_jobs * n_bins
    low, high = total * task // state.tasks, total * (task + 1) // state.tasks
    sides, order = scratch.sides[task], scratch.order[task]
    keys, scores = scratch.keys[task], scratch.scores[task]
    found, first_found = batch.candidates, task * len(batch.nodes)
    for place in range(state.n_batch):
        found.records[first_found + place].feature = NONE
        found.records[first_found + place].score = nodes.splits.records[batch.nodes[place]].score

    for index in range(low // n_bins, (high + n_bins - 1) // n_bins):
        job = batch.jobs[index]
        for j in range(len(features)):
            feature = features[j]
            if not (low <= index * n_bins + feature.start < high and batch.allowed[-1, j]):
                continue
            _complete(batch, nodes.notes, index, feature.start, feature.start + feature.size)
            for place in (job.built_place, job.derived_place):
                if place == NONE or not batch.allowed[place, j]:
                    continue
                number, at = batch.nodes[place], first_found + place
                search_feature(
                    batch.histograms[nodes.notes[number].slot],
                    features,
                    j,
                    monotone,
                    _Node(nodes.sums[number], nodes.bounds[number], scales),
                    number,
                    state.key,
                    rules,
                    sides,
                    order,
                    keys,
                    scores,
                    found.records[at],
                    found.left_sums[at],
                    found.sets[at],
                )


@inline
def search_feature(
    histograms: Array,
    features: Array,
    j: int,
    monotone: Array,
    node: _Node,
    number: int,
    key: int,
    rules: Any,
    sides: Array,
    order: Array,
    keys: Array,
    scores: Array,
    best: Any,
    left_sums: Array,
    members: Array,
) -> None:
    """If feature j has a split that beats `best`, put it there, with its sums and its set."""
    feature = features[j]
    if feature.categorical:
        half = _offer_sets(histograms, feature, node, rules, sides, order, keys, scores)
        count, sign = 2 * half, 0
    else:
        if rules.max_thresholds:
            draw = _mix(_mix(U(key), U(_THRESHOLD_DRAWS + number)), U(j))
            half = _offer_drawn(histograms, feature, rules, draw, sides, order)
        else:
            half = _offer_thresholds(histograms, feature, sides, order)
        count, sign = _offer_missing_left(node, half, sides), monotone[j]
    winner, score = _pick(sides, count, node, sign, rules, best.score, scores)
    if winner != NONE:
        best.feature, best.score = j, score
        for k in range(len(sides)):
            left_sums[k, 0], left_sums[k, 1] = sides[k, 0, winner], sides[k, 1, winner]
        _describe(best, members, feature, rules, order, half, winner)


@inline
def _complete(batch: Batch, notes: Array, index: int, first: int, last: int) -> None:
    """Add the spare slots to a job's histogram, and subtract it to get its sibling's."""
    job, histograms = batch.jobs[index], batch.histograms
    for k in range(histograms.shape[1]):
        built = flat(histograms[notes[job.built].slot, k])
        for task in range(len(batch.spare_jobs)):
            if batch.spare_jobs[task] == index:
                spare = flat(histograms[len(batch.free_slots) + task, k])
                for b in range(U(2 * first), U(2 * last)):
                    built[b] += spare[b]
        if job.derived != NONE:
            derived = flat(histograms[notes[job.derived].slot, k])
            for b in range(U(2 * first), U(2 * last)):
                derived[b] -= built[b]


@inline
def _offer_thresholds(histograms: Array, feature: Any, sides: Array, order: Array) -> int:
    """Offer a cut after each occupied bin, with missing values on the right.

    Return the number of those bins, which are listed in `order`.
    """
    occupied = U(0)
    for k in range(len(sides)):
        histogram, left_g, left_h = (
            flat(histograms[k])[2 * feature.start :],
            sides[k, 0],
            sides[k, 1],
        )
        occupied, g, h = U(0), 0, 0
        for b in range(U(1), U(feature.size)):
            bin_g, bin_h = histogram[U(2) * b], histogram[U(2) * b + U(1)]
            g, h = g + bin_g, h + bin_h
            left_g[occupied], left_h[occupied], order[occupied] = g, h, b
            # A bin that is empty for one output may not be so for all.
            occupied += U(len(sides) > 1 or (bin_g | bin_h) != 0)
    return S(occupied)


@inline
def _offer_drawn(
    histograms: Array, feature: Any, rules: Any, draw: Any, sides: Array, order: Array
) -> int:
    """As `_offer_thresholds`, but offer only a few cuts, spaced evenly over the node's occupied
    range from a random start, and the one after its last bin."""
    low, high = feature.size, 0
    for k in range(len(sides)):
        histogram, first, last = flat(histograms[k])[2 * feature.start :], 1, feature.size - 1
        while first < low and (histogram[U(2 * first)] | histogram[U(2 * first + 1)]) == 0:
            first += 1
        while last > high and (histogram[U(2 * last)] | histogram[U(2 * last + 1)]) == 0:
            last -= 1
        low, high = first, last
    if high < low:
        return 0
    gaps = high - low
    count = gaps if gaps < rules.max_thresholds else rules.max_thresholds
    step, start = gaps / _at_least(count, 1.0), S(draw >> U(44)) * 2.0**-20
    for i in range(count):
        order[i] = low + S((i + start) * step)
    order[count] = high
    for k in range(len(sides)):
        histogram, g, h, begin = flat(histograms[k])[2 * feature.start :], 0, 0, low
        for i in range(count + 1):
            for b in range(U(begin), U(order[i] + 1)):
                g, h = g + histogram[U(2) * b], h + histogram[U(2) * b + U(1)]
            sides[k, 0, i], sides[k, 1, i], begin = g, h, order[i] + 1
    return count + 1


@inline
def _offer_missing_left(node: _Node, half: int, sides: Array) -> int:
    """If any values are missing, offer the cuts again with them on the left, from the top down.

    Return the number of candidates in all.
    """
    any_missing = False
    for k in range(len(sides) if half else 0):
        for part in range(2):
            any_missing |= sides[k, part, half - 1] != node.sums[k, part]
    if not any_missing:
        return half
    for k in range(len(sides)):
        for part in range(2):
            left = sides[k, part]
            missing = node.sums[k, part] - left[half - 1]
            for i in range(half - 1):
                left[U(half + i)] = left[U(half - 2 - i)] + missing
            left[2 * half - 1] = missing
    return 2 * half


@subroutine
def _offer_sets(
    histograms: Array,
    feature: Any,
    node: _Node,
    rules: Any,
    sides: Array,
    order: Array,
    keys: Array,
    weights: Array,
) -> int:
    """Offer sets of categories to send right, in two halves. Return the size of a half.

    Few categories go one at a time, without and then with the missing values. Of many, the sets
    grow from the lowest weight up, then from the highest down, and missing values stay left.
    """
    n, start = feature.size - 1, feature.start
    one_hot = n < rules.max_cat_to_onehot
    half = n if one_hot else (n if n < rules.max_cat_threshold else rules.max_cat_threshold) - 1
    if half <= 0:
        return 0
    if one_hot:
        for i in range(n):
            order[i] = order[half + i] = i + 1
    else:
        _weigh_categories(histograms, start, n, node, rules, weights)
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
    for k in range(len(sides)):
        for part in range(2):
            left, total = sides[k, part], node.sums[k, part]
            present = 0
            for i in range(2 * half):
                in_bin = histograms[k, start + order[i], part]
                if one_hot:
                    left[i] = (total if i < half else present) - in_bin
                    present += in_bin if i < half else 0
                else:
                    left[i] = (total if i == 0 or i == half else left[i - 1]) - in_bin
    return half


@inline
def _weigh_categories(
    histograms: Array, start: int, n: int, node: _Node, rules: Any, out: Array
) -> None:
    """Write each category's weight; for vector leaves, along the direction of the node's own."""
    for i in range(n):
        out[i] = 0.0
    for k in range(len(histograms)):
        histogram = flat(histograms[k])[2 * start + 2 :]
        g_unit, h_unit = 1 / node.scales[k, 0], 1 / node.scales[k, 1]
        along = 1.0
        if len(histograms) > 1 and node.sums[k, 0] != 0:
            g, h = node.sums[k, 0] * g_unit, node.sums[k, 1] * h_unit
            along = weight_of(g, h, -np.inf, np.inf, rules)
        for i in range(U(n)):
            g = to_float(histogram[U(2) * i]) * g_unit
            h = to_float(histogram[U(2) * i + U(1)]) * h_unit
            out[i] += along * weight_of(g, h, -np.inf, np.inf, rules)


@inline
def _pick(
    sides: Array, count: int, node: _Node, sign: int, rules: Any, to_beat: float, bounds: Array
) -> tuple[int, float]:
    """Return the first candidate with the highest score above `to_beat`, or NONE, and the score.

    Constraints can only lower a score. A vectorised pass therefore bounds every candidate by its
    score without them, and the full rule is applied only to the few that could still win.
    """
    top = 0
    for k in range(len(sides)):
        g_scale, h_scale = node.scales[k, 0], node.scales[k, 1]
        g_all, h_all = to_float(node.sums[k, 0]), to_float(node.sums[k, 1])
        alpha, ridge = rules.reg_alpha * g_scale, rules.reg_lambda * h_scale
        least = rules.min_child_weight * h_scale
        least = -np.inf if len(sides) > 1 else least if least > 1 else 1.0
        unit = h_scale / (g_scale * g_scale) * _SLACK
        left_g, left_h = sides[k, 0], sides[k, 1]
        for i in range(U(count)):
            gl, hl = to_float(left_g[i]), to_float(left_h[i])
            hr = h_all - hl
            tl, tr = _at_least(abs(gl) - alpha, 0.0), _at_least(abs(g_all - gl) - alpha, 0.0)
            dl, dr = _at_least(hl + ridge, _TINY), _at_least(hr + ridge, _TINY)
            bound = (tl * tl * dr + tr * tr * dl) / (dl * dr) * unit
            bound = bound if (hl >= least) & (hr >= least) else 0.0
            bounds[i] = bound = bound + bounds[i] if k else bound
            top = bits_of(bound) if bits_of(bound) > top else top
    if top <= bits_of(to_beat) and to_beat >= 0:
        return NONE, to_beat

    likeliest = 0
    while likeliest < count and bits_of(bounds[U(likeliest)]) != top:
        likeliest += 1
    floor = _score(sides, likeliest, node, sign, rules) if likeliest < count else to_beat
    floor, winner = _at_least(floor, to_beat), NONE
    for i in range(count):
        if bounds[i] >= floor:
            score = _score(sides, i, node, sign, rules)
            if score > to_beat:
                winner, to_beat, floor = i, score, _at_least(floor, score)
    return winner, to_beat


@inline
def _at_least(value: float, least: float) -> float:
    return value if value > least else least


@subroutine
def _score(sides: Array, candidate: int, node: _Node, sign: int, rules: Any) -> float:
    """Return the sum of both children's scores, or -inf for a split that is not allowed."""
    score = left_cover = right_cover = 0.0
    for k in range(len(sides)):
        g, h = sides[k, 0, candidate], sides[k, 1, candidate]
        gl, gr = g / node.scales[k, 0], (node.sums[k, 0] - g) / node.scales[k, 0]
        hl, hr = h / node.scales[k, 1], (node.sums[k, 1] - h) / node.scales[k, 1]
        left = weight_of(gl, hl, node.bounds[k, 0], node.bounds[k, 1], rules)
        right = weight_of(gr, hr, node.bounds[k, 0], node.bounds[k, 1], rules)
        if sign * (right - left) < 0:
            return -np.inf
        score += score_of(gl, hl, left, rules) + score_of(gr, hr, right, rules)
        left_cover, right_cover = left_cover + hl, right_cover + hr
    cover = (left_cover if left_cover < right_cover else right_cover) / len(sides)
    return score if cover > 0 and cover >= rules.min_child_weight else -np.inf


@inline
def _describe(
    split: Any, members: Array, feature: Any, rules: Any, order: Array, half: int, winner: int
) -> None:
    """Turn a candidate's number into a split."""
    second = winner >= half
    if not feature.categorical:
        split.set_size, split.default_left = 0, second
        above = 2 * half - 1 - winner
        if not second:
            split.bin = order[winner]
        elif rules.max_thresholds:
            split.bin = order[above - 1] if above else 0
        else:
            split.bin = order[above] - 1
        return
    one_hot = feature.size - 1 < rules.max_cat_to_onehot
    first = winner if one_hot else half if second else 0
    split.set_size, split.default_left = winner + 1 - first, not (one_hot and second)
    for i in range(split.set_size):
        members[i] = order[first + i]
