"""A temporary file for what is read once and needed again."""

import math
import os
import pickle
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradwood.runtime import scratch
from gradwood.tables.files.temporary import TemporaryFile

_ALIGNMENT = 16


#: Returns the value that was put in a spool.
SpoolHandle = Callable[[], Any]


def memory_allowance() -> int:
    """Return how many bytes may stay in memory rather than go to a file."""
    return min(2**28, scratch.limit() // 16)


class Spool:
    """Holds values in memory up to the allowance, and the rest in a file.

    The file has no name, so it goes with the last handle however the process ends. It is read
    rather than mapped, so that its pages never count as the process's own.
    """

    def __init__(self, in_memory: bool = False) -> None:
        self._free_bytes = math.inf if in_memory else memory_allowance()
        self._file = TemporaryFile("the table's rows")
        self._lock = threading.Lock()

    def put(self, value: Any) -> SpoolHandle:
        """Store a value made of NumPy's and Arrow's arrays."""
        if self._free_bytes == math.inf:
            return lambda: value
        buffers: list[pickle.PickleBuffer] = []
        frame = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        parts = [memoryview(frame), *(buffer.raw() for buffer in buffers)]
        index = np.array([len(parts), *map(len, parts)], np.int64)
        with self._lock:
            self._free_bytes -= int(index.sum())
            if self._free_bytes >= 0:
                return lambda: value
        with self._lock, self._file.opened() as file:
            offset = file.seek(0, os.SEEK_END)
            file.write(index)
            for part in parts:
                file.write(part)
                file.write(bytes(-len(part) % _ALIGNMENT))
            file.flush()
        return partial(self._read, offset)

    def _read(self, offset: int) -> Any:
        with self._lock, self._file.opened() as file:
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
