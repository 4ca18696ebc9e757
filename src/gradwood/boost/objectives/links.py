"""Links: how a margin becomes a prediction, and a base score a margin."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.exp_log import ONE, ZERO, exp32, sigmoid32
from gradwood.runtime.kernels.jit import inline
from gradwood.runtime.kernels.templates import formula, specialise
from gradwood.runtime.threads import run_over_range

#: Values that a vectorised kernel gets through in about 100 µs.
GRAIN = 1 << 17
#: A logistic base score is kept this far from 0 and 1.
MIN_PROBABILITY = 1e-6
_FLOAT32 = np.dtype(np.float32)  # quicker than the type, which shows for one row


class Link(NamedTuple):
    forward: Callable[..., Any] | None  # an inline function of one margin; None leaves it as it is
    backward: Callable[[Array], Array]
    name: str | None = None  # of `forward`, for exports

    def in_place(self) -> Callable[[Array], None] | None:
        """Return the kernel that transforms a contiguous float32 vector, if one is needed."""
        return None if self.forward is None else specialise(_apply, self.forward)

    def apply(self, margin: Array, threads: int) -> Array:
        if (apply := self.in_place()) is None:
            return margin
        result = margin.astype(_FLOAT32)
        cells = result.ravel("K")
        if cells.size < 2 * GRAIN:
            apply(cells)
        else:
            run_over_range(lambda start, stop: apply(cells[start:stop]), cells.size, threads, GRAIN)
        return result


def _apply(cells: Array) -> None:
    for i in range(cells.size):
        cells[i] = formula(cells[i])


def logarithms(values: Array) -> Array:
    """Return float32 logarithms of a few values. NumPy's float32 bits depend on the CPU."""
    return np.array([math.log(value) for value in values.tolist()], np.float32)


def _logit(score: Array) -> Array:
    if not ((score >= 0) & (score <= 1)).all():
        raise GradwoodError(f"base_score must be from 0 to 1 for a logistic loss, not {score}.")
    # In float32, as other readers of the model file do: near 1 the rounding shows in the margin.
    return -logarithms(
        ONE / np.clip(score, float32(MIN_PROBABILITY), float32(1 - MIN_PROBABILITY)) - ONE
    )


def _log(score: Array) -> Array:
    if not (score >= 0).all():
        raise GradwoodError(f"base_score must be above 0 for this objective, not {score}.")
    return logarithms(np.maximum(score, np.finfo(np.float32).tiny))


@inline
def _step(margin: float32) -> float32:
    return (ONE if margin > ZERO else ZERO) if margin == margin else margin


IDENTITY = Link(None, np.copy, "identity")
LOGIT = Link(sigmoid32, _logit, "sigmoid")
LOG = Link(exp32, _log, "exp")
STEP = Link(_step, np.copy)
