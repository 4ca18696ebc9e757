"""UBJSON, written in the subset that XGBoost reads. NumPy arrays stand for typed arrays."""

import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from gradwood.runtime.errors import GradwoodError

MAX_DEPTH = 64

_CODES = {"i": "b", "U": "B", "I": "h", "l": "i", "L": "q", "d": "f", "D": "d"}
_SCALARS = {ord(marker): struct.Struct(">" + code) for marker, code in _CODES.items()}
_DTYPES = {ord(marker): np.dtype(">" + code) for marker, code in _CODES.items()}
_ARRAY_HEADS = {
    dtype.newbyteorder("="): (b"[$%c#L" % marker, dtype) for marker, dtype in _DTYPES.items()
}
_DTYPE_OF_HEAD = dict(_ARRAY_HEADS.values())
_LENGTHS = {marker: _SCALARS[marker] for marker in b"iUIlL"}
_CONSTANTS = {ord("Z"): None, ord("T"): True, ord("F"): False}
_OBJECT, _END_OBJECT, _ARRAY, _END_ARRAY, _TYPED, _COUNTED, _STRING, _CHARACTER = b"{}[]$#SC"
_CONTAINERS = (_ARRAY, _OBJECT)
_LONG, _LONG_LENGTH = ord("L"), struct.Struct(">Q")


def dumps(value: Any) -> bytes:
    """Encode dicts, lists, strings, numbers and arrays. Floats are written as float32."""
    parts: list[bytes] = []
    _write(value, parts.append)
    return b"".join(parts)


def _length(size: int) -> bytes:
    return b"L" + size.to_bytes(8, "big")


@lru_cache(256)  # every tree has the same keys
def _key(key: str) -> bytes:
    encoded = key.encode()
    return _length(len(encoded)) + encoded


def _write(value: Any, emit: Callable[[bytes], None]) -> None:
    if isinstance(value, np.ndarray):
        head, dtype = _ARRAY_HEADS[value.dtype]
        emit(head + value.size.to_bytes(8, "big") + value.astype(dtype).tobytes())
    elif isinstance(value, str):
        encoded = value.encode()
        emit(b"S" + _length(len(encoded)) + encoded)
    elif isinstance(value, dict):
        emit(b"{")
        for key in sorted(value):
            emit(_key(key))
            _write(value[key], emit)
        emit(b"}")
    elif isinstance(value, list | tuple):
        emit(b"[#" + _length(len(value)))
        for item in value:
            _write(item, emit)
    elif value is None or isinstance(value, bool):
        emit({None: b"Z", True: b"T", False: b"F"}[value])
    elif isinstance(value, int | np.integer):
        bits = max(int(value), ~int(value)).bit_length()
        marker = b"i" if bits < 8 else b"I" if bits < 16 else b"l" if bits < 32 else b"L"
        emit(marker + _SCALARS[marker[0]].pack(value))
    else:
        emit(b"d" + struct.pack(">f", np.float32(value)))


def loads(content: bytes) -> Any:
    """Decode one value. Typed arrays are big-endian views of `content`."""
    try:
        value, end = _read(content, 0, 0)
    except (IndexError, struct.error):
        raise GradwoodError("it ends in the middle of a value") from None
    except UnicodeDecodeError:
        raise GradwoodError("it holds a string that is not UTF-8") from None
    if end != len(content):
        raise GradwoodError(f"it goes on after its end at byte {end}")
    return value


def _read(content: bytes, at: int, depth: int) -> tuple[Any, int]:
    """Return the value that starts at byte `at`, and the position after it."""
    marker = content[at]
    at += 1
    if marker in _CONTAINERS:
        if depth == MAX_DEPTH:
            raise GradwoodError(f"it is nested more than {MAX_DEPTH} levels deep")
        return (_read_array if marker == _ARRAY else _read_object)(content, at, depth + 1)
    if marker == _STRING:
        return _read_string(content, at)
    if marker in _SCALARS:
        return _SCALARS[marker].unpack_from(content, at)[0], at + _SCALARS[marker].size
    if marker in _CONSTANTS:
        return _CONSTANTS[marker], at
    if marker == _CHARACTER:
        return chr(content[at]), at + 1
    raise GradwoodError(f"byte {at - 1} does not start a value")


def _read_length(content: bytes, at: int, item_size: int) -> tuple[int, int]:
    layout = _LENGTHS.get(content[at])
    if layout is None:
        raise GradwoodError(f"byte {at} does not start a length")
    (length,) = layout.unpack_from(content, at + 1)
    after = at + 1 + layout.size
    if not 0 <= length * item_size <= len(content) - after:
        raise GradwoodError(
            f"byte {at} declares a length of {length}, but {len(content) - after} bytes remain"
        )
    return length, after


def _read_string(content: bytes, at: int) -> tuple[str, int]:
    length, at = _read_length(content, at, 1)
    return content[at : at + length].decode(), at + length


def _read_object(content: bytes, at: int, depth: int) -> tuple[dict[str, Any], int]:
    members: dict[str, Any] = {}
    size, unpack = len(content), _LONG_LENGTH.unpack_from
    while content[at] != _END_OBJECT:
        # Nearly every entry of a model is a typed array with long lengths: read it without calls.
        if content[at] == _LONG:
            head = at + 9 + unpack(content, at + 1)[0]
            if (dtype := _DTYPE_OF_HEAD.get(content[head : head + 5])) is not None:
                (length,) = unpack(content, head + 5)
                if (end := head + 13 + length * dtype.itemsize) <= size:
                    key = content[at + 9 : head].decode()
                    members[key], at = np.frombuffer(content, dtype, length, head + 13), end
                    continue
        key, at = _read_string(content, at)
        members[key], at = _read(content, at, depth)
    return members, at + 1


def _read_array(content: bytes, at: int, depth: int) -> tuple[Any, int]:
    if content[at] == _TYPED:
        dtype = _DTYPES.get(content[at + 1])
        if dtype is None or content[at + 2] != _COUNTED:
            raise GradwoodError(f"byte {at} does not start an array of numbers")
        length, at = _read_length(content, at + 3, dtype.itemsize)
        return np.frombuffer(content, dtype, length, at), at + length * dtype.itemsize
    items = []
    if content[at] == _COUNTED:
        length, at = _read_length(content, at + 1, 1)
        for _ in range(length):
            item, at = _read(content, at, depth)
            items.append(item)
        return items, at
    while content[at] != _END_ARRAY:
        item, at = _read(content, at, depth)
        items.append(item)
    return items, at + 1
