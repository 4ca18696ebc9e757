"""The gradient and hessian of one row's loss, before weighting.

Each is a scalar function of (margin, label, setting, scale) in plain arithmetic, which any kernel
can inline. `setting` is the loss's parameter, and `scale` the typical size of a residual.
A NaN margin always gives a NaN gradient.
"""

import math

import numpy as np
from numpy import float32, float64

from gradwood.runtime.kernels.exp_log import ONE, ZERO, exp32, log1p64, sigmoid32
from gradwood.runtime.kernels.jit import inline

Pair = tuple[float32, float32]

MIN_HESSIAN = float32(1e-16)
_TWO = float32(2)


@inline
def at_least(value: float32, floor: float32) -> float32:
    """Return the greater of the two, or NaN if `value` is NaN."""
    return floor if value < floor else value


@inline
def squared_error(margin: float32, label: float32, _: float32, __: float32) -> Pair:
    return margin - label, ONE


@inline
def logistic(margin: float32, label: float32, _: float32, __: float32) -> Pair:
    probability = sigmoid32(margin)
    return probability - label, at_least(probability * (ONE - probability), MIN_HESSIAN)


@inline
def softmax(probability: float32, is_label: bool) -> Pair:
    """Twice the diagonal bounds the whole hessian, so all classes can step at once."""
    gradient = probability - ONE if is_label else probability
    return gradient, at_least(_TWO * probability * (ONE - probability), MIN_HESSIAN)


@inline
def hinge(margin: float32, label: float32, _: float32, __: float32) -> Pair:
    side = _TWO * label - ONE
    if side * margin >= ONE:
        return ZERO, MIN_HESSIAN
    return (-side if margin == margin else margin), ONE


@inline
def squared_log_error(margin: float32, label: float32, _: float32, __: float32) -> Pair:
    predicted = float64(at_least(margin, float32(-1 + 1e-6)))
    error = log1p64(predicted) - log1p64(float64(label))
    slope = 1.0 / (predicted + 1.0)
    return float32(error * slope), at_least(float32((1.0 - error) * slope * slope), float32(1e-6))


@inline
def pseudo_huber(margin: float32, label: float32, slope: float32, _: float32) -> Pair:
    residual = float64(margin - label)  # its square can overflow a float32
    shrink = slope / float64(math.sqrt(float64(slope) * slope + residual * residual))
    return float32(residual * shrink), float32(shrink * shrink * shrink)


@inline
def poisson(margin: float32, label: float32, max_delta_step: float32, _: float32) -> Pair:
    """The hessian is that of the furthest step allowed, so that no step overshoots."""
    rate = exp32(margin)
    return rate - label, rate * exp32(max_delta_step)


@inline
def gamma(margin: float32, label: float32, _: float32, __: float32) -> Pair:
    quotient = label * exp32(-margin)
    return ONE - quotient, quotient


@inline
def tweedie(margin: float32, label: float32, power: float32, _: float32) -> Pair:
    observed = label * exp32((ONE - power) * margin)
    expected = exp32((_TWO - power) * margin)
    return expected - observed, (power - ONE) * observed + (_TWO - power) * expected


@inline
def absolute_error(margin: float32, label: float32, _: float32, scale: float32) -> Pair:
    """A pseudo-Huber loss as wide as `scale`, with the curvature of a parabola that bounds it."""
    residual = float64(margin - label)
    length = np.sqrt(float64(scale) * scale + residual * residual)
    curvature = scale / length if length != 0 else 1.0
    return float32(residual * curvature), float32(curvature)


@inline
def quantile_error(margin: float32, label: float32, alpha: float32, scale: float32) -> Pair:
    """The pinball loss with its corner rounded to a log-cosh, and a bounding curvature."""
    residual = margin - label
    x = residual / (float32(0.04) * scale) if residual != ZERO else ZERO
    size = abs(x)
    decay = exp32(-_TWO * size)
    square = x * x
    near_zero = ONE - square * (float32(1 / 3) - square * float32(2 / 15))
    secant = near_zero if size < float32(0.08) else (ONE - decay) / ((ONE + decay) * size)
    tanh = (ONE if x > ZERO else -ONE) if size > float32(20) else secant * x
    gradient = float32(0.5) * scale * (tanh + ONE - _TWO * alpha)
    return gradient, float32(12.5) * at_least(secant, float32(3e-4))
