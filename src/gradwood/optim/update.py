"""SGD's arithmetic, twice: fused over raw memory, and in whole-array operations.

Both round after each product and each sum, in the same order, so they give the same bits.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from gradwood.runtime.arrays import Array
from gradwood.runtime.jit import kernel
from gradwood.runtime.threads import run_over_range

# A row of the fused pass's table. The first three are addresses; FIRST marks an unwritten buffer.
PARAMETER, GRADIENT, BUFFER, SIZE, FIRST = range(5)
ROW = 5

_GRAIN = 1 << 18

# lr, momentum, 1 - dampening, weight_decay, nesterov
Factors = tuple[float, float, float, float, bool]


def whole_array_step(parameter: Any, gradient: Any, buffer: Any, factors: Factors) -> Any:
    """Update an array or tensor in place, and return its new momentum. `buffer` may be None."""
    lr, momentum, undamped, weight_decay, nesterov = factors
    if weight_decay:
        gradient = gradient + weight_decay * parameter
    if momentum:
        buffer = gradient if buffer is None else momentum * buffer + undamped * gradient
        gradient = gradient + momentum * buffer if nesterov else buffer
    parameter -= lr * gradient
    return buffer


def fused_step(rows: list[int], dtype: type, factors: Factors, threads: int) -> None:
    """Update every parameter in a flat table of rows, whose memory the caller keeps alive."""
    table = np.array(rows, np.int64)
    typed: Array = np.array(factors, dtype)
    total = sum(rows[SIZE::ROW])
    run_over_range(lambda start, stop: _step(table, typed, start, stop), total, threads, _GRAIN)


@intrinsic
def _pointer(_: Any, address: Any, like: Any) -> Any:
    """Read an integer as a pointer to elements of the type that the array `like` has."""
    pointer = types.CPointer(like.dtype)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address, like), emit


@kernel
def _step(table: Array, factors: Array, start: int, stop: int) -> None:
    """Update elements [start, stop) of the table's parameters, counted as if laid end to end.

    table    (n * ROW,) int64; each address holds SIZE elements of factors' type (not checked)
    factors  (5,) float32 or float64, as in Factors
    """
    lr, momentum, undamped, weight_decay = factors[0], factors[1], factors[2], factors[3]
    decays, nesterov = weight_decay != 0, factors[4] != 0
    offset = 0
    for row in range(0, table.size, ROW):
        begin, end = max(start - offset, 0), min(stop - offset, table[row + SIZE])
        offset += table[row + SIZE]
        if begin >= end:
            continue
        skip, count = begin * factors.itemsize, end - begin
        parameter = _pointer(table[row + PARAMETER] + skip, factors)
        gradient = _pointer(table[row + GRADIENT] + skip, factors)
        if momentum == 0:
            for i in range(count):
                value, slope = parameter[i], gradient[i]
                parameter[i] = value - lr * (slope + weight_decay * value if decays else slope)
            continue
        buffer = _pointer(table[row + BUFFER] + skip, factors)
        first = table[row + FIRST] != 0
        for i in range(count):
            value, slope = parameter[i], gradient[i]
            slope = slope + weight_decay * value if decays else slope
            carried = momentum * buffer[i] + undamped * slope
            velocity = slope if first else carried
            buffer[i] = velocity
            parameter[i] = value - lr * (slope + momentum * velocity if nesterov else velocity)
