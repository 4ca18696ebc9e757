"""Sums over rows, taken in integers so that they never depend on how the rows are divided."""

import math
from typing import NamedTuple

import numpy as np

from gradwood.auto.data.dataset import ByRow, Rows
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array


class FixedPoint(NamedTuple):
    """A value for each row, as an int64 multiple of `unit`. The sum of all of them fits."""

    multiples: Array
    unit: float


def weighted(rows: Rows, values: ByRow | None = None) -> FixedPoint:
    """Return each row's weight times its value, or with no values its weight."""

    def products(span: slice) -> Array:
        weights = np.ones(span.stop - span.start) if rows.weights is None else rows.weights[span]
        return weights if values is None else weights * values(span)

    sizes = [float(np.abs(products(span)).max(initial=1e-200)) for span in rows.spans()]
    _, exponent = math.frexp(max(rows.workers.gather(max(sizes))))
    unit = 2.0 ** (exponent + rows.total.bit_length() - 62)
    return FixedPoint(rows.column(lambda span: np.rint(products(span) / unit), np.int64), unit)


def sums(rows: Rows, cells: ByRow, size: int, amounts: ByRow | None = None) -> Array:
    """Return the sum of the integer amounts in each of `size` cells, or the count of its rows."""
    totals = scratch.zeros(size, np.int64)
    for span in rows.spans():
        added = np.int64(1) if amounts is None else amounts(span).astype(np.int64, copy=False)
        np.add.at(totals, cells(span).astype(np.intp, copy=False), added)
    rows.workers.add_up(totals)
    return totals


def count(rows: Rows, chosen: ByRow) -> int:
    """Return the number of chosen rows."""
    local = sum(int(np.count_nonzero(chosen(span))) for span in rows.spans())
    return sum(rows.workers.gather(local))


def class_counts(rows: Rows, n_classes: int) -> Array:
    return sums(rows, rows.labels.__getitem__, n_classes)
