"""Compile kernels for the GPU, with the CPU's own functions inside and the CPU's rounding."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from types import FunctionType
from typing import Any

import numpy as np
from numba import cuda
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from gradwood.runtime.errors import GradwoodError
from gradwood.trees.cuda import simulation
from gradwood.trees.cuda.memory import DeviceArray, enter_context, explain_shortage
from gradwood.trees.cuda.simulation import SIMULATED

#: Threads in a block. The simulator starts a Python thread for each.
THREADS = 2 if SIMULATED else 256
#: Blocks that fill the largest card. A kernel over rows strides through whatever is left.
MAX_BLOCKS = 2 if SIMULATED else 1056

#: The assembler is free to fuse a product that names no rounding.
_FUSED = re.compile(r"\b(?:fma\.\w+|mad\.\w+|mul)\.f(?:32|64)\b")

_launching = threading.Lock()  # learners on several threads share the dispatchers and the stream


def _load_array_functions() -> None:
    """numba-cuda 0.30 registers np.row_stack with them, and NumPy 2.5 has dropped that alias."""
    if not hasattr(np, "row_stack"):
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
        try:
            import_module("numba.cuda.np.arrayobj")
        finally:
            del vars(np)["row_stack"]


if not SIMULATED:
    from cuda.core import LaunchConfig, Stream, launch

    _load_array_functions()


class Kernel:
    """A function that every thread of a grid runs, on the default stream."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self._loaded: dict[tuple[Any, ...], Any] = {}
        # Link-time optimisation would make the machine code from something other than the PTX.
        self.dispatcher = cuda.jit(function) if SIMULATED else cuda.jit(function, lto=False)

    def launch(self, blocks: int, threads: int, *arguments: Any) -> None:
        """Start the kernel on device arrays and numbers, and return without waiting for it."""
        if not blocks:
            return
        with _launching:
            if SIMULATED:
                self.dispatcher[int(blocks), threads](*map(simulation.with_fields, arguments))
                return
            try:
                self._launch(int(blocks), threads, arguments)
            except Exception as error:
                explain_shortage(error, "room for a kernel")
                raise

    def _launch(self, blocks: int, threads: int, arguments: tuple[Any, ...]) -> None:
        """Numba's own launch describes each array anew, and takes longer than most kernels."""
        enter_context()
        kinds: list[Any] = []
        words: list[Any] = []
        for argument in arguments:
            if hasattr(argument, "gpu_data"):
                kind, own = vars(argument).get("_as_argument") or _describe(argument)
            else:
                kind, own = type(argument), (argument,)
            kinds.append(kind)
            words += own
        if (loaded := self._loaded.get(key := tuple(kinds))) is None:
            compiled = self.compile(tuple(map(self.dispatcher.typeof_pyval, arguments)))
            loaded = self._loaded[key] = compiled.library.get_cufunc().kernel
        launch(_default_stream(), LaunchConfig(grid=blocks, block=threads), loaded, *words)

    def compile(self, signature: tuple[Any, ...]) -> Any:
        """Return the kernel for these types, rounding as the CPU does."""
        with _unfused():
            compiled = self.dispatcher.compile(signature)
        if _FUSED.search(compiled.library.get_asm_str()):
            raise GradwoodError(
                "This numba-cuda fuses multiplications with additions, so its models would differ "
                "from the CPU's. Install the version that gradwood's 'cuda' extra names."
            )
        return compiled

    def over(self, size: int, *arguments: Any) -> None:
        """Launch a kernel that strides through range(size)."""
        self.launch(blocks_for(size), THREADS, *arguments)


def _describe(array: DeviceArray) -> tuple[str, tuple[int, ...]]:
    """Return and keep an array's type, and the words in which Numba's kernels take it."""
    address = array.device_ctypes_pointer.value or 0
    words = 0, 0, array.size, array.dtype.itemsize, address, *array.shape, *array.strides
    array._as_argument = described = str(array._numba_type_), words
    return described


@cache
def _default_stream() -> Any:
    return Stream.from_handle(0)


def blocks_for(size: int) -> int:
    return min(-(-size // THREADS), MAX_BLOCKS)


def device_function(function: Callable[..., Any]) -> Any:
    """Compile a helper of kernels. Only one in the kernel's own module may use `cuda`."""
    return function if SIMULATED else cuda.jit(function, device=True, forceinline=True)


@cache
def from_cpu(function: Any, formula: Any = None) -> Any:
    """Return a CPU kernel, helper or template as a device function, with all that it calls."""
    source = getattr(function, "py_func", function)
    names = dict(source.__globals__)
    for name in source.__code__.co_names:
        if isinstance(names.get(name), CPUDispatcher):
            names[name] = from_cpu(names[name])
        elif SIMULATED and name in simulation.INTRINSICS:
            names[name] = simulation.INTRINSICS[name]
    if formula is not None:
        names["formula"] = from_cpu(formula)
    return device_function(FunctionType(source.__code__, names))


@cache
def specialise(template: Callable[..., None], chosen: Any) -> Kernel:
    """Return a kernel whose calls to `formula` go to a device function."""
    return Kernel(FunctionType(template.__code__, {**template.__globals__, "formula": chosen}))


@contextmanager
def _unfused() -> Iterator[None]:
    """A fused multiply-add rounds once where the CPU rounds twice. NVVM has a switch for it, which
    numba-cuda does not pass on."""
    from numba.cuda.cudadrv import nvvm

    with global_compiler_lock:
        original = nvvm.compile_ir
        nvvm.compile_ir = partial(original, fma=False)
        try:
            yield
        finally:
            nvvm.compile_ir = original
