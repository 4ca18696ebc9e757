"""Expanding paths, globs, folders and standard input into files."""

import glob
import os
import re
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import IO

from gradwood.runtime.errors import GradwoodError, suggest
from gradwood.runtime.files import StrPath
from gradwood.runtime.workers import current
from gradwood.tables.files.input_file import InputFile
from gradwood.tables.files.partitions import is_partition

# What Spark, Dask, DuckDB, Polars and Arrow call the files of one table.
_PART = re.compile(r"(?:part|data)[-._]?\d|[0-9a-f]{8}|\d+[._]")
_MARKER = re.compile(r"_(?:SUCCESS|(?:common_)?metadata|(?:started|committed)_\d+)")


def find_files(paths: Sequence[StrPath]) -> list[InputFile]:
    """Expand globs and folders, and copy standard input and pipes to files."""
    files = []
    for given in paths:
        name = os.fspath(given)
        path = os.path.expanduser(name) or "."
        if name == "-":
            _require_one_worker("standard input")
            if sys.stdin is None:
                raise GradwoodError("Standard input is closed. Name a file in place of -.")
            files.append(_copy(sys.stdin.buffer, "standard input"))
        elif os.path.isfile(path):
            if len(paths) == 1 or not _MARKER.fullmatch(os.path.basename(path)):
                files.append(InputFile.at(path, name))
        elif os.path.exists(path) and not os.path.isdir(path):
            _require_one_worker(f"the pipe {name}")  # before opening it, which may block forever
            with open(path, "rb") as pipe:
                files.append(_copy(pipe, name))
        elif matches := files_named(path):
            files.extend(InputFile.at(match, match) for match in matches)
        else:
            raise _not_found(Path(path), name or ".")
    if not files:
        raise GradwoodError(f"{os.fspath(paths[0])} and the other files named hold no table.")
    return files


def files_named(given: StrPath) -> list[str]:
    """Return the files that a name, a glob or a data set's folder stands for, in order."""
    path = os.path.expanduser(given)
    if os.path.isdir(path):
        return _natural_sort(_parts_in(path))
    if os.path.exists(path):
        return [path] * os.path.isfile(path)
    files = set()
    for match in glob.glob(path, recursive=True):
        if os.path.isdir(match) and is_partition(Path(match).name):
            files.update(_parts_in(match))
        elif os.path.isfile(match) and not _MARKER.fullmatch(os.path.basename(match)):
            files.add(match)
    return _natural_sort(files)


def _parts_in(folder: str) -> list[str]:
    """Return the files of a folder that holds one table, and none for any other folder.

    Two tables with the same columns, such as train.csv and test.csv, must not be concatenated.
    """
    names = os.listdir(folder)
    if "_delta_log" in names:  # it keeps files that are no longer part of the table
        return []
    files = [name for name in names if os.path.isfile(os.path.join(folder, name))]
    partitions = [name for name in names if is_partition(name) and name not in files]
    files = [name for name in files if not name.startswith((".", "_"))]
    if partitions:
        files = list(filter(_PART.match, files))
    elif not (is_partition(Path(folder).name) or all(map(_PART.match, files))):
        return []
    below = [file for name in partitions for file in _parts_in(os.path.join(folder, name))]
    return [*(os.path.join(folder, name) for name in files), *below]


def _natural_sort(paths: Iterable[str]) -> list[str]:
    """Part 2 comes before part 10."""
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda n: n[0].zfill(20), path), path))


def _not_found(path: Path, name: str) -> GradwoodError:
    if (path / "_delta_log").is_dir():
        return GradwoodError(f"{name} is a Delta Lake table. Save its rows as Parquet.")
    if path.is_dir():
        ending = "parquet" if any(path.glob("*.parquet")) else "csv"
        return GradwoodError(
            f"{name} is a folder, and not one table's parts. Name a file, or the files in it with "
            f"a quoted pattern such as {os.path.join(name, f'*.{ending}')!r}."
        )
    if glob.has_magic(name):
        return GradwoodError(f"No file matches {name}.")
    beside = glob.glob("*", root_dir=path.parent)
    return GradwoodError(f"{name} does not exist: no such file.{suggest(path.name, beside)}")


def _require_one_worker(stream: str) -> None:
    if current().size > 1:
        raise GradwoodError(f"Several workers cannot share {stream}. Save it to a file first.")


def _copy(stream: IO[bytes], name: str) -> InputFile:
    return InputFile.copied(iter(partial(stream.read, 1 << 20), b""), name)
