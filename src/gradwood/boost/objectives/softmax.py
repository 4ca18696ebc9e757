"""Classification among several classes, with one margin for each."""

from typing import Any

import numpy as np
import numpy.typing as npt
from numpy import uint64

from gradwood.boost.objectives.base import Objective, in_block
from gradwood.boost.objectives.formulas import softmax
from gradwood.boost.objectives.links import GRAIN, logarithms
from gradwood.boost.param_types import Parameter, integer
from gradwood.metrics import Labels
from gradwood.metrics.labels import class_numbers
from gradwood.metrics.sums import sums_by
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.exp_log import ONE, ZERO, exp32
from gradwood.runtime.kernels.jit import inline, kernel
from gradwood.runtime.threads import run_over_range

# Rows taken together: every loop runs along them, so it vectorises for any number of classes.
_STRIP = 256

NUM_CLASS = Parameter("num_class", 0, integer(0, 2**20), "The number of classes, for `multi:*`.")


@inline
def _exponentiate(margin: Array, begin: int, end: int, scratch: Array) -> None:
    """Fill `scratch`, (n_classes + 2, _STRIP), for the rows from begin to end.

    scratch[k] becomes exp(margin[k] - the row's largest margin), and scratch[-1] their sum.
    """
    largest, total = scratch[len(margin)], scratch[len(margin) + 1]
    for i in range(end - begin):
        largest[i] = -np.inf
        total[i] = ZERO
    for k in range(len(margin)):
        margins = margin[k, begin:end]
        for i in range(margins.size):
            largest[i] = margins[i] if margins[i] > largest[i] else largest[i]
    for k in range(len(margin)):
        margins, powers = margin[k, begin:end], scratch[k]
        for i in range(margins.size):
            power = exp32(margins[i] - largest[i])
            powers[i] = power
            total[i] += power


@kernel
def _fill_rows(
    margin: Array, classes: Array, weights: Array, scratch: Array, out: Array, start: int, stop: int
) -> None:
    """margin (n_classes, n_rows); weights (n_rows,) or empty; out (n_classes, 2 * n_rows)."""
    total = scratch[len(margin) + 1]
    for begin in range(start, stop, _STRIP):
        end = min(begin + _STRIP, stop)
        _exponentiate(margin, begin, end, scratch)
        labels, row_weights = classes[begin:end], weights[begin:end]
        for k in range(len(margin)):
            powers, pairs = scratch[k], out[k, 2 * begin : 2 * end]
            for i in range(labels.size):
                gradient, hessian = softmax(powers[i] / total[i], labels[i] == np.int32(k))
                weight = row_weights[i] if row_weights.size else ONE
                pairs[np.uint64(2 * i)] = gradient * weight
                pairs[np.uint64(2 * i + 1)] = hessian * weight


@kernel
def _fill_probabilities(margin: Array, scratch: Array, out: Array, start: int, stop: int) -> None:
    """margin and out (n_classes, n_rows)."""
    total = scratch[len(margin) + 1]
    for begin in range(start, stop, _STRIP):
        end = min(begin + _STRIP, stop)
        _exponentiate(margin, begin, end, scratch)
        for k in range(len(margin)):
            powers, probabilities = scratch[k], out[k, begin:end]
            for i in range(probabilities.size):
                probabilities[i] = powers[i] / total[i]


def _over_strips(
    fill: Any, margin: Array, inputs: tuple[Array, ...], out: Array, threads: int
) -> None:
    n_classes, n_rows = margin.shape

    def job(start: int, stop: int) -> None:
        scratch = np.empty((n_classes + 2, min(_STRIP, n_rows)), np.float32)
        fill(margin, *inputs, scratch, out, start, stop)

    run_over_range(job, n_rows, threads, GRAIN // n_classes + 1)


class Softprob(Objective):
    """Predicts each class's probability."""

    task = "multiclass"
    default_metric = "mlogloss"
    link_name = "softmax"
    parameters = in_block("softmax_multiclass_param", NUM_CLASS)

    def _prepare(self) -> None:
        self._n_classes: int = self.values["num_class"]
        if self._n_classes < 1:
            raise GradwoodError(f"{self.name} needs num_class. Set it to the number of classes.")

    def n_outputs(self, n_targets: int) -> int:
        return self._n_classes

    def _classes(self, labels: Labels) -> Array:
        return labels.derive(class_numbers, self._n_classes, self.name)

    def check(self, labels: Labels) -> None:
        self._classes(labels)

    def _fill(self, margin: Array, labels: Labels, out: Array, key: uint64, threads: int) -> None:
        _over_strips(_fill_rows, margin, (self._classes(labels), labels.row_weights), out, threads)

    def _base_score(self, labels: Labels) -> npt.ArrayLike:
        """Unlike other base scores this one is a margin, as the model file has it."""
        weights = labels.row_weights if labels.weighted else None
        totals = sums_by(self._classes(labels), weights, self._n_classes, labels.workers)
        margins = logarithms(totals / labels.total_weight + 1e-6)
        return margins - margins.mean(dtype=np.float64)

    def transform_for_metrics(self, margin: Array, threads: int = 1) -> Array:
        out = np.empty(margin.shape[::-1], np.float32)
        _over_strips(_fill_probabilities, read_only(margin.T, np.float32), (), out, threads)
        return out.T

    def transform(self, margin: Array, threads: int = 1) -> Array:
        return np.ascontiguousarray(self.transform_for_metrics(margin, threads))


class Softmax(Softprob):
    """Predicts the likeliest class, as one column."""

    def transform(self, margin: Array, threads: int = 1) -> Array:
        best = margin.argmax(axis=1, keepdims=True)  # a NaN, where there is one
        unknown = np.isnan(np.take_along_axis(margin, best, axis=1))
        return np.where(unknown, np.float32(np.nan), best.astype(np.float32))
