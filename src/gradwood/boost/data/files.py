"""Matrices in files: LibSVM text, CSV of plain numbers, and what `save_binary` writes."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import parse_qsl

import numpy as np

from gradwood.boost.data.convert import Features
from gradwood.matrix.forms import to_host
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath, read_container, write_container

_KIND = "gradwood matrix"
_VERSION = 1
_SPARSE_PARTS = {"starts": np.int64, "columns": np.int32, "values": np.float32}

#: The features, and arguments for `DMatrix.set_info`.
MatrixContents = tuple[Features, dict[str, Any]]


class _SavedMatrix(TypedDict):
    shape: tuple[int, int]
    names: list[str] | None
    types: list[str] | None
    categories: tuple[tuple[int | str, ...] | None, ...] | None


def read_matrix(address: StrPath) -> MatrixContents:
    """Read "rows.txt?format=libsvm", "rows.csv?format=csv&label_column=0", or a saved matrix."""
    address = os.path.expanduser(address)
    path, _, query = (address, "", "") if Path(address).is_file() else address.partition("?")
    if not Path(path).is_file():
        raise GradwoodError(f"There is no file {path}.")
    options = dict(parse_qsl(query))
    readers = {"libsvm": _read_libsvm, "csv": _read_csv, None: _read_saved}
    reader = readers.get(options.pop("format", None))
    if reader is None:
        raise GradwoodError(f"{address}: the format must be libsvm or csv.")
    contents = reader(path, options)
    if options:
        raise GradwoodError(f"{address}: the option {next(iter(options))!r} is not supported.")
    return contents


def _read_libsvm(path: str, options: dict[str, str]) -> MatrixContents:
    from gradwood.tables.readers.libsvm import read_libsvm

    data = read_libsvm(path)
    x = SparseRows(*data.cells)
    mode = options.pop("indexing_mode", "0")
    from_one = x.columns.size > 0 and x.columns.min() > 0
    if mode not in ("0", "1", "-1") or (mode == "1" and x.columns.size and not from_one):
        raise GradwoodError(f"{path}: indexing_mode={mode} doesn't fit the file. Use 0, 1 or -1.")
    if mode != "0" and from_one:
        x = x._replace(columns=x.columns - 1, shape=(x.shape[0], x.shape[1] - 1))
    group = None
    if data.queries is not None:  # in a file, any run of equal ids is a query
        changes = np.flatnonzero(np.diff(data.queries)) + 1
        group = np.diff(changes, prepend=0, append=x.shape[0])
    return Features(x), {"label": data.labels, "weight": data.weights, "group": group}


def _read_csv(path: str, options: dict[str, str]) -> MatrixContents:
    import pyarrow as pa
    from pyarrow import csv

    try:
        table = csv.read_csv(
            path,
            csv.ReadOptions(autogenerate_column_names=True),
            csv.ParseOptions(delimiter=options.pop("delimiter", ",")),
        )
        columns = {
            str(index): column.cast(pa.float32(), safe=False).to_numpy()
            for index, column in enumerate(table.columns)
        }
    except (pa.ArrowException, ValueError) as error:
        raise GradwoodError(
            f"{path} must hold only numbers, with no header ({error}). gradwood.fit reads any CSV."
        ) from None
    fields = {}
    for field in ("label", "weight"):
        index = options.pop(f"{field}_column", "-1")
        if index in columns:
            fields[field] = columns.pop(index)
        elif index != "-1":
            raise GradwoodError(f"{path} has no column {index} to use as the {field}.")
    cells = np.array(list(columns.values()), np.float32).reshape(len(columns), len(table))
    return Features(cells.T), fields


def write_matrix(path: StrPath, features: Features, fields: Mapping[str, Array]) -> None:
    """Save features, and arguments for `DMatrix.set_info`."""
    x = to_host(features.x)
    sparse = isinstance(x, SparseRows)
    arrays = {name: getattr(x, name) for name in _SPARSE_PARTS} if sparse else {"x": x}
    members = {}
    for name, array in {**arrays, **fields}.items():
        np.save(stream := io.BytesIO(), array)
        members[f"{name}.npy"] = stream.getvalue()
    manifest = {**features._asdict(), "shape": x.shape}
    del manifest["x"]
    write_container(os.path.expanduser(path), _KIND, _VERSION, manifest, members)


def _read_saved(path: str, options: dict[str, str]) -> MatrixContents:
    with open(path, "rb") as stream:
        if stream.read(2) != b"PK":
            raise GradwoodError(
                f"{path} was not written by gradwood's save_binary. For a text file, add "
                "?format=libsvm or ?format=csv to its name."
            )
    manifest, members = read_container(path, _KIND, _VERSION)
    import msgspec

    try:
        saved = msgspec.convert(manifest, _SavedMatrix)
        arrays = {Path(name).stem: np.load(io.BytesIO(member)) for name, member in members.items()}
        if any(array.dtype.kind not in "iuf" for array in arrays.values()):
            raise ValueError("an array does not hold numbers")
        if "x" in arrays:
            x = arrays.pop("x").astype(np.float32, copy=False).reshape(saved["shape"])
        else:
            starts, columns, values = (
                read_only(arrays.pop(name), dtype).ravel() for name, dtype in _SPARSE_PARTS.items()
            )
            x = SparseRows(starts, columns, values, saved["shape"])
            _check_sparse(x)
        return Features(x, saved["names"], saved["types"], saved["categories"]), arrays
    except (msgspec.ValidationError, ValueError, KeyError, EOFError, MemoryError) as error:
        raise GradwoodError(f"{path} is damaged ({error}). Save the matrix again.") from None


def _check_sparse(x: SparseRows) -> None:
    sizes = np.diff(x.starts)
    if not (
        len(x.starts) == x.shape[0] + 1
        and x.starts[0] == 0
        and x.starts[-1] == len(x.columns) == len(x.values)
        and (sizes >= 0).all()
        and ((x.columns >= 0) & (x.columns < x.shape[1])).all()
        and (np.diff(np.repeat(np.arange(len(sizes)), sizes) * x.shape[1] + x.columns) > 0).all()
    ):
        raise ValueError("its sparse rows are inconsistent")
