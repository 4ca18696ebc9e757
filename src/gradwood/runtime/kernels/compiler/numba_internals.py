"""Everything that builds on Numba's private classes: from a Python function to object code."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import numba
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target

from gradwood.runtime.kernels.compiler.entry_point import emit_entry_point
from gradwood.runtime.kernels.linking import ENTRY_POINT, ObjectCode

# Without Numba's runtime a kernel cannot allocate, and in return counts no references:
# those atomic updates are slow, and threads that share an array would contend for them.
_OPTIONS: dict[str, Any] = {
    "nopython": True,
    "error_model": "numpy",
    "fastmath": False,
    "_nrt": False,
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
}
#: Numba's helpers that only pass their arguments on to the C library.
_IN_C_LIBRARY = ("numba_ldexp", "numba_ldexpf")


def compile_kernel(function: Callable[..., Any], arguments: tuple[Any, ...]) -> ObjectCode:
    """Return self-contained machine code that Python can call with arguments like these."""
    with global_compiler_lock:
        dispatcher = _dispatcher(function, False)
        signature = tuple(map(numba.typeof, arguments))
        dispatcher.compile(signature)
        compiled = dispatcher.overloads[signature]
        library = _KernelLibrary(compiled.target_context.codegen(), function.__qualname__)
        module = library.create_ir_module(ENTRY_POINT)
        with compiled.target_context.push_code_library(library):
            emit_entry_point(compiled.target_context, module, compiled.fndesc)
        library.add_ir_module(module)
        library.add_linking_library(compiled.library)
        library.finalize()
        return library.object_code()


def function_type(function: Callable[..., Any], inlined: bool) -> Any:
    """Return the type through which compiled code calls a function."""
    return numba.types.Dispatcher(_dispatcher(function, inlined))


@cache
def _dispatcher(function: Callable[..., Any], inlined: bool) -> Any:
    return _Subroutine(function, forceinline=inlined)


def find_intrinsic(path: str) -> Any:
    """Return the intrinsic that "module.name" names in this package."""
    module, name = path.split(".")
    return getattr(import_module(f"{__package__}.{module}"), name)


@cache
def intrinsic_type(path: str) -> Any:
    with global_compiler_lock:
        found = find_intrinsic(path)
        # The import may have declared types and operators, in the middle of a compilation.
        cpu_target.typing_context.refresh()
        cpu_target.target_context.refresh()
        return cpu_target.typing_context.resolve_value_type(found)


class _Subroutine(CPUDispatcher):
    """Stops at LLVM's IR, which the calling kernel optimises and turns into machine code.

    Numba would do both again at every level of calls, which doubles the wait.
    """

    def __init__(self, function: Callable[..., Any], **options: bool) -> None:
        super().__init__(
            function, targetoptions=options | _OPTIONS, pipeline_class=_SubroutineCompiler
        )

    def add_overload(self, result: Any) -> None:
        self.overloads[tuple(result.signature.args)] = result


class _SubroutineCompiler(Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        context = self.state.targetctx
        self.state.flags.no_compile = True
        self.state.library = _SubroutineLibrary(context.codegen(), function.__qualname__)
        result = super().compile_extra(function)._replace(entry_point=object())
        context.insert_user_function(result.entry_point, result.fndesc, [result.library])
        return result


class _Library(JITCodeLibrary):
    """Skips Numba's early rounds, which only prune reference counts, and its execution engine."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _SubroutineLibrary(_Library):
    def add_ir_module(self, module: Any) -> None:
        attributes = next(f for f in module.functions if not f.is_declaration).attributes
        if "alwaysinline" not in attributes:
            attributes.add("noinline")
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        pass


class _KernelLibrary(_Library):
    def _optimize_final_module(self) -> None:
        module = self._final_module
        self._finalize_dynamic_globals()
        # As a constant, an address in this process would pass into the code unseen.
        kept = {ENTRY_POINT, *self._dynamic_globals}
        for each in (*module.functions, *module.global_variables):
            if not each.is_declaration and each.name not in kept:
                each.linkage = "internal"  # so that unused arguments and globals are dropped
        passes, builder = self._codegen._module_pass_manager()
        passes.run(module, builder)

    def object_code(self) -> ObjectCode:
        module = self._final_module
        if any(each.name in self._dynamic_globals for each in module.global_variables):
            raise TypeError(
                f"The kernel {self.name} holds an address in this process, such as that of a large "
                "global array. Pass the value as an argument."
            )
        declared = *module.functions, *module.global_variables
        for each in declared:
            if each.name in _IN_C_LIBRARY:
                each.name = each.name.removeprefix("numba_")
        imports = [each.name for each in declared if each.is_declaration]
        imports = [name for name in imports if not name.startswith("llvm.")]
        if helpers := [name for name in imports if name.lower().startswith(("numba", "nrt"))]:
            raise TypeError(
                f"The kernel {self.name} calls {', '.join(helpers)}. A kernel runs without Numba, "
                "so it may call only the C library."
            )
        return ObjectCode(self._codegen._tm.emit_object(module), imports)
