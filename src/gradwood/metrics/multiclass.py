"""Metrics of one probability for each class."""

from collections.abc import Callable

import numpy as np

from gradwood.metrics.blocks import mean_over_blocks, weighted_total
from gradwood.metrics.labels import Labels, class_numbers
from gradwood.metrics.pointwise import surprise
from gradwood.metrics.sums import BLOCK
from gradwood.metrics.table import Request, Score
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.jit import kernel


@kernel
def _add_surprises(
    probabilities: Array,
    classes: Array,
    weights: Array,
    losses: Array,
    sums: Array,
    start: int,
    stop: int,
) -> None:
    """probabilities (n_classes, n_rows); classes (n_rows,), each below n_classes (not checked)."""
    for begin in range(start, stop, BLOCK):
        end = min(begin + BLOCK, stop)
        for i in range(end - begin):  # apart from the logarithms, so that those vectorise
            losses[i] = probabilities[np.uint64(classes[begin + i]), np.uint64(begin + i)]
        for i in range(end - begin):
            losses[i] = surprise(np.float32(losses[i]))
        sums[begin // BLOCK] += weighted_total(losses, weights, begin, end)


@kernel
def _add_mistakes(
    probabilities: Array,
    classes: Array,
    weights: Array,
    losses: Array,
    sums: Array,
    start: int,
    stop: int,
) -> None:
    """As `_add_surprises`. Of equal probabilities the first class wins."""
    for begin in range(start, stop, BLOCK):
        end = min(begin + BLOCK, stop)
        truth = classes[begin:end]
        for i in range(truth.size):
            losses[i] = probabilities[np.uint64(truth[i]), np.uint64(begin + i)]
        for rival in range(len(probabilities)):  # a beaten row's entry becomes infinite
            rivals = probabilities[rival, begin:end]
            for i in range(truth.size):
                own, other = losses[i], np.float64(rivals[i])
                beaten = (other > own) | ((other == own) & (rival < truth[i]))
                losses[i] = (np.inf if beaten else own) if other == other else other
        for i in range(truth.size):
            own = losses[i]
            losses[i] = (1.0 if own == np.inf else 0.0) if own == own else own
        sums[begin // BLOCK] += weighted_total(losses, weights, begin, end)


def _mean(name: str, add_blocks: Callable[..., None]) -> Score:
    def score(probabilities: Array, labels: Labels, threads: int) -> float:
        if len(probabilities) < 2:
            raise GradwoodError(
                f"{name} needs a prediction for each class, and got one for each row. "
                "For binary classification use logloss or error."
            )
        classes = labels.derive(class_numbers, len(probabilities), name)
        return mean_over_blocks(add_blocks, labels, threads, (probabilities, classes))

    return score


def mlogloss(request: Request) -> Score:
    return _mean(request.name, _add_surprises)


def merror(request: Request) -> Score:
    return _mean(request.name, _add_mistakes)
