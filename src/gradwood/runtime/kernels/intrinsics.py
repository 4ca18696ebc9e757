"""Scalar and memory operations for kernels. compiler/intrinsics.py defines and describes them."""

from typing import Any

from gradwood.runtime.arrays import Array, U
from gradwood.runtime.counter_rng import mix
from gradwood.runtime.kernels.jit import inline, intrinsic

atomic_load = intrinsic("intrinsics.atomic_load")
atomic_update = intrinsic("intrinsics.atomic_update")
bits_of = intrinsic("intrinsics.bits_of")
choose = intrinsic("intrinsics.choose")
flat = intrinsic("intrinsics.flat")
low_float = intrinsic("intrinsics.low_float")
pointer_to = intrinsic("intrinsics.pointer_to")
prefetch = intrinsic("intrinsics.prefetch")
round_to_integer = intrinsic("intrinsics.round_to_integer")
stack_array = intrinsic("intrinsics.stack_array")
to_float = intrinsic("intrinsics.to_float")
yield_thread = intrinsic("intrinsics.yield_thread")

random_bits = inline(mix)


@inline
def last_not_above(ascending: Array, start: Any, size: Any, wanted: Any) -> int:
    """Binary search without branches in `size` entries from `start`, the answer if none fits."""
    while size > 1:
        half = size >> 1
        start = choose(ascending[U(start + half)] <= wanted, start + half, start)
        size -= half
    return start
