"""Sums over rows, taken in fixed blocks so that it never matters who added which rows."""

import numpy as np

from gradwood.runtime.arrays import Array

BLOCK = 1024


def block_sum(values: Array) -> float:
    """Return the float64 sum of a vector."""
    whole = len(values) // BLOCK * BLOCK
    sums = values[:whole].reshape(-1, BLOCK).sum(axis=1, dtype=np.float64)
    return float(np.append(sums, values[whole:].sum(dtype=np.float64)).sum())


def ratio(top: float, bottom: float) -> float:
    """Return top / bottom, or NaN for the mean of nothing."""
    return float(top) / float(bottom) if bottom else float("nan")
