"""DataIter, and the joining of its batches into one matrix."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gradwood.boost.categories import ColumnCategories, recode
from gradwood.boost.dmatrix import DMatrix
from gradwood.boost.features import Features
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath
from gradwood.trees.matrix import Matrix, SparseRows


class DataIter(ABC):
    """A source of batches for any kind of DMatrix. It is read twice, and must repeat itself.

    With `cache_prefix`, the features are kept in a temporary file beside that path, not in memory.
    The other arguments tune XGBoost's own cache, and have no effect.
    """

    cache_prefix: StrPath | None = None

    def __init__(
        self,
        cache_prefix: StrPath | None = None,
        release_data: bool = True,
        *,
        on_host: bool = True,
        min_cache_page_bytes: int | None = None,
    ) -> None:
        self.cache_prefix = cache_prefix
        self.on_host = on_host
        self.min_cache_page_bytes = min_cache_page_bytes

    @abstractmethod
    def reset(self) -> None:
        """Go back to the first batch."""

    @abstractmethod
    def next(self, input_data: Callable[..., None]) -> bool:
        """Call `input_data(data=..., label=..., ...)` and return True; at the end, False."""


def join_batches(source: DataIter, **options: Any) -> tuple[Features, dict[str, Any]]:
    """Return the features of all batches, and the rest as arguments for `DMatrix.set_info`.

    The first pass measures and the second fills, so only one batch is ever held twice.
    """
    layout = _Layout()
    for batch in _batches(source, options):
        layout.add(batch)
    if not layout.sizes:
        raise GradwoodError("The iterator must give at least 1 batch, but `next` gave none.")
    x = _allocate(layout, source.cache_prefix)
    expected = iter(layout.sizes)
    parts: dict[str, list[Array]] = {}
    row = 0
    for batch in _batches(source, options):
        if _size(batch) != next(expected, None) or _columns(batch) != layout.columns:
            raise _not_repeated()
        part, names, _, categories = batch.features
        if layout.categories is not None:
            part = recode(part, categories, layout.categories, names)
        _write(x, row, part)
        row += batch.num_row()
        for field, values in _info(batch).items():
            parts.setdefault(field, []).append(values)
    if next(expected, None) is not None:
        raise _not_repeated()
    info = {}
    for field, arrays in parts.items():
        if field != "feature_weights" and len(arrays) < sum(size[0] > 0 for size in layout.sizes):
            raise GradwoodError(f"Some batches have `{field}` and some don't. Give it in all.")
        info[field] = arrays[0] if field == "feature_weights" else np.concatenate(arrays)
    if isinstance(x, SparseRows):
        starts, columns, values = (read_only(part, part.dtype.type) for part in x[:3])
        x = SparseRows(starts, columns, values, x.shape)
    return Features(x, layout.names, layout.types, layout.categories), info


def _batches(source: DataIter, options: dict[str, Any]) -> Iterator[DMatrix]:
    given: list[DMatrix] = []

    def input_data(*positional: Any, **arguments: Any) -> None:
        if positional:
            raise TypeError("Keyword arguments are required, as in input_data(data=X, label=y).")
        given.append(DMatrix(**arguments, **options))

    source.reset()
    while source.next(input_data):
        if len(given) != 1:
            raise GradwoodError("`next` must call `input_data` once before it returns True.")
        yield given.pop()
    source.reset()


class _Layout:
    """What the first pass learns."""

    def __init__(self) -> None:
        self.sizes: list[tuple[int, int]] = []
        self.sparse = False
        self.columns: tuple[Any, ...] = ()
        self.names: list[str] | None = None
        self.types: list[str] | None = None
        self.categories: ColumnCategories | None = None

    def add(self, batch: DMatrix) -> None:
        x, names, types, categories = batch.features
        if not self.sizes:
            self.columns, self.names, self.types = _columns(batch), names, types
            self.categories = categories
        for what, first, this in zip(_COLUMN_FACTS, self.columns, _columns(batch), strict=True):
            if first != this:
                raise GradwoodError(
                    f"Inconsistent {what} between batches 0 and {len(self.sizes)}: {first} and "
                    f"{this}. Give every batch the same columns."
                )
        if self.categories and categories and categories != self.categories:
            self.categories = tuple(
                None if known is None else tuple(dict.fromkeys((*known, *(new or ()))))
                for known, new in zip(self.categories, categories, strict=True)
            )
        self.sparse = self.sparse or isinstance(x, SparseRows)
        self.sizes.append(_size(batch))


_COLUMN_FACTS = ("number of features", "feature names", "feature types (categorical columns)")


def _columns(batch: DMatrix) -> tuple[Any, ...]:
    categorical = [index for index, kind in enumerate(batch.features.types or ()) if kind == "c"]
    return batch.num_col(), batch.features.names, categorical


def _size(batch: DMatrix) -> tuple[int, int]:
    x = batch.features.x
    return batch.num_row(), x.values.size if isinstance(x, SparseRows) else x.size


def _info(batch: DMatrix) -> dict[str, Array]:
    given = {**batch.fields, "group": batch.get_group()}
    return {field: values for field, values in given.items() if values.size}


def _allocate(layout: _Layout, cache_prefix: StrPath | None) -> Matrix:
    n_rows, n_cells = map(sum, zip(*layout.sizes, strict=True))
    shape = (n_rows, layout.columns[0])

    def cells(dtype: type) -> Array:
        if cache_prefix is None or n_cells == 0:
            return np.empty(n_cells, dtype)
        # The file has no name, so it goes when the mapping does, however the process ends.
        with tempfile.TemporaryFile(dir=Path(cache_prefix).expanduser().parent) as file:
            return np.asarray(np.memmap(file, dtype, "w+", shape=n_cells))

    if layout.sparse:
        return SparseRows(np.zeros(n_rows + 1, np.int64), cells(np.int32), cells(np.float32), shape)
    return cells(np.float32).reshape(shape)


def _write(x: Matrix, row: int, part: Matrix) -> None:
    n_rows, n_columns = part.shape
    if not isinstance(x, SparseRows):
        if isinstance(part, SparseRows):
            raise _not_repeated()
        x[row : row + n_rows] = part
        return
    if not isinstance(part, SparseRows):  # a stored NaN is missing, so every cell can be stored
        starts, columns = np.arange(n_rows + 1) * n_columns, np.tile(np.arange(n_columns), n_rows)
        part = SparseRows(starts, columns, part.ravel(), (n_rows, n_columns))
    first = x.starts[row]
    x.starts[row : row + n_rows + 1] = first + part.starts
    x.columns[first : first + part.values.size] = part.columns
    x.values[first : first + part.values.size] = part.values


def _not_repeated() -> GradwoodError:
    return GradwoodError(
        "The iterator gave other batches on its second pass than on its first. Make `reset` go "
        "back to the start."
    )
