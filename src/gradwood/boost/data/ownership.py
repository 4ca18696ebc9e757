"""Keeps a caller's later changes to an array from reaching the matrix that was made from it."""

import mmap
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from gradwood.boost.data import frames
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array

_lock = threading.RLock()  # a finalizer may run while it is held
#: By the id of the array that owns the memory: how many matrices use it, and what they protected.
_users: Counter[int] = Counter()
_protected: dict[int, list[Array]] = {}


def detached(x: Any, data: Any, keep: Callable[[Array, Array], Array] | None) -> Any:
    """Return the matrix `x`, which was read from `data`, with `keep` applied to what they share.

    `keep` is `copied`, `write_protected`, or None if nothing will change `data`.
    """
    if keep is None or isinstance(data, str | os.PathLike | list) or type(data) is tuple:
        return x

    def kept(part: Array, given: Any) -> Array:
        is_shared = isinstance(given, np.ndarray) and np.may_share_memory(part, given)
        return keep(part, given) if is_shared else part

    if isinstance(x, SparseRows):
        arrays = [getattr(data, name, None) for name in ("indptr", "indices", "data")]
        starts, columns, values = map(kept, x[:3], data if isinstance(data, SparseRows) else arrays)
        return SparseRows(starts, columns, values, x.shape)
    if not isinstance(x, np.ndarray):  # on a GPU
        return x.copy()
    if isinstance(data, np.ndarray):
        return kept(x, data)
    return x if frames.is_frame(data) and not frames.shares_memory(x, data) else copied(x)


def copied(array: Array, _: Any = None) -> Array:
    if np.isfortran(array):
        return copied(array.T).T
    copy = scratch.zeros(array.shape, array.dtype)
    copy[...] = array
    copy.flags.writeable = array.flags.writeable
    return copy


def write_protected(part: Array, given: Any) -> Array:
    """Share a part of the caller's array, which is read-only for as long as the result lives."""
    chain = [given]
    while isinstance(chain[0].base, np.ndarray):
        chain.insert(0, chain[0].base)
    owner = chain[0]
    with _lock:
        # Whoever lends memory, or hands out a read-only view as pandas does, can still write to it.
        is_lent = not isinstance(owner.base, mmap.mmap | bytes | None)
        if is_lent or (owner.flags.writeable and not given.flags.writeable):
            return copied(part)
        _users[id(owner)] += 1
        protected = _protected.setdefault(id(owner), [])
        for array in chain:
            if array.flags.writeable:
                protected.append(array)
                array.flags.writeable = False
    view = part.view()
    weakref.finalize(view, _release, id(owner)).atexit = False
    return view


def _release(key: int) -> None:
    with _lock:
        _users[key] -= 1
        if not _users[key]:
            del _users[key]
            for array in _protected.pop(key):  # the owner first, or NumPy refuses its views
                array.flags.writeable = True
