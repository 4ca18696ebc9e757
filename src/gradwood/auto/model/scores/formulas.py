"""The scores that the boosting engine has no metric for."""

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.kernels.jit import kernel


def label_score(name: str, truth: Array, chosen: Array, weights: Array, n_classes: int) -> float:
    """Of two classes, score class 1. Of more, take the mean over those that occur. 0 / 0 is 0."""
    if name == "error":
        return float(weights[truth != chosen].sum() / weights.sum())
    actual, flagged = (np.bincount(each, weights, n_classes) for each in (truth, chosen))
    hits = np.bincount(truth, weights * (truth == chosen), n_classes)
    totals = {"precision": flagged, "f1": (actual + flagged) / 2}.get(name, actual)
    scores = hits / np.where(totals > 0, totals, 1)
    if name == "balanced_accuracy":
        return float(scores[actual > 0].mean())
    return float(scores[1] if n_classes == 2 else scores[actual + flagged > 0].mean())


def r_squared(truth: Array, predicted: Array, weights: Array) -> float:
    variation = (weights * np.square(truth - np.average(truth, weights=weights))).sum()
    if not variation:
        return np.nan
    unexplained = float((weights * np.square(truth - predicted)).sum() / variation)
    return 1 - round(unexplained, 9)  # so that the mean scores 0, and not its rounding error


def concordance(durations: Array, risks: Array, weights: Array) -> float:
    """Return Harrell's C. A time is negated if it was censored, and outlasts an equal event."""
    order = np.lexsort((durations > 0, -np.abs(durations)))
    ranks = np.unique(risks, return_inverse=True)[1].astype(np.int64)[order] + 1
    durations, weights = (np.array(each[order], np.float64) for each in (durations, weights))
    return _ordered_share(durations, weights, ranks, np.zeros(len(ranks) + 2))


@kernel
def _ordered_share(durations: Array, weights: Array, ranks: Array, tree: Array) -> float:
    """From the longest time down, a Fenwick tree holds the weight at each rank of risk so far."""
    ordered = pairs = at_risk = 0.0
    added = 0
    for row in range(len(durations)):
        if durations[row] <= 0:
            continue
        while durations[added] != durations[row]:
            node, at_risk = ranks[added], at_risk + weights[added]
            while node < len(tree):
                tree[node] += weights[added]
                node += node & -node
            added += 1
        for node in (ranks[row] - 1, ranks[row]):  # so that a tie counts half
            while node > 0:
                ordered += weights[row] * tree[node] / 2
                node -= node & -node
        pairs += weights[row] * at_risk
    return ordered / pairs
