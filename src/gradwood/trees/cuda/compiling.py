"""Compile kernels for the GPU, with the CPU's own functions inside and the CPU's rounding."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FunctionType
from typing import Any

from numba import cuda
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from gradwood.runtime.errors import GradwoodError
from gradwood.trees.cuda import simulation

SIMULATED = bool(cuda.config.ENABLE_CUDASIM)

#: Threads in a block. The simulator starts a Python thread for each.
THREADS = 2 if SIMULATED else 256
#: Blocks that fill the largest card. A kernel over rows strides through whatever is left.
MOST_BLOCKS = 2 if SIMULATED else 1056

#: The assembler is free to fuse a product that names no rounding.
_FUSED = re.compile(r"\b(?:fma\.\w+|mad\.\w+|mul)\.f(?:32|64)\b")

_launching = threading.Lock()  # learners on several threads share the dispatchers and the stream

if not SIMULATED:
    cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = 0  # the top of a tree has few nodes to search


class Kernel:
    """A function that every thread of a grid runs, on the default stream."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        if SIMULATED:
            self.dispatcher = cuda.jit(function)
        else:
            # Link-time optimisation would make the machine code from something other than the PTX.
            self.dispatcher = cuda.jit(function, lto=False)
            self.dispatcher.compile = partial(_compile_unfused, self.dispatcher.compile)

    def launch(self, blocks: int, threads: int, *arguments: Any) -> None:
        if SIMULATED:
            arguments = tuple(map(simulation.with_fields, arguments))
        if blocks:
            with _launching:
                self.dispatcher[int(blocks), threads](*arguments)

    def over(self, size: int, *arguments: Any) -> None:
        """Launch a kernel that strides through range(size)."""
        self.launch(blocks_for(size), THREADS, *arguments)


def blocks_for(size: int) -> int:
    return min(-(-size // THREADS), MOST_BLOCKS)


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


def _compile_unfused(compile_kernel: Callable[[Any], Any], signature: Any) -> Any:
    with _unfused():
        compiled = compile_kernel(signature)
    if _FUSED.search(compiled.library.get_asm_str()):
        raise GradwoodError(
            "This numba-cuda fuses multiplications with additions, so its models would differ "
            "from the CPU's. Install the version that gradwood's 'cuda' extra names."
        )
    return compiled
