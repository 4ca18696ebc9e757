"""Numbers as JSON text.

A float has the fewest digits that give the same float32. It also has a point or an exponent, or
XGBoost would take it for an integer and refuse it.
"""

from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array

_NOT_FINITE = {b"nan": b"NaN", b"inf": b"Infinity"}


def format_float(value: float) -> bytes:
    return _respelt(str(np.float32(value)).encode())


def format_arrays(values: Array, sizes: list[int]) -> list[bytes]:
    """Return the text inside the brackets of consecutive arrays of the given sizes."""
    import pyarrow as pa
    import pyarrow.compute as pc

    # Arrow would import pandas to convert any Python object, so all are given as buffers.
    def arrow(numbers: Array) -> Any:
        native = np.ascontiguousarray(numbers, numbers.dtype.newbyteorder("="))
        kind = pa.from_numpy_dtype(native.dtype)
        return pa.Array.from_buffers(kind, native.size, [None, pa.py_buffer(native)])

    def constant(text: bytes) -> Any:
        buffers = map(pa.py_buffer, (np.array([0, len(text)], np.int32), text))
        return pa.Array.from_buffers(pa.string(), 1, [None, *buffers])[0]

    texts, empty = arrow(values).cast(pa.string()), constant(b"")
    if values.dtype.kind == "f":
        is_whole = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))
        points = pc.if_else(is_whole, constant(b".0"), empty)
        texts = pc.binary_join_element_wise(texts, points, empty)
    lists = pa.ListArray.from_arrays(arrow(np.cumsum([0, *sizes], dtype=np.int32)), texts)
    joined = pc.binary_join(lists, constant(b",")).cast(pa.binary()).to_pylist()
    return joined if np.isfinite(values).all() else list(map(_respelt, joined))


def _respelt(text: bytes) -> bytes:
    for old, new in _NOT_FINITE.items():
        text = text.replace(old, new)
    return text
