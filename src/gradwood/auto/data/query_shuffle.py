"""Brings each query's rows together, on one worker."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradwood.auto.data.dataset import Rows, join
from gradwood.matrix.batches import Batches
from gradwood.matrix.forms import Matrix, to_host
from gradwood.matrix.row_view import RowView
from gradwood.matrix.shard import RowShard
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for, uniforms
from gradwood.tables import ShardedTable
from gradwood.tables.store.spool import Spool, Ticket

#: Rows, with their positions in the source as their `groups`, and their times if any.
_Block = tuple[Rows, Array | None]

_BLOCK_CELLS = 2**22


def in_query_order(
    table: ShardedTable, rows: Rows, times: Array | None
) -> tuple[Rows, Array | None]:
    """Return the table's rows in the order of their queries, which are numbered from 0."""
    x, queries, workers = rows.x, rows.queries, table.workers
    assert queries is not None
    if not isinstance(x, RowView):
        rows, times = _sorted((replace(rows, groups=table.positions(slice(None))), times))
        return replace(rows, groups=None), times

    # Rows are dealt into buckets of whole queries, each small enough to be sorted in memory. A
    # query goes to the worker whose rows it then starts among, so sorted files hardly move.
    step = max(1, _BLOCK_CELLS // max(workers.gather(x.entries or x.shape[1])))
    sizes = np.bincount(queries, minlength=max(workers.gather(queries.max(initial=0))) + 1)
    workers.add_up(sizes)
    starts, lengths = np.cumsum(sizes) - sizes, workers.gather(len(rows))
    owners = np.searchsorted(np.cumsum(lengths), starts, side="right")
    buckets = starts // step * workers.size + owners

    spool = Spool()
    tickets: dict[int, list[Ticket]] = defaultdict(list)
    for first in range(0, max(lengths), step):
        own = np.arange(first, min(first + step, len(rows)))
        leaving = []
        if len(own):
            groups = table.positions(slice(first, first + step))
            block = replace(rows.take(own), groups=groups), None if times is None else times[own]
            for bucket, part in _dealt(block, buckets[queries[own]]):
                if bucket % workers.size == workers.rank:
                    tickets[bucket].append(spool.put(part))
                else:
                    leaving.append((bucket, part))
        for sent in workers.gather(leaving):
            for bucket, part in sent:
                if bucket % workers.size == workers.rank:
                    tickets[bucket].append(spool.put(part))

    count = int(sizes[owners == workers.rank].sum())
    labels, weights, queries, times = (
        None if it is None else table.allocate(count, it.dtype.type)
        for it in (rows.labels, rows.weights, queries, times)
    )

    def blocks() -> Iterator[Matrix]:
        """Yield the features in order, and fill in the other columns on the way."""
        at = 0
        for bucket in sorted(tickets):
            parts, their_times = zip(*(ticket() for ticket in tickets[bucket]), strict=True)
            block, own_times = _sorted(
                (join(parts), None if times is None else np.concatenate(their_times))
            )
            found = block.labels, block.weights, block.queries, own_times
            for column, values in zip((labels, weights, queries, times), found, strict=True):
                if column is not None:
                    column[at : at + len(block)] = values
            at += len(block)
            yield to_host(block.x)

    matrix = to_host(Batches((count, x.shape[1]), blocks, x.sparse, scratch.folder()))
    assert labels is not None
    return Rows(matrix, labels, weights, queries, shard=RowShard.among(workers, count)), times


def _take(block: _Block, positions: Array) -> _Block:
    rows, times = block
    return rows.take(positions), None if times is None else times[positions]


def _sorted(block: _Block) -> _Block:
    """Shuffle within each query, since ties keep their order and files often list best first."""
    rows = block[0]
    assert rows.groups is not None and rows.queries is not None
    return _take(block, np.lexsort((uniforms(key_for("ties"), rows.groups), rows.queries)))


def _dealt(block: _Block, buckets: Array) -> Iterator[tuple[int, _Block]]:
    order = np.argsort(buckets, kind="stable")
    for positions in np.split(order, np.flatnonzero(np.diff(buckets[order])) + 1):
        yield int(buckets[positions[0]]), _take(block, positions)
