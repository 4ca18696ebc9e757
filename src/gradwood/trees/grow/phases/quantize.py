"""Choose the powers of two that turn a round's gradients into integers."""

import math

from numpy import int32

from gradwood.runtime.arrays import Array, S, U
from gradwood.runtime.kernels.intrinsics import low_float, round_to_integer
from gradwood.runtime.kernels.jit import inline, subroutine
from gradwood.trees.grow.phases.state import GrowthState, RowPartition

_SUM_BITS = 50  # what a sum over all rows may fill, so that it converts to float64 exactly
_PACKED_BITS = 18
_PACKED_MIN_ROWS = 4096  # fewer rows gain little from packing, and average out less rounding
_PACKED_MAX_SPREAD = 7  # typical values keep at least _PACKED_BITS less this many bits
NOT_FINITE = 255  # the exponent field of a float32 infinity or NaN


@inline
def quantize(pair: int, g_scale: float, h_scale: float) -> tuple[int, int]:
    """Round a positive hessian up to 1 if the gradient is non-zero, or -G/H blows up."""
    g, h = low_float(pair), low_float(pair >> U(32))
    int_g, int_h = round_to_integer(g * g_scale), round_to_integer(h * h_scale)
    return int_g, int_h + S((int_h == 0) & (h > 0) & (int_g != 0))


def sum_bits(n_rows: int) -> int:
    """Return the bits that the largest of so many gradients may keep."""
    bits = _SUM_BITS
    while n_rows > 1 << (_SUM_BITS - bits):
        bits -= 1
    return bits


_sum_bits = inline(sum_bits)


@subroutine
def scan_exponents(gradients: Array, out: Array) -> None:
    """Add (n,) uint64 gradient pairs to a summary of their float32 exponent fields.

    For gradients and then hessians, `out` (2, 3) has their maximum, sum and non-zero count.
    A shard is small enough for 32-bit sums, which vectorise twice as wide.
    """
    g_top, g_sum, g_count = int32(out[0, 0]), int32(out[0, 1]), int32(out[0, 2])
    h_top, h_sum, h_count = int32(out[1, 0]), int32(out[1, 1]), int32(out[1, 2])
    for i in range(len(gradients)):
        g = int32((S(gradients[i]) >> 23) & 255)
        h = int32((S(gradients[i]) >> 55) & 255)
        g_top, h_top = g if g > g_top else g_top, h if h > h_top else h_top
        g_sum, h_sum = int32(g_sum + g), int32(h_sum + h)
        g_count, h_count = int32(g_count + (g > 0)), int32(h_count + (h > 0))
    out[0, 0], out[0, 1], out[0, 2] = g_top, g_sum, g_count
    out[1, 0], out[1, 1], out[1, 2] = h_top, h_sum, h_count


@inline
def _combine(exponents: Array, output: int, part: int) -> tuple[int, int, int]:
    top = total = count = 0
    for shard in range(len(exponents)):
        stats = exponents[shard, output, part]
        top, total, count = stats[0] if stats[0] > top else top, total + stats[1], count + stats[2]
    return top, total, count


@subroutine
def choose_scales(rows: RowPartition, state: GrowthState) -> bool:
    """Set the scales, and whether pairs are packed. Return False if a gradient is not finite.

    Packing a gradient and a hessian into one int64 is a quarter faster, but leaves each 18 bits.
    That is plenty unless the largest dwarfs the typical, as with heavy-tailed labels or weights.
    """
    n_rows = state.all_rows
    packed = n_rows >= _PACKED_MIN_ROWS
    for index in range(2 * len(rows.scales)):
        top, total, count = _combine(rows.exponents, index // 2, index % 2)
        if top == NOT_FINITE:
            return False
        packed &= top * count - total <= _PACKED_MAX_SPREAD * count
        rows.scales[index // 2, index % 2] = top - 126  # every value is below 2 ** this
    bits = _sum_bits(n_rows)
    for index in range(2 * len(rows.scales)):
        exponent = int(rows.scales[index // 2, index % 2])
        scale = math.ldexp(1.0, (_PACKED_BITS if packed else bits) - exponent)
        rows.scales[index // 2, index % 2] = scale
    state.packed = packed
    return True
