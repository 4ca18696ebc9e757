"""Everything that builds on Numba's private classes: a faster pipeline and a safer disk cache."""

import hashlib
import logging
import pickle
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core import caching
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher

# Without Numba's runtime a kernel cannot allocate, and in return counts no references:
# those atomic updates are slow, and threads that share an array would contend for them.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": False,
    "_nrt": False,
    "no_cfunc_wrapper": True,
}

KERNELS: list[Any] = []
_warned: set[str] = set()


def make_kernel(function: Callable[..., Any]) -> Any:
    """Return a cached dispatcher, and register it."""
    dispatcher = numba.njit(pipeline_class=_KernelCompiler, **_OPTIONS)(function)
    dispatcher._cache = _KernelCache(function)
    KERNELS.append(dispatcher)
    return dispatcher


class Subroutine(CPUDispatcher):
    """Stops at LLVM's IR, which the calling kernel optimises and turns into machine code.

    Numba would do both again at every level of calls, which doubles the wait on a first run.
    """

    def __init__(self, function: Callable[..., Any], **options: bool) -> None:
        options |= {"nopython": True, "no_cpython_wrapper": True, **_OPTIONS}
        super().__init__(function, targetoptions=options, pipeline_class=_SubroutineCompiler)

    def add_overload(self, result: Any) -> None:
        self.overloads[tuple(result.signature.args)] = result

    @cached_property
    def _as_kernel(self) -> Callable[..., Any]:
        return make_kernel(self.py_func)

    def __call__(self, *arguments: Any) -> Any:
        return self._as_kernel(*arguments)


class _SubroutineCompiler(Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        context = self.state.targetctx
        self.state.flags.no_compile = True
        self.state.library = _SubroutineLibrary(context.codegen(), function.__qualname__)
        result = super().compile_extra(function)._replace(entry_point=object())
        context.insert_user_function(result.entry_point, result.fndesc, [result.library])
        return result


class _KernelCompiler(Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _KernelLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class _KernelLibrary(JITCodeLibrary):
    """Optimises once. Numba's two earlier rounds only prune reference counts, absent here."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage.name == "linkonce_odr":
                function.linkage = "internal"  # so that a subroutine's unused arguments are dropped
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _SubroutineLibrary(_KernelLibrary):
    def add_ir_module(self, module: Any) -> None:
        attributes = next(f for f in module.functions if not f.is_declaration).attributes
        if "alwaysinline" not in attributes:
            attributes.add("noinline")
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _ReadOnlyLocator(caching.InTreeCacheLocator):
    """The last resort: Numba's own locators give up on a folder that they cannot write to."""

    @classmethod
    def from_function(cls, function: Any, file: str) -> Any:
        return cls(function, file)


class _CacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = [*caching.CacheImpl._locator_classes, _ReadOnlyLocator]  # noqa: RUF012


class _KernelCache(caching.FunctionCache):
    """Numba keys on a kernel's own file alone; this adds what it calls and the bounds checks."""

    _impl_class: Any = _CacheImpl

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        naming = self._impl.filename_base, self._impl.locator.get_source_stamp()
        self._cache_file = _KeyedFiles(self._cache_path, *naming)
        if isinstance(self._impl.locator, caching.UserWideCacheLocator):
            beside_source = Path(function.__code__.co_filename).with_name("__pycache__")
            self._cache_file.installed = _KeyedFiles(str(beside_source), *naming)

    def save_overload(self, signature: Any, data: Any) -> None:
        try:
            super().save_overload(signature, data)
        except OSError as error:
            _warn_once(self._cache_path, error.strerror or "it is not allowed")

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        sources = {_digest(__file__), *_dependencies(self._py_func, set()), *_fields(signature)}
        digest = hashlib.sha256("".join(sorted(sources)).encode()).hexdigest()
        checks_bounds = bool(vars(numba.config)["BOUNDSCHECK"])
        return *super()._index_key(signature, codegen), digest, checks_bounds


class _KeyedFiles(caching.IndexDataCacheFile):
    """Numba numbers its files, so processes that compile at once can swap them; these are named."""

    installed: "_KeyedFiles | None" = None  # what the installation's owner has compiled

    def load(self, key: Any) -> Any:
        return super().load(key) or (self.installed and self.installed.load(key))

    def save(self, key: Any, data: Any) -> None:
        name = self._data_name(int(hashlib.sha256(repr(key).encode()).hexdigest()[:12], 16))
        self._save_data(name, data)
        self._save_index({**self._load_index(), key: name})

    def _load_index(self) -> dict[Any, str]:
        with suppress(Exception):  # a damaged pickle may raise anything
            return dict(super()._load_index())
        return {}

    def _dump(self, value: Any) -> bytes:
        content = super()._dump(value)
        return content + _checksum(content)

    def _load_data(self, name: str) -> Any:
        """A crash may leave a file short or with zeros in it, and its machine code would be run."""
        stored = Path(self._data_path(name)).read_bytes()
        content, checksum = stored[:-4], stored[-4:]
        return pickle.loads(content) if content and checksum == _checksum(content) else None


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)


def _warn_once(folder: str, reason: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        logging.getLogger("gradwood").warning(
            f"Compiled kernels can't be saved in {folder} ({reason}), so each run compiles them "
            "again. Set NUMBA_CACHE_DIR to a folder that you can write to."
        )


def _dependencies(function: FunctionType, seen: set[FunctionType]) -> Iterator[str]:
    """Yield a digest of each source file and constant that is compiled into a function."""
    seen.add(function)
    yield _digest(function.__code__.co_filename)
    names = set(_names(function.__code__))
    modules = [each for each in map(function.__globals__.get, names) if type(each) is ModuleType]
    scopes = [vars(module) for module in modules if module.__name__.startswith("gradwood")]
    for scope, name in product([function.__globals__, *scopes], names):
        value = scope.get(name)
        inner = getattr(value, "__wrapped__", value)
        if isinstance(inner, FunctionType) and inner.__module__.startswith("gradwood"):
            if inner not in seen:
                yield from _dependencies(inner, seen)
        elif isinstance(value, int | float | np.generic | np.ndarray):
            yield f"{name}={np.asarray(value).tolist()}"


def _fields(types: Any) -> Iterator[str]:
    """Yield the field names of named tuples, since swapping two of one type keeps the signature."""
    for each in types:
        if isinstance(each, numba.types.NamedTuple | numba.types.NamedUniTuple):
            yield from (repr(each.fields), *_fields(each))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


@cache
def _digest(filename: str) -> str:
    return hashlib.sha256(Path(filename).read_bytes()).hexdigest()
