"""SGD's update, in two forms: fused over raw memory, and as array operations.

Both round after each product and each sum, in the same order, so they give the same bits.
"""

from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.kernels.intrinsics import pointer_to
from gradwood.runtime.kernels.jit import kernel
from gradwood.runtime.threads import run_parallel

# The rows of the fused pass's table. FIRST marks a buffer not yet written; the rest are addresses.
FIRST, SIZE, PARAMETER, GRADIENT, BUFFER = range(5)

_GRAIN = 1 << 18

# lr, momentum, 1 - dampening, weight_decay, nesterov
Factors = tuple[float, float, float, float, bool]
# The elements' type, their counts, and the addresses of parameters, gradients and any buffers.
MemoryLayout = tuple[type, list[int], list[list[int]]]


def unfused_step(parameter: Any, gradient: Any, buffer: Any, factors: Factors) -> Any:
    """Update an array or tensor in place, and return its new momentum. `buffer` may be None."""
    lr, momentum, undamped, weight_decay, nesterov = factors
    if weight_decay:
        gradient = gradient + weight_decay * parameter
    if momentum:
        buffer = gradient if buffer is None else momentum * buffer + undamped * gradient
        gradient = gradient + momentum * buffer if nesterov else buffer
    parameter -= lr * gradient
    return buffer


def fused_step(layout: MemoryLayout, firsts: list[bool], factors: Factors, threads: int) -> None:
    """Update parameters by address. The caller keeps their memory alive."""
    dtype, sizes, addresses = layout
    table, total = np.array([firsts, sizes, *addresses], np.int64), sum(sizes)
    typed: Array = np.array(factors, dtype)
    threads = min(threads, total // _GRAIN)
    if threads <= 1:
        _step(table, typed, 0, total)
        return
    # Threads take parts as they come free: one may share its core with PyTorch's spinning workers.
    part = max(_GRAIN, total // (8 * threads))
    starts = iter(range(0, total, part))
    run_parallel(lambda _: [_step(table, typed, at, at + part) for at in starts], threads)


@kernel
def _step(table: Array, factors: Array, start: int, stop: int) -> None:
    """Update elements [start, stop) of the table's parameters, counted as if laid end to end.

    table    (5, n) int64, or (4, n) without momentum; addresses and sizes are not checked
    factors  (5,) as in Factors, and of the elements' type: float32 or float64
    """
    lr, momentum, undamped, weight_decay = factors[0], factors[1], factors[2], factors[3]
    decays, nesterov = weight_decay != 0, factors[4] != 0
    offset = 0
    for index in range(table.shape[1]):
        begin, end = max(start - offset, 0), min(stop - offset, table[SIZE, index])
        offset += table[SIZE, index]
        if begin >= end:
            continue
        skip, count = begin * factors.itemsize, end - begin
        parameter = pointer_to(table[PARAMETER, index] + skip, factors)
        gradient = pointer_to(table[GRADIENT, index] + skip, factors)
        if momentum == 0:
            for i in range(count):
                value, grad = parameter[i], gradient[i]
                parameter[i] = value - lr * (grad + weight_decay * value if decays else grad)
            continue
        buffer = pointer_to(table[BUFFER, index] + skip, factors)
        first = table[FIRST, index] != 0
        for i in range(count):
            value, grad = parameter[i], gradient[i]
            grad = grad + weight_decay * value if decays else grad
            carried = momentum * buffer[i] + undamped * grad
            velocity = grad if first else carried
            buffer[i] = velocity
            parameter[i] = value - lr * (grad + momentum * velocity if nesterov else velocity)
