"""JSON as XGBoost reads and writes it: strict about number types, and with few escapes."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, repeat
from typing import Any

import numpy as np

from gradwood.boost.formats.base import Content, Emit
from gradwood.boost.formats.xgboost.json_numbers import format_arrays, format_float
from gradwood.boost.formats.xgboost.records import Ragged, RecordBlocks, Records
from gradwood.runtime.errors import GradwoodError

# XGBoost decodes these five and no others, so all else is written as it is.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})
# It also leaves a backslash unescaped before any "u", as in C:\users.
_BACKSLASHES = re.compile(rb"\\\\|\\(?=u(?![0-9a-fA-F]{4}))")
#: From this size of file, msgspec repays its import.
MIN_MSGSPEC_BYTES = 2**20


def dumps(value: Any) -> bytes:
    parts: list[bytes] = []
    write(value, parts.append)
    return b"".join(parts)


def write(value: Any, emit: Emit) -> None:
    """Encode dicts, lists, strings, numbers and arrays. Floats are written as float32."""
    if isinstance(value, int | np.integer):
        emit(b"%d" % value)
    elif isinstance(value, str):
        emit(_quoted(value))
    elif isinstance(value, np.ndarray):
        emit(b"[%b]" % format_arrays(value, [value.size])[0])
    elif isinstance(value, Records):
        pieces = chain.from_iterable(zip(repeat(b","), *_columns(value)))
        next(pieces)  # no comma before the first
        emit(b"".join(pieces))
    elif isinstance(value, dict):
        emit(b"{")
        for index, key in enumerate(sorted(value)):
            emit(b"," * (index > 0) + _quoted(key) + b":")
            write(value[key], emit)
        emit(b"}")
    elif isinstance(value, list | tuple | RecordBlocks):
        emit(b"[")
        for index, item in enumerate(value):
            if index:
                emit(b",")
            write(item, emit)
        emit(b"]")
    else:
        emit(format_float(value))


def _columns(records: Records) -> Iterator[Iterable[bytes]]:
    """Yield each piece of an object, for all the objects."""
    before = b"{"
    for key, column in sorted(records.columns.items()):
        is_array = isinstance(column, Ragged)
        yield repeat(before + _quoted(key) + (b":[" if is_array else b":"))
        if isinstance(column, Ragged):
            yield format_arrays(column.joined(), column.sizes)
        elif isinstance(column, Records):
            yield from _columns(column)
        else:
            yield map({value: dumps(value) for value in set(column)}.__getitem__, column)
        before = b"]," if is_array else b","
    yield repeat(before[:-1] + b"}")


@lru_cache(256)  # every tree has the same keys
def _quoted(text: str) -> bytes:
    return f'"{text.translate(_ESCAPES)}"'.encode()


def loads(content: Content) -> Any:
    if b"\0" not in content[:4] and b"\\u" in content:  # UTF-8, as XGBoost writes it
        content = _BACKSLASHES.sub(rb"\\\\", content)
    if len(content) >= MIN_MSGSPEC_BYTES:
        import msgspec

        # It refuses NaN, Infinity, control characters and all encodings but UTF-8.
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(content)
    try:
        return json.loads(content, strict=False)
    except RecursionError:
        raise GradwoodError("it is nested too deeply") from None
    except ValueError as error:
        raise GradwoodError(f"it is not valid JSON: {error}") from None
