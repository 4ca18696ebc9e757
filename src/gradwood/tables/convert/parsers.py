"""Parsers of a column's text. Inference and encoding share them, and so read a column alike."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.tables.convert import durations, locale, zones
from gradwood.tables.store.column_scan import ColumnScan, RowValues
from gradwood.tables.values import dates, numbers
from gradwood.tables.values.arrow import RawColumn


class Parsed(NamedTuple):
    """The value of each of a piece's distinct cells."""

    values: Array  # float64, NaN for missing cells and for words
    words: Array  # which cells are neither a value nor missing

    def filled(self, others: Array) -> "Parsed":
        """Give the words these values, which are NaN where they have none."""
        return Parsed(np.where(self.words, others, self.values), self.words & np.isnan(others))


Parser = Callable[[RawColumn], Parsed]


def number_parser(scan: ColumnScan, saved_mark: str | None = None) -> Parser:
    mark = locale.decimal_mark(scan, saved_mark) or "."
    if scan.source.options.decimal is not None:
        return _parser(lambda cells: cells.view(numbers.read_with, mark))
    return _parser(lambda cells: cells.view(numbers.readings_of).values(mark))


def duration_parser(style: str) -> Parser:
    return _parser(lambda cells: cells.view(durations.seconds_of, style))


def date_parser(scan: ColumnScan, zone: str, saved_order: str | None = None) -> Parser:
    """Return a parser into seconds since 1970, on the clock of a column's zone."""
    order = locale.date_order(scan, saved_order) or "dmy"
    return _parser(lambda cells: zones.written_clock(cells, dates.readings_of(cells)[order], zone))


def by_row(parse: Parser) -> RowValues:
    return lambda cells: parse(cells).values[cells.distinct.rows]


def _parser(read: Callable[[RawColumn], Array]) -> Parser:
    def parse(cells: RawColumn) -> Parsed:
        values = read(cells)
        return Parsed(values, np.isnan(values) & ~cells.view(numbers.no_values))

    return parse
