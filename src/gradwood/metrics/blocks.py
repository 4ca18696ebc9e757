"""Running a metric's kernel over fixed blocks of rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradwood.metrics.labels import Labels
from gradwood.metrics.sums import BLOCK, ratio
from gradwood.runtime.arrays import Array
from gradwood.runtime.jit import inline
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
    add_blocks: Callable[..., None], labels: Labels, threads: int, *arguments: Any
) -> float:
    """Return the weighted mean of a loss over the rows.

    add_blocks(*arguments, weights, losses, sums, start, stop) adds to sums[b] the total of each
    block b of the rows from start to stop. `losses` is its scratch space.
    """
    sums = np.zeros(-(-labels.n_rows // BLOCK))
    weights = labels.row_weights

    def add(start: int, stop: int) -> None:
        add_blocks(*arguments, weights, np.empty(BLOCK), sums, start, stop)

    run_over_range(add, labels.n_rows, threads, _GRAIN)
    return ratio(np.add.reduce(sums), labels.total_weight)
