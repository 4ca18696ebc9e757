"""Array types, and the one form in which arrays reach kernels."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

# Casts for kernels. An unsigned index spares Numba's test for a negative one, so loops vectorise.
U: Any = np.uint64
S: Any = np.int64


def read_only(values: npt.ArrayLike, dtype: npt.DTypeLike) -> Array:
    """Return a contiguous, read-only view, copying only if the type or layout differs.

    Numba compiles again for each mix of type, layout and write flag, so users' arrays pass here.
    """
    view = np.ascontiguousarray(values, dtype).view()
    if not view.flags.aligned:
        view = view.copy()
    view.setflags(write=False)
    return view


def aligned_zeros(shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
    """Return zeros that start on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    skip = -raw.__array_interface__["data"][0] % 64
    return raw[skip : skip + size].view(dtype).reshape(shape)
