"""A table's schema as version 1 inferred it, for finishing a run that began under that version.

Its checkpoint has no schema, but does say which columns were categories and which were numbers.
"""

from collections.abc import Mapping
from dataclasses import replace

from gradwood.tables.convert import precision
from gradwood.tables.schema.categories import MAX_CATEGORIES, holds_versions
from gradwood.tables.schema.column import Column, InferenceContext, UnusableColumn
from gradwood.tables.schema.kinds.categorical import CategoricalColumn
from gradwood.tables.schema.kinds.datetime import DatetimeColumn
from gradwood.tables.schema.kinds.ignored import IgnoredColumn
from gradwood.tables.schema.kinds.numeric import NumericColumn
from gradwood.tables.schema.kinds.ranged import RangedColumn
from gradwood.tables.schema.schema import Schema
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.store.ranges import MapPieces, summarize
from gradwood.tables.store.table import ShardedTable


def as_version_1(schema: Schema, table: ShardedTable, categorical: Mapping[str, bool]) -> Schema:
    """`categorical` has the columns that the run used."""

    def migrated(column: Column) -> Column:
        if column.name not in categorical:
            return IgnoredColumn(column.name, "it was left out when the run began")
        scan = ColumnScan.flat(table, column.name)
        if categorical[column.name]:
            return _categories(scan)
        if isinstance(column, DatetimeColumn) and not column.day_counts:
            return _dates(scan, column)
        is_number = isinstance(column, RangedColumn | IgnoredColumn) or holds_versions(scan)
        return _numbers(scan, column) if is_number else column

    if table.source.sparse or not categorical.keys() & schema.kinds:
        return schema
    columns = (replace(migrated(column), version=1) for column in schema.columns)
    return replace(schema, columns=tuple(columns))


def _categories(scan: ColumnScan) -> Column:
    """Every spelling was a category, in sorted order, and NA was always missing."""
    levels = scan.distinct(MAX_CATEGORIES, lambda cells: cells.keys).sort()
    missing = scan.table.total - scan.count(lambda cells: cells.distinct.present())
    return CategoricalColumn(scan.name, missing=missing, categories=tuple(levels.to_pylist()))


def _dates(scan: ColumnScan, column: DatetimeColumn) -> Column:
    """Times were in UTC."""
    try:
        dates = column.from_seconds(InferenceContext(scan, scan.form, 1), _values(scan, column))
    except UnusableColumn as reason:
        return IgnoredColumn(column.name, str(reason))
    return replace(dates, date_order=column.date_order, missing_words=column.missing_words)


def _numbers(scan: ColumnScan, inferred: Column) -> Column:
    """No number stood for missing or for a day, and an offset came from the range."""
    record = inferred.to_json() if isinstance(inferred, RangedColumn) else {"name": scan.name}
    column = replace(NumericColumn.from_json(record), missing_values=(), half=False)
    summary = summarize(_values(scan, column))
    if not summary.n_values:
        return column
    offset = precision.offset_for_range(summary.low, summary.high, summary.integral)
    return replace(column, low=summary.low, high=summary.high, offset=offset)


def _values(scan: ColumnScan, column: RangedColumn) -> MapPieces:
    return scan.table.over(replace(column, version=1).read_all(scan))
