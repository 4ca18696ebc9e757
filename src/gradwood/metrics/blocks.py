"""Running a metric's kernel over fixed blocks of rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradwood.metrics.labels import Labels
from gradwood.metrics.sums import BLOCK, ratio, sum_of_blocks
from gradwood.runtime.arrays import Array
from gradwood.runtime.kernels.jit import inline
from gradwood.runtime.threads import run_over_range

_GRAIN = 128 * BLOCK


@inline
def weighted_total(losses: Array, weights: Array, begin: int, end: int) -> float:
    """Return the sum of the first end - begin losses times their rows' weights.

    losses  (BLOCK,) float64, overwritten. Folding it in halves fixes the order of the additions
            and, unlike a running total, vectorises.
    """
    factors = weights[begin:end]
    for i in range(factors.size):
        losses[i] = losses[i] * factors[i] if factors[i] != 0 else 0.0
    count = end - begin
    while count > 1:
        upper = losses[(count + 1) // 2 : count]
        for i in range(upper.size):
            losses[i] += upper[i]
        count -= upper.size
    return losses[0]


def mean_over_blocks(
    add_blocks: Callable[..., None],
    labels: Labels,
    threads: int,
    per_row: tuple[Array, Array],
    *settings: Any,
) -> float:
    """Return the weighted mean of a loss of predictions and truths, which have the rows last.

    add_blocks(*per_row, *settings, weights, losses, sums, start, stop) takes the rows from start
    to stop a block at a time, and adds to sums[begin // BLOCK]. `losses` is its scratch space.
    """

    def add(arrays: Sequence[Array], start: int, stop: int) -> list[float]:
        predictions, truth, weights = arrays
        sums = np.zeros(-(-(stop - start) // BLOCK))

        def job(begin: int, end: int) -> None:
            losses = np.empty(BLOCK)
            add_blocks(
                predictions, truth, *settings, weights, losses, sums, start + begin, start + end
            )

        run_over_range(job, stop - start, threads, _GRAIN)
        return sums.tolist()

    total = sum_of_blocks(add, (*per_row, labels.row_weights), labels.workers, labels.first_row)
    return ratio(total, labels.total_weight)
