"""Columns that steer training rather than feed it: weights, times and groups."""

import numpy as np
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.tables.cells import category_keys, positions_in
from gradwood.tables.dates import may_hold_dates
from gradwood.tables.reading import flat_cells, moments_of, numbers_of
from gradwood.tables.table import Table


def read_numbers(table: Table, name: str) -> Array:
    """Return a column as float64, with NaN for missing."""
    return numbers_of(table, table.source.find(name))


def read_times(table: Table, name: str) -> Array:
    """Return dates as seconds since 1970, or numbers as they are: float64, NaN for missing."""
    name = table.source.find(name)
    cells = flat_cells(table, name)
    if cells.form == "time" or (
        cells.form != "number" and may_hold_dates(cells.distinct.text.drop_null())
    ):
        return moments_of(table, name)
    return numbers_of(table, name, fix=", or name a column of dates or numbers")


def read_groups(table: Table, name: str) -> Array:
    """Return each row's group as int64, numbered in order of first appearance; -1 for missing."""
    distinct = flat_cells(table, table.source.find(name)).distinct
    keys = category_keys(distinct.text)
    codes = positions_in(keys, pc.unique(keys).drop_null())
    return np.nan_to_num(codes, nan=-1).astype(np.int64)[distinct.rows]
