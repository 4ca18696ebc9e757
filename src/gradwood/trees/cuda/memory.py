"""Arrays in the GPU's memory."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt
from numba import cuda
from numba.cuda.cudadrv import driver

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.cuda.simulation import SIMULATED

DeviceArray = Any

_ALIGNMENT = 16


def enter_context() -> None:
    """Give this thread the GPU's context if it has none, which Numba is slow to find out."""
    if not int(driver.driver.cuCtxGetCurrent()):
        cuda.current_context()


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
    """Copy an array to the device, by columns if that is how it lies."""
    if not values.size:
        return empty(values.shape, values.dtype)
    order: Any = "F" if values.flags.fnc else "C"
    copy = empty((values.size,), values.dtype)
    copy.copy_to_device(values.ravel(order))  # flat, since Numba trips on a new axis's stride of 0
    return copy.reshape(values.shape, order=order)


class Parcel:
    """Small arrays that cross the bus in one copy, since a copy costs by the call.

    Each is named with its (shape, dtype), and is then an attribute of `host` and of `device`.
    """

    def __init__(self, **layout: tuple[tuple[int, ...], npt.DTypeLike]) -> None:
        sizes = [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layout.values()]
        starts = np.cumsum([0] + [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]).tolist()
        self._here = np.zeros(starts[-1], np.uint8)
        self._there = upload(self._here)
        self.host, self.device = SimpleNamespace(), SimpleNamespace()
        for (name, (shape, dtype)), start, size in zip(layout.items(), starts, sizes, strict=False):
            part = slice(start, start + size)
            setattr(self.host, name, self._here[part].view(dtype).reshape(shape))
            there = self._there[part].view(dtype).reshape(shape) if size else empty(shape, dtype)
            setattr(self.device, name, there)

    def send(self) -> None:
        """Copy to the device, after the kernels launched so far and before any later one."""
        if SIMULATED:
            self._there.copy_to_device(self._here)
        else:  # Numba's checks of the two layouts would take many times as long as the copy
            enter_context()
            driver.host_to_device(self._there, self._here, self._here.size)

    def fetch(self) -> None:
        """Wait for the kernels launched so far, and copy from the device."""
        if SIMULATED:
            self._there.copy_to_host(self._here)
        else:
            enter_context()
            driver.device_to_host(self._here, self._there, self._here.size)
