"""Temporary files. They have no names, so they are private and never outlive the process."""

import io
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from gradwood.runtime import scratch
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.runtime.workers import current


class TemporaryFile:
    """A file that is made on first use, and lasts as long as this object.

    contents  what it holds, for the message about a full disk
    """

    def __init__(self, contents: str) -> None:
        self._contents, self._folder = contents, os.fspath(scratch.folder())
        self._on_worker = f" on worker {current().rank}" if current().size > 1 else ""
        self._file: Any = None

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """Yield the one stream that writes to the file."""
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._folder, prefix="gradwood-")  # noqa: SIM115
                # Closing the raw file avoids a flush, which a full disk would refuse again.
                weakref.finalize(self, self._file.raw.close)
            yield self._file
        except OSError as error:
            raise GradwoodError(
                f"Could not keep {self._contents} in {self._folder}{self._on_worker}: "
                f"{error.strerror}. Make room there, or choose another folder with TMPDIR or, in "
                "training, ",
                Option("scratch"),
                ".",
            ) from error

    def reader(self) -> IO[bytes]:
        """Return a new stream with an independent position."""
        with self.opened() as file:
            if os.name == "nt":
                return open(file.name, "rb", opener=lambda p, f: os.open(p, f | os.O_TEMPORARY))  # type: ignore[attr-defined]
            return io.BufferedReader(_PositionalReader(file))


class _PositionalReader(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._file.fileno()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, os.fstat(self.fileno()).st_size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        block = os.pread(self.fileno(), len(buffer), self._position)
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)
