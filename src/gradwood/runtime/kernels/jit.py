"""The decorators that compile kernels."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher

from gradwood.runtime.kernels.cache import KernelCache

F = TypeVar("F", bound=Callable[..., Any])

# Without Numba's runtime a kernel cannot allocate, and in return counts no references:
# those atomic updates are slow, and threads that share an array would contend for them.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": False,
    "_nrt": False,
    "no_cfunc_wrapper": True,
}


def kernel(function: F) -> F:
    """Compile a serial function over arrays that its caller allocated and validated."""
    dispatcher = numba.njit(pipeline_class=_KernelCompiler, **_OPTIONS)(function)
    dispatcher._cache = KernelCache(function, compiler_file=__file__)
    return cast(F, dispatcher)


def inline(function: F) -> F:
    """Compile a small helper that LLVM copies into each kernel that calls it."""
    return cast(F, _Part(function, forceinline=True))


def subroutine(function: F) -> F:
    """Compile a part of a kernel that stays a function, so its loops have all the registers."""
    return cast(F, _Part(function))


def compiled_for(function: F, *arguments: Any) -> F:
    """Return a kernel's machine code for arguments like these. It takes them unchecked.

    Numba spends microseconds on each call working out the types inside named tuples.
    """
    key = (function, _describe(arguments))
    if key not in _entry_points:
        _entry_points[key] = cast(Any, function).compile(tuple(map(numba.typeof, arguments)))
    return _entry_points[key]


_entry_points: dict[Any, Any] = {}


def _describe(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, value.flags.carray
    return tuple(map(_describe, value)) if isinstance(value, tuple) else type(value)


class _Part(CPUDispatcher):
    """Stops at LLVM's IR, which the calling kernel optimises and turns into machine code.

    Numba would do both again at every level of calls, which doubles the wait on a first run.
    """

    def __init__(self, function: Callable[..., Any], **options: bool) -> None:
        options |= {"nopython": True, "no_cpython_wrapper": True}
        super().__init__(function, targetoptions=options | _OPTIONS, pipeline_class=_PartCompiler)

    def add_overload(self, result: Any) -> None:
        self.overloads[tuple(result.signature.args)] = result

    @cached_property
    def _whole(self) -> Callable[..., Any]:
        return kernel(self.py_func)

    def __call__(self, *arguments: Any) -> Any:
        return self._whole(*arguments)


class _PartCompiler(Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        context = self.state.targetctx
        self.state.flags.no_compile = True
        self.state.library = _PartLibrary(context.codegen(), function.__qualname__)
        result = super().compile_extra(function)._replace(entry_point=object())
        context.insert_user_function(result.entry_point, result.fndesc, [result.library])
        return result


class _KernelCompiler(Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _KernelLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class _KernelLibrary(JITCodeLibrary):
    """Optimises once. Numba's two earlier rounds serve to prune references, and here are none."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage.name == "linkonce_odr":
                function.linkage = "internal"  # so that a part's unused arguments are dropped
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _PartLibrary(_KernelLibrary):
    def add_ir_module(self, module: Any) -> None:
        attributes = next(f for f in module.functions if not f.is_declaration).attributes
        if "alwaysinline" not in attributes:
            attributes.add("noinline")
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
