"""Tables in memory, as Arrow columns. Numbers never pass through text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gradwood.runtime.errors import GradwoodError
from gradwood.tables.readers.base import PartReader, ReadRequest, RowBatch
from gradwood.tables.values.arrow import Arrow, standard, texts
from gradwood.tables.values.names import clean_names

NAME = "the table"
_NULLS = ("None", "nan", "NaT", "<NA>")


class FrameReader(PartReader):
    """Columns that are converted only when they are asked for."""

    def __init__(self, name: str, names: list[str], columns: Sequence[Any]) -> None:
        super().__init__(name)
        self.names = names
        self._columns = columns
        lengths = {len(column) for column in columns}
        if len(lengths) != 1:
            problem = "columns of different lengths" if lengths else "no columns"
            raise GradwoodError(f"{name} has {problem}.")
        (self._n_rows,) = lengths

    def batches(self, request: ReadRequest) -> Iterator[RowBatch]:
        return request.batches_of(list(map(self._column, request.columns)), self._n_rows)

    def _column(self, at: int) -> Arrow:
        try:
            return arrow_column(self._columns[at])
        except UnicodeError as error:
            raise GradwoodError(
                f"Column {self.names[at]!r} of {self.name} has text that is not valid Unicode "
                f"({error}). Load it with the right encoding, or remove the column."
            ) from error


def frame_reader(frame: Any) -> PartReader:
    """Return the reader of a data frame, an Arrow table, dicts or a matrix."""
    if isinstance(frame, np.ndarray) and frame.ndim == 2:
        part = FrameReader(NAME, [f"f{at}" for at in range(frame.shape[1])], list(frame.T))
        part.named = False
        return part
    if isinstance(frame, list) and frame and all(isinstance(row, Mapping) for row in frame):
        keys = dict.fromkeys(key for row in frame for key in row)
        frame = {key: [row.get(key) for row in frame] for key in keys}
    if isinstance(frame, Mapping) and frame and all(map(is_scalar, frame.values())):
        frame = {name: [value] for name, value in frame.items()}
    if isinstance(frame, Mapping) or (hasattr(frame, "iloc") and frame.ndim == 2):
        # Column by column, since one column of mixed objects stops pandas' own conversion.
        index = _named_index(frame) if hasattr(frame, "iloc") else []
        pairs = [*frame.items(), *index]
        for name, column in pairs:
            if is_scalar(column):
                raise GradwoodError(
                    f"Column {name!r} of {NAME} is a single value. Put it in a list: [{column!r}]."
                )
        names, columns = [name for name, _ in pairs], [column for _, column in pairs]
        part = FrameReader(NAME, clean_names(names, NAME), columns)
        part.index = tuple(part.names[len(pairs) - len(index) :])
        return part
    table = arrow_table(frame)
    return FrameReader(NAME, clean_names(table.column_names, NAME), table.columns)


def is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes) or not hasattr(value, "__len__")


def _named_index(frame: Any) -> list[tuple[Any, Any]]:
    """Return the named levels of a pandas index that no column shadows, as Parquet stores them."""
    taken, levels = {str(name).strip() for name in frame.columns} | {""}, []
    for level, name in enumerate(frame.index.names):
        if name is not None and str(name).strip() not in taken:
            taken.add(str(name).strip())
            levels.append((name, frame.index.get_level_values(level)))
    return levels


def arrow_table(frame: Any) -> Any:
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return frame
    if isinstance(frame, pa.RecordBatchReader):
        return frame.read_all()
    import narwhals

    wrapped = narwhals.from_native(frame, pass_through=True)
    if isinstance(wrapped, narwhals.LazyFrame):
        wrapped = wrapped.collect()
    if not isinstance(wrapped, narwhals.DataFrame):
        raise GradwoodError(
            f"A {type(frame).__name__} is not a table. Give a path, a pandas, Polars or Arrow "
            "table, a dict of columns, a list of dicts or a two-dimensional array."
        )
    # Arrow has no integers so wide. Those past 64 bits can only be codes.
    for name, kind in wrapped.schema.items():
        if kind in (narwhals.Int128, narwhals.UInt128):
            wide = wrapped[name]
            fits = (wide.min() or 0) >= -(2**63) and (wide.max() or 0) < 2**63
            wrapped = wrapped.with_columns(wide.cast(narwhals.Int64 if fits else narwhals.String))
    return wrapped.to_arrow()


def arrow_column(column: Any) -> Arrow:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return standard(column)
    if hasattr(column, "to_frame") and hasattr(column, "to_arrow"):  # a Polars series
        return standard(arrow_table(column.to_frame()).column(0))
    try:
        values = pa.array(column, from_pandas=True)
        # pandas' periods and intervals are stored as numbers that mean nothing by themselves.
        if "pandas." not in str(values.type):
            return standard(values)
    except (pa.ArrowException, OverflowError, TypeError):
        pass
    if (kind := getattr(column, "dtype", None)) is not None and hasattr(kind, "categories"):
        codes = np.asarray(getattr(column, "cat", column).codes, np.int32)
        indices, names = pa.array(codes, mask=codes < 0), _as_texts(kind.categories)
        return pa.DictionaryArray.from_arrays(indices, names, ordered=bool(kind.ordered))
    are_years = str(kind).startswith(("period[Y", "period[A"))
    return _as_texts(column).cast(pa.int64()) if are_years else _as_texts(column)


def _as_texts(column: Any) -> Arrow:
    """Return any objects as text, with null for None and for NumPy's and pandas' missing values."""
    pairs = zip(column, map(str, column), strict=True)
    return texts(
        [None if text in _NULLS and not isinstance(cell, str) else text for cell, text in pairs]
    )
