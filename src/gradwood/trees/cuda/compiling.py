"""Compile kernels for the GPU, with the CPU's own functions inside and the CPU's rounding."""

import re
import threading
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from numba import cuda

from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.jit import Compiled, Intrinsic
from gradwood.trees.cuda import internals
from gradwood.trees.cuda.internals import SIMULATED
from gradwood.trees.cuda.memory import explain_shortage

#: Threads in a block. The simulator starts a Python thread for each.
THREADS = 2 if SIMULATED else 256
#: Blocks that fill the largest card. A kernel over rows strides through whatever is left.
MAX_BLOCKS = 2 if SIMULATED else 1056

#: The assembler is free to fuse a product that names no rounding.
_FUSED = re.compile(r"\b(?:fma\.\w+|mad\.\w+|mul)\.f(?:32|64)\b")

_launching = threading.Lock()  # learners on several threads share the dispatchers and the stream


if not SIMULATED:
    from cuda.core import LaunchConfig, Stream, launch

    internals.load_array_functions()


class Kernel:
    """A function that every thread of a grid runs, on the default stream."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self._loaded: dict[tuple[Any, ...], Any] = {}
        # Link-time optimisation would make the machine code from something other than the PTX.
        self.dispatcher = cuda.jit(function) if SIMULATED else cuda.jit(function, lto=False)

    def launch(self, blocks: int, threads: int, *arguments: Any) -> None:
        """Start the kernel on device arrays, numbers and tuples of them. Don't wait for it."""
        if not blocks:
            return
        with _launching:
            if SIMULATED:
                self.dispatcher[int(blocks), threads](*map(internals.for_simulator, arguments))
                return
            try:
                self._launch(int(blocks), threads, arguments)
            except Exception as error:
                explain_shortage(error, "room for a kernel")
                raise

    def _launch(self, blocks: int, threads: int, arguments: tuple[Any, ...]) -> None:
        """Numba's own launch describes each array anew, and takes longer than most kernels."""
        internals.enter_context()
        words: list[Any] = []
        key = internals.flatten(arguments, words)
        if (loaded := self._loaded.get(key)) is None:
            compiled = self.compile(tuple(map(self.dispatcher.typeof_pyval, arguments)))
            loaded = self._loaded[key] = compiled.library.get_cufunc().kernel
        launch(_default_stream(), LaunchConfig(grid=blocks, block=threads), loaded, *words)

    def compile(self, signature: tuple[Any, ...]) -> Any:
        """Return the kernel for these types, rounding as the CPU does."""
        with internals.unfused():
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
        if isinstance(names.get(name), Compiled):
            names[name] = from_cpu(names[name])
        elif SIMULATED and name in internals.SIMULATED_INTRINSICS:
            names[name] = internals.SIMULATED_INTRINSICS[name]
        elif isinstance(names.get(name), Intrinsic):
            names[name] = names[name].definition
    if formula is not None:
        names["formula"] = from_cpu(formula)
    return device_function(FunctionType(source.__code__, names))


@cache
def specialise(template: Callable[..., None], chosen: Any) -> Kernel:
    """Return a kernel whose calls to `formula` go to a device function."""
    return Kernel(FunctionType(template.__code__, {**template.__globals__, "formula": chosen}))
