"""Columns that steer training rather than feed it: weights, times and groups."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.tables.convert.locale import date_order, may_hold_dates
from gradwood.tables.convert.parsers import flat, numbers_in, timestamps_of
from gradwood.tables.schema.categories import keys_for
from gradwood.tables.store import distinct_count
from gradwood.tables.store.table import ShardedTable, Table
from gradwood.tables.values.arrow import flags


def read_numbers(table: ShardedTable, name: str) -> Array:
    """Return a column as float64, with NaN for missing."""
    return numbers_in(table.scan(name))


def read_times(table: ShardedTable, name: str) -> Array:
    """Return dates as seconds since 1970, or numbers as they are: float64, NaN for missing."""
    scan = flat(table.scan(name))
    if scan.like.form == "time" or (scan.like.form != "number" and may_hold_dates(scan)):
        date_order(scan)
        return scan.values(lambda piece: timestamps_of(piece, scan.name))
    return numbers_in(scan, fix=", or name a column of dates or numbers")


def read_group_keys(table: ShardedTable, name: str) -> Array:
    """Return a hash of each row's group, as int64 from 0; -1 for missing."""
    scan = flat(table.scan(name))
    keys_of = keys_for(scan)

    def keys(piece: Table) -> Array:
        cells = piece.cells(scan.name)
        names = keys_of(cells)
        hashed = (distinct_count.of_text(names) >> np.uint64(1)).astype(np.int64)
        return np.where(flags(pc.is_valid(names)), hashed, -1)[cells.distinct.rows]

    return scan.values(keys, np.int64)


def read_groups(table: ShardedTable, name: str) -> Array:
    """Return each row's group as int64, numbered in order of first appearance; -1 for missing."""
    groups, spans = read_group_keys(table, name), table.spans()
    seen = [pc.unique(pa.array(groups[span])) for span in spans]
    own = pc.unique(pa.chunked_array(seen, pa.int64()))
    known = pc.unique(pa.chunked_array(table.workers.gather(own))).to_numpy()
    known = known[known >= 0]
    numbers = np.append(-1, np.argsort(known))
    known = np.append(-1, np.sort(known))
    for span in spans:
        groups[span] = numbers[np.searchsorted(known, groups[span])]
    return groups
