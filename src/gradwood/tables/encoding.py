"""Applying a schema: a table or one batch of it to a matrix."""

import re
from collections.abc import Callable
from itertools import accumulate
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.threads import run_parallel, thread_count
from gradwood.tables.column import Column
from gradwood.tables.dates import date_part
from gradwood.tables.drift import Drift
from gradwood.tables.reading import codes_of, flat_cells, moments_of, numbers_of
from gradwood.tables.table import SparseCells, Table, starts_of

if TYPE_CHECKING:
    from gradwood.tables.schema import Schema

T = TypeVar("T")

FLOAT32_MAX = float(np.finfo(np.float32).max)

_CELLS_WORTH_A_THREAD = 200_000
_FIX = ", or train again with --categorical if the column holds categories"


def over_columns(job: Callable[[int], T], count: int, n_rows: int, threads: int | None) -> list[T]:
    """Return [job(0), ..., job(count - 1)], on threads if the columns are long."""
    shares = max(1, min(thread_count(threads), count, count * n_rows // _CELLS_WORTH_A_THREAD))

    def attempt(at: int) -> T | GradwoodError:
        try:
            return job(at)
        except GradwoodError as error:
            return error

    # Slow columns tend to be neighbours, so they are dealt out in turn.
    done = run_parallel(lambda share: list(map(attempt, range(share, count, shares))), shares)
    results = []
    for at in range(count):
        if isinstance(result := done[at % shares][at // shares], GradwoodError):
            raise result  # the leftmost, on any number of threads
        results.append(result)
    return results


def encode_dense(schema: "Schema", table: Table, drift: Drift | None, threads: int | None) -> Array:
    columns = [column for column in schema.columns if column.features]
    starts = [0, *accumulate(len(column.features) for column in columns)]
    matrix = np.empty((len(table), starts[-1]), np.float32, order="F")
    if len(table):
        names = table.source.match(schema)

        def encode(at: int) -> None:
            out = matrix[:, starts[at] : starts[at + 1]]
            _encode_column(columns[at], table, names[columns[at].name], out, drift)

        over_columns(encode, len(columns), len(table), threads)
    return matrix


def _encode_column(
    column: Column, table: Table, name: str, out: Array, drift: Drift | None
) -> None:
    if column.kind == "categorical":
        cells = flat_cells(table, name)
        codes = codes_of(cells, column.known)
        out[:, 0] = codes.astype(np.float32)[cells.distinct.rows]
        if drift is not None:
            drift.count_unseen(column, cells.distinct, codes)
        return
    if column.kind == "datetime":
        values = moments_of(table, name, column, _FIX)
        for at, part in enumerate(column.parts):
            out[:, at] = date_part(part, values, column.offset)
    else:
        values = numbers_of(table, name, column, _FIX)
        shifted = values - column.offset if column.offset else values
        np.clip(shifted, -FLOAT32_MAX, FLOAT32_MAX, out=out[:, 0], casting="same_kind")
        if drift is not None and not np.isnan(values).all():
            drift.compare_percent(column, table.cells(name))
    if drift is not None:
        drift.count_far(column, values)


def encode_sparse(schema: "Schema", table: Table, cells: SparseCells) -> SparseCells:
    """Keep the indices that the schema knows, renumbered as its features."""
    features = schema.features
    if any(column.kind not in ("numeric", "ignored") or column.offset for column in schema.columns):
        indices = None
    else:
        found = [re.fullmatch(r"f([0-9]{1,9})", feature.name) for feature in features]
        indices = np.array([int(match[1]) for match in found if match], np.int64)
    if indices is None or len(indices) < len(features) or (np.diff(indices) <= 0).any():
        raise GradwoodError(
            f"{table.source.name} is a LibSVM file, which has no column names, but the model "
            "needs named columns. Give it a table like the one it was trained on."
        )
    positions = np.searchsorted(indices, cells.columns)
    known = np.append(indices, -1)[positions] == cells.columns
    lengths = np.bincount(cells.rows_of_entries()[known], minlength=len(table))
    return SparseCells(
        starts_of(lengths),
        positions[known].astype(np.int32),
        np.clip(cells.values[known], -FLOAT32_MAX, FLOAT32_MAX),
        (len(table), len(features)),
    )
