"""Choose the powers of two that turn a round's gradients into integers."""

import math
from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array, S
from gradwood.runtime.kernels.jit import inline, subroutine
from gradwood.trees.grow.state import Rows

_SUM_BITS = 50  # what a sum over all rows may fill, so that it converts to float64 exactly
_PACKED_BITS = 18
_PACKED_LEAST_ROWS = 4096  # fewer rows gain little from packing, and average out less rounding
_PACKED_MOST_SPREAD = 7  # typical values keep at least _PACKED_BITS less this many bits
_NOT_FINITE = 255  # the exponent field of a float32 infinity or NaN


@subroutine
def survey_gradients(gradients: Array, out: Array) -> None:
    """Describe gradient pairs by their float32 exponent fields, in integers that add up.

    For gradients and then hessians, `out` gets the greatest, their sum, and how many are not zero.
    A shard is small enough for 32-bit sums, which vectorise twice as wide.
    """
    whole = np.int32
    g_top = g_sum = g_count = h_top = h_sum = h_count = whole(0)
    for i in range(len(gradients)):
        g = whole((S(gradients[i]) >> 23) & 255)
        h = whole((S(gradients[i]) >> 55) & 255)
        g_top, h_top = g if g > g_top else g_top, h if h > h_top else h_top
        g_sum, h_sum = whole(g_sum + g), whole(h_sum + h)
        g_count, h_count = whole(g_count + (g > 0)), whole(h_count + (h > 0))
    out[0, 0], out[0, 1], out[0, 2] = g_top, g_sum, g_count
    out[1, 0], out[1, 1], out[1, 2] = h_top, h_sum, h_count


@inline
def _combine(survey: Array, output: int, half: int) -> tuple[int, int, int]:
    top = total = count = 0
    for shard in range(len(survey)):
        part = survey[shard, output, half]
        top, total, count = part[0] if part[0] > top else top, total + part[1], count + part[2]
    return top, total, count


@subroutine
def choose_scales(rows: Rows, state: Any) -> bool:
    """Set the scales, and whether pairs are packed. Return False if a gradient is not finite.

    Packing a gradient and a hessian into one int64 is a quarter faster, but leaves each 18 bits.
    That is plenty unless the largest dwarfs the typical, as with heavy-tailed labels or weights.
    """
    n_rows = state.all_rows
    packed = n_rows >= _PACKED_LEAST_ROWS
    for index in range(2 * len(rows.scales)):
        top, total, count = _combine(rows.survey, index // 2, index % 2)
        if top == _NOT_FINITE:
            return False
        packed &= top * count - total <= _PACKED_MOST_SPREAD * count
        rows.scales[index // 2, index % 2] = top - 126  # every value is below 2 ** this
    bits = _SUM_BITS
    while n_rows > 1 << (_SUM_BITS - bits):
        bits -= 1
    for index in range(2 * len(rows.scales)):
        exponent = int(rows.scales[index // 2, index % 2])
        scale = math.ldexp(1.0, (_PACKED_BITS if packed else bits) - exponent)
        rows.scales[index // 2, index % 2] = scale
    state.packed = packed
    return True
