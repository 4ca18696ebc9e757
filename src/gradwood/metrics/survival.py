"""Metrics of survival times. The two for intervals score margins: logarithms of times."""

import math
from typing import NamedTuple

import numpy as np

from gradwood.metrics.aft_distributions import chosen_distribution, interval_loss
from gradwood.metrics.blocks import mean_over_blocks, weighted_total
from gradwood.metrics.labels import Labels, one_target
from gradwood.metrics.sums import BLOCK, ratio
from gradwood.metrics.table import MetricSpec, ScoreFn, require_outputs
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.kernels.exp_log import log64
from gradwood.runtime.kernels.jit import kernel
from gradwood.runtime.kernels.templates import formula, specialise

_MAX_LOSS = -math.log(1e-12)


class Timeline(NamedTuple):
    """Rows from the earliest time to the latest.

    rows    (n_rows,) the row at each place
    ties    (n_times + 1,) bounds of the places that share a time
    events  (n_times,) float64, the events at each time
    """

    rows: Array
    ties: Array
    events: Array


def timeline(labels: Labels, needed_by: str) -> Timeline:
    """Order Cox labels: a time, which is negative (or 0) if the row was censored."""
    signed = one_target(labels, needed_by)
    labels.require(np.isfinite(labels.columns), needed_by, "finite")
    rows = np.argsort(np.abs(signed), kind="stable")
    starts = np.flatnonzero(np.diff(np.abs(signed[rows]), prepend=-1))
    events = np.add.reduceat(signed[rows] > 0, starts, dtype=np.float64)
    return Timeline(rows, np.append(starts, rows.size), events)


@kernel
def _partial_likelihood(
    hazards: Array, signed: Array, rows: Array, ties: Array, events: Array
) -> float:
    at_risk = loss = 0.0
    for time in range(events.size - 1, -1, -1):
        for row in rows[ties[time] : ties[time + 1]]:
            at_risk += hazards[row]
            if signed[row] > 0:
                loss -= log64(np.float64(hazards[row]))
        if events[time]:
            loss += events[time] * log64(at_risk)
    return loss if at_risk == at_risk else np.nan


def cox_nloglik(spec: MetricSpec) -> ScoreFn:
    def score(hazards: Array, labels: Labels, threads: int) -> float:
        require_outputs(spec.name, hazards, 1)
        order = labels.derive(timeline, spec.name)
        return ratio(_partial_likelihood(hazards[0], labels.columns[0], *order), order.events.sum())

    return score


@kernel
def _take_logarithms(values: Array) -> None:
    for i in range(values.size):
        values[i] = log64(values[i])


def log_intervals(labels: Labels) -> Array:
    """Return the float64 logarithms of the lower and upper bounds, as (2, n_rows)."""
    bounds = np.array(labels.intervals, np.float64)
    _take_logarithms(bounds.reshape(-1))
    return read_only(bounds, np.float64)


def _add_interval_losses(
    margins: Array,
    bounds: Array,
    scale: float,
    weights: Array,
    losses: Array,
    sums: Array,
    start: int,
    stop: int,
) -> None:
    log_scale = log64(scale)
    for begin in range(start, stop, BLOCK):
        end = min(begin + BLOCK, stop)
        for row in range(begin, end):
            margin, lower, upper = margins[row], bounds[0, row], bounds[1, row]
            at_lower = formula((lower - margin) / scale)
            if lower == upper:
                loss = at_lower[0][0] + log_scale + lower
            else:
                loss = interval_loss(at_lower, formula((upper - margin) / scale))[0]
            loss = loss if loss < _MAX_LOSS else _MAX_LOSS
            losses[row - begin] = loss if abs(margin) < np.inf else np.nan
        sums[begin // BLOCK] += weighted_total(losses, weights, begin, end)


def aft_nloglik(spec: MetricSpec) -> ScoreFn:
    _, distribution, scale = chosen_distribution(spec.parameters)
    add_blocks = specialise(_add_interval_losses, distribution)

    def score(margins: Array, labels: Labels, threads: int) -> float:
        require_outputs(spec.name, margins, 1)
        bounds = labels.derive(log_intervals)
        return mean_over_blocks(add_blocks, labels, threads, (margins[0], bounds), scale)

    return score


def interval_accuracy(spec: MetricSpec) -> ScoreFn:
    def score(margins: Array, labels: Labels, threads: int) -> float:
        require_outputs(spec.name, margins, 1)
        lower, upper = labels.derive(log_intervals)
        inside = (lower <= margins[0]) & (margins[0] <= upper)
        return labels.mean(np.where(np.isnan(margins[0]), margins[0], inside))

    return score
