"""Large arrays: in memory while the limit allows, and past it in memory-mapped files.

The files have no names, so their space is freed with the arrays, however the process ends.
"""

import math
import mmap
import os
import re
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from gradwood.runtime.arrays import Array, aligned_zeros
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.runtime.files import StrPath
from gradwood.runtime.quotas import memory_quotas
from gradwood.runtime.workers import on_this_machine

_MACHINE_SHARE = 0.8
# How much of the limit may be in use once an array is added. What is written once makes way for
# what every round rewrites, and the rest is left for temporaries.
_WRITE_ONCE_SHARE, _REWRITTEN_SHARE = 0.5, 0.75
_NEGLIGIBLE_SHARE = 1 / 4096  # such an array is not worth the time that counting takes
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?")


class _Budget(NamedTuple):
    limit: int | None = None
    folder: StrPath | None = None
    others: int = 0  # the memory that was in use, other than by these arrays, when it was set


_UNSET = _Budget()
_budget = ContextVar("budget", default=_UNSET)  # each calling thread has its own
_held: dict[int, int] = {}  # the size of each array that is in memory


@contextmanager
def limited(limit: int | None, folder: StrPath | None = None) -> Iterator[None]:
    """Set the bytes that this process may use, and the folder for the rest. None keeps either."""
    outer = _budget.get()
    budget = _Budget(
        outer.limit if limit is None else limit,
        outer.folder if folder is None else folder,
        max(0, own_memory() - _held_bytes()),
    )
    token = _budget.set(budget)
    try:
        yield
    finally:
        _budget.reset(token)


def limit() -> int:
    """Return the limit in force, in bytes."""
    configured = _budget.get().limit
    return default_limit() if configured is None else configured


def folder() -> StrPath:
    """Return the folder for scratch files."""
    try:
        return _budget.get().folder or tempfile.gettempdir()
    except OSError as error:  # Python tries to write a few bytes in each, and lists them
        raise GradwoodError(
            f"{error.strerror}: each is full or can't be written to. Make room in one, or choose "
            "another folder with ",
            Option("scratch"),
            " or TMPDIR.",
        ) from error


@cache
def default_limit() -> int:
    """Return a share of the machine's or container's memory, split among the workers on it."""
    if hasattr(os, "sysconf"):  # prediction asks for the limit, and importing psutil takes time
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        import psutil

        physical = psutil.virtual_memory().total
    return int(min([physical, *memory_quotas()]) * _MACHINE_SHARE) // on_this_machine()


def parse_size(size: str | float) -> int:
    """Return the bytes in "1GB" (10**9), "1.5 GiB", "512M" or a plain number."""
    match = _SIZE.fullmatch(str(size).strip().lower())
    if match is None:
        raise GradwoodError(f"{size!r} is not an amount of memory. Write it like 1GB or 512MB.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def own_memory() -> int:
    """Return the bytes of this process that no file backs, or 0 if the system doesn't say."""
    import psutil

    try:
        memory = psutil.Process().memory_info()
    except (OSError, psutil.Error):  # /proc is not mounted, as in a chroot
        return 0
    return memory.rss - getattr(memory, "shared", memory.rss)  # only Linux counts shared pages


def zeros(
    shape: int | tuple[int, ...],
    dtype: npt.DTypeLike,
    *,
    rewritten: bool = False,
    folder: StrPath | None = None,
) -> Array:
    """Return zeros that start on a cache line.

    An array that is `rewritten` every round is the last to go to disk. With a `folder`, the array
    is in a file there whatever the limit.
    """
    shape = shape if isinstance(shape, tuple) else (shape,)
    size = math.prod(map(int, shape)) * np.dtype(dtype).itemsize
    if size < (max(mmap.PAGESIZE, limit() * _NEGLIGIBLE_SHARE) if folder is None else 1):
        return aligned_zeros(shape, dtype)
    # The system doesn't count zeros until they are written to, so they are counted here too.
    used = max(own_memory(), _budget.get().others + _held_bytes())
    share = _REWRITTEN_SHARE if rewritten else _WRITE_ONCE_SHARE
    if folder is not None or used + size > limit() * share:
        return np.frombuffer(_mapped_file(size, folder), dtype).reshape(shape)
    array = aligned_zeros(shape, dtype)
    _held[id(array.base)] = size
    weakref.finalize(array.base, _held.pop, id(array.base), None)
    return array


def on_disk(array: Array) -> bool:
    """Return whether an array is, or is a view of, one that `zeros` put in a file."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(getattr(base, "obj", base), mmap.mmap)


def _held_bytes() -> int:
    return sum(_held.copy().values())  # any thread may free an array meanwhile


def _mapped_file(size: int, where: StrPath | None) -> mmap.mmap:
    where = folder() if where is None else where
    try:
        with tempfile.TemporaryFile(dir=where, prefix="gradwood-") as file:
            # With the space reserved, a full disk is an error here and not a SIGBUS later.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                for start in range(0, size, 2**20):
                    file.write(bytes(min(2**20, size - start)))
                file.flush()
            return mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise GradwoodError(
            f"Could not put {size / 1e6:,.1f} MB of scratch data in {os.path.abspath(where)}: "
            f"{error.strerror}. Make room there, raise the memory limit, or choose another folder "
            "(with ",
            Option("scratch"),
            ", TMPDIR, or a DataIter's cache_prefix).",
        ) from error
