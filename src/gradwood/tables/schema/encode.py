"""Applying a schema: a table or one batch of it to a matrix."""

import re
from collections.abc import Callable
from itertools import accumulate
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from gradwood.matrix.sparse import SparseRows
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.threads import run_parallel, thread_count
from gradwood.tables.convert.matching import codes_of
from gradwood.tables.convert.parsers import flat, flat_cells, numbers_of, settle, timestamps_of
from gradwood.tables.schema.column import Column
from gradwood.tables.schema.drift import Drift
from gradwood.tables.store.ranges import FLOAT32_MAX
from gradwood.tables.store.table import ShardedTable, Table
from gradwood.tables.values.dates import date_part

if TYPE_CHECKING:
    from gradwood.tables.schema.schema import Schema

T = TypeVar("T")

_THREAD_MEMORY = 2**28  # of the limit, for each thread that holds pieces of a large table
_CELLS_WORTH_A_THREAD = 200_000
_FIX = ", or train again with --categorical if the column holds categories"


def over_columns(
    job: Callable[[int], T], count: int, table: ShardedTable, threads: int | None
) -> list[T]:
    """Return [job(0), ..., job(count - 1)], on threads if the columns are long."""
    shares = max(1, min(thread_count(threads), count, count * len(table) // _CELLS_WORTH_A_THREAD))
    if table.large:
        shares = min(shares, max(1, scratch.limit() // _THREAD_MEMORY))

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


def encode_dense(
    schema: "Schema", table: ShardedTable, drift: Drift | None, threads: int | None
) -> Array:
    columns = [column for column in schema.columns if column.features]
    starts = [0, *accumulate(len(column.features) for column in columns)]
    matrix = table.allocate((starts[-1], len(table)), np.float32).T
    if not table.total:
        return matrix
    names = table.source.match(schema)
    for column in columns if table.large else ():  # by the whole column, before any piece is read
        settle(flat(table.scan(names[column.name])), column)

    def encode(at: int) -> None:
        name, first = names[columns[at].name], 0
        for piece in table.pieces(name):
            out = matrix[first : first + len(piece), starts[at] : starts[at + 1]]
            _encode_column(columns[at], piece, name, out, drift)
            first += len(piece)

    table.workers.on_each(lambda: over_columns(encode, len(columns), table, threads))
    return matrix


def _encode_column(
    column: Column, table: Table, name: str, out: Array, drift: Drift | None
) -> None:
    if column.kind == "categorical":
        cells = flat_cells(table, name)
        codes = codes_of(cells, column.known, column.version)
        if drift is not None:
            drift.count_unseen(column, cells.distinct, codes)
        unknown = np.isnan(codes)
        if column.ranks:
            ranks = np.array([*column.ranks, np.nan])
            codes = ranks[np.where(unknown, -1, codes).astype(np.intp)]
        elif column.bucket:
            codes = np.where(unknown & cells.distinct.present(), len(column.categories), codes)
        out[:, 0] = codes.astype(np.float32)[cells.distinct.rows]
        return
    if column.kind == "datetime":
        values = timestamps_of(table, name, column, _FIX, drift)
        for at, part in enumerate(column.parts):
            out[:, at] = date_part(part, values, column.offset)
    else:
        values = numbers_of(table, name, column, _FIX, drift)
        shifted = values - column.offset if column.offset else values
        np.clip(shifted, -FLOAT32_MAX, FLOAT32_MAX, out=out[:, 0], casting="same_kind")
        if drift is not None and not np.isnan(values).all():
            drift.compare_percent(column, table.cells(name))
    if drift is not None:
        drift.count_far(column, values)


def sparse_encoder(schema: "Schema", source_name: str) -> Callable[[SparseRows], SparseRows]:
    """Return what keeps the indices that the schema knows, renumbered as its features."""
    features = schema.features
    if any(
        column.kind not in ("numeric", "ignored") or column.offset or column.missing_values
        for column in schema.columns
    ):
        indices = None
    else:
        found = [re.fullmatch(r"f([0-9]{1,9})", feature.name) for feature in features]
        indices = np.array([int(match[1]) for match in found if match], np.int64)
    if indices is None or len(indices) < len(features) or (np.diff(indices) <= 0).any():
        raise GradwoodError(
            f"{source_name} is a LibSVM file, which has no column names, but the model "
            "needs named columns. Give it a table like the one it was trained on."
        )
    ends = np.append(indices, -1)

    def encode(cells: SparseRows) -> SparseRows:
        positions = np.searchsorted(ends[:-1], cells.columns)
        known = ends[positions] == cells.columns
        return SparseRows.from_lengths(
            np.bincount(cells.rows_of_entries()[known], minlength=cells.shape[0]),
            positions[known].astype(np.int32),
            np.clip(cells.values[known], -FLOAT32_MAX, FLOAT32_MAX),
            len(features),
        )

    return encode
