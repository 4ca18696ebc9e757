"""Folders such as `region=east/`, which give a column's value for every row below them."""

import os
import re
from collections.abc import Sequence
from pathlib import PurePath
from urllib.parse import unquote_to_bytes

import pyarrow as pa

from gradwood.runtime.errors import GradwoodError
from gradwood.tables.values.arrow import Arrow, texts

_NULLS = ("", "__HIVE_DEFAULT_PARTITION__", "NULL")  # the last is DuckDB's
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}", re.ASCII)


def is_partition(folder: str) -> bool:
    return re.fullmatch(r"[^=]*[^=\s][^=]*=[^=]*", folder) is not None


def partition_columns(paths: Sequence[str]) -> dict[str, Arrow]:
    """Return each key's value for each file."""
    rows = []
    for path in paths:
        pairs = (folder.split("=") for folder in PurePath(path).parts[:-1] if is_partition(folder))
        rows.append({_unescaped(key).strip(): _unescaped(value) for key, value in pairs})
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: _column([row.get(key, "") for row in rows]) for key in keys}


def _unescaped(text: str) -> str:
    try:
        return unquote_to_bytes(os.fsencode(text)).decode()
    except UnicodeDecodeError:
        raise GradwoodError(f"{text!r} in a folder's name is not UTF-8. Rename it.") from None


def _column(values: list[str]) -> Arrow:
    cells = [None if cell in _NULLS else cell for cell in values]
    if all(_INTEGER.fullmatch(cell) for cell in cells if cell is not None):
        return texts(cells).cast(pa.int64())
    # Null has its own spelling here, so NA is a category.
    return texts(cells).dictionary_encode() if "NA" in cells else texts(cells)
