"""A disk cache of compiled kernels that cannot go stale, and that may be damaged or read-only."""

import hashlib
import logging
import pickle
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numba
import numpy as np
from numba.core import caching

_warned: set[str] = set()


class _ReadOnlyLocator(caching.InTreeCacheLocator):
    """The last resort: Numba's own locators give up on a folder that they cannot write to."""

    @classmethod
    def from_function(cls, function: Any, file: str) -> Any:
        return cls(function, file)


class _CacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = [*caching.CacheImpl._locator_classes, _ReadOnlyLocator]  # noqa: RUF012


class KernelCache(caching.FunctionCache):
    """Numba keys on a kernel's own file alone; this adds what it calls and the bounds checks."""

    _impl_class: Any = _CacheImpl

    def __init__(self, function: Callable[..., Any], compiler_file: str) -> None:
        super().__init__(function)
        self._compiler_file = compiler_file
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
        parts = sorted({_digest(self._compiler_file), *_dependencies(self._py_func, set())})
        digest = hashlib.sha256("".join(parts).encode()).hexdigest()
        return (
            *super()._index_key(signature, codegen),
            digest,
            bool(vars(numba.config)["BOUNDSCHECK"]),
        )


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
    for name in _names(function.__code__):
        value = function.__globals__.get(name)
        inner = getattr(value, "__wrapped__", value)
        if isinstance(inner, FunctionType) and inner.__module__.startswith("gradwood"):
            if inner not in seen:
                yield from _dependencies(inner, seen)
        elif isinstance(value, int | float | np.generic | np.ndarray):
            yield f"{name}={np.asarray(value).tolist()}"


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


@cache
def _digest(filename: str) -> str:
    return hashlib.sha256(Path(filename).read_bytes()).hexdigest()
