"""One worker's rows of a large table: on disk, column by column."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from gradwood.matrix.shard import RowShard
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array
from gradwood.runtime.workers import Workers
from gradwood.tables.store.source import Source
from gradwood.tables.store.spool import Spool, SpoolHandle
from gradwood.tables.store.table import ShardedTable, Table
from gradwood.tables.values.arrow import Arrow, RawColumn, concatenate

_PIECE_ROWS, _PIECE_BYTES = 2**19, 2**23

SPARSE = ""  # stands for LibSVM's features among the columns, which all have names


@dataclass
class StoredBatch:
    """A batch of rows."""

    columns: dict[str, SpoolHandle]
    sizes: dict[str, int]  # in bytes
    rows: range  # the part of the batch that is this worker's

    def column(self, name: str) -> Any:
        values = self.columns[name]()
        if not isinstance(values, SparseRows):
            return values[self.rows.start : self.rows.stop]
        return values if len(self.rows) == values.shape[0] else values.take(np.array(self.rows))


class SpilledTable(ShardedTable):
    """`first` is the position in the source of the first row. `kept` masks the rows, if given."""

    def __init__(
        self,
        source: Source,
        workers: Workers,
        batches: list[StoredBatch],
        types: dict[str, Any],
        first: int,
        kept: Array | None = None,
    ) -> None:
        self.source, self.names, self.locales = source, list(types), {}
        self._batches, self._types, self._first, self._kept = batches, types, first, kept
        self._bounds = np.cumsum([0, *(len(batch.rows) for batch in batches)])
        self._kept_bounds = self._bounds
        if kept is not None:
            counts = [np.count_nonzero(kept[self._span(at, at + 1)]) for at in range(len(batches))]
            self._kept_bounds = np.cumsum([0, *counts])
        self.shard = RowShard.among(workers, len(self))
        self._spool = Spool()
        self._handles: dict[tuple[str, int], dict[Any, SpoolHandle]] = {}

    def __len__(self) -> int:
        return int(self._kept_bounds[-1])

    def dtype_sample(self, name: str) -> RawColumn:
        return RawColumn(pa.nulls(0, self._types[name]))

    def pieces(self, name: str) -> Iterator[Table]:
        start, size = 0, 0
        for stop, batch in enumerate(self._batches, 1):
            size += batch.sizes[name]
            n_rows = self._bounds[stop] - self._bounds[start]
            if size < _PIECE_BYTES and n_rows < _PIECE_ROWS and stop < len(self._batches):
                continue
            if len(rows := self._positions(start, stop)):
                read = partial(self._values, name, start, stop)
                handles = self._handles.setdefault((name, start), {})
                cells = _SpooledColumn(self._types[name], read, self._spool, handles)
                yield Table(self.source, {name: cells}, rows, locales=self.locales)
            start, size = stop, 0

    def sparse_blocks(self) -> Iterator[SparseRows]:
        for at, batch in enumerate(self._batches):
            block = batch.column(SPARSE)
            if self._kept is not None:
                block = block.take(np.flatnonzero(self._kept[self._span(at, at + 1)]))
            yield block

    def positions(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(len(self))
        if self._kept is None:
            return np.arange(self._first + start, self._first + stop)
        first, last = np.searchsorted(self._kept_bounds[:-1], [start, stop], side="right")
        before = self._kept_bounds[first - 1]
        return np.asarray(self._positions(first - 1, last))[start - before : stop - before]

    def take(self, rows: Array) -> "SpilledTable":
        kept = rows
        if self._kept is not None:
            kept = self._kept.copy()
            kept[self._kept] = rows
        return SpilledTable(
            self.source, self.workers, self._batches, self._types, self._first, kept
        )

    def _values(self, name: str, start: int, stop: int) -> Arrow:
        chunks = (batch.column(name) for batch in self._batches[start:stop])
        values = concatenate(chunks, self._types[name])
        return values if self._kept is None else values.filter(self._kept[self._span(start, stop)])

    def _span(self, start: int, stop: int) -> slice:
        """Return the rows of a run of batches."""
        return slice(int(self._bounds[start]), int(self._bounds[stop]))

    def _positions(self, start: int, stop: int) -> Array | range:
        span = self._span(start, stop)
        if self._kept is None:
            return range(self._first + span.start, self._first + span.stop)
        return self._first + span.start + np.flatnonzero(self._kept[span])


class _SpooledColumn(RawColumn):
    """A column whose views are kept in the spool, so that later scans parse no text again."""

    def __init__(
        self, kind: Any, read: SpoolHandle, spool: Spool, handles: dict[Any, SpoolHandle]
    ) -> None:
        super().__init__(pa.nulls(0, kind))
        del self.values  # read only on demand, since most scans need only the views
        self._read, self._spool, self._handles = read, spool, handles

    @cached_property
    def values(self) -> Arrow:
        return self._read()

    def _make(self, view: Callable[..., Any], *arguments: Any) -> Any:
        if handle := self._handles.get((view, *arguments)):
            return handle()
        made = super()._make(view, *arguments)
        self._handles[view, *arguments] = self._spool.put(made)
        return made
