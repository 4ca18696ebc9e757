"""A temporary file for what is read once and needed again."""

import math
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import numpy as np

from gradwood.runtime import scratch
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import current

_ALIGNMENT = 16


#: Returns the value that was put in a spool.
Ticket = Callable[[], Any]


def allowance() -> int:
    """Return the bytes that are too few to be worth a file."""
    return min(2**28, scratch.limit() // 16)


class Spool:
    """Holds values in memory up to the allowance, and the rest in a file.

    The file has no name, so it goes with the last ticket however the process ends. It is read
    rather than mapped, so that its pages never count as the process's own.
    """

    def __init__(self, in_memory: bool = False) -> None:
        self._room = math.inf if in_memory else allowance()
        self._folder = os.fspath(scratch.folder())
        self._whose = f" on worker {current().rank}" if current().size > 1 else ""
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def put(self, value: Any) -> Ticket:
        """Store a value made of NumPy's and Arrow's arrays."""
        if self._room == math.inf:
            return lambda: value
        buffers: list[pickle.PickleBuffer] = []
        frame = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        parts = [memoryview(frame), *(buffer.raw() for buffer in buffers)]
        index = np.array([len(parts), *map(len, parts)], np.int64)
        with self._lock:
            self._room -= int(index.sum())
            if self._room >= 0:
                return lambda: value
        with self._opened() as file:
            offset = file.seek(0, os.SEEK_END)
            file.write(index)
            for part in parts:
                file.write(part)
                file.write(bytes(-len(part) % _ALIGNMENT))
            file.flush()
        return partial(self._read, offset)

    def _read(self, offset: int) -> Any:
        with self._opened() as file:
            file.seek(offset)
            (count,) = np.frombuffer(file.read(8), np.int64)
            sizes = np.frombuffer(file.read(8 * count), np.int64)
            starts = np.append(0, np.cumsum(sizes + -sizes % _ALIGNMENT))
            data = np.empty(starts[-1], np.uint8)
            file.readinto(data)
        frame, *buffers = (
            data[at : at + size].data for at, size in zip(starts, sizes, strict=False)
        )
        return pickle.loads(frame, buffers=buffers)  # only this object can write to the file

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with self._lock:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(dir=self._folder, prefix="gradwood-")  # noqa: SIM115
                    weakref.finalize(self, _discard, self._file)
                yield self._file
        except OSError as error:
            raise GradwoodError(
                f"Could not keep the table's rows in {self._folder}{self._whose}: "
                f"{error.strerror}. Make room there, or choose another folder with --scratch."
            ) from error


def _discard(file: Any) -> None:
    file.raw.close()  # without a flush, which a full disk would refuse again
