"""Reduce many outputs' gradients to a few random sums of them, on which one tree is grown."""

import numpy as np

from gradwood.runtime.arrays import Array, U
from gradwood.runtime.counter_rng import key_for, uniforms
from gradwood.runtime.kernels.intrinsics import flat
from gradwood.runtime.kernels.jit import kernel
from gradwood.runtime.threads import run_over_range

_STRIP = 1024
_GRAIN = 400_000  # gradients that are worth a thread


def directions(n_outputs: int, count: int, key: np.uint64) -> Array:
    """Return (count, n_outputs) bell-shaped weights with a variance of 1.

    Plain signs would hide the difference between two classes in half of the rounds.
    """
    draws = uniforms(key_for(int(key), "directions"), np.arange(3 * count * n_outputs))
    first, second, third = draws.reshape(3, count, n_outputs)
    return (2 * (first + second + third) - 3).astype(np.float32)


def project(gradients: Array, weights: Array, out: Array, threads: int) -> None:
    """Write weighted sums of gradients (width, n, 2) to `out`. Hessians take squared weights."""

    def job(start: int, stop: int) -> None:
        _project(gradients, weights, out, start, stop)

    run_over_range(job, gradients.shape[1], threads, _GRAIN // weights.size + 1)


@kernel
def _project(gradients: Array, weights: Array, out: Array, start: int, stop: int) -> None:
    for first in range(start, stop, _STRIP):
        last = min(first + _STRIP, stop)
        for j in range(len(out)):
            sums = flat(out[j])[2 * first : 2 * last]
            sums[:] = 0
            for k in range(len(gradients)):
                pairs, weight = flat(gradients[k])[2 * first :], weights[j, k]
                for i in range(U(last - first)):
                    sums[U(2) * i] += weight * pairs[U(2) * i]
                    sums[U(2) * i + U(1)] += weight * weight * pairs[U(2) * i + U(1)]
