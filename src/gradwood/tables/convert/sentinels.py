"""Numbers such as -999, which instruments and surveys write where they have no value."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.tables.store.ranges import MapPieces, NumberSummary, in_float32_range
from gradwood.tables.values.wording import counted, listed

_NINES = [float("9" * digits) for digits in range(3, 11)] + [999.9, 999.99, 9999.9, 9999.99]
# 99 alone is too often a price, a percentile or a code for "other".
_CANDIDATES = sorted(
    [*_NINES, *(-code for code in _NINES), -99.0, -99.9, -99.99, -32767.0, -32768.0], key=abs
)
_MIN_REPEATS = 3
_FEW_LEVELS = 10


def find(summary: NumberSummary, map_pieces: MapPieces) -> tuple[float, ...]:
    """Return the values that stand for missing: well known ones, far from all the others."""
    if {round(summary.low, 2), round(summary.high, 2)}.isdisjoint(_CANDIDATES):
        return ()
    candidates = [code for code in _CANDIDATES if summary.low - 0.01 <= code <= summary.high + 0.01]

    def of_piece(values: Array) -> tuple[NumberSummary, list[int], Array]:
        chosen = are_among(values, candidates)
        counts = [int(are_among(values[chosen], [code]).sum()) for code in candidates]
        others = in_float32_range(values[~chosen])
        return NumberSummary.of(others), counts, np.unique(others)[: _FEW_LEVELS + 1]

    summaries, counts, lowest = zip(*map_pieces(of_piece), strict=True)
    others = reduce(NumberSummary.merge, summaries)
    low, high, sentinels = others.low, others.high, []
    if not low < high:
        return ()
    levels = np.unique(np.concatenate(lowest))[: _FEW_LEVELS + 1]
    are_prices = np.mean([f"{level:.6g}".endswith("9") for level in levels]) > 0.5
    for value, rows in zip(candidates, np.sum(counts, axis=0), strict=True):
        # A few levels, such as prices, limits or classes, may well climb in great steps.
        is_level = value > 0 and (are_prices or (len(levels) <= _FEW_LEVELS and value < 50 * high))
        if rows and _is_far(value, rows, low, high) and not is_level:
            sentinels.append(value)
        elif rows:
            low, high = min(low, value), max(high, value)
    return tuple(sorted(sentinels))


def _is_far(value: float, rows: int, low: float, high: float) -> bool:
    if value > 0:
        return value - high > 3 * max(high - low, high)
    if rows >= _MIN_REPEATS and value <= -999 and low >= 0:  # the only one below zero
        return True
    return low - value > (1 if rows >= _MIN_REPEATS else 3) * max(high - low, -low)


def note(sentinels: tuple[float, ...], rows: int) -> str:
    """Return what follows a column's name in the note on them."""
    return (
        f"has {listed(sentinels, show='{:.15g}'.format)} in {counted(rows, 'row')}, far from its "
        "other values; that is taken as a code for missing."
    )


def are_among(values: Array, sentinels: Sequence[float]) -> Array:
    """Tell which values are sentinels, if only as nearly as float32 holds their fractions."""
    mask = np.isin(values, [code for code in sentinels if not code % 1])
    if fractions := [code for code in sentinels if code % 1]:
        with np.errstate(over="ignore"):
            mask |= np.isin(values.astype(np.float32), np.array(fractions, np.float32))
    return mask


def without(values: Array, sentinels: tuple[float, ...]) -> Array:
    return np.where(are_among(values, sentinels), np.nan, values) if sentinels else values
