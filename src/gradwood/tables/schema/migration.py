"""A table's schema as version 1 inferred it, for finishing a run that began under that version.

Its checkpoint has no schema, but does say which columns were categories and which were numbers.
"""

from collections.abc import Mapping
from dataclasses import replace

from gradwood.runtime.arrays import Array
from gradwood.tables.convert import precision
from gradwood.tables.convert.parsers import flat, numbers_of, timestamps_of
from gradwood.tables.schema.categories import MAX_CATEGORIES
from gradwood.tables.schema.column import Column
from gradwood.tables.schema.column_inference import ColumnInference, holds_versions
from gradwood.tables.schema.schema import Schema
from gradwood.tables.store.column_scan import Scan
from gradwood.tables.store.ranges import Extent
from gradwood.tables.store.table import ShardedTable, Table
from gradwood.tables.values.arrow import Cells


def as_version_1(schema: Schema, table: ShardedTable, categorical: Mapping[str, bool]) -> Schema:
    """`categorical` has the columns that the run used."""
    if table.source.sparse or not categorical.keys() & schema.kinds:
        return schema
    columns = []
    for column in schema.columns:
        if column.name not in categorical:
            column = Column.ignored(column.name, "was left out when the run began")
        elif categorical[column.name]:
            column = _categories(flat(table.scan(column.name)))
        elif column.kind in ("numeric", "datetime"):
            column = _numbers(table.scan(column.name), column)
        elif column.kind == "ignored" or holds_versions(table.scan(column.name)):
            column = _numbers(table.scan(column.name), Column(column.name, "numeric"))
        columns.append(replace(column, version=1))
    return replace(schema, columns=tuple(columns))


def _categories(scan: Scan) -> Column:
    """Every spelling was a category, in sorted order, and NA was always missing."""
    levels = scan.distinct(lambda cells: cells.keys, MAX_CATEGORIES).sort()
    missing = scan.table.total - scan.count(lambda cells: cells.distinct.present())
    return Column(scan.name, "categorical", missing=missing, categories=tuple(levels.to_pylist()))


def _numbers(scan: Scan, column: Column) -> Column:
    """No number stood for a gap or a day, times were in UTC, and an offset came from the range."""
    is_time = column.kind == "datetime" and not column.day_counts
    column = replace(column, version=1, missing_values=(), half=False, day_counts=False, zone="")

    def read(cells: Cells) -> Array:
        piece = Table(scan.source, {scan.name: cells}, range(len(cells.values)), None, settled)
        return (timestamps_of if is_time else numbers_of)(piece, scan.name, column)

    settled = scan.table.settled
    if is_time:
        found = ColumnInference(scan, 1, False).as_datetime(scan, read)
        return replace(found, date_order=column.date_order, missing_words=column.missing_words)
    extent = scan.fold(lambda cells: Extent.of(read(cells)), Extent.merge)
    if not extent.present:
        return column
    low, high = extent.low, extent.high
    offset = precision.offset_for_range(low, high, extent.whole)
    return replace(column, kind="numeric", parts=(), low=low, high=high, offset=offset)
