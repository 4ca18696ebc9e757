"""A temporary file for what is read once and needed again."""

import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from gradwood.runtime import scratch
from gradwood.runtime.errors import GradwoodError

_ALIGNMENT = 16


class Spool:
    """The file has no name, so it goes with this object however the process ends.

    It is read rather than mapped, so that its pages never count as the process's own.
    """

    def __init__(self) -> None:
        self._folder = os.fspath(scratch.folder())
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def put(self, value: Any) -> int:
        """Store a value made of NumPy's and Arrow's arrays, and return its ticket for `get`."""
        buffers: list[pickle.PickleBuffer] = []
        frame = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        parts = [memoryview(frame), *(buffer.raw() for buffer in buffers)]
        index = np.array([len(parts), *map(len, parts)], np.int64)
        with self._opened() as file:
            ticket: int = file.seek(0, os.SEEK_END)
            file.write(index)
            for part in parts:
                file.write(part)
                file.write(bytes(-len(part) % _ALIGNMENT))
            file.flush()
        return ticket

    def get(self, ticket: int) -> Any:
        with self._opened() as file:
            file.seek(ticket)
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
                f"Could not keep the table's rows in {self._folder}: {error.strerror}. Make room "
                "there, or choose another folder with TMPDIR."
            ) from error


def _discard(file: Any) -> None:
    file.raw.close()  # without a flush, which a full disk would refuse again
