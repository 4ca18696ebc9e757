"""Opening files or a data frame as a `Source`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gradwood.runtime.threads import thread_count
from gradwood.runtime.workers import current
from gradwood.tables.files.find import find_files
from gradwood.tables.readers.base import PartReader
from gradwood.tables.readers.formats import open_file
from gradwood.tables.readers.frames import frame_reader
from gradwood.tables.store.source import Source
from gradwood.tables.values.options import ReadOptions


@contextmanager
def open_source(
    data: Any, options: ReadOptions | None = None, threads: int | None = None
) -> Iterator[Source]:
    """Open a path, a glob, a list of them, "-" for standard input, or a table in memory."""
    options = options or ReadOptions()
    paths = list(data) if isinstance(data, list | tuple) else [data]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        yield Source("", lambda _: frame_reader(data), [], options)
        return
    files = find_files(paths)

    def open_part(index: int) -> PartReader:
        with files[index].watched():
            return open_file(files[index], options, thread_count(threads))

    name = "" if len(files) == 1 else ", ".join(map(os.fspath, paths[:3]))
    source = Source(name, open_part, files, options)
    for index in range(len(files) if current().size == 1 else 0):
        source.part(index)  # to refuse a bad file before any is read
    yield source
