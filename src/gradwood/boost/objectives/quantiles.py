"""Medians, quantiles and expectiles."""

import math

import numpy as np
import numpy.typing as npt
from numpy import uint64

from gradwood.boost.objectives.base import Objective, in_block
from gradwood.boost.objectives.links import LOGIT, Link
from gradwood.boost.objectives.pointwise import FINITE, Pointwise
from gradwood.boost.param_types import PROBABILITY, Parameter, numbers
from gradwood.metrics import Labels
from gradwood.metrics.labels import one_target
from gradwood.metrics.pointwise import typical_errors
from gradwood.metrics.settings import levels
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.exp_log import softplus64
from gradwood.runtime.kernels.jit import inline
from gradwood.runtime.workers import Workers

_MIN_GAP = 1e-6
_INFINITY_BITS = 0x7F800000


class AbsoluteError(Pointwise):
    """The absolute error, smoothed over a width that shrinks with the residuals."""

    def _settings(self, margin: Array, labels: Labels, threads: int) -> Array:
        return np.array([(0, size) for size in typical_errors(margin, labels, threads)], np.float32)

    def _base_score(self, labels: Labels) -> npt.ArrayLike:
        means = np.array(super()._base_score(labels), np.float32)
        return means + self._newton_step(labels, means)


class _MultiLevel(Objective):
    """One output for each level of a single target."""

    def _prepare(self) -> None:
        self._alphas = levels(self.values, f"{self.default_metric}_alpha")
        self._ascending = bool((np.diff(self._alphas) >= 0).all())

    def n_outputs(self, n_targets: int) -> int:
        return len(self._alphas)

    def check(self, labels: Labels) -> None:
        if not self._ascending:  # refused only here, since older model files may list them so
            raise GradwoodError(f"{self.default_metric}_alpha must be in ascending order.")
        one_target(labels, self.name)
        labels.derive(FINITE.check, self.name)


class QuantileError(_MultiLevel, Pointwise):
    """The pinball loss, smoothed. Each row's predictions are sorted, so they never cross."""

    def _prepare(self) -> None:
        super()._prepare()
        self._positive_weight = np.float32(1)
        self.quantiles = tuple(float(str(level)) for level in self._alphas)

    def _settings(self, margin: Array, labels: Labels, threads: int) -> Array:
        sizes = typical_errors(margin, labels, threads)
        return np.array(list(zip(self._alphas, sizes, strict=True)), np.float32)

    def _base_score(self, labels: Labels) -> npt.ArrayLike:
        values, alphas = labels.columns[0], self._alphas.astype(np.float64)
        if not labels.weighted:  # as np.quantile's method "weibull"
            places = np.clip(alphas * (labels.all_rows + 1), 1, labels.all_rows)
            ends = np.stack([np.floor(places), np.ceil(places)])
            below, above = _order_statistics(ends, np.sort(values), None, labels.workers)
            return below + (above - below) * (places - ends[0])
        order, shift = np.argsort(values), 52 - math.frexp(labels.total_weight)[1]
        units = np.rint(np.ldexp(labels.row_weights[order], shift)).astype(np.int64)
        cumulative = np.append(0, units.cumsum())
        ranks = np.maximum(alphas * sum(labels.workers.gather(int(cumulative[-1]))), 1)
        return _order_statistics(ranks, values[order], cumulative, labels.workers)

    def transform(self, margin: Array, threads: int = 1) -> Array:
        return np.sort(margin, axis=1) if self._ascending and len(self._alphas) > 1 else margin


def _order_statistics(
    ranks: Array, ascending: Array, cumulative: Array | None, workers: Workers
) -> Array:
    """Return the smallest label at which the count of all workers' rows reaches each rank.

    With `cumulative`, the first i rows here count as cumulative[i]. Halving the range of float32
    takes 32 small sums, where sorting would need every label in one place.
    """

    def value_of(keys: Array) -> Array:
        return np.copysign(np.abs(keys).astype(np.int32).view(np.float32), keys).astype(np.float32)

    low, high = np.full(ranks.shape, -_INFINITY_BITS), np.full(ranks.shape, _INFINITY_BITS)
    for _ in range(32):
        middle = (low + high) >> 1
        rows = ascending.searchsorted(value_of(middle), "right")
        counts = rows if cumulative is None else cumulative[rows]
        workers.add_up(counts)
        low, high = np.where(counts >= ranks, (low, middle), (middle, high))
    return value_of(high).astype(np.float64)


@inline
def _gap(margin: np.float32) -> np.float32:
    return np.float32(_MIN_GAP + softplus64(np.float64(margin)))


def _gap_margins(gaps: Array) -> Array:
    widths = np.maximum(gaps - np.float32(_MIN_GAP), np.float32(_MIN_GAP)).tolist()
    return np.array([width + math.log(-math.expm1(-width)) for width in widths], np.float32)


_GAP = Link(_gap, _gap_margins)


class ExpectileError(_MultiLevel):
    """The first margin is the lowest expectile; each other one sets the gap up to the next."""

    task = "regression"
    default_metric = "expectile"
    link_name = None
    parameters = in_block(
        "expectile_loss_param",
        Parameter("expectile_alpha", None, numbers(PROBABILITY), "The expectiles to predict."),
    )

    def transform(self, margin: Array, threads: int = 1) -> Array:
        if margin.shape[1] == 1:
            return margin
        predictions = _GAP.apply(margin, threads)
        predictions[:, 0] = margin[:, 0]
        for k in range(1, margin.shape[1]):
            predictions[:, k] += predictions[:, k - 1]
        return predictions

    def to_margin(self, base_score: npt.ArrayLike) -> Array:
        scores = super().to_margin(base_score)
        return np.concatenate([scores[:1], _GAP.backward(np.diff(scores))])

    def _side_weights(self, errors: Array, k: int) -> Array:
        return np.where(errors >= 0, 1 - self._alphas[k], self._alphas[k])

    def _fill(self, margin: Array, labels: Labels, out: Array, key: uint64, threads: int) -> None:
        """A margin moves its own prediction and all above it, so their terms add up."""
        weights = labels.row_weights if labels.row_weights.size else np.float32(1)
        gradient, hessian = np.zeros((2, labels.n_rows), np.float32)
        with np.errstate(invalid="ignore", over="ignore"):
            errors = self.transform(margin.T, threads).T - labels.columns
            for k in reversed(range(len(margin))):
                sides = self._side_weights(errors[k], k) * weights
                gradient += sides * errors[k]
                hessian += sides
                slope = LOGIT.apply(margin[k], threads) if k else np.float32(1)
                np.multiply(gradient, slope, out=out[k, 0::2])
                np.multiply(hessian, slope * slope, out=out[k, 1::2])

    def _base_score(self, labels: Labels) -> npt.ArrayLike:
        mean = labels.mean(labels.columns[0])
        errors, scores = np.float32(mean) - labels.columns[0], []
        for k in range(len(self._alphas)):
            sides = self._side_weights(errors, k)
            scores.append(mean - labels.mean(sides * errors) / max(labels.mean(sides), 1e-16))
        return np.maximum.accumulate(scores)
