"""Sums over rows, taken in integers so that they never depend on how the rows are divided."""

import math
from typing import NamedTuple

import numpy as np

from gradwood.auto.data.dataset import ByRow, Rows
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array


class Amounts(NamedTuple):
    """A value for each row, as an int64 multiple of `unit`. The sum of all of them fits."""

    multiples: Array
    unit: float


def weighted(rows: Rows, values: ByRow | None = None) -> Amounts:
    """Return each row's weight times its value, or with no values its weight."""

    def products(span: slice) -> Array:
        own = np.ones(span.stop - span.start) if values is None else values(span).astype(np.float64)
        return own if rows.weights is None else own * rows.weights[span]

    sizes = [float(np.abs(products(span)).max(initial=1e-200)) for span in rows.spans()]
    _, exponent = math.frexp(max(rows.workers.gather(max(sizes))))
    unit = 2.0 ** (exponent + rows.total.bit_length() - 62)
    return Amounts(rows.column(lambda span: np.rint(products(span) / unit), np.int64), unit)


def sums(rows: Rows, cells: ByRow, size: int, amounts: ByRow | None = None) -> Array:
    """Return the sum of the integer amounts in each of `size` cells, or the count of its rows."""
    found = scratch.zeros(size, np.int64)
    for span in rows.spans():
        own = cells(span).astype(np.intp, copy=False)
        np.add.at(found, own, np.int64(1) if amounts is None else amounts(span))
    rows.workers.add_up(found)
    return found


def count(rows: Rows, chosen: ByRow) -> int:
    """Return the number of chosen rows."""
    own = sum(int(np.count_nonzero(chosen(span))) for span in rows.spans())
    return sum(rows.workers.gather(own))


def class_counts(rows: Rows, n_classes: int) -> Array:
    return sums(rows, rows.labels.__getitem__, n_classes)
