"""Detecting that a column has gained or lost its percent signs, which shifts it a hundredfold."""

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.tables.convert.parsers import Parser
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.store.ranges import NumberSummary, summarize
from gradwood.tables.values.numbers import percent_signs

_LARGEST_RATIO = 5  # a column that goes past this holds no fractions


def summarize_signed(scan: ColumnScan, parse: Parser) -> NumberSummary:
    """Summarize the distinct cells that have percent signs."""
    return summarize(scan.over(lambda cells: parse(cells).values[percent_signs(cells)]))


def have_lost_signs(values: Array, low: float, high: float) -> Array:
    """Tell which bare numbers are percentages, as 10 is, beside fractions in this range."""
    width = high - low
    far = (values < low - width) | (values > high + width)
    return far & ((np.abs(values) > 1) | ((low <= values / 100) & (values / 100 <= high)))


def have_gained_signs(fractions: Array, low: float, high: float) -> Array:
    """Tell which fractions, written as 10%, would have been a bare 10 in this range."""
    width, size, points = high - low, max(-low, high), 100 * fractions
    may_be_points = (low - width <= points) & (points <= high + width)
    are_fractions = (low <= fractions) & (fractions <= high) & (size <= 1)
    return (np.abs(fractions) > 0) & ((size > _LARGEST_RATIO) | (may_be_points & ~are_fractions))
