"""Users' arrays, sparse matrices and frames, as the matrix that the tree code takes."""

import copy
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gradwood.boost.data import frames
from gradwood.boost.data.batches import BatchedRows
from gradwood.boost.model.model import ColumnCategories
from gradwood.matrix.batches import Batches
from gradwood.matrix.dense import flat_cells
from gradwood.matrix.forms import Matrix, blocks, stored_values, to_host
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.threads import run_over_range
from gradwood.trees.cuda import OnDevice, device_matrix, host_array, is_device_array

_CELLS_IN_CACHE = 2**17


class Features(NamedTuple):
    """A matrix, and what a frame says about its columns."""

    x: Matrix | BatchedRows
    names: list[str] | None = None
    types: list[str] | None = None
    categories: ColumnCategories | None = None


def read_features(data: Any, missing: float | None, enable_categorical: bool = True) -> Features:
    """Convert any supported table. Contiguous float32 with NaN for missing is not copied."""
    if isinstance(data, SparseRows):
        features = Features(data)
    elif isinstance(data, np.ndarray | list | tuple):
        features = Features(_dense(data))
    elif (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(data):
        features = Features(_sparse(data))
    elif is_device_array(data):
        return Features(device_matrix(data, missing))
    elif frames.is_frame(data):
        features = Features(*frames.read_frame(data, enable_categorical))
    elif hasattr(data, "__array__"):
        features = Features(_dense(np.asarray(data)))
    else:
        raise TypeError(
            f"Not supported type for data: {type(data).__name__}. Pass a NumPy array, a SciPy "
            "sparse matrix, or a pandas, Polars or Arrow table."
        )
    if missing is None or math.isnan(missing):
        return features
    return features._replace(x=_mark_missing(features, missing))


def read_batches(source: Batches, missing: float | None, threads: int) -> Features:
    """Return features whose blocks are converted and checked as they pass."""

    def read() -> Iterator[Matrix]:
        for rows, block in blocks(source):
            features = read_features(block, missing)
            check_no_infinity(features, threads, rows.start)
            yield to_host(features.x)

    return Features(BatchedRows(source.shape, read, source.sparse, source.folder))


def to_float32(values: Any, what: str) -> Array:
    """Return numbers as float32, with NaN for masked entries and None, and inf for overflow."""
    values = host_array(values)
    try:
        array = np.asanyarray(values)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"it holds {array.dtype}")
        with np.errstate(over="ignore"):
            array = array.astype(np.float32, copy=False)
    except (TypeError, ValueError) as error:
        raise GradwoodError(f"{what} must be a rectangular array of numbers: {error}.") from None
    return np.asarray(array.filled(np.nan) if hasattr(array, "filled") else array)


def _dense(data: Any) -> Array:
    x = to_float32(data, "The data")
    _check_two_dimensions(x.shape)
    return x if x.flags.forc and x.flags.aligned else x.copy()


def _check_two_dimensions(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise GradwoodError(
            f"The data has shape {shape}. Please reshape it into a 2-dimensional matrix of rows "
            "by features: x.reshape(1, -1) for one row, or x.reshape(-1, 1) for one feature."
        )


def _sparse(data: Any) -> SparseRows:
    _check_two_dimensions(data.shape)
    try:
        if hasattr(data, "check_format"):
            data = copy.copy(data)  # the check replaces its arrays by views of them
            data.check_format(full_check=True)
        rows = data.tocsr()
    except ValueError as error:
        raise GradwoodError(f"The sparse matrix is malformed: {error}.") from None
    if rows.shape[1] >= 2**31:
        raise GradwoodError(f"The data has {rows.shape[1]} columns; the limit is {2**31 - 1}.")
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()  # also sorts, and keeps stored zeros
    values = to_float32(rows.data, "The data")
    return SparseRows.frozen(rows.indptr, rows.indices, values, rows.shape)


def _mark_missing(features: Features, missing: float) -> Matrix:
    x = to_host(features.x)
    values = stored_values(x)
    absent = values == to_float32(missing, "missing")
    if features.categories is not None:  # a frame's codes are not the user's values
        absent[:, [column is not None for column in features.categories]] = False
    if not absent.any():
        return x
    values = np.where(absent, np.float32(np.nan), values)
    return x._replace(values=read_only(values, np.float32)) if isinstance(x, SparseRows) else values


def check_no_infinity(features: Features, threads: int, first_row: int = 0) -> None:
    """Raise if a cell is infinite, in one pass with no large temporary."""
    if isinstance(features.x, OnDevice) and not np.isinf(features.x.ranges).any():
        return
    x = to_host(features.x)
    cells = x.values if isinstance(x, SparseRows) else flat_cells(x)[0]

    def any_infinite(start: int, stop: int) -> bool:
        parts = range(start, stop, _CELLS_IN_CACHE)
        return any(np.isinf(cells[part : part + _CELLS_IN_CACHE]).any() for part in parts)

    if not any(run_over_range(any_infinite, cells.size, threads, 8 * _CELLS_IN_CACHE)):
        return
    if isinstance(x, SparseRows):
        entry = np.isinf(cells).argmax()
        row, column = int(x.rows_of(entry)), x.columns[entry]
    else:
        row, column = map(int, np.unravel_index(np.isinf(x).argmax(), x.shape))
    name = repr(features.names[column]) if features.names else column
    raise GradwoodError(
        "Input data contains `inf` or a value too large for float32, first in row "
        f"{first_row + row}, column {name}. Replace such values with NaN or a finite number, or "
        "pass missing=np.inf."
    )


def widened(x: Matrix | BatchedRows, width: int) -> Matrix | BatchedRows:
    """Give a sparse matrix more columns, with nothing in them. A dense one stays as it is."""
    if x.shape[1] < width and isinstance(x, SparseRows):
        return x._replace(shape=(x.shape[0], width))
    if x.shape[1] < width and isinstance(x, BatchedRows) and x.sparse:
        return x.mapped(lambda block, _: to_host(widened(block, width)), width)
    return x
