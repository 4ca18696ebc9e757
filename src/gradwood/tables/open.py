"""Choosing the reader for whatever the user gave."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.threads import thread_count
from gradwood.runtime.workers import current
from gradwood.tables.files.find import find_files
from gradwood.tables.files.input_file import File
from gradwood.tables.files.magic import format_of
from gradwood.tables.readers import stat_files
from gradwood.tables.readers.arff import ArffFile
from gradwood.tables.readers.arrow_files import FeatherFile, OrcFile, ParquetFile
from gradwood.tables.readers.base import Part
from gradwood.tables.readers.csv.reader import CsvFile
from gradwood.tables.readers.excel import Sheet
from gradwood.tables.readers.frames import frame_part
from gradwood.tables.readers.jsonl import JsonFile
from gradwood.tables.readers.libsvm import LibSvmFile, looks_like_libsvm
from gradwood.tables.store.source import Source
from gradwood.tables.values.options import ReadOptions

_ARROW_READERS = {reader.format: reader for reader in (ParquetFile, FeatherFile, OrcFile)}
_HEAD = 1 << 16  # bytes


@contextmanager
def open_source(
    data: Any, options: ReadOptions | None = None, threads: int | None = None
) -> Iterator[Source]:
    """Open a path, a glob, a list of them, "-" for standard input, or a table in memory."""
    options = options or ReadOptions()
    paths = list(data) if isinstance(data, list | tuple) else [data]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        yield Source("", lambda _: frame_part(data), [], options)
        return
    files = find_files(paths)

    def open_part(index: int) -> Part:
        with files[index].watched():
            return _file_part(files[index], options, thread_count(threads))

    name = "" if len(files) == 1 else ", ".join(map(os.fspath, paths[:3]))
    source = Source(name, open_part, files, options)
    for index in range(len(files) if current().size == 1 else 0):
        source.part(index)  # to refuse a bad file before any is read
    yield source


def _file_part(file: File, options: ReadOptions, threads: int) -> Part:
    if not (head := file.head(_HEAD)):
        raise GradwoodError(f"{file.name} is empty.")
    format = format_of(head, file.name, bool(options.encoding or options.delimiter))
    if format in _ARROW_READERS:
        return _ARROW_READERS[format](file, threads)
    if format in stat_files.READERS:
        return stat_files.StatFile(file, format, options.encoding)
    if format == "workbook":
        return Sheet(file, options)
    if format == "NumPy":
        return _array_part(file)

    file = file.decoded(options.encoding)
    head = file.head(_HEAD) if file.encoding else head
    if format == "ARFF" and options.skip_rows is None:
        return ArffFile(file)
    if options.delimiter is None:
        json = re.match(rb'\s*(\[\s*)?\{\s*["}]', head.removeprefix(codecs.BOM_UTF8))
        if json or file.name.lower().endswith((".jsonl", ".ndjson")):
            if head.startswith(codecs.BOM_UTF8):  # which DuckDB refuses in JSON
                file = replace(file.plain() if file.encoding else file, encoding="utf-8-sig")
            return JsonFile(file, bool(json and json[1]), threads)
        if looks_like_libsvm(head):
            return LibSvmFile(file)
    return CsvFile(file, options, threads)


def _array_part(file: File) -> Part:
    try:
        with file.plain().path() as path:
            array = np.load(path, allow_pickle=False)
    except (EOFError, MemoryError, ValueError) as error:
        raise GradwoodError(
            f"{file.name} is a NumPy file that is cut off, too large or holds pickled objects. "
            "Save the table as Parquet or CSV."
        ) from error
    if array.ndim != (1 if array.dtype.names else 2):
        raise GradwoodError(
            f"{file.name} holds a NumPy array of shape {array.shape}, not rows and columns."
        )
    part = frame_part({name: array[name] for name in array.dtype.names or ()} or array)
    part.name = file.name
    return part
