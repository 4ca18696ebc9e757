"""Applying a schema to one row, given as a dict. It has the bits that a batch would."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.tables.readers.frames import frame_reader
from gradwood.tables.schema.drift import Drift
from gradwood.tables.schema.schema import Schema
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.store.source import Source
from gradwood.tables.store.table import Table
from gradwood.tables.values.arrow import RawColumn
from gradwood.tables.values.options import ReadOptions


class RowEncoder:
    """Plain numbers and known categories take a short cut. Threads may share it."""

    def __init__(self, schema: Schema) -> None:
        self._columns = [column for column in schema.columns if column.features]
        self._encoders = [(it.name, it.value_encoder() or _no_short_cut) for it in self._columns]
        self._starts = [0, *accumulate(len(column.features) for column in self._columns)]

    def encode(self, row: Mapping[str, Any]) -> tuple[Array, list[str]] | None:
        """Return the (1, features) matrix and any warnings; or None if a name is not exact."""
        try:
            values = [encode(row[name]) for name, encode in self._encoders]
        except KeyError:
            return None
        if None not in values:
            return np.array([values], np.float32), []
        x, drift = np.empty((1, self._starts[-1]), np.float32), Drift()
        source, drift.rows = Source("", lambda _: frame_reader(row), [], ReadOptions()), 1
        names = [
            column.name for column, it in zip(self._columns, values, strict=True) if it is None
        ]
        (batch,) = source.read_part(0, (), 1, names, {})
        table = Table(
            source, dict(zip(names, map(RawColumn, batch.columns), strict=True)), range(1)
        )
        for column, value, start in zip(self._columns, values, self._starts, strict=False):
            if value is None:
                out = x[:, start : start + len(column.features)]
                column.encode(ColumnScan.flat(table, column.name), out, drift)
            else:
                x[0, start] = value
        return x, drift.warnings()


def _no_short_cut(_: Any) -> None:
    return None
