"""Select the lowest of many distinct keys, with no branch that depends on them."""

from gradwood.runtime.arrays import Array, S, U
from gradwood.runtime.kernels.intrinsics import bits_of
from gradwood.runtime.kernels.jit import inline, subroutine

_COUNTED = 128  # up to this many keys, counting the lower ones beats swapping
_INDEX_MASK = 2**28 - 1


@inline
def sort_key(value: float, index: int) -> int:
    """Return an int64 that sorts by the value's first 36 bits, and then by the index."""
    bits = bits_of(value + 0.0)  # -0 becomes 0
    return (bits ^ ((bits >> 63) & (2**63 - 1))) & ~_INDEX_MASK | index


@inline
def index_in(key: int) -> int:
    return key & _INDEX_MASK


@subroutine
def select_lowest(keys: Array, count: int) -> None:
    """Move the `count` lowest keys to the front, in no particular order."""
    low, high, draw = 0, len(keys), 0
    while low < count < high:
        draw = (draw * 1103515245 + 12345) & 0xFFFFFFFF  # a sorted input must not be the worst
        at = low + (draw * (high - low) >> 32)
        pivot, below = keys[at], U(low)
        keys[at] = keys[high - 1]
        for i in range(U(low), U(high - 1)):
            key = keys[i]
            keys[i], keys[below] = keys[below], key
            below += U(key < pivot)
        keys[high - 1], keys[below] = keys[below], pivot
        if S(below) < count:
            low = S(below) + 1
        else:
            high = S(below)


@subroutine
def list_in_order(keys: Array, count: int, out: Array) -> None:
    """List the indices of the first `count` keys by key. The keys are left in any order."""
    size = _COUNTED
    while size < count:
        size *= 2
    while size > _COUNTED:  # halve until each run holds the keys that belong there
        for start in range(0, count, size):
            select_lowest(keys[start : start + size if start + size < count else count], size // 2)
        size //= 2
    for i in range(count):
        key, start = keys[i], i // size * size
        rank = start
        for other in range(U(start), U(start + size if start + size < count else count)):
            rank += keys[other] < key
        out[U(rank)] = index_in(key)
