"""Allocate and copy arrays in the GPU's memory."""

import math
from collections import namedtuple
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt
from numba import cuda

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.cuda.internals import SIMULATED, driver, enter_context

DeviceArray = Any
#: A Transfer's `device`.
DeviceArrays = Any

_ALIGNMENT = 16


def empty(shape: tuple[int, ...], dtype: npt.DTypeLike) -> DeviceArray:
    """Allocate an array, or say how much memory is lacking."""
    shape = tuple(map(int, shape))
    try:
        return cuda.device_array(shape, dtype)
    except Exception as error:
        megabytes = -(-math.prod(shape) * np.dtype(dtype).itemsize // 2**20)
        explain_shortage(error, f"{megabytes:,} MB more")
        raise


def explain_shortage(error: Exception, needed: str) -> None:
    """Raise a plainer error if this one is for lack of memory. Each library has its own type."""
    if isinstance(error, MemoryError) or "OUT_OF_MEMORY" in str(error):
        free, total = cuda.current_context().get_memory_info()
        raise GradwoodError(
            f"The GPU has too little memory: {needed} is needed, and {free / 2**20:,.0f} of its "
            f"{total / 2**20:,.0f} MB are free. Free some (PyTorch and CuPy keep theirs in pools), "
            "use fewer rows or features, or set device='cpu'."
        ) from error


def upload(values: Array) -> DeviceArray:
    """Copy an array to the device, keeping a column-major layout."""
    if not values.size:
        return empty(values.shape, values.dtype)
    order: Any = "F" if values.flags.fnc else "C"
    copy = empty((values.size,), values.dtype)
    copy.copy_to_device(values.ravel(order))  # flat, since Numba trips on a new axis's stride of 0
    return copy.reshape(values.shape, order=order)


class Transfer:
    """Small arrays that cross the bus in one copy, since a copy costs by the call.

    `host` and `device` are named tuples of arrays with the shapes and types of the examples.
    """

    def __init__(self, **examples: Array) -> None:
        sizes = [-(-example.nbytes // _ALIGNMENT) * _ALIGNMENT for example in examples.values()]
        self._host_bytes = np.zeros(sum(sizes), np.uint8)
        self._device_bytes = upload(self._host_bytes)
        parts = list(zip(examples.values(), np.cumsum([0, *sizes]).tolist(), strict=False))

        def view(buffer: DeviceArray, like: Array, start: int) -> DeviceArray:
            if buffer is self._device_bytes and not like.size:
                return empty(like.shape, like.dtype)
            return buffer[start : start + like.nbytes].view(like.dtype).reshape(like.shape)

        self.host = _named(*examples)(*(view(self._host_bytes, *part) for part in parts))
        self.device = _named(*examples)(*(view(self._device_bytes, *part) for part in parts))

    def send(self) -> None:
        """Copy to the device, after the kernels launched so far and before any later one."""
        if SIMULATED:
            self._device_bytes.copy_to_device(self._host_bytes)
        else:  # Numba's checks of the two layouts would take many times as long as the copy
            enter_context()
            driver.host_to_device(self._device_bytes, self._host_bytes, self._host_bytes.size)

    def fetch(self) -> None:
        """Wait for the kernels launched so far, and copy from the device."""
        if SIMULATED:
            self._device_bytes.copy_to_host(self._host_bytes)
        else:
            enter_context()
            driver.device_to_host(self._host_bytes, self._device_bytes, self._host_bytes.size)


@cache
def _named(*fields: str) -> Any:
    """Kernels are compiled for each class, so there is one for each list of fields."""
    return namedtuple("_".join(fields), fields)
