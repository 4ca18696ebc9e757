"""Declare kernels, their helpers and their records."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from gradwood.runtime.kernels.numba_internals import KERNELS, Subroutine, make_kernel

F = TypeVar("F", bound=Callable[..., Any])

_entry_points: dict[Any, Any] = {}


def kernel(function: F) -> F:
    """Compile a serial function over arrays that its caller allocated and validated."""
    return cast(F, make_kernel(function))


def inline(function: F) -> F:
    """Compile a small helper that LLVM copies into each kernel that calls it."""
    return cast(F, Subroutine(function, forceinline=True))


def subroutine(function: F) -> F:
    """Compile a part of a kernel that stays a function, so its loops have all the registers."""
    return cast(F, Subroutine(function))


def registry() -> dict[str, list[Any]]:
    """Name each kernel made so far, with the signatures that it has compiled or loaded."""
    return {f"{each.__module__}.{each.__qualname__}": each.signatures for each in KERNELS}


def record_dtype(record: type) -> np.dtype[np.void]:
    """Return a dtype of a class's scalar fields. In a kernel, its records act as instances."""
    kinds = {int: np.int64, bool: np.int64, float: np.float64}
    fields = [(name, kinds[kind]) for name, kind in record.__annotations__.items() if kind in kinds]
    return np.dtype(fields, align=True)


def compiled_for(function: F, *arguments: Any) -> F:
    """Return a kernel's machine code for arguments like these. It takes them unchecked.

    Numba spends microseconds on each call working out the types inside named tuples.
    """
    key = (function, _describe(arguments))
    if key not in _entry_points:
        _entry_points[key] = cast(Any, function).compile(tuple(map(numba.typeof, arguments)))
    return _entry_points[key]


def _describe(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, value.flags.carray
    return tuple(map(_describe, value)) if isinstance(value, tuple) else type(value)
