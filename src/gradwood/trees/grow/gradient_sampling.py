"""Minimal-variance sampling: a row's chance grows with the size of its gradient, up to 1.

Sizes are rounded up to a float32's first 16 bits. All that the chances depend on is then a count
of rows at each size, which adds up over workers, and nothing needs sorting.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array, S, U
from gradwood.runtime.counter_rng import skipping
from gradwood.runtime.kernels.intrinsics import (
    choose,
    flat,
    low_float,
    random_bits,
    stack_array,
)
from gradwood.runtime.kernels.jit import inline, kernel
from gradwood.runtime.threads import run_over_range
from gradwood.runtime.workers import Workers
from gradwood.trees.grow.gradient_scales import finite_scales

_BUCKETS = 2**15
_LARGEST = 2.0**127
_LARGEST_BUCKET = int(np.float32(_LARGEST).view(np.uint32)) >> 16
_STRIP = 1024
_GRAIN = 32 * _STRIP


@contextmanager
def sampled_by_gradient(
    gradients: Array, kept: Array, share: float, key: np.uint64, workers: Workers, threads: int = 1
) -> Iterator[None]:
    """Draw rows, and divide their gradients (width, n, 2) by their chances until the block ends.

    `kept` (n,) uint32 gets each drawn row's bucket, and 0 for the others. Any gradient that is not
    finite raises GradientError.
    """
    width, n_rows, _ = gradients.shape

    def count(start: int, stop: int) -> Array:
        counts = np.zeros(_BUCKETS, np.int64)
        _count_sizes(gradients, kept, counts, start, stop)
        return counts

    counts = np.sum(run_over_range(count, n_rows, threads, _GRAIN), axis=0)
    workers.add_up(counts)
    if counts[_LARGEST_BUCKET]:  # which has any that are not finite
        finite_scales(gradients, workers, threads)
    certain, key = _certain_size(counts, share), skipping(key, workers.place(n_rows)[0])

    def draw(start: int, stop: int) -> tuple[Array, Array]:
        size = _draw(kept, certain, key, start, stop)
        rows = scratch.zeros(size + 1, np.uint32, rewritten=True)
        originals = scratch.zeros((width, 2 * size), np.float32, rewritten=True)
        _weigh(gradients, kept, certain, rows, originals, start, stop)
        return rows, originals

    drawn = run_over_range(draw, n_rows, threads, _GRAIN)
    try:
        yield
    finally:
        for rows, originals in drawn:
            _put_back(gradients, rows, originals)


def _certain_size(counts: Array, share: float) -> float:
    """Return the size from which a row is always kept, or 0 if every row is."""
    buckets = np.flatnonzero(counts)
    sizes = (buckets.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    rows = counts[buckets]
    # If all rows above a size are certain, the others share what is left of the sample.
    left_over = np.cumsum(rows) - (1 - share) * rows.sum()
    with np.errstate(divide="ignore", invalid="ignore"):
        limits = np.cumsum(sizes * rows) / left_over
    fitting = np.flatnonzero((left_over > 0) & (limits >= sizes))
    return float(limits[fitting[-1]]) if len(fitting) else 0.0


@kernel
def _count_sizes(gradients: Array, buckets: Array, counts: Array, start: int, stop: int) -> None:
    sizes = stack_array(_STRIP, np.float64)
    for first in range(start, stop, _STRIP):
        n_rows, of_strip = U(min(_STRIP, stop - first)), buckets[first:]
        sizes[:] = 0
        for k in range(len(gradients)):
            pairs = flat(gradients[k])[2 * first :]
            for i in range(n_rows):
                g, h = np.float64(pairs[U(2) * i]), np.float64(pairs[U(2) * i + U(1)])
                sizes[i] += math.sqrt(g * g + 0.1 * h * h)
        for i in range(n_rows):
            size = np.float32(sizes[i] if sizes[i] < _LARGEST else _LARGEST)
            of_strip[i] = (size.view(np.uint32) + 0xFFFF) >> 16
        for i in range(n_rows):
            counts[of_strip[i]] += 1


@inline
def _chance(bucket: int, certain: float) -> float:
    size = np.float64(low_float(U(bucket) << U(16)))
    return choose(size < certain, size / certain, 1.0)


@kernel
def _draw(buckets: Array, certain: float, key: np.uint64, start: int, stop: int) -> int:
    """Clear the buckets of the rows that are left out, and count the others."""
    size = 0
    for row in range(U(start), U(stop)):
        uniform = S(random_bits(key, row) >> U(11)) * 2.0**-53
        buckets[row] *= uniform < _chance(buckets[row], certain)
        size += buckets[row] != 0
    return size


@kernel
def _weigh(
    gradients: Array,
    buckets: Array,
    certain: float,
    rows: Array,
    originals: Array,
    start: int,
    stop: int,
) -> None:
    """`rows` has a place to spare, so that listing the drawn ones needs no branch."""
    size = U(0)
    for row in range(U(start), U(stop)):
        rows[size] = row
        size += U(buckets[row] != 0)
    for k in range(len(gradients)):
        parts, saved = flat(gradients[k]), originals[k]
        for i in range(size):
            at, factor = U(2) * rows[i], 1 / _chance(buckets[rows[i]], certain)
            saved[U(2) * i], saved[U(2) * i + U(1)] = parts[at], parts[at + U(1)]
            parts[at], parts[at + U(1)] = parts[at] * factor, parts[at + U(1)] * factor


@kernel
def _put_back(gradients: Array, rows: Array, originals: Array) -> None:
    for k in range(len(gradients)):
        parts, saved = flat(gradients[k]), originals[k]
        for i in range(U(len(rows) - 1)):
            at = U(2) * rows[i]
            parts[at], parts[at + U(1)] = saved[U(2) * i], saved[U(2) * i + U(1)]
