"""Data frames as a column-major float32 matrix, with names, types and categories.

pandas is read directly. Polars and any other frame pass through Arrow, which shares their memory.
Unlike the readers of tables, this infers nothing, and needs no Arrow for pandas.
"""

import sys
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from gradwood.boost.model.model import ColumnCategories
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError

Frame = tuple[Array, list[str], list[str], ColumnCategories | None]

_TYPE_OF_KIND = {"b": "i", "i": "int", "u": "int", "f": "float"}


def is_frame(data: Any) -> bool:
    """Return whether this is a table or a column of pandas, Polars or Arrow."""
    protocols = ("__arrow_c_stream__", "__arrow_c_array__")
    return (
        _is_from(data, "pandas", "DataFrame", "Series")
        or _is_from(data, "polars", "LazyFrame")
        or any(hasattr(data, protocol) for protocol in protocols)
    )


def shares_memory(x: Array, frame: Any) -> bool:
    """Return whether the matrix that `read_frame` gave is a view of the frame's values."""
    if not (x.size and _is_from(frame, "pandas", "DataFrame", "Series")):
        return False
    first = (frame if frame.ndim == 1 else frame.iloc[:, 0]).values
    return isinstance(first, np.ndarray) and np.may_share_memory(x, first)


def _is_from(data: Any, library: str, *classes: str) -> bool:
    module = sys.modules.get(library)  # whoever made a frame has imported its library
    return module is not None and isinstance(data, tuple(getattr(module, c) for c in classes))


def read_frame(data: Any, enable_categorical: bool) -> Frame:
    """Return the matrix, names, types and categories of a table, or of a single column."""
    with np.errstate(over="ignore"):
        if _is_from(data, "pandas", "DataFrame", "Series"):
            frame = _read_pandas(data.to_frame() if data.ndim == 1 else data)
        else:
            frame = _read_arrow(_arrow_table(data))
    _, names, types, categories = frame
    if categories is not None and not enable_categorical:
        raise GradwoodError(
            f"Column {names[types.index('c')]!r} is categorical, and `enable_categorical` is "
            "False. Set it to True, or encode the column as numbers."
        )
    return frame


def _read_pandas(frame: Any) -> Frame:
    names = [
        " ".join(map(str, name)) if isinstance(name, tuple) else str(name)
        for name in frame.columns.tolist()
    ]
    dtypes = frame.dtypes.tolist()
    types = [_pandas_type(name, dtype) for name, dtype in zip(names, dtypes, strict=True)]
    if all(isinstance(dtype, np.dtype) for dtype in dtypes):
        x = frame.to_numpy(np.float32)
        return x if x.flags.forc else np.asfortranarray(x), names, types, None
    if any(hasattr(dtype, "fill_value") for dtype in dtypes):
        warnings.warn(
            "Sparse arrays from pandas are converted into dense. Their fill value counts as a "
            "value; for absent to mean missing, pass a SciPy matrix.",
            stacklevel=5,
        )
    x = np.empty(frame.shape, np.float32, order="F")
    categories: list[Any] = [None] * len(names)
    for index, (_, column) in enumerate(frame.items()):
        if isinstance(dtypes[index], np.dtype):
            x[:, index] = column.values
        elif types[index] != "c":
            x[:, index] = column.to_numpy(np.float32, na_value=np.nan)
        elif dtypes[index].name == "category":
            codes = column.values.codes
            x[:, index] = np.where(codes < 0, np.float32(np.nan), codes)
            categories[index] = _category_names(names[index], dtypes[index].categories.tolist())
        else:
            x[:, index], categories[index] = _read_dictionary(
                names[index], _arrow_table(column.array.__arrow_array__()).column(0)
            )
    return x, names, types, tuple(categories) if "c" in types else None


def _pandas_type(name: str, dtype: Any) -> str:
    if dtype.kind in _TYPE_OF_KIND:
        return _TYPE_OF_KIND[dtype.kind]
    if dtype.name == "category" or dtype.name.startswith("dictionary"):
        return "c"
    raise _unusable(name, dtype)


def _arrow_table(data: Any) -> Any:
    import pyarrow as pa

    if _is_from(data, "polars", "LazyFrame"):
        warnings.warn("The LazyFrame is collected at each use. Collect it once.", stacklevel=6)
        data = data.collect()
    if _is_from(data, "polars", "Series"):
        data = data.to_frame()
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return pa.table({"0": data})
    return data.to_arrow() if _is_from(data, "polars", "DataFrame") else pa.table(data)


def _read_arrow(table: Any) -> Frame:
    import pyarrow as pa

    x = np.empty(table.shape, np.float32, order="F")
    names, types = list(table.column_names), []
    categories: list[Any] = [None] * len(names)
    for index, (name, column) in enumerate(zip(names, table.columns, strict=True)):
        kind = column.type
        if pa.types.is_dictionary(kind):
            types.append("c")
            x[:, index], categories[index] = _read_dictionary(name, column)
            continue
        if pa.types.is_boolean(kind):
            types.append("i")
        elif pa.types.is_integer(kind):
            types.append("int")
        elif pa.types.is_floating(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind):
            types.append("float")
        else:
            raise _unusable(name, kind)
        x[:, index] = column.cast(pa.float32(), safe=False).to_numpy()
    return x, names, types, tuple(categories) if "c" in types else None


def _read_dictionary(name: str, column: Any) -> tuple[Array, tuple[Any, ...]]:
    """Return the codes and categories of an Arrow column, whose chunks may differ in both."""
    code_of: dict[Any, int] = {}
    parts = [np.empty(0, np.float32)]
    for chunk in column.chunks:
        codes = [
            np.nan if value is None else code_of.setdefault(value, len(code_of))
            for value in chunk.dictionary.to_pylist()
        ]
        positions = chunk.indices.cast("int64").fill_null(-1).to_numpy()
        parts.append(np.array([*codes, np.nan], np.float32)[positions])
    return np.concatenate(parts), _category_names(name, code_of)


def _category_names(name: str, values: Iterable[Any]) -> tuple[Any, ...]:
    """Return categories as all integers or all text, the two kinds that a model file holds."""
    values = tuple(values)
    kinds = set(map(type, values))
    if kinds <= {str}:
        return values
    if kinds <= {int, bool}:
        return tuple(map(int, values))
    if float in kinds:
        raise GradwoodError(
            f"Column {name!r} has categories of a floating point dtype. Make them integers or "
            "text first."
        )
    texts = tuple(map(str, values))
    if len(set(texts)) < len(texts):
        raise GradwoodError(f"Column {name!r} has categories that differ only in their type.")
    return texts


def _unusable(name: str, dtype: Any) -> GradwoodError:
    return GradwoodError(
        f"Column {name!r} has type {dtype}, but DataFrame.dtypes for data must be int, float, bool "
        "or category. Make text a category, as with .astype('category') and "
        "enable_categorical=True, and make dates numbers. gradwood.fit does both for you."
    )
