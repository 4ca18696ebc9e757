"""Minimal-variance sampling: a row's chance grows with the size of its gradient, up to 1.

Sizes are rounded up to a float32's first 16 bits. All that the chances depend on is then a count
of rows at each size, which adds up over workers, and nothing needs sorting.
"""

import numpy as np

from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import uniforms
from gradwood.runtime.workers import Workers

_BUCKETS = 2**15
_LARGEST = 2.0**127
_BLOCK = 2**16


def sample_by_gradient(gradients: Array, share: float, key: np.uint64, workers: Workers) -> Array:
    """Multiply each row of finite gradients (width, n, 2) by 0, or 1 over its chance to be kept.

    Return which rows are kept.
    """
    n_rows = gradients.shape[1]
    blocks = [slice(start, min(start + _BLOCK, n_rows)) for start in range(0, n_rows, _BLOCK)]
    buckets, counts = scratch.zeros(n_rows, np.uint16, rewritten=True), np.zeros(_BUCKETS, np.int64)
    for rows in blocks:
        buckets[rows] = _buckets(gradients[:, rows])
        counts += np.bincount(buckets[rows], minlength=_BUCKETS)
    workers.add_up(counts)
    by_bucket, (first, _) = _chances(counts, share), workers.place(n_rows)
    sample = scratch.zeros(n_rows, np.bool_, rewritten=True)
    for rows in blocks:
        chances = by_bucket[buckets[rows]]
        kept = uniforms(key, np.arange(first + rows.start, first + rows.stop)) < chances
        sample[rows] = kept
        gradients[:, rows] *= np.divide(1, chances, out=np.zeros(len(kept)), where=kept)[:, None]
    return sample


def _buckets(gradients: Array) -> Array:
    sizes = np.zeros(gradients.shape[1])
    for pairs in gradients:
        g, h = pairs.T.astype(np.float64, order="C")
        sizes += np.sqrt(g * g + 0.1 * h * h)
    return (np.minimum(sizes, _LARGEST).astype(np.float32).view(np.uint32) + 0xFFFF) >> 16


def _chances(counts: Array, share: float) -> Array:
    buckets = np.flatnonzero(counts)
    sizes = (buckets.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    rows = counts[buckets]
    # If all rows above a size are certain, the others share what is left of the sample.
    left_over = np.cumsum(rows) - (1 - share) * rows.sum()
    with np.errstate(divide="ignore", invalid="ignore"):
        limits = np.cumsum(sizes * rows) / left_over
    fitting = np.flatnonzero((left_over > 0) & (limits >= sizes))
    limit = limits[fitting[-1]] if len(fitting) else 0
    chances = np.zeros(_BUCKETS)
    chances[buckets] = np.minimum(sizes / limit, 1) if limit else 1
    return chances
