"""SGD's back end for NumPy parameters. `tensors` has the same functions for PyTorch's."""

from typing import Any, Literal

import numpy as np

from gradwood.optim.update import Factors, MemoryLayout, unfused_step
from gradwood.runtime.arrays import Array
from gradwood.runtime.threads import thread_count


def is_trainable(parameter: Any) -> bool:
    return (
        isinstance(parameter, np.ndarray)
        and parameter.dtype.kind in "fc"
        and parameter.flags.writeable
    )


def gradient_of(parameter: Array) -> Any:
    return getattr(parameter, "grad", None)


def cast_like(values: Any, parameter: Array) -> Array:
    """Return the values as an array of the parameter's type, copying only if need be."""
    if hasattr(values, "detach"):
        values = values.detach().to_dense().cpu()
        values = (values.float() if values.element_size() < 4 else values).numpy()
    return np.asarray(values).astype(parameter.dtype, casting="same_kind", copy=False)


def new_buffer(parameter: Array) -> Array:
    return np.zeros_like(parameter)


def memory_layout(parameters: list[Array], *others: list[Any]) -> MemoryLayout | None:
    """Return None unless each list's arrays are blocks of memory just like the parameters'."""
    dtype, lists = parameters[0].dtype, (parameters, *others)
    if dtype not in (np.float32, np.float64):
        return None
    for parameter, *companions in zip(*lists, strict=True):
        order: Literal["C", "F"] = "C" if parameter.flags.c_contiguous else "F"
        for a in (parameter, *companions):
            if not isinstance(a, np.ndarray) or a.shape != parameter.shape:
                return None
            if a.dtype != dtype or not (a.flags[order] and a.flags.aligned):
                return None
    if not all(a.flags.writeable for written in (parameters, *others[1:]) for a in written):
        return None
    addresses = [[a.ctypes.data for a in arrays] for arrays in lists]
    return dtype.type, [parameter.size for parameter in parameters], addresses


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
    velocity = unfused_step(value, gradient.astype(wide, copy=False), old, factors)
    if buffer is not None:
        buffer[...] = velocity
    if value is not parameter:
        parameter[...] = value


def copy(values: Array) -> Array:
    return values.copy("K")
