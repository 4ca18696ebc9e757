"""UBJSON, written in the subset that XGBoost reads. NumPy arrays stand for typed arrays."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, repeat
from typing import Any

import numpy as np

from gradwood.boost.formats.base import Content, Emit
from gradwood.boost.formats.xgboost.records import Ragged, RecordBlocks, Records
from gradwood.runtime.arrays import Array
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

#: Keys are sorted, so each tree starts with these bytes.
_TREE_START = b"{L" + _LONG_LENGTH.pack(12) + b"base_weights[$d#L"
#: Fewer trees than this are quicker to read one by one.
MIN_RECORDS = 32


def dumps(value: Any) -> bytes:
    parts: list[bytes] = []
    write(value, parts.append)
    return b"".join(parts)


def _length(size: int) -> bytes:
    return b"L" + size.to_bytes(8, "big")


@lru_cache(256)  # every tree has the same keys
def _key(key: str) -> bytes:
    encoded = key.encode()
    return _length(len(encoded)) + encoded


def write(value: Any, emit: Emit) -> None:
    """Encode dicts, lists, strings, numbers and arrays. Floats are written as float32."""
    if type(value) is int:
        emit(_integer(value))
    elif isinstance(value, np.ndarray):
        head, dtype = _ARRAY_HEADS[value.dtype]
        emit(head + value.size.to_bytes(8, "big") + value.astype(dtype).tobytes())
    elif isinstance(value, str):
        encoded = value.encode()
        emit(b"S" + _length(len(encoded)) + encoded)
    elif isinstance(value, dict):
        emit(b"{")
        for key in sorted(value):
            emit(_key(key))
            write(value[key], emit)
        emit(b"}")
    elif isinstance(value, Records):
        emit(b"".join(chain.from_iterable(zip(*_columns(value), strict=True))))
    elif isinstance(value, list | tuple | RecordBlocks):
        emit(b"[#" + _length(len(value)))
        for item in value:
            write(item, emit)
    elif value is None or isinstance(value, bool):
        emit({None: b"Z", True: b"T", False: b"F"}[value])
    elif isinstance(value, int | np.integer):
        emit(_integer(int(value)))
    else:
        emit(b"d" + struct.pack(">f", np.float32(value)))


def _integer(value: int) -> bytes:
    bits = (value if value >= 0 else ~value).bit_length()
    marker = b"i" if bits < 8 else b"I" if bits < 16 else b"l" if bits < 32 else b"L"
    return marker + _SCALARS[marker[0]].pack(value)


def _columns(records: Records) -> Iterator[Iterable[Content]]:
    """Yield each piece of an object, for all the objects."""
    yield repeat(b"{", len(records))
    for key, column in sorted(records.columns.items()):
        if isinstance(column, Ragged):
            head = _key(key) + _ARRAY_HEADS[column.dtype.newbyteorder("=")][0]
            heads = {size: head + _LONG_LENGTH.pack(size) for size in set(column.sizes)}
            yield map(heads.__getitem__, column.sizes)
            yield column.chunks()
        elif isinstance(column, Records):
            yield repeat(_key(key), len(records))
            yield from _columns(column)
        else:
            members = {value: _key(key) + dumps(value) for value in set(column)}
            yield map(members.__getitem__, column)
    yield repeat(b"}", len(records))


def loads(content: Content) -> Any:
    """Decode one value. Typed arrays are big-endian.

    A long list of trees is returned as `Records`, if they are all laid out alike.
    """
    try:
        value, end = _read(content, 0, 0)
    except (IndexError, struct.error):
        raise GradwoodError("it ends in the middle of a value") from None
    except UnicodeDecodeError:
        raise GradwoodError("it holds a string that is not UTF-8") from None
    if end != len(content):
        raise GradwoodError(f"it goes on after its end at byte {end}")
    return value


def _read(content: Content, at: int, depth: int) -> tuple[Any, int]:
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


def _read_length(content: Content, at: int, item_size: int) -> tuple[int, int]:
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


def _read_string(content: Content, at: int) -> tuple[str, int]:
    length, at = _read_length(content, at, 1)
    return content[at : at + length].decode(), at + length


def _read_object(content: Content, at: int, depth: int) -> tuple[dict[str, Any], int]:
    members: dict[str, Any] = {}
    size, unpack = len(content), _LONG_LENGTH.unpack_from
    while content[at] != _END_OBJECT:
        # Nearly every entry of a model is a typed array with long lengths: read it without calls.
        if content[at] == _LONG:
            head = at + 9 + unpack(content, at + 1)[0]
            if (dtype := _DTYPE_OF_HEAD.get(bytes(content[head : head + 5]))) is not None:
                (length,) = unpack(content, head + 5)
                if (end := head + 13 + length * dtype.itemsize) <= size:
                    key = content[at + 9 : head].decode()
                    members[key], at = np.frombuffer(content[head + 13 : end], dtype), end
                    continue
        key, at = _read_string(content, at)
        members[key], at = _read(content, at, depth)
    return members, at + 1


def _read_array(content: Content, at: int, depth: int) -> tuple[Any, int]:
    if content[at] == _TYPED:
        dtype = _DTYPES.get(content[at + 1])
        if dtype is None or content[at + 2] != _COUNTED:
            raise GradwoodError(f"byte {at} does not start an array of numbers")
        length, at = _read_length(content, at + 3, dtype.itemsize)
        end = at + length * dtype.itemsize
        return np.frombuffer(content[at:end], dtype), end
    items = []
    if content[at] == _COUNTED:
        length, at = _read_length(content, at + 1, 1)
        if length >= MIN_RECORDS and content.startswith(_TREE_START, at):
            with suppress(ValueError, IndexError):  # reading one by one names any damage
                return _read_trees(content, at, length, depth)
        for _ in range(length):
            item, at = _read(content, at, depth)
            items.append(item)
        return items, at
    while content[at] != _END_ARRAY:
        item, at = _read(content, at, depth)
        items.append(item)
    return items, at + 1


def _read_trees(content: Content, at: int, count: int, depth: int) -> tuple[Records, int]:
    """Guess where each tree starts. The guesses are right if each tree ends at the next one."""
    starts = [at]
    for _ in range(count - 1):
        starts.append(content.index(_TREE_START, starts[-1] + 1))
    limits = np.array([*starts[1:], len(content)])
    records, ends = _read_records(content, np.array(starts), limits, depth)
    _require(ends[:-1] == limits[:-1])
    return records, int(ends[-1])


def _read_records(content: Content, at: Array, limits: Array, depth: int) -> tuple[Records, Array]:
    """Read an object at each position, key by key. Raise ValueError if they are not alike."""

    def peek(dtype: str | np.dtype[Any], at: Array) -> Array:
        n_places = len(content) - np.dtype(dtype).itemsize + 1
        return np.ndarray(n_places, dtype, content, strides=(1,))[at]

    def skip_alike(at: Array, size: int) -> Array:
        _require(at + size <= limits)
        _require(peek(f"V{size}", at).tobytes() == content[at[0] : at[0] + size] * len(at))
        return at + size

    _require(depth < MAX_DEPTH)
    records, at = Records(len(at), {}), skip_alike(at, 1)
    while content[first := int(at[0])] != _END_OBJECT:
        key, after = _read_string(content, first)
        at, head = skip_alike(at, after - first), bytes(content[after : after + 5])
        dtype = _DTYPE_OF_HEAD.get(head)
        if head.startswith(b"{"):
            records.columns[key], at = _read_records(content, at, limits, depth + 1)
        elif dtype is not None or head.startswith(b"SL"):
            starts = skip_alike(at, 2 if dtype is None else 5) + 8
            sizes, items = peek(">i8", starts - 8), _DTYPES[ord("U")] if dtype is None else dtype
            _require((sizes >= 0) & (sizes <= (limits - starts) // items.itemsize))
            at = starts + sizes * items.itemsize
            column = Ragged(content, items, starts.tolist(), at.tolist(), sizes.tolist())
            records.columns[key] = column
            if dtype is None:
                records.columns[key] = [chunk.decode() for chunk in column.chunks()]
        else:  # integers, each as narrow as it can be
            markers, values, at = peek("u1", at), np.zeros(len(at), np.int64), at + 1
            for marker in set(markers.tolist()):
                _require(marker in _LENGTHS)
                rows = markers == marker
                values[rows] = peek(_DTYPES[marker], at[rows])
                at[rows] += _DTYPES[marker].itemsize
            records.columns[key] = values.tolist()
    return records, skip_alike(at, 1)


def _require(condition: Array | bool) -> None:
    if not np.all(condition):
        raise ValueError("The objects are not laid out alike.")
