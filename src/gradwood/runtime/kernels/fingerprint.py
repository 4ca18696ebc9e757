"""A digest of all the source that is compiled into a kernel, so that stale code is never run."""

import hashlib
from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from gradwood.runtime.files import stamp


class Source:
    """A function to compile. Its file is read now, since an upgrade may replace it later."""

    def __init__(self, function: Callable[..., Any], inlined: bool) -> None:
        self.py_func, self.inlined = function, inlined
        self.name = f"{function.__module__}.{function.__qualname__}"
        self.file = function.__code__.co_filename
        self._file_digest = _digest(self.file, stamp(self.file))

    def fingerprint(self) -> str:
        """Hash what the machine code depends on. Neither paths nor Python's version count."""
        parts = {self.name, *_COMPILER, *self._dependencies(set())}
        return hashlib.sha256("\n".join(sorted(parts)).encode()).hexdigest()

    def _dependencies(self, seen: set["Source"]) -> Iterator[str]:
        """Yield the digests of this file and its callees', and what each global name means."""
        seen.add(self)
        yield self._file_digest
        names, own = set(_names(self.py_func.__code__)), self.py_func.__globals__
        modules = [each for each in map(own.get, names) if type(each) is ModuleType]
        scopes = [vars(module) for module in modules if module.__name__.startswith("gradwood")]
        for scope, name in product([own, *scopes], names):
            value = scope.get(name)
            if isinstance(value, Source):
                yield f"{name}={value.name} {value.inlined}"
                if value not in seen:
                    yield from value._dependencies(seen)
            elif value is not None and (constant := _constant(value)):
                yield f"{name}={constant}"


def _constant(value: Any) -> str | None:
    if isinstance(value, int | float | str | np.generic | np.ndarray):
        array = np.asarray(value)
        return f"{array.dtype.descr}{array.tolist()}"
    if isinstance(value, tuple):
        return f"{getattr(value, '_fields', '')}{[*map(_constant, value)]}"
    if isinstance(value, np.dtype):
        return str(value.descr)
    if isinstance(value, type):  # a named tuple, or a type of number under another name
        return f"{value.__name__}{getattr(value, '_fields', '')}"
    return getattr(value, "intrinsic_path", None)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


@cache
def _digest(file: str | Path, _stamp: object = None) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


_HERE = Path(__file__).parent
_COMPILER = [
    _digest(file)
    for pattern in ("compiler/[a-z]*.py", "signatures.py", "linking.py")
    for file in _HERE.glob(pattern)
]
