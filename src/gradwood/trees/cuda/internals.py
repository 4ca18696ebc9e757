"""Everything that uses numba-cuda's private names, or makes up for what its simulator lacks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from numba import cuda
from numba.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import driver as driver
from numba.cuda.cudadrv import nvvm as nvvm

SIMULATED = bool(cuda.config.ENABLE_CUDASIM)

#: Stand-ins for the helpers that are written in LLVM's terms.
SIMULATED_INTRINSICS: dict[str, Callable[..., Any]] = {
    "choose": lambda condition, chosen, otherwise: chosen if condition else otherwise,
    "round_to_integer": lambda value: np.int64(np.rint(value)),
    "to_float": np.float64,
    "bits_of": lambda value: np.float64(value).view(np.int64),
    "low_float": lambda word: np.uint32(word & np.uint64(2**32 - 1)).view(np.float32),
    "flat": lambda array: array.reshape(-1),
}


def lowest_capability() -> tuple[int, int]:
    """Return the oldest compute capability that the installed compiler supports."""
    return import_module("numba.cuda.cudadrv.nvrtc").get_lowest_supported_cc()


def load_array_functions() -> None:
    """numba-cuda 0.30 registers np.row_stack with them, and NumPy 2.5 has dropped that alias."""
    if not hasattr(np, "row_stack"):
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
        try:
            import_module("numba.cuda.np.arrayobj")
        finally:
            del vars(np)["row_stack"]


def enter_context() -> None:
    """Give this thread the GPU's context if it has none, which Numba is slow to find out."""
    if not int(driver.driver.cuCtxGetCurrent()):
        cuda.current_context()


@contextmanager
def unfused() -> Iterator[None]:
    """A fused multiply-add rounds once where the CPU rounds twice. NVVM has a switch for it, which
    numba-cuda does not pass on."""
    with global_compiler_lock:
        original = nvvm.compile_ir
        nvvm.compile_ir = partial(original, fma=False)
        try:
            yield
        finally:
            nvvm.compile_ir = original


def flatten(arguments: tuple[Any, ...], words: list[Any]) -> tuple[Any, ...]:
    """Append the words in which a kernel takes these arguments. Return a key for their types."""
    kinds: list[Any] = [type(arguments)]
    for each in arguments:
        if isinstance(each, tuple):
            kinds.append(flatten(each, words))
        elif hasattr(each, "gpu_data"):
            if "_as_argument" not in vars(each):
                header = 0, 0, each.size, each.dtype.itemsize, each.device_ctypes_pointer.value or 0
                each._as_argument = str(each._numba_type_), (*header, *each.shape, *each.strides)
            kinds.append(each._as_argument[0])
            words += each._as_argument[1]
        else:
            kinds.append(type(each))
            words.append(each)
    return tuple(kinds)


class _Records:
    """Records whose fields are attributes. The simulator's own let NumPy's `size` hide a field."""

    def __init__(self, records: Any) -> None:
        vars(self)["_records"] = records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> "_Records":
        return _Records(self._records[index])

    def __setitem__(self, index: Any, record: "_Records") -> None:
        self._records[index] = record._records

    def __getattr__(self, field: str) -> Any:
        return self._records[field]

    def __setattr__(self, field: str, value: Any) -> None:
        self._records[field] = value


def for_simulator(argument: Any) -> Any:
    """Return a kernel's argument with `_Records` in place of each array of records."""
    if isinstance(argument, tuple):
        return tuple.__new__(type(argument), map(for_simulator, argument))
    has_fields = hasattr(argument, "dtype") and argument.dtype.names
    return _Records(argument._ary) if has_fields else argument
