"""Metrics that are the mean of a loss of one prediction and one label."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import float32, float64

from gradwood.metrics.blocks import mean_over_blocks, weighted_total
from gradwood.metrics.labels import Labels
from gradwood.metrics.settings import levels, number, positive
from gradwood.metrics.sums import BLOCK
from gradwood.metrics.table import MetricSpec, ScoreFn, require_outputs
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.exp_log import ONE, ZERO, exp64, log1p64, log32, log64
from gradwood.runtime.kernels.jit import inline
from gradwood.runtime.kernels.templates import formula, specialise

MIN_PROBABILITY = float32(1e-16)
_NO_SETTINGS = read_only([0], np.float32)


def _add_blocks(
    predictions: Array,
    targets: Array,
    settings: Array,
    weights: Array,
    losses: Array,
    sums: Array,
    start: int,
    stop: int,
) -> None:
    """Outputs take the rows of `targets` and the entries of `settings` in turn, if they are few."""
    for output in range(len(predictions)):
        setting = settings[output % len(settings)]
        for begin in range(start, stop, BLOCK):
            end = min(begin + BLOCK, stop)
            predicted = predictions[output, begin:end]
            truth = targets[output % len(targets), begin:end]
            for i in range(predicted.size):
                losses[i] = formula(predicted[i], truth[i], setting)
            sums[begin // BLOCK] += weighted_total(losses, weights, begin, end)


def _mean(spec: MetricSpec, loss: Callable[..., Any], setting: float | Array = 0.0) -> ScoreFn:
    """The mean over rows and outputs, which stand for the targets or for a target's levels."""
    settings = read_only(np.atleast_1d(setting), np.float32)
    add_blocks = specialise(_add_blocks, loss)

    def score(predictions: Array, labels: Labels, threads: int) -> float:
        targets = labels.columns
        if len(settings) > 1 and len(targets) > 1:
            raise GradwoodError(f"{spec.name} takes several levels or several targets, not both.")
        require_outputs(spec.name, predictions, len(targets) * len(settings))
        total = mean_over_blocks(add_blocks, labels, threads, (predictions, targets), settings)
        return total / len(predictions)

    return score


@inline
def _root_error(predicted: float32, label: float32, _: float32) -> float32:
    return np.sqrt(abs(predicted - label))


def typical_errors(predictions: Array, labels: Labels, threads: int) -> list[float]:
    """Return mean(sqrt(|error|)) ** 2 for each output: a size that outliers barely move."""
    add_blocks, targets = specialise(_add_blocks, _root_error), labels.columns
    pairs = ((row[None], targets[k % len(targets), None]) for k, row in enumerate(predictions))
    means = (mean_over_blocks(add_blocks, labels, threads, pair, _NO_SETTINGS) for pair in pairs)
    return [mean * mean for mean in means]


def _root(mean: ScoreFn) -> ScoreFn:
    return lambda predictions, labels, threads: math.sqrt(mean(predictions, labels, threads))


@inline
def _squared_error(predicted: float32, label: float32, _: float32) -> float:
    error = float64(predicted) - float64(label)
    return error * error


def rmse(spec: MetricSpec) -> ScoreFn:
    return _root(_mean(spec, _squared_error))


@inline
def _squared_log_error(predicted: float32, label: float32, _: float32) -> float:
    error = log1p64(float64(predicted)) - log1p64(float64(label))
    return error * error


def rmsle(spec: MetricSpec) -> ScoreFn:
    return _root(_mean(spec, _squared_log_error))


@inline
def _absolute_error(predicted: float32, label: float32, _: float32) -> float:
    return abs(float64(predicted) - float64(label))


def mae(spec: MetricSpec) -> ScoreFn:
    return _mean(spec, _absolute_error)


@inline
def _relative_error(predicted: float32, label: float32, _: float32) -> float:
    return abs((float64(predicted) - float64(label)) / float64(label))


def mape(spec: MetricSpec) -> ScoreFn:
    return _mean(spec, _relative_error)


@inline
def _pseudo_huber(predicted: float32, label: float32, slope: float32) -> float:
    scaled = (float64(predicted) - float64(label)) / float64(slope)
    return float64(slope) * float64(slope) * (math.sqrt(1.0 + scaled * scaled) - 1.0)


def mphe(spec: MetricSpec) -> ScoreFn:
    return _mean(spec, _pseudo_huber, positive(spec.parameters, "huber_slope", 1))


@inline
def _pinball(predicted: float32, label: float32, alpha: float32) -> float:
    error = float64(label) - float64(predicted)
    return error * (float64(alpha) if error >= 0 else float64(alpha) - 1.0)


def quantile(spec: MetricSpec) -> ScoreFn:
    return _mean(spec, _pinball, levels(spec.parameters, "quantile_alpha"))


@inline
def _expectile_loss(predicted: float32, label: float32, alpha: float32) -> float:
    error = float64(label) - float64(predicted)
    return error * error * (float64(alpha) if error > 0 else 1.0 - float64(alpha))


def expectile(spec: MetricSpec) -> ScoreFn:
    return _mean(spec, _expectile_loss, levels(spec.parameters, "expectile_alpha"))


@inline
def _poisson(predicted: float32, label: float32, _: float32) -> float:
    rate = float64(MIN_PROBABILITY if predicted < MIN_PROBABILITY else predicted)
    return rate - float64(label) * log64(rate)


def _mean_log_factorial(labels: Labels) -> float:
    counts, where = np.unique(labels.columns, return_inverse=True)
    logs = np.array([math.lgamma(y + 1) if y > -1 else math.nan for y in counts.tolist()])
    return labels.mean(logs[where].reshape(labels.columns.shape).mean(axis=0))


def poisson_nloglik(spec: MetricSpec) -> ScoreFn:
    mean = _mean(spec, _poisson)
    return lambda predictions, labels, threads: (
        mean(predictions, labels, threads) + labels.derive(_mean_log_factorial)
    )


@inline
def _gamma(predicted: float32, label: float32, _: float32) -> float:
    mean = 1e-6 if predicted < 1e-6 else float64(predicted)
    return float64(label) / mean + log64(mean)


def gamma_nloglik(spec: MetricSpec) -> ScoreFn:
    return _mean(spec, _gamma)


@inline
def _gamma_deviance(predicted: float32, label: float32, _: float32) -> float:
    quotient = (float64(label) + 1e-6) / (float64(predicted) + 1e-6)
    return 2.0 * (quotient - 1.0 - log64(quotient))


def gamma_deviance(spec: MetricSpec) -> ScoreFn:
    return _mean(spec, _gamma_deviance)


@inline
def _tweedie(predicted: float32, label: float32, power: float32) -> float:
    logarithm, low, high = log64(float64(predicted)), 1.0 - float64(power), 2.0 - float64(power)
    # At a power of 1, x**low / low is log x plus an infinite constant, which is left out.
    first = logarithm if low == 0 else exp64(low * logarithm) / low
    return exp64(high * logarithm) / high - (float64(label) * first if label != 0 else 0.0)


def tweedie_nloglik(spec: MetricSpec) -> ScoreFn:
    power = spec.argument
    if power is None:
        power = number(spec.parameters, "tweedie_variance_power", 1.5)
    if not 1 <= power < 2:
        raise GradwoodError(f"{spec.name} needs a variance power from 1 to below 2.")
    return _mean(spec, _tweedie, power)


@inline
def neg_log(probability: float32) -> float32:
    """Return -ln(probability), kept finite."""
    return -log32(MIN_PROBABILITY if probability < MIN_PROBABILITY else probability)


@inline
def _cross_entropy(predicted: float32, label: float32, _: float32) -> float32:
    positive_part = label * neg_log(predicted) if label != ZERO else ZERO
    negative_part = (ONE - label) * neg_log(ONE - predicted) if label != ONE else ZERO
    return positive_part + negative_part


def logloss(spec: MetricSpec) -> ScoreFn:
    return _mean(spec, _cross_entropy)


@inline
def _classification_error(predicted: float32, label: float32, threshold: float32) -> float32:
    wrong = ONE - label if predicted > threshold else label
    return wrong if predicted == predicted else predicted


def error(spec: MetricSpec) -> ScoreFn:
    return _mean(spec, _classification_error, 0.5 if spec.argument is None else spec.argument)
