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
from gradwood.tables.store.spool import Spool, SpoolHandle

_BLOCK_CELLS = 2**22


def in_query_order(table: ShardedTable, rows: Rows) -> Rows:
    """Return the table's rows in the order of their queries, if any, which are numbered from 0."""
    x, queries, workers = rows.x, rows.queries, table.workers
    if queries is None:
        return rows
    if not isinstance(x, RowView):
        return _sort_block(replace(rows, groups=table.positions(slice(None))))

    # An external sort, in buckets of whole queries that each fit in memory. A query goes to the
    # worker whose rows it then starts among, so a sorted file hardly moves.
    step = max(1, _BLOCK_CELLS // max(workers.gather(x.entries or x.shape[1])))
    sizes = np.bincount(queries, minlength=max(workers.gather(queries.max(initial=0))) + 1)
    workers.add_up(sizes)
    starts, lengths = np.cumsum(sizes) - sizes, workers.gather(len(rows))
    owners = np.searchsorted(np.cumsum(lengths), starts, side="right")
    buckets = starts // step * workers.size + owners

    spool = Spool()
    handles: dict[int, list[SpoolHandle]] = defaultdict(list)
    for first in range(0, max(lengths), step):
        span, outgoing = slice(first, first + step), []
        if len(positions := np.arange(first, min(first + step, len(rows)))):
            block = replace(rows.take(positions), groups=table.positions(span))
            for bucket, part in _partition(block, buckets[queries[span]]):
                if bucket % workers.size == workers.rank:
                    handles[bucket].append(spool.put(part))
                else:
                    outgoing.append((bucket, part))
        for sent in workers.gather(outgoing):
            for bucket, part in sent:
                if bucket % workers.size == workers.rank:
                    handles[bucket].append(spool.put(part))

    count = int(sizes[owners == workers.rank].sum())
    columns = {name: table.allocate(count, old.dtype.type) for name, old in rows.columns.items()}

    def blocks() -> Iterator[Matrix]:
        """Yield the features in order, and fill in the other columns on the way."""
        start = 0
        for bucket in sorted(handles):
            block = _sort_block(join([handle() for handle in handles[bucket]]))
            for name, values in block.columns.items():
                columns[name][start : start + len(block)] = values
            start += len(block)
            yield to_host(block.x)

    matrix = to_host(Batches((count, x.shape[1]), blocks, x.sparse, scratch.folder()))
    return Rows(matrix, **columns, shard=RowShard.among(workers, count))


def _sort_block(block: Rows) -> Rows:
    """Sort by query. The block's `groups` hold its rows' positions in the source.

    Each query is shuffled, since ties keep their order and files often list the best rows first.
    """
    assert block.groups is not None and block.queries is not None
    order = np.lexsort((uniforms(key_for("ties"), block.groups), block.queries))
    return replace(block, groups=None).take(order)


def _partition(block: Rows, buckets: Array) -> Iterator[tuple[int, Rows]]:
    order = np.argsort(buckets, kind="stable")
    for positions in np.split(order, np.flatnonzero(np.diff(buckets[order])) + 1):
        yield int(buckets[positions[0]]), block.take(positions)
