"""Decides whether a target of whole numbers is a quantity, or the codes of classes.

The rows that have a value give it a profile: their distribution over each feature. A quantity's
values are ordinal, so that of any three the outer two lie furthest apart. Codes aren't. Where
the features can't tell, the target's name and its histogram decide.
"""

from collections.abc import Sequence
from heapq import nlargest
from itertools import combinations
from typing import NamedTuple

import numpy as np

from gradwood.auto.data.dataset import Rows
from gradwood.matrix.forms import feature_values, is_sparse
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array
from gradwood.tables import Feature
from gradwood.tables.values.names import words_in

_SAMPLE_ROWS, _SAMPLE_CELLS = 20_000, 2_000_000
_MAX_FEATURES, _TOP_FEATURES = 400, 12
_BINS, _LEVELS = 16, 64
_BLOCKS = 10
_MAX_VALUES, _MIN_ROWS = 30, 5  # of the values whose profiles are compared
FEW_CLASSES = 20  # more values are a quantity unless the features show otherwise
# Between the ordinality of a quantity, which is 1, and of codes, which is 0 or less.
_MIN_ORDINALITY = 0.4

_QUANTITY_WORDS = {
    *("age", "amount", "claims", "cnt", "cost", "count", "counts", "days", "n", "num", "points"),
    *("price", "qty", "quality", "quantity", "rating", "sales", "score", "stars", "total", "units"),
}
_CLASS_WORDS = {
    *("category", "class", "cluster", "code", "digit", "group", "id", "kind", "region", "segment"),
    *("species", "status", "type"),
}


class _Contingency(NamedTuple):
    strength: float  # of the feature's association with the target
    indicators: Array
    bins: Array | None  # each row's, if the feature is numeric


def are_class_codes(name: str, rows: Rows, features: Sequence[Feature]) -> tuple[bool, str]:
    """Return whether the labels are codes of classes, and the reason."""
    width = 1 if is_sparse(rows.x) else len(features)
    rows = rows.sample(int(np.clip(_SAMPLE_CELLS // width, 2000, _SAMPLE_ROWS)))
    values, ranks, counts = np.unique(rows.labels, return_inverse=True, return_counts=True)
    words, many = words_in(name), len(values) > FEW_CLASSES
    if len(rows) < (6 if many else 2) * len(values):
        return False, "few rows share a value"
    if many and (words & _QUANTITY_WORDS or not _could_be_codes(values, counts)):
        return False, "there are so many"
    order, error = _ordinality(rows, features, ranks, counts)
    # A third of all triples line up by chance, and three classes often have equal shares.
    is_even_three = len(values) == 3 and not _is_uneven(counts) and not words & _QUANTITY_WORDS
    if order - error / 2 > _MIN_ORDINALITY and not is_even_three:
        return False, "neighbouring values have similar rows"
    if order + 1.5 * error < _MIN_ORDINALITY:
        return True, "their order carries no information"
    if len(values) > 3 and _has_linear_trend(rows, features, ranks):
        return False, "they rise and fall with a feature"
    if bool(words & _QUANTITY_WORDS) != bool(words & _CLASS_WORDS):
        return bool(words & _CLASS_WORDS), "its name says so"
    if many:
        return False, "there are so many"
    if _is_smooth(values, counts):
        return False, "they are spread as counts and ratings are"
    return True, "they are spread as codes are"


def _could_be_codes(values: Array, counts: Array) -> bool:
    """Many codes are numbered in turn, or all have as many digits."""
    is_dense = _steps(values)[-1] < 3 * len(values)
    same_width = len(f"{values[0]:.0f}") == len(f"{values[-1]:.0f}")
    return (is_dense or same_width) and not _is_smooth(values, counts)


def _steps(values: Array) -> Array:
    steps = np.minimum(values - values[0], 2.0**62).astype(np.int64)
    return steps // np.gcd.reduce(steps)


def _is_uneven(counts: Array) -> bool:
    return bool(counts.max() - counts.min() > 0.4 * counts.mean() + 2 * np.sqrt(counts.mean()))


def _is_smooth(values: Array, counts: Array) -> bool:
    """Return whether the histogram rises to one peak and falls, apart from a heap at either end."""
    if (steps := _steps(values))[-1] > 10 * len(values):
        return False
    heights = np.zeros(steps[-1] + 1)
    heights[steps] = counts
    roots = np.sqrt(heights[1:-1] if len(heights) > 4 else heights)  # whose noise is about 1/2
    peak = roots.argmax()
    sides = roots[: peak + 1], roots[peak:][::-1]
    return _is_uneven(heights) and max((np.maximum.accumulate(s) - s).max() for s in sides) < 2.5


def _has_linear_trend(rows: Rows, features: Sequence[Feature], ranks: Array) -> bool:
    """Return whether a line explains nearly all of how a feature's mean varies with the value."""
    centred, counts = ranks - ranks.mean(), np.bincount(ranks)
    for index in _candidates(rows, len(features)):
        bins = _bin_codes(feature_values(rows.x, index), features[index].categorical)
        if bins.any() and not features[index].categorical:
            scores = (bins - bins.mean()) / bins.std()
            along = (scores * centred).sum() ** 2 / np.square(centred).sum()
            between = (np.bincount(ranks, scores) ** 2 / counts).sum() - (len(counts) - 2)
            if along > max(16, 0.95 * between):  # both are chi-squared
                return True
    return False


def _ordinality(
    rows: Rows, features: Sequence[Feature], ranks: Array, counts: Array
) -> tuple[float, float]:
    """Return how well evenly spaced triples of values line up, from -1 to 1, and its error."""
    commonest = np.argsort(-counts, kind="stable")[:_MAX_VALUES]
    kept = np.sort(commonest[counts[commonest] >= _MIN_ROWS])
    if (size := len(kept)) < 3:
        return 0.0, np.inf
    positions = np.flatnonzero(np.isin(ranks, kept))
    by_block = _indicator_counts(rows.take(positions), features, ranks[positions])
    if by_block is None:
        return 0.0, np.inf
    triples = [(i - s, i, i + s) for i in range(size) for s in range(1, min(i, size - 1 - i) + 1)]
    low, middle, high = np.array(triples).T
    totals = by_block.sum(axis=0)
    distances = _distances(totals)
    sides = distances[low, middle], distances[middle, high]
    far, near = np.where(sides[0] > sides[1], low, high), np.where(sides[0] > sides[1], high, low)

    def excess(distances: Array) -> Array:
        """How much further apart the outer two are than the longer side."""
        return distances[low, high] - distances[far, middle]

    jackknife = np.array([_distances(totals - block) for block in by_block])
    spread = np.sqrt(_BLOCKS - 1)
    shorter = distances[near, middle]
    # Two values that the features can't tell apart say nothing of which comes first.
    informative = shorter > 2 * spread * jackknife[:, near, middle].std(axis=0) + 1e-9
    if informative.mean() < (0.5 if len(counts) > FEW_CLASSES else 1e-9):  # many codes all differ
        return 0.0, np.inf
    deviations = np.std(list(map(excess, jackknife)), axis=0)
    errors = spread * deviations[informative] / shorter[informative]
    orders = np.clip(excess(distances)[informative] / shorter[informative], -1, 1)
    weights = 1 / (errors**2 + 0.1**2)
    # The triples share their values, so they are far from independent.
    error = np.sqrt(max(1, len(weights) / size) / weights.sum())
    return float(np.average(orders, weights=weights)), float(error)


def _indicator_counts(rows: Rows, features: Sequence[Feature], ranks: Array) -> Array | None:
    """Return (blocks, values, 1 + indicators): the count of rows, and of those with each indicator.

    An indicator is a category, or lying below a cut, of a feature associated with the target.
    """
    values, ranks = np.unique(ranks, return_inverse=True)
    size, blocks = len(values), np.empty(len(ranks), np.intp)
    blocks[np.argsort(ranks, kind="stable")] = np.arange(len(ranks)) % _BLOCKS

    def tabulate(feature: Array, categorical: bool) -> _Contingency:
        cells = _bin_codes(feature, categorical)
        width = int(cells.max()) + 1
        table = np.bincount((blocks * size + ranks) * width + cells, None, _BLOCKS * size * width)
        table = table.reshape(_BLOCKS, size, width).astype(np.float64)
        # Cumulative shares grow apart with distance, even where two values share no bin.
        indicators = table if categorical else table.cumsum(axis=2)[:, :, :-1]
        bins = None if categorical else cells
        return _Contingency(_association(table.sum(axis=0)), indicators, bins)

    candidates = _candidates(rows, len(features))
    by_feature = (tabulate(feature_values(rows.x, i), features[i].categorical) for i in candidates)
    related = (table for table in by_feature if table.strength > 3)
    tables = nlargest(_TOP_FEATURES, related, key=lambda table: table.strength)
    # A quantity that is a product of two features would otherwise seem folded in the middle.
    centred = [table.bins - table.bins.mean() for table in tables if table.bins is not None][:4]
    products = [tabulate(a * b, False) for a, b in combinations(centred, 2)]
    tables += [table for table in products if table.strength > tables[0].strength]
    counts = np.bincount(blocks * size + ranks, None, _BLOCKS * size).reshape(_BLOCKS, size, 1)
    return np.dstack([counts, *(table.indicators for table in tables)]) if tables else None


def _candidates(rows: Rows, n_features: int) -> list[int]:
    if isinstance(rows.x, SparseRows):
        entries = np.bincount(rows.x.columns, minlength=n_features)
        return np.argsort(-entries, kind="stable")[: _MAX_FEATURES // 4].tolist()
    return list(range(0, n_features, -(-n_features // _MAX_FEATURES)))


def _bin_codes(values: Array, categorical: bool) -> Array:
    """Number the commonest categories, or bins of about equal counts. NaN sorts last."""
    _, cells, counts = np.unique(values, return_inverse=True, return_counts=True)
    if categorical:
        merged = np.minimum(np.argsort(np.argsort(-counts, kind="stable")), _LEVELS)
    else:
        merged = (np.cumsum(counts) - counts // 2) * _BINS // (len(values) + 1)
    return np.unique(merged, return_inverse=True)[1][cells]


def _association(table: Array) -> float:
    """Return Pearson's chi-squared in standard deviations above what independence gives."""
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
    freedom = (table.shape[0] - 1) * (table.shape[1] - 1)
    excess = (np.square(table - expected) / expected).sum() - freedom
    return float(excess / np.sqrt(2 * freedom)) if freedom else 0.0


def _distances(tally: Array) -> Array:
    """Return squared distances between the values' profiles, less what sampling alone adds."""
    counts, shares = tally[:, :1], tally[:, 1:] / tally[:, :1]
    sampling = (shares * (1 - shares) / (counts - 1)).sum(axis=1)
    return np.square(shares[:, None] - shares).sum(axis=2) - sampling[:, None] - sampling
