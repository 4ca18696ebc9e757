"""Values to bytes and back, for workers to exchange. Unlike a pickle, a message can't run code.

A message is JSON, followed by the bytes of its arrays. In the JSON, plain values and lists stand
for themselves, and all else is {its kind: its content}.

An object is rebuilt from its fields, without its constructor. Its class must be one that this
process has sent itself, or a NamedTuple, dataclass or exception of gradwood's.
"""

import builtins
import dataclasses
import json
import re
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError

_PLAIN = frozenset({type(None), bool, int, float, str})
_TEXT = frozenset({str})
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, Counter, OrderedDict)}
#: For each kind of small value: its class, its parts, and what makes one from them.
_SCALARS: dict[str, tuple[type, Callable[[Any], tuple[Any, ...]], Callable[..., Any]]] = {
    "path": (Path, lambda path: (str(path),), Path),
    "range": (range, lambda span: (span.start, span.stop, span.step), range),
    "slice": (slice, lambda span: (span.start, span.stop, span.step), slice),
    "complex": (complex, lambda number: (number.real, number.imag), complex),
    "decimal": (Decimal, lambda number: (str(number),), Decimal),
    "datetime": (datetime, lambda moment: (moment.isoformat(),), datetime.fromisoformat),
    "date": (date, lambda day: (day.isoformat(),), date.fromisoformat),
    "time": (time, lambda moment: (moment.isoformat(),), time.fromisoformat),
    "timedelta": (timedelta, lambda span: (span.days, span.seconds, span.microseconds), timedelta),
}
_GRADWOOD_MODULE = re.compile(r"gradwood(\._?[a-z]\w*)+")  # never __main__, which runs the command
_LENGTH_BYTES = 8

_sent_classes: dict[str, type] = {}


class UnknownClassError(GradwoodError):
    """A message has an object of a class that this process may not rebuild."""


def to_bytes(value: Any) -> bytes:
    """Return a message that `from_bytes` turns into an equal value, with any tensors on the CPU."""
    writer = _Writer()
    text = json.dumps(writer.write(value), ensure_ascii=False).encode(errors="surrogatepass")
    return b"".join([len(text).to_bytes(_LENGTH_BYTES), text, *writer.buffers])


def from_bytes(message: bytes | memoryview) -> Any:
    """Return the value of a message. It shares no memory with it."""
    view = memoryview(message)
    end = _LENGTH_BYTES + int.from_bytes(view[:_LENGTH_BYTES])
    document = json.loads(str(view[_LENGTH_BYTES:end], "utf-8", "surrogatepass"))
    return _Reader(view[end:]).read(document)


class _Writer:
    def __init__(self) -> None:
        self.buffers: list[memoryview] = []
        self._size = 0

    def write(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is list:
            return self._items(value)
        if kind is dict and _TEXT.issuperset(map(type, value)):  # the usual dict, made quick
            if not _PLAIN.issuperset(map(type, value.values())):
                value = {key: self.write(item) for key, item in value.items()}
            return {"named": value}
        if kind in _COLLECTIONS.values():
            return {kind.__name__: self._items(list(value))}
        if kind in _MAPPINGS.values():
            return {kind.__name__: [self._items(list(value)), self._items(list(value.values()))]}
        if kind is defaultdict:  # its factory is code
            return self.write(dict(value))
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, np.generic):
            return {"number": self._array(np.asarray(value))}
        if isinstance(value, np.dtype):
            return {"dtype": self._array(np.empty(0, value))}
        if isinstance(value, bytes | bytearray):
            return {"bytes": self._buffer(value)}
        for name, (scalar, parts_of, _) in _SCALARS.items():
            if isinstance(value, scalar):
                return {name: self._items(list(parts_of(value)))}
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return self._tensor(torch, value.detach().cpu())
        if isinstance(value, Exception):
            return self._error(value)
        if kind.__module__.startswith("pyarrow."):
            return self._arrow(sys.modules["pyarrow"], value)
        return self._object(value)

    def _items(self, items: list[Any]) -> list[Any]:
        return items if _PLAIN.issuperset(map(type, items)) else list(map(self.write, items))

    def _buffer(self, content: Any) -> list[int]:
        self.buffers.append(view := memoryview(content))
        start, self._size = self._size, self._size + view.nbytes
        return [start, self._size]

    def _array(self, array: Array) -> Any:
        if array.dtype.kind in "OT":
            items = self._items(array.ravel().tolist())
            return {"objects": [items, array.dtype.kind, array.shape]}
        order: Any = "F" if np.isfortran(array) else "C"
        dtype = self.write(np.lib.format.dtype_to_descr(array.dtype))
        cells = np.ascontiguousarray(array.ravel(order)).view(np.uint8)
        return {"array": [self._buffer(cells), dtype, array.shape, order]}

    def _tensor(self, torch: Any, tensor: Any) -> Any:
        if tensor.is_sparse:
            return {"sparse": self.write([tensor._indices(), tensor._values(), [*tensor.shape]])}
        cells = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
        content = self._buffer(cells.view(torch.uint8).numpy())
        return {"tensor": [content, str(tensor.dtype).removeprefix("torch."), [*tensor.shape]]}

    def _arrow(self, pa: Any, value: Any) -> Any:
        if isinstance(value, pa.DataType):
            return {"arrow_type": self._buffer(pa.schema([("", value)]).serialize())}
        if isinstance(value, pa.ChunkedArray):
            return {"arrow_chunks": self.write([value.chunks, value.type])}
        if not isinstance(value, pa.Array):
            raise _not_plain(value)
        batch, sink = pa.record_batch([value], [""]), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as stream:
            stream.write_batch(batch)
        return {"arrow": self._buffer(sink.getvalue())}

    def _error(self, error: Exception) -> Any:
        """Never fails: a library's error is sent as its built-in base, less unsendable fields."""
        kind = next(
            base
            for base in type(error).__mro__
            if base.__module__ == "builtins" or _GRADWOOD_MODULE.fullmatch(base.__module__)
        )
        names = ["args", *vars(error)]
        if isinstance(error, OSError):
            names += ["errno", "strerror", "filename", "filename2"]
        fields = {"args": self.write((str(error),))}
        for name in names:
            if (field := getattr(error, name)) is not None or name in vars(error):
                with suppress(GradwoodError):
                    fields[name] = self.write(field)
        return {"error": [_name_of(kind), {"named": fields}]}

    def _object(self, value: Any) -> Any:
        kind = type(value)
        name, base = _name_of(kind), _base_of(kind)
        if isinstance(value, Enum):
            _sent_classes[name] = kind
            return {"member": [name, self.write(value.value)]}
        try:
            _allocate(kind, base(value) if base is tuple else None)
        except TypeError:  # its state is hidden in compiled code
            raise _not_plain(value) from None
        _sent_classes[name] = kind
        state: Any = object.__getstate__(value) or {}
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        items = None if base is object else base(value)
        return {"object": [name, self.write(items), self.write({**(attributes or {}), **slots})]}


class _Reader:
    def __init__(self, buffers: memoryview) -> None:
        self._buffers = buffers

    def read(self, value: Any) -> Any:
        if type(value) is list:
            return value if _PLAIN.issuperset(map(type, value)) else list(map(self.read, value))
        if type(value) is not dict:
            return value
        ((kind, content),) = value.items()
        if kind == "named":
            if _PLAIN.issuperset(map(type, content.values())):
                return content
            return {key: self.read(item) for key, item in content.items()}
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](self.read(content))
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(zip(*self.read(content), strict=True)))
        if kind in _SCALARS:
            return _SCALARS[kind][2](*self.read(content))
        match kind, content:
            case "bytes", span:
                return bytes(self._buffer(span))
            case "array", [span, dtype, shape, order]:
                cells = np.frombuffer(
                    self._buffer(span), np.lib.format.descr_to_dtype(self.read(dtype))
                )
                return cells.copy().reshape(shape, order=order)
            case "objects", [items, "O" | "T" as dtype, shape]:
                return np.fromiter(self.read(items), object).astype(dtype).reshape(shape)
            case "number", array:
                return self.read(array)[()]
            case "dtype", array:
                return self.read(array).dtype
            case "tensor", [span, dtype, shape]:
                torch = import_module("torch")
                cells = np.frombuffer(self._buffer(span), np.uint8)
                tensor = torch.empty(len(cells), dtype=torch.uint8)
                tensor.numpy()[:] = cells
                return tensor.view(vars(torch)[dtype]).reshape(shape)
            case "sparse", parts:
                make = import_module("torch").sparse_coo_tensor
                return make(*self.read(parts), check_invariants=True)
            case "arrow", span:
                stream = import_module("pyarrow").ipc.open_stream(bytes(self._buffer(span)))
                array = stream.read_next_batch().column(0)
                array.validate(full=True)  # Arrow's kernels trust their offsets
                return array
            case "arrow_type", span:
                pa = import_module("pyarrow")
                return pa.ipc.read_schema(pa.py_buffer(self._buffer(span))).types[0]
            case "arrow_chunks", parts:
                return import_module("pyarrow").chunked_array(*self.read(parts))
            case "member", [name, member]:
                return {item.value: item for item in _allowed_class(name)}[self.read(member)]
            case "error", [name, fields]:
                error_class = _allowed_class(name)
                return _with_fields(error_class.__new__(error_class), self.read(fields))
            case "object", [name, items, fields]:
                empty = _allocate(_allowed_class(name), self.read(items))
                return _with_fields(empty, self.read(fields))
        raise ValueError(f"A worker sent an unknown kind of value, {kind!r}.")

    def _buffer(self, span: list[int]) -> memoryview:
        return self._buffers[slice(*span)]


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _allowed_class(name: str) -> Any:
    if name in _sent_classes:
        return _sent_classes[name]
    module, _, path = name.partition(":")
    candidate: Any = None
    if module == "builtins":
        candidate = vars(builtins).get(path)
    elif _GRADWOOD_MODULE.fullmatch(module):
        with suppress(KeyError, ModuleNotFoundError):
            candidate = reduce(
                lambda at, key: vars(at)[key], path.split("."), import_module(module)
            )
    # It must be defined there, or any class that one of our modules imports would pass.
    if isinstance(candidate, type) and _name_of(candidate) == name:
        is_record = hasattr(candidate, "_fields") or dataclasses.is_dataclass(candidate)
        if is_record or issubclass(candidate, Exception):
            return candidate
    raise UnknownClassError(
        f"Another worker sent a {path}, which is not plain data. Run the same program on every "
        "worker, and have a net return its tensors in tuples, lists or dicts."
    )


def _base_of(kind: type) -> Any:
    return next(base for base in (tuple, list, OrderedDict, dict, object) if issubclass(kind, base))


def _allocate(kind: Any, items: Any) -> Any:
    """Return an instance with no fields, holding `items` if it is a tuple, list or dict."""
    base = _base_of(kind)
    if base is tuple:
        try:
            return tuple.__new__(kind, items)
        except TypeError:  # a compiled one that this process has sent, such as torch.Size
            return kind(items)
    instance = base.__new__(kind)
    if base is list:
        list.extend(instance, items or ())
    elif base is not object:
        for key, item in (items or {}).items():
            base.__setitem__(instance, key, item)
    return instance


def _with_fields(instance: Any, fields: dict[str, Any]) -> Any:
    for name, field in fields.items():
        object.__setattr__(instance, name, field)
    return instance


def _not_plain(value: Any) -> GradwoodError:
    return GradwoodError(
        f"Workers exchange only plain data, and a {type(value).__name__} is not. Have a net and a "
        "loader's state_dict return numbers, text, arrays and tensors, in tuples, lists and dicts."
    )
