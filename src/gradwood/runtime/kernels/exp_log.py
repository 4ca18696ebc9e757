"""exp and log in plain arithmetic, for use inside kernels.

The C library's versions are calls, which stop a loop from vectorising, and their last bit differs
between machines. These use only operations that IEEE 754 rounds in one way, so they give the same
bits on every CPU. exp and log are within 2 units in the last place, and treat zero, subnormal
numbers, infinities and NaN as the C library does.
"""

import math

import numpy as np
from numpy import float32, float64, int32, int64

from gradwood.runtime.kernels.jit import inline

ZERO = float32(0)
ONE = float32(1)

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 2839 / 4096
_LN2_LOW = math.log(2) - _LN2_HIGH
_LN2_HIGH_64 = 2977044471 / 2**32
_LN2_LOW_64 = 1.9082149292705877e-10
_LOG2_E = 1 / math.log(2)

# Adding one of these rounds a number to an integer and leaves it in the sum's low bits.
_ROUNDER = float32(1.5 * 2**23)
_ROUNDER_BITS = _ROUNDER.view(int32)
_ROUNDER_64 = float64(1.5 * 2**52)

_ROOT_HALF_BITS = float32(math.sqrt(0.5)).view(int32)
_ROOT_HALF_BITS_64 = float64(math.sqrt(0.5)).view(int64)


@inline
def exp32(x: float32) -> float32:
    """Return e**x as 2**k * e**r, with |r| <= ln(2) / 2 and a Taylor series for e**r."""
    x = float32(89) if x > float32(89) else x  # NaN passes both tests
    x = float32(-104) if x < float32(-104) else x
    shifted = float32(x * float32(_LOG2_E) + _ROUNDER)
    exponent = shifted - _ROUNDER
    r = x - exponent * float32(_LN2_HIGH) - exponent * float32(_LN2_LOW)
    square = r * r  # terms are paired so that the multiplications don't wait for each other
    low = float32(1 / 2) + r * float32(1 / 6)
    middle = float32(1 / 24) + r * float32(1 / 120)
    high = float32(1 / 720) + r * float32(1 / 5040)
    series = ONE + (r + square * (low + square * (middle + square * high)))
    # 2**k comes in two factors, since the result may be subnormal or infinite.
    k = int32(shifted.view(int32) - _ROUNDER_BITS)
    half = int32(k >> 1)
    first = int32((half + 127) << 23).view(float32)
    second = int32((k - half + 127) << 23).view(float32)
    return series * first * second


@inline
def log32(x: float32) -> float32:
    """Return ln x as k ln 2 + ln m, with m near 1 and ln m = 2 atanh((m - 1) / (m + 1))."""
    subnormal = x < float32(2.0**-126)
    bits = float32(x * float32(2**24) if subnormal else x).view(int32)
    k = int32(int32(bits - _ROOT_HALF_BITS) >> 23)
    f = int32(bits - (k << 23)).view(float32) - ONE
    exponent = float32(k) - (float32(24) if subnormal else ZERO)
    s = f / (f + float32(2))
    z = s * s
    tail = z * (float32(2 / 3) + z * (float32(2 / 5) + z * (float32(2 / 7) + z * float32(2 / 9))))
    value = exponent * float32(_LN2_HIGH) + (f - (s * (f - tail) - exponent * float32(_LN2_LOW)))
    value = value if x < float32(np.inf) else x
    value = value if x != ZERO else float32(-np.inf)
    return float32(np.nan) if x < ZERO else value


@inline
def sigmoid32(x: float32) -> float32:
    return ONE / (ONE + exp32(-x))


@inline
def exp64(x: float) -> float:
    """As `exp32`, in double precision."""
    x = 710.0 if x > 710.0 else x
    x = -746.0 if x < -746.0 else x
    shifted = float64(x * _LOG2_E + _ROUNDER_64)
    exponent = shifted - _ROUNDER_64
    r = x - exponent * _LN2_HIGH_64 - exponent * _LN2_LOW_64
    z = r * r
    even = 1 / 720 + z * (1 / 40320 + z * (1 / 3628800 + z * (1 / 479001600)))
    odd = 1 / 5040 + z * (1 / 362880 + z * (1 / 39916800 + z * (1 / 6227020800)))
    even = 1 / 2 + z * (1 / 24 + z * even)
    odd = 1 / 6 + z * (1 / 120 + z * odd)
    series = 1.0 + (r + z * (even + r * odd))
    k = int32(shifted.view(int64))
    half = k >> 1
    first = int64((half + 1023) << 52).view(float64)
    second = int64((k - half + 1023) << 52).view(float64)
    return series * first * second


@inline
def log64(x: float) -> float:
    """As `log32`, in double precision."""
    subnormal = x < 2.0**-1022
    bits = float64(x * 2.0**53 if subnormal else x).view(int64)
    k = (bits - _ROOT_HALF_BITS_64) >> 52
    f = int64(bits - (k << 52)).view(float64) - 1.0
    exponent = float64(int32(k)) - (53.0 if subnormal else 0.0)
    s = f / (f + 2.0)
    z = s * s
    tail = 2 / 13 + z * (2 / 15 + z * (2 / 17 + z * (2 / 19 + z * (2 / 21))))
    tail = z * (2 / 3 + z * (2 / 5 + z * (2 / 7 + z * (2 / 9 + z * (2 / 11 + z * tail)))))
    value: float = exponent * _LN2_HIGH_64 + (f - (s * (f - tail) - exponent * _LN2_LOW_64))
    value = value if x < np.inf else x
    value = value if x != 0.0 else -np.inf
    return np.nan if x < 0.0 else value


@inline
def log1p64(x: float) -> float:
    """Return ln(1 + x), corrected for the rounding of 1 + x."""
    total = 1.0 + x
    lost = (x - (total - 1.0)) / total
    return log64(total) + (lost if lost == lost else 0.0)


@inline
def expm1_64(x: float) -> float:
    """Return e**x - 1, to 12 digits or more even where x is tiny."""
    series = x * (1.0 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return series if abs(x) < 2.0**-8 else exp64(x) - 1.0


@inline
def softplus64(x: float) -> float:
    """Return ln(1 + e**x) without overflow."""
    return (x if x > 0.0 else 0.0) + log1p64(exp64(-abs(x)))
