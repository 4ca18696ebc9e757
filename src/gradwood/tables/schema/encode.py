"""Applying a schema: a table, or one batch of it, to a matrix."""

import re
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import TypeVar

import numpy as np

from gradwood.matrix.sparse import SparseRows
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.threads import run_parallel, thread_count
from gradwood.tables.schema.column import Column
from gradwood.tables.schema.drift import Drift
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.store.ranges import FLOAT32_MAX
from gradwood.tables.store.source import TrainedSchema
from gradwood.tables.store.table import ShardedTable

T = TypeVar("T")

_THREAD_MEMORY = 2**28  # of the limit, for each thread that holds pieces of a large table
_MIN_CELLS_PER_THREAD = 200_000
_SPARSE_NAME = re.compile(r"f([0-9]{1,9})")


def map_columns(
    job: Callable[[int], T], count: int, table: ShardedTable, threads: int | None
) -> list[T]:
    """Return [job(0), ..., job(count - 1)], on threads if the columns are long."""
    threads = max(1, min(thread_count(threads), count, count * len(table) // _MIN_CELLS_PER_THREAD))
    if table.large:
        threads = min(threads, max(1, scratch.limit() // _THREAD_MEMORY))

    def attempt(at: int) -> T | GradwoodError:
        try:
            return job(at)
        except GradwoodError as error:
            return error

    # Slow columns tend to be neighbours, so they are assigned round-robin.
    done = run_parallel(lambda first: list(map(attempt, range(first, count, threads))), threads)
    results = []
    for at in range(count):
        if isinstance(result := done[at % threads][at // threads], GradwoodError):
            raise result  # the leftmost, on any number of threads
        results.append(result)
    return results


def encode_dense(
    schema: TrainedSchema[Column], table: ShardedTable, drift: Drift | None, threads: int | None
) -> Array:
    columns = [column for column in schema.columns if column.features]
    starts = [0, *accumulate(len(column.features) for column in columns)]
    matrix = table.allocate((starts[-1], len(table)), np.float32).T
    if not table.total:
        return matrix
    names = table.source.match(schema)
    for column in columns if table.large else ():  # collective, and so not on the threads
        column.prepare(ColumnScan.flat(table, names[column.name]))

    def encode(at: int) -> None:
        scan = ColumnScan.flat(table, names[columns[at].name])
        scan.fill(matrix[:, starts[at] : starts[at + 1]], partial(columns[at].encode, drift=drift))

    table.workers.on_each(lambda: map_columns(encode, len(columns), table, threads))
    return matrix


def sparse_encoder(
    schema: TrainedSchema[Column], source_name: str
) -> Callable[[SparseRows], SparseRows]:
    """Return what keeps the indices that the schema knows, renumbered as its features."""
    columns = [column for column in schema.columns if column.is_used]
    names = (_SPARSE_NAME.fullmatch(column.name) for column in columns if column.is_identity)
    indices = np.array([int(name[1]) for name in names if name], np.int64)
    if len(indices) < len(columns) or (np.diff(indices) <= 0).any():
        raise GradwoodError(
            f"{source_name} is a LibSVM file, which has no column names, but the model "
            "needs named columns. Give it a table like the one it was trained on."
        )
    padded = np.append(indices, -1)

    def encode(cells: SparseRows) -> SparseRows:
        positions = np.searchsorted(indices, cells.columns)
        known = padded[positions] == cells.columns
        return SparseRows.from_lengths(
            np.bincount(cells.rows_of_entries()[known], minlength=cells.shape[0]),
            positions[known].astype(np.int32),
            np.clip(cells.values[known], -FLOAT32_MAX, FLOAT32_MAX),
            len(indices),
        )

    return encode
