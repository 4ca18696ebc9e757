"""Declare kernels, their helpers and their records. Numba is imported only to compile one."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import update_wrapper
from types import ModuleType
from typing import Any, TypeVar, cast

import numpy as np

from gradwood.runtime.kernels.fingerprint import Source
from gradwood.runtime.kernels.linking import Linked
from gradwood.runtime.kernels.signatures import Signature
from gradwood.runtime.kernels.store import STORE

F = TypeVar("F", bound=Callable[..., Any])

_KERNELS: dict[str, "Compiled"] = {}
_compiling_threads: set[int] = set()
_loading = threading.RLock()
if hasattr(os, "register_at_fork"):  # or a child would wait forever for this lock, or for LLVM's
    os.register_at_fork(
        before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
    )


class Compiled(Source):
    """A function that kernels can call, and that Python can call as a kernel."""

    def __init__(self, function: Callable[..., Any], inlined: bool = False) -> None:
        super().__init__(function, inlined)
        update_wrapper(self, function)
        #: The code in memory, by its arguments' types and the mask of the arrays that it may write.
        self.signatures: dict[tuple[str, int], Linked] = {}
        self._functions: dict[tuple[Any, ...], Callable[..., Any]] = {}
        # Each loaded function checks its arguments, and passes any others to the one before it.
        self._newest: Callable[..., Any] = self._load_and_call

    def __call__(self, *arguments: Any) -> Any:
        return self._newest(*arguments)

    def __reduce__(self) -> str:
        return self.py_func.__qualname__  # by name, as a function is

    @property
    def _numba_type_(self) -> Any:
        return _compiler().function_type(self.py_func, self.inlined)

    def function_for(self, arguments: tuple[Any, ...]) -> Callable[..., Any]:
        signature = Signature(arguments)
        key = signature.text, signature.writable, *signature.expected
        if function := self._functions.get(key):
            return function  # with no wait for a kernel that another thread compiles
        with _loading:
            if key not in self._functions:
                self._newest = self._link(signature).function(signature.expected, self._newest)
                self._functions[key] = self._newest
            return self._functions[key]

    def _load_and_call(self, *arguments: Any) -> Any:
        return self.function_for(arguments)(*arguments)

    def _link(self, signature: Signature) -> Linked:
        for (text, writable), linked in self.signatures.items():
            if text == signature.text and not writable & ~signature.writable:
                return linked
        _KERNELS[self.name] = self
        if found := STORE.load(self, signature):
            code, writable = found
        else:
            STORE.announce_compiling(self.name)
            with compiling():
                code = _compiler().compile_kernel(self.py_func, signature.example)
            writable = signature.writable
            STORE.save(self, signature, code)
        linked = self.signatures[signature.text, writable] = Linked(self.name, code)
        return linked


class Intrinsic:
    """Stands for an operation that is written in LLVM's terms, until a kernel compiles."""

    def __init__(self, path: str) -> None:
        self.intrinsic_path = path

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"{self.intrinsic_path} works only inside a kernel.")

    @property
    def definition(self) -> Any:
        return _compiler().find_intrinsic(self.intrinsic_path)

    @property
    def _numba_type_(self) -> Any:
        return _compiler().intrinsic_type(self.intrinsic_path)


def kernel(function: F) -> F:
    """Compile a serial function over arrays that its caller allocated and validated."""
    compiled = Compiled(function)
    _KERNELS[compiled.name] = compiled
    return cast(F, compiled)


def inline(function: F) -> F:
    """Compile a small helper that LLVM copies into each kernel that calls it."""
    return cast(F, Compiled(function, inlined=True))


def subroutine(function: F) -> F:
    """Compile a part of a kernel that stays a function, so its loops have all the registers."""
    return cast(F, Compiled(function))


def intrinsic(path: str) -> Any:
    """Return the intrinsic that "module.name" names in the package `compiler`."""
    return Intrinsic(path)


def registry() -> dict[str, list[Any]]:
    """Name each kernel made so far, with the signatures that it has compiled or loaded."""
    return {name: list(each.signatures) for name, each in _KERNELS.items()}


def record_dtype(record: type) -> np.dtype[np.void]:
    """Return a dtype of a class's scalar fields. In a kernel, its records act as instances."""
    kinds = {int: np.int64, bool: np.int64, float: np.float64}
    fields = [(name, kinds[kind]) for name, kind in record.__annotations__.items() if kind in kinds]
    return np.dtype(fields, align=True)


def compiled_for(function: F, *arguments: Any) -> F:
    """Load or compile a kernel for arguments like these, and return the quickest way to call it."""
    return cast(F, cast(Compiled, function).function_for(arguments))


@contextmanager
def compiling() -> Iterator[None]:
    """Mark a stretch in which Python may not hear a signal for seconds."""
    _compiling_threads.add(threading.get_ident())
    try:
        yield
    finally:
        _compiling_threads.discard(threading.get_ident())


def is_compiling() -> bool:
    return bool(_compiling_threads)


def _compiler() -> ModuleType:
    from gradwood.runtime.kernels.compiler import numba_internals

    return numba_internals
