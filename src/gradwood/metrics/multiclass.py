"""Metrics of one probability for each class."""

from collections.abc import Callable

import numpy as np

from gradwood.metrics.blocks import mean_over_blocks, weighted_total
from gradwood.metrics.labels import Labels, class_numbers
from gradwood.metrics.pointwise import neg_log
from gradwood.metrics.sums import BLOCK
from gradwood.metrics.table import MetricSpec, ScoreFn
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.jit import kernel


@kernel
def _add_log_losses(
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
            losses[i] = neg_log(np.float32(losses[i]))
        sums[begin // BLOCK] += weighted_total(losses, weights, begin, end)


@kernel
def _add_errors(
    probabilities: Array,
    classes: Array,
    weights: Array,
    losses: Array,
    sums: Array,
    start: int,
    stop: int,
) -> None:
    """As `_add_log_losses`. Of equal probabilities the first class wins."""
    for begin in range(start, stop, BLOCK):
        end = min(begin + BLOCK, stop)
        truth = classes[begin:end]
        for i in range(truth.size):
            losses[i] = probabilities[np.uint64(truth[i]), np.uint64(begin + i)]
        for k in range(len(probabilities)):  # a misclassified row's entry becomes infinite
            others = probabilities[k, begin:end]
            for i in range(truth.size):
                true, other = losses[i], np.float64(others[i])
                beaten = (other > true) | ((other == true) & (k < truth[i]))
                losses[i] = (np.inf if beaten else true) if other == other else other
        for i in range(truth.size):
            true = losses[i]
            losses[i] = (1.0 if true == np.inf else 0.0) if true == true else true
        sums[begin // BLOCK] += weighted_total(losses, weights, begin, end)


def _mean(name: str, add_blocks: Callable[..., None]) -> ScoreFn:
    def score(probabilities: Array, labels: Labels, threads: int) -> float:
        if len(probabilities) < 2:
            raise GradwoodError(
                f"{name} needs a prediction for each class, and got one for each row. "
                "For binary classification use logloss or error."
            )
        classes = labels.derive(class_numbers, len(probabilities), name)
        return mean_over_blocks(add_blocks, labels, threads, (probabilities, classes))

    return score


def mlogloss(spec: MetricSpec) -> ScoreFn:
    return _mean(spec.name, _add_log_losses)


def merror(spec: MetricSpec) -> ScoreFn:
    return _mean(spec.name, _add_errors)
