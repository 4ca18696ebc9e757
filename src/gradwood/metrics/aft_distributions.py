"""The noise distributions of accelerated failure time models, and the loss of one interval.

A distribution is an inline function of z = (ln time - margin) / scale. It returns two curves,
each as (value, first derivative, second derivative) in z: minus the logarithm of the density,
and minus the logarithm of the chance to survive past z. Working with these rather than with
differences of probabilities keeps both tails accurate.
"""

import math
from collections.abc import Callable

import numpy as np

from gradwood.metrics.settings import Parameters, choice, positive
from gradwood.runtime.kernels.exp_log import exp64, expm1_64, log1p64, log64
from gradwood.runtime.kernels.jit import inline

Curve = tuple[float, float, float]
Curves = tuple[Curve, Curve]

_LOG_ROOT_TWO_PI = 0.9189385332046728
# A Chebyshev fit, in t = (z - 4) / (z + 4), of (z + 4) times Mills' ratio; highest power first.
_MILLS = np.array([
    -2.2379026631824672e-07, 1.5032916659644494e-07, 2.254851703279807e-06,
    -8.054196061695822e-07, -1.4535180854282866e-05, 1.1123041632446177e-06,
    8.791751083157981e-05, -4.410647892743529e-06, -0.0005792083725102179,
    0.00033412185235448527, 0.00408784393518713, -0.00872227214812968,
    -0.018900449724904102, 0.15139176010381333, -0.4675409630407117,
    0.9704095549495393, -1.5237709108197253, 1.893219063307981,
])  # fmt: skip


@inline
def _normal(z: float) -> Curves:
    cost = 0.5 * z * z + _LOG_ROOT_TWO_PI
    shrink = 1.0 / (abs(z) + 4.0)
    mills = 0.0  # the nearer tail's probability over the density
    for power in range(_MILLS.size):
        mills = mills * (1.0 - 8.0 * shrink) + _MILLS[power]
    mills *= shrink
    if z > 0:
        total, hazard = cost - log64(mills), 1.0 / mills
    else:
        density = exp64(-cost)
        total, hazard = -log1p64(-density * mills), density / (1.0 - density * mills)
    bend = 1.0 if z > 1e3 else hazard * (hazard - z) if hazard > 0 else 0.0
    return (cost, z, 1.0), (total, hazard, bend)


@inline
def _logistic(z: float) -> Curves:
    decay = exp64(-abs(z))
    excess = log1p64(decay)
    hazard, bend = (1.0 if z > 0 else decay) / (1.0 + decay), decay / (1.0 + decay) ** 2
    density = (abs(z) + 2.0 * excess, 2.0 * hazard - 1.0, 2.0 * bend)
    return density, ((z if z > 0 else 0.0) + excess, hazard, bend)


@inline
def _extreme(z: float) -> Curves:
    hazard = exp64(z)
    return (hazard - z, hazard - 1.0, hazard), (hazard, hazard, hazard)


DISTRIBUTIONS = {"normal": _normal, "logistic": _logistic, "extreme": _extreme}


def chosen_distribution(parameters: Parameters) -> tuple[str, Callable[[float], Curves], float]:
    """Return the name, function and scale that the parameters choose."""
    name = choice(parameters, "aft_loss_distribution", tuple(DISTRIBUTIONS))
    scale = positive(parameters, "aft_loss_distribution_scale", 1)
    return name, DISTRIBUTIONS[name], float(np.float32(scale))


@inline
def interval_loss(lower: Curves, upper: Curves) -> Curve:
    """Return minus the log of the chance to end between two points, as both shift together."""
    total, hazard, bend = lower[1]
    gap = upper[1][0] - total
    if not gap < 700:  # nothing survives to the upper point
        return total, hazard, bend
    if gap < 1e-290:  # so far out that the chance underflows: the density has the same slope
        return math.inf, upper[0][1], upper[0][2]
    odds, rise = 1.0 / expm1_64(gap), upper[1][1] - hazard
    second = bend - odds * (upper[1][2] - bend) + (odds * rise) * ((1.0 + odds) * rise)
    return total + log1p64(odds), hazard - odds * rise, second
