"""Minimal-variance sampling: a row's chance grows with the size of its gradient, up to 1.

Sizes are rounded up to a float32's first 16 bits. All that the chances depend on is then a count
of rows at each size, which adds up over workers, and nothing needs sorting.
"""

import math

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
from gradwood.runtime.kernels.jit import kernel
from gradwood.runtime.threads import run_over_range
from gradwood.runtime.workers import Workers

_BUCKETS = 2**15
_LARGEST = 2.0**127
_STRIP = 1024
_GRAIN = 32 * _STRIP


def sample_by_gradient(
    gradients: Array, out: Array, share: float, key: np.uint64, workers: Workers, threads: int = 1
) -> None:
    """Write each row of finite gradients (width, n, 2) over its chance to be kept, or else 0."""
    n_rows = gradients.shape[1]
    buckets = scratch.zeros(n_rows, np.uint16)

    def count(start: int, stop: int) -> Array:
        counts = np.zeros(_BUCKETS, np.int64)
        _count_sizes(gradients, buckets, counts, start, stop)
        return counts

    counts = np.sum(run_over_range(count, n_rows, threads, _GRAIN), axis=0)
    workers.add_up(counts)
    certain, key = _certain_size(counts, share), skipping(key, workers.place(n_rows)[0])

    def draw(start: int, stop: int) -> None:
        _draw(gradients, buckets, certain, key, out, start, stop)

    run_over_range(draw, n_rows, threads, _GRAIN)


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


@kernel
def _draw(
    gradients: Array,
    buckets: Array,
    certain: float,
    key: np.uint64,
    out: Array,
    start: int,
    stop: int,
) -> None:
    factors = stack_array(_STRIP, np.float64)
    for first in range(start, stop, _STRIP):
        n_rows, of_strip = U(min(_STRIP, stop - first)), buckets[first:]
        for i in range(n_rows):
            size = np.float64(low_float(U(of_strip[i]) << U(16)))
            chance = choose(size < certain, size / certain, 1.0)
            uniform = S(random_bits(key, U(first) + i) >> U(11)) * 2.0**-53
            factors[i] = choose(uniform < chance, 1 / chance, 0.0)
        for k in range(len(gradients)):
            pairs, target = flat(gradients[k])[2 * first :], flat(out[k])[2 * first :]
            for i in range(n_rows):
                target[U(2) * i] = pairs[U(2) * i] * factors[i]
                target[U(2) * i + U(1)] = pairs[U(2) * i + U(1)] * factors[i]
