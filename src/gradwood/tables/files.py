"""From what the user typed to files that can be read twice, in UTF-8."""

import codecs
import glob
import gzip
import io
import os
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from gradwood.runtime.errors import GradwoodError, suggest
from gradwood.runtime.files import StrPath
from gradwood.runtime.scratch import folder as scratch_folder
from gradwood.runtime.workers import current

LONGEST_LINE = 2_000_000  # bytes

_BLOCK = 1 << 20


class Scratch:
    """Names for temporary files, in a folder that is made on first use and goes with `stack`."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._folder: str | None = None
        self._count = 0

    def new_path(self) -> Path:
        if self._folder is None:
            self._folder = self._stack.enter_context(
                tempfile.TemporaryDirectory(prefix="gradwood", dir=scratch_folder())
            )
        self._count += 1
        return Path(self._folder, str(self._count))


@dataclass(frozen=True)
class File:
    name: str  # as the user knows it
    path: Path
    gzipped: bool

    @classmethod
    def at(cls, path: StrPath, name: str) -> "File":
        try:
            with open(path, "rb") as stream:
                return cls(name, Path(path).absolute(), stream.read(2) == b"\x1f\x8b")
        except OSError as error:
            raise GradwoodError(f"{name} cannot be read: {error.strerror}.") from error

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            with (gzip.open if self.gzipped else open)(self.path, "rb") as stream:
                yield stream  # type: ignore[misc]
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise GradwoodError(
                f"{self.name} is cut off or damaged ({error}). Copy it again."
            ) from error

    def head(self, size: int) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    def lines(self) -> Iterator[str]:
        """Yield the lines with their ends, or name the one that is not text."""
        with self.open() as stream:
            text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")
            for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE), ""), 1):
                if not line.isascii() and re.search("[\udc80-\udcff]", line):
                    raise GradwoodError(
                        f"Line {number} of {self.name} is not UTF-8 text. Give its encoding, such "
                        "as --encoding cp1252 (Excel's CSV in western countries) or "
                        "--encoding utf-16."
                    )
                if "\0" in line:
                    raise GradwoodError(
                        f"Line {number} of {self.name} has NUL bytes, which UTF-8 text does not. "
                        "Remove them, or give --encoding utf-16-le if that is its encoding."
                    )
                if len(line) >= LONGEST_LINE:
                    raise GradwoodError(
                        f"Line {number} of {self.name} is longer than the limit of "
                        f"{LONGEST_LINE:,} bytes. Save the table as Parquet."
                    )
                yield line

    def in_utf8(self, encoding: str | None, scratch: Scratch) -> "File":
        """Return this file, or a copy of it turned from another encoding into UTF-8."""
        if encoding is None or codecs.lookup(encoding).name in ("utf-8", "utf-8-sig"):
            return self
        return self.copy_as_utf8(encoding, scratch)

    def copy_as_utf8(self, encoding: str, scratch: Scratch) -> "File":
        copy = replace(self, path=scratch.new_path(), gzipped=False)
        with self.open() as stream, open(copy.path, "w", encoding="utf-8", newline="") as out:
            try:
                shutil.copyfileobj(io.TextIOWrapper(stream, encoding, newline=""), out)
            except UnicodeError as error:
                raise GradwoodError(
                    f"{self.name} is not {encoding} text ({error}). Give another --encoding."
                ) from error
        return copy


def find_files(paths: Sequence[StrPath], scratch: Scratch) -> list[File]:
    """Expand globs, and copy standard input and pipes to files."""
    files = []
    for given in paths:
        name = os.fspath(given)
        path = Path(os.path.expanduser(name))
        if name == "-":
            _require_one_worker("standard input")
            files.append(_spool(sys.stdin.buffer, "standard input", scratch))
        elif os.path.isfile(path):
            files.append(File.at(path, name))
        elif os.path.isdir(path):
            ending = "parquet" if any(path.glob("*.parquet")) else "csv"
            raise GradwoodError(
                f"{name or '.'} is a folder. Name a file, or the files in it with a quoted "
                f"pattern such as {os.path.join(name, f'*.{ending}')!r}."
            )
        elif os.path.exists(path):
            _require_one_worker(f"the pipe {name}")  # before opening it, which may wait for good
            with open(path, "rb") as pipe:
                files.append(_spool(pipe, name, scratch))
        else:
            files.extend(File.at(match, match) for match in _expand(path, name))
    return files


def _require_one_worker(stream: str) -> None:
    if current().size > 1:
        raise GradwoodError(f"Several workers cannot share {stream}. Save it to a file first.")


def _spool(stream: IO[bytes], name: str, scratch: Scratch) -> File:
    path = scratch.new_path()
    with open(path, "wb") as copy:
        shutil.copyfileobj(stream, copy, _BLOCK)
    return File.at(path, name)


def files_named(given: StrPath) -> list[str]:
    """Return the files that a name or a glob stands for."""
    path = os.path.expanduser(given)
    found = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
    return list(filter(os.path.isfile, found))


def _expand(pattern: Path, name: str) -> list[str]:
    if matches := files_named(pattern):
        # Part 2 comes before part 10.
        return sorted(matches, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), path))
    if glob.has_magic(name):
        raise GradwoodError(f"No file matches {name}.")
    beside = glob.glob("*", root_dir=pattern.parent)
    raise GradwoodError(f"{name} does not exist: no such file.{suggest(pattern.name, beside)}")
