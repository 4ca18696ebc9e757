"""Which of a table's times can be believed, and how they divide into stretches."""

import numpy as np

from gradwood.runtime.arrays import Array


def is_plausible(times: Array) -> Array:
    """One mistyped year would outweigh all the other rows, in a trend or a horizon."""
    if not (is_finite := np.isfinite(times)).any():
        return is_finite
    early, late = np.quantile(times[is_finite], [0.05, 0.95])
    return (2 * early - late <= times) & (times <= 2 * late - early)


def stretches(times: Array, count: int) -> Array:
    """Return each time's stretch. They have equally many distinct times, so some may be empty."""
    distinct, ranks = np.unique(times, return_inverse=True)
    return ranks * count // len(distinct)
