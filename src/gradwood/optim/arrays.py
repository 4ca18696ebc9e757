"""SGD's dealings with NumPy parameters. `tensors` has the same functions for PyTorch's."""

from typing import Any

import numpy as np

from gradwood.optim.update import Factors, whole_array_step
from gradwood.runtime.arrays import Array
from gradwood.runtime.threads import thread_count

FUSED_TYPES = {np.dtype(np.float32): np.float32, np.dtype(np.float64): np.float64}


def is_trainable(parameter: Any) -> bool:
    return (
        isinstance(parameter, np.ndarray)
        and parameter.dtype.kind in "fc"
        and parameter.flags.writeable
    )


def own_gradient(parameter: Array) -> Any:
    return getattr(parameter, "grad", None)


def conform(values: Any, parameter: Array) -> Array:
    """Return the values as an array of the parameter's type, copying only if need be."""
    if hasattr(values, "detach"):
        values = values.detach().to_dense().cpu()
        values = (values.float() if values.element_size() < 4 else values).numpy()
    return np.asarray(values).astype(parameter.dtype, casting="same_kind", copy=False)


def new_buffer(parameter: Array) -> Array:
    return np.zeros_like(parameter)


def address(values: Array, parameter: Array) -> int:
    """Return where the values lie, if they are one block in the parameter's order, or else 0."""
    flags = values.flags
    alike = flags.c_contiguous if parameter.flags.c_contiguous else flags.f_contiguous
    return values.ctypes.data if alike and flags.aligned else 0


def size(parameter: Array) -> int:
    return parameter.size


def fusing_threads() -> int:
    """Return the threads for the fused pass, or 0 if it must not be used."""
    return thread_count()


def mark_changed(parameters: list[Array]) -> None:
    """Arrays keep no record of writes."""


def step(parameter: Array, gradient: Array, buffer: Any, first: bool, factors: Factors) -> None:
    """Update a parameter that can't be fused. Half precision is rounded once, at the end."""
    wide = np.promote_types(parameter.dtype, np.float32)
    value = parameter.astype(wide, copy=False)
    old = None if buffer is None or first else buffer.astype(wide, copy=False)
    velocity = whole_array_step(value, gradient.astype(wide, copy=False), old, factors)
    if buffer is not None:
        buffer[...] = velocity
    if value is not parameter:
        parameter[...] = value


def copy(values: Array) -> Array:
    return values.copy("K")
