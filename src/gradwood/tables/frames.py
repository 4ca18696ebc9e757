"""Tables in memory, as Arrow columns. Numbers never pass through text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gradwood.runtime.errors import GradwoodError
from gradwood.tables.cells import Arrow, standard, texts
from gradwood.tables.names import tidy_names
from gradwood.tables.part import Batch, Part, Request

NAME = "the table"


class InMemory(Part):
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

    def batches(self, request: Request) -> Iterator[Batch]:
        columns = [_to_arrow(self._columns[at]) for at in request.columns]
        step = request.batch_rows
        for start in range(0, self._n_rows, step):
            n_rows = min(step, self._n_rows - start)
            yield Batch([values.slice(start, n_rows) for values in columns], n_rows)


def frame_part(frame: Any) -> Part:
    """Return the reader of a data frame, an Arrow table, dicts or a matrix."""
    if isinstance(frame, np.ndarray) and frame.ndim == 2:
        part = InMemory(NAME, [f"f{at}" for at in range(frame.shape[1])], list(frame.T))
        part.named = False
        return part
    if isinstance(frame, list) and frame and all(isinstance(row, Mapping) for row in frame):
        keys = dict.fromkeys(key for row in frame for key in row)
        frame = {key: [row.get(key) for row in frame] for key in keys}
    if isinstance(frame, Mapping) or (hasattr(frame, "iloc") and frame.ndim == 2):
        # Column by column, since one column of mixed objects stops pandas' own conversion.
        pairs = list(frame.items())
        for name, column in pairs:
            if isinstance(column, str) or not hasattr(column, "__len__"):
                raise GradwoodError(
                    f"Column {name!r} of {NAME} is a single value. Put it in a list: [{column!r}]."
                )
        names, columns = [name for name, _ in pairs], [column for _, column in pairs]
    else:
        table = _arrow_table(frame)
        names, columns = table.column_names, table.columns
    return InMemory(NAME, tidy_names(names, NAME), columns)


def _arrow_table(frame: Any) -> Any:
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
    return wrapped.to_arrow()


def _to_arrow(column: Any) -> Arrow:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return standard(column)
    try:
        values = pa.array(column, from_pandas=True)
        # pandas' periods and intervals are stored as numbers that mean nothing by themselves.
        if "pandas." not in str(values.type):
            return standard(values)
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError):
        pass
    cells = [None if cell is None else str(cell).encode(errors="replace") for cell in column]
    return texts([None if cell is None else cell.decode() for cell in cells])
