"""Columns that are not features: weights, times and groups."""

import numpy as np
import pyarrow as pa

from gradwood.runtime.arrays import Array
from gradwood.tables.convert.locale import may_hold_dates
from gradwood.tables.schema.categories import keys_for
from gradwood.tables.schema.kinds.datetime import DatetimeColumn
from gradwood.tables.schema.kinds.numeric import NumericColumn
from gradwood.tables.store import distinct_count
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.store.table import ShardedTable
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import flags


def read_numbers(table: ShardedTable, name: str) -> Array:
    """Return a column as float64, with NaN for missing."""
    return NumericColumn(name).read_all(ColumnScan.flat(table, name))


def holds_dates(table: ShardedTable, name: str) -> bool:
    scan = ColumnScan.flat(table, name)
    return scan.form == "time" or (scan.form != "number" and may_hold_dates(scan))


def read_times(table: ShardedTable, name: str) -> Array:
    """Return dates as seconds since 1970, or numbers as they are: float64, NaN for missing."""
    scan = ColumnScan.flat(table, name)
    if holds_dates(table, name):
        return DatetimeColumn(name, zone="UTC").read_all(scan)
    return NumericColumn(name).read_all(scan, (", or name a column of dates or numbers",))


def read_group_keys(table: ShardedTable, name: str) -> Array:
    """Return a hash of each row's group, as int64 from 0; -1 for missing."""
    scan = ColumnScan.flat(table, name)
    keys_of = keys_for(scan)

    def hashes(piece: ColumnScan) -> Array:
        keys = keys_of(piece.cells)
        hashed = (distinct_count.of_text(keys) >> np.uint64(1)).astype(np.int64)
        return np.where(flags(pc.is_valid(keys)), hashed, -1)[piece.cells.distinct.rows]

    return scan.values(hashes, np.int64)


def read_groups(table: ShardedTable, name: str) -> Array:
    """Return each row's group as int64, numbered in order of first appearance; -1 for missing."""
    groups, spans = read_group_keys(table, name), table.spans()
    seen = [pc.unique(pa.array(groups[span])) for span in spans]
    local = pc.unique(pa.chunked_array(seen, pa.int64()))
    known = pc.unique(pa.chunked_array(table.workers.gather(local))).to_numpy()
    known = known[known >= 0]
    numbers = np.append(-1, np.argsort(known))
    known = np.append(-1, np.sort(known))
    for span in spans:
        groups[span] = numbers[np.searchsorted(known, groups[span])]
    return groups
