"""Choosing the reader for whatever the user gave."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.threads import thread_count
from gradwood.runtime.workers import current
from gradwood.tables.csv_file import CsvFile
from gradwood.tables.excel import Sheet
from gradwood.tables.files import File, Scratch, find_files
from gradwood.tables.frames import frame_part
from gradwood.tables.libsvm import LibSvmFile, looks_like_libsvm
from gradwood.tables.options import ReadOptions
from gradwood.tables.part import Part
from gradwood.tables.source import Source
from gradwood.tables.typed_files import JsonFile, ParquetFile

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_PACKED = {b"BZh91AY": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}


@contextmanager
def open_source(
    data: Any, options: ReadOptions | None = None, threads: int | None = None
) -> Iterator[Source]:
    """Open a path, a glob, a list of them, "-" for standard input, or a table in memory."""
    options = options or ReadOptions()
    paths = list(data) if isinstance(data, list | tuple) else [data]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        yield Source("", lambda _: frame_part(data), None, options)
        return
    with ExitStack() as stack:
        scratch = Scratch(stack)
        files = find_files(paths, scratch)
        source = Source(
            "" if len(files) == 1 else ", ".join(map(os.fspath, paths[:3])),
            lambda index: _file_part(files[index], options, scratch, thread_count(threads)),
            [max(1, file.path.stat().st_size) for file in files],
            options,
        )
        for index in range(len(files) if current().size == 1 else 0):
            source.part(index)  # to refuse a bad file before any is read
        yield source


def _file_part(file: File, options: ReadOptions, scratch: Scratch, threads: int) -> Part:
    """Tell the format by content, since standard input has no suffix and suffixes can be wrong."""
    magic = file.head(8)
    if not magic:
        raise GradwoodError(f"{file.name} is empty.")
    if re.match(rb"PAR1[\0-\x1f]", magic) or file.name.lower().endswith(".parquet"):
        return ParquetFile(file, threads)
    if magic.startswith(_WORKBOOKS):
        return Sheet(file, options)
    for start, packer in _PACKED.items():
        if magic.startswith(start):
            raise GradwoodError(f"{file.name} is packed with {packer}. Unpack it, or use gzip.")

    file = file.in_utf8(options.encoding, scratch)
    head = file.head(1 << 16)
    if options.delimiter is None:
        json = re.match(rb'\s*(\[\s*)?\{\s*["}]', head.removeprefix(codecs.BOM_UTF8))
        if json or file.name.lower().endswith((".jsonl", ".ndjson")):
            if head.startswith(codecs.BOM_UTF8):  # which DuckDB refuses in JSON
                file = file.copy_as_utf8("utf-8-sig", scratch)
            return JsonFile(file, bool(json and json[1]), threads)
        if looks_like_libsvm(head):
            return LibSvmFile(file)
    return CsvFile(file, options, scratch, threads)
