"""Survival: Cox's proportional hazards, and accelerated failure time."""

from functools import partial

import numpy as np
import numpy.typing as npt
from numpy import uint64

from gradwood.boost.objectives.base import Objective, in_block
from gradwood.boost.objectives.links import LOG
from gradwood.boost.param_types import POSITIVE, Parameter, choice
from gradwood.metrics import Labels
from gradwood.metrics.aft_distributions import chosen_distribution, interval_loss
from gradwood.metrics.survival import log_intervals, timeline
from gradwood.runtime.arrays import Array
from gradwood.runtime.kernels.exp_log import exp64
from gradwood.runtime.kernels.jit import kernel
from gradwood.runtime.kernels.templates import formula, specialise
from gradwood.runtime.threads import run_over_range

_MAX_DERIVATIVE = 15.0
_MIN_HESSIAN = 1e-16
_GRAIN = 4096

_NOISE = choice("normal", "logistic", "extreme")
_DISTRIBUTION = Parameter(
    "aft_loss_distribution", "normal", _NOISE, "The noise in log survival time."
)
_SCALE = Parameter("aft_loss_distribution_scale", 1.0, POSITIVE, "The scale of that noise.")


@kernel
def _fill_cox(
    hazards: Array,
    signed: Array,
    weights: Array,
    rows: Array,
    ties: Array,
    events: Array,
    at_risk: Array,
    out: Array,
) -> None:
    """Differentiate the partial likelihood, with Breslow's rule for ties.

    hazards  (n_rows,) float64: margins less the largest, in the timeline's order; overwritten
    at_risk  (n_times,) scratch
    """
    for place in range(hazards.size):
        hazards[place] = exp64(hazards[place])
    total = 0.0
    for time in range(events.size - 1, -1, -1):
        for place in range(ties[time], ties[time + 1]):
            total += hazards[place]
        at_risk[time] = total
    first = second = 0.0
    for time in range(events.size):
        if events[time]:
            share = 1.0 / at_risk[time]
            first += events[time] * share
            second += events[time] * share * share
        for place in range(ties[time], ties[time + 1]):
            row, hazard = rows[place], hazards[place]
            weight = weights[row] if weights.size else 1.0
            hessian = hazard * (first - hazard * second)
            out[2 * row] = (hazard * first - (signed[row] > 0)) * weight
            out[2 * row + 1] = (0.0 if hessian < 0 else hessian) * weight


class Cox(Objective):
    """Predicts a hazard ratio. A label is a time, negated if the row was censored."""

    task = "survival"
    default_metric = "cox-nloglik"
    link = LOG

    def check(self, labels: Labels) -> None:
        labels.derive(timeline, self.name)

    def _couples_all_rows(self, labels: Labels) -> bool:
        return True

    def _fill(self, margin: Array, labels: Labels, out: Array, key: uint64, threads: int) -> None:
        order = labels.derive(timeline, self.name)
        with np.errstate(invalid="ignore"):
            hazards = np.subtract(margin[0].take(order.rows), margin.max(), dtype=np.float64)
        at_risk = np.empty(order.events.size)
        _fill_cox(hazards, labels.columns[0], labels.row_weights, *order, at_risk, out[0])


def _fill_intervals(
    margins: Array, bounds: Array, weights: Array, scale: float, out: Array, start: int, stop: int
) -> None:
    """bounds (2, n_rows): logarithms of the times. `formula` is the distribution."""
    for row in range(start, stop):
        margin, lower, upper = margins[row], bounds[0, row], bounds[1, row]
        at_lower = formula((lower - margin) / scale)
        if lower == upper:
            _, slope, curvature = at_lower[0]
        elif upper == np.inf:
            _, slope, curvature = at_lower[1]
        else:
            _, slope, curvature = interval_loss(at_lower, formula((upper - margin) / scale))
        gradient = min(max(-slope / scale, -_MAX_DERIVATIVE), _MAX_DERIVATIVE)
        hessian = min(max(curvature / (scale * scale), _MIN_HESSIAN), _MAX_DERIVATIVE)
        weight = weights[row] if weights.size else 1.0
        out[2 * row] = gradient * weight if abs(margin) < np.inf else np.nan
        out[2 * row + 1] = hessian * weight


class AcceleratedFailure(Objective):
    """Predicts a time, from intervals that are known to hold it."""

    task = "survival"
    default_metric = "aft-nloglik"
    link = LOG
    parameters = in_block("aft_loss_param", _DISTRIBUTION, _SCALE)

    def _prepare(self) -> None:
        _, self._distribution, self._scale = chosen_distribution(self.values)

    def check(self, labels: Labels) -> None:
        labels.derive(log_intervals)

    def _fill(self, margin: Array, labels: Labels, out: Array, key: uint64, threads: int) -> None:
        fill = specialise(_fill_intervals, self._distribution)
        inputs = (margin[0], labels.derive(log_intervals), labels.row_weights, self._scale, out[0])
        run_over_range(partial(fill, *inputs), labels.n_rows, threads, _GRAIN)

    def _base_score(self, labels: Labels) -> npt.ArrayLike:
        return [0.5]

    def transform_for_metrics(self, margin: Array, threads: int = 1) -> Array:
        return margin
