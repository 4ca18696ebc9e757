"""One input file's contents: decompressed, in UTF-8, and checked for changes while read."""

import codecs
import io
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from gradwood.runtime.errors import GradwoodError, Option
from gradwood.runtime.files import StrPath
from gradwood.tables.files.compression import detect_compression, table_in_zip, unpack
from gradwood.tables.files.temporary import TemporaryFile

MAX_LINE_BYTES = 2_000_000

_BLOCK = 1 << 18


@dataclass
class InputFile:
    name: str  # as the user knows it
    stored: Path | TemporaryFile
    stamp: tuple[int, ...] = ()  # changes whenever the file does
    size: int = 0  # as stored
    compression: str = ""
    member: str = ""  # of a zip archive
    encoding: str | None = None  # if it is not UTF-8
    verified: bool = False  # whether it was read to the end, which verifies its checksums

    @classmethod
    def at(cls, stored: StrPath | TemporaryFile, name: str) -> "InputFile":
        file = cls(name, stored if isinstance(stored, TemporaryFile) else Path(stored).absolute())
        with file._open_stored() as stream:
            status = os.fstat(stream.fileno())
            file.stamp, file.size = _stamp(status), status.st_size
            file.compression = detect_compression(stream.read(16))
            if file.compression == "zip":
                member = table_in_zip(stream, name)
                file.compression, file.member = ("", "") if member is None else ("zip", member)
        return file

    @classmethod
    def copied(cls, blocks: Iterable[bytes], name: str) -> "InputFile":
        """Return a temporary file of these bytes."""
        copy = TemporaryFile(f"a copy of {name}")
        for block in blocks:
            with copy.opened() as file:
                file.write(block)
                file.flush()
        return cls.at(copy, name)

    def decoded(self, encoding: str | None) -> "InputFile":
        """Return this file, to be read in an encoding."""
        if encoding is None or codecs.lookup(encoding).name in ("utf-8", "utf-8-sig"):
            return self
        return replace(self, encoding=encoding)

    def blocks(self, size: int = _BLOCK) -> Generator[bytes, None, None]:
        with self._open_stored() as stored:
            blocks: Iterator[bytes] = iter(partial(stored.read, size), b"")
            if self.compression:
                blocks = unpack(stored, self.compression, self.member, self.name, size)
            if self.encoding is not None:
                blocks = (text.encode() for text in codecs.iterdecode(blocks, self.encoding))
            try:
                yield from blocks
            except UnicodeError as error:
                problem = f"is not {self.encoding} text ({getattr(error, 'reason', error)})"
                option = Option("encoding", self.encoding)
                raise GradwoodError(f"{self.name} {problem}. Check ", option, ".") from error
        self.verified = True

    def open(self) -> IO[bytes]:
        if self.compression or self.encoding:
            return io.BufferedReader(_BlockStream(self.blocks(1 << 16)))
        return self._open_stored()

    def head(self, size: int) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    def lines(self) -> Iterator[str]:
        """Yield the lines with their ends, or name the one that is not text."""
        # Latin-1 only splits the bytes at every kind of line end. Each line is decoded below.
        with io.TextIOWrapper(self.open(), "latin-1", newline="") as stream:
            for number, raw in enumerate(iter(partial(stream.readline, MAX_LINE_BYTES), ""), 1):
                if len(raw) >= MAX_LINE_BYTES:
                    raise GradwoodError(
                        f"Line {number} of {self.name} is longer than the limit of "
                        f"{MAX_LINE_BYTES:,} bytes. Save the table as Parquet."
                    )
                try:
                    line = raw.encode("latin-1").decode("utf-8" if number > 1 else "utf-8-sig")
                except UnicodeDecodeError as error:
                    raise GradwoodError(
                        f"Line {number} of {self.name} is not UTF-8 text. Give its encoding: ",
                        Option("encoding", "cp1252"),
                        " for Excel's CSV in western countries, or another such as ",
                        Option("encoding", "utf-16"),
                        ".",
                    ) from error
                if "\0" in line:
                    raise GradwoodError(
                        f"Line {number} of {self.name} has NUL bytes, which UTF-8 text does not. "
                        "Remove them, or give ",
                        Option("encoding", "utf-16-le"),
                        " if that is its encoding.",
                    )
                yield line

    def materialized(self, keep_gzip: bool = False) -> "InputFile":
        """Return this file, or a decompressed UTF-8 copy, for a library that reads by path."""
        if self.encoding or (self.compression and not (keep_gzip and self.compression == "gzip")):
            return InputFile.copied(self.blocks(), self.name)
        return self

    @contextmanager
    def path(self) -> Iterator[str]:
        """Yield a path to the stored bytes that has none of the name's special characters."""
        with self._open_stored() as stream:
            if os.name == "nt":
                yield os.fspath(stream.name)
                return
            os.lseek(stream.fileno(), 0, os.SEEK_SET)  # on macOS the path shares this position
            folder = "/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"
            yield f"{folder}/{stream.fileno()}"

    def check_checksums(self) -> None:
        if self.compression and not self.verified:
            for _ in replace(self, encoding=None).blocks():
                pass
            self.verified = True

    def check_unchanged(self) -> None:
        if isinstance(self.stored, Path) and not (
            self.stored.exists() and _stamp(self.stored.stat()) == self.stamp
        ):
            raise GradwoodError(
                f"{self.name} changed while it was being read. Try again once nothing is writing "
                "to it."
            )

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Refuse a file that changes. After any error, check for a change or damage first."""
        try:
            yield
        except Exception:
            self.check_unchanged()
            self.check_checksums()
            raise
        self.check_unchanged()

    def _open_stored(self) -> IO[bytes]:
        if isinstance(self.stored, TemporaryFile):
            return self.stored.reader()
        try:
            return open(self.stored, "rb")
        except OSError as error:
            raise GradwoodError(f"{self.name} cannot be read: {error.strerror}.") from error


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """Stricter than `files.stamp`: a copy over an input may keep its size and modification time."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class _BlockStream(io.RawIOBase):
    def __init__(self, blocks: Generator[bytes, None, None]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size

    def close(self) -> None:
        self._blocks.close()
        super().close()
