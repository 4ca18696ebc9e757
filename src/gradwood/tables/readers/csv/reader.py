"""The reader of delimited text: it skips headers and footers, and chooses the column types."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.tables.readers.base import FileReader, ReadRequest, RowBatch, TrainedColumn
from gradwood.tables.readers.csv.query import CsvQuery, DataRows, records_of
from gradwood.tables.readers.csv.rewrite import is_record
from gradwood.tables.readers.csv.sniff import find_layout
from gradwood.tables.readers.layout import footer, header
from gradwood.tables.readers.layout.numeric_header import header_notes
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import MISSING, Arrow, flags, is_text, texts, with_nulls
from gradwood.tables.values.numbers import are_versions

_PLAIN = re.compile(r"[+-]?(?:(?:0|[1-9]\d*)(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_CLEAR_DECIMAL_POINT = re.compile(r"(?![+-]?[1-9]\d{0,2}\.\d{3}$).*\.", re.ASCII)
_MAX_VERSION_LENGTH = 7  # as in 2024.10
_MAX_ROWS_COUNTED = 100_000  # to find a line's number for a note
_OR_SKIP_ROWS = " or ", Option("skip_rows"), "."


class CsvReader(FileReader):
    typed = False
    guesses_types = True
    options_used = ("encoding", "delimiter", "header", "skip_rows")

    def _open(self) -> None:
        self._layout = layout = find_layout(self._file, self._options)
        self.names, self.named = layout.names, self._options.header
        if len(self.names) == 1:
            self.advice = " If it has more columns, give ", Option("delimiter"), *_OR_SKIP_ROWS
        elif self.named:
            self.advice = (
                " If those are not its names, give ",
                header.NO_HEADER,
                *_OR_SKIP_ROWS,
            )
        self.usual_mark = None if layout.dialect.delimiter == ";" else "."
        self.notes += layout.notes
        self._data = DataRows(layout.lines_above, False)  # the data rows of the last request

    def sample(self) -> list[Arrow]:
        return [texts(cells) for cells in zip(*self._layout.sample, strict=True)]

    def where(self, row: int) -> str:
        layout, skips_repeats = self._layout, self._data.skips_repeats
        rows = (
            record
            for record in records_of(self._file, layout, self._data)
            if is_record(record.cells, layout)
            and not (skips_repeats and header.equals_header(record.cells, layout.header))
        )
        try:
            return f"line {next(islice(rows, row, None)).line} of {self.name}"
        except (GradwoodError, StopIteration):  # the file has gone or changed since it was read
            return super().where(row)

    def batches(self, request: ReadRequest) -> Iterator[RowBatch]:
        layout, trained = self._layout, request.trained
        place = f"line {layout.header_line} of {self.name}"
        for note in header_notes(layout.verdict, place, trained):
            self.note(note)
        above = layout.lines_above
        if (second := layout.second_header) and not header.has_known_cell(second.cells, trained):
            above = second.last_line
            self.note(header.second_header_note(f"line {second.line} of {self.name}"))
        self._data = DataRows(above, header.can_repeat(layout.header, layout.sample, trained))

        query = CsvQuery(self._file, layout, self._data, self._threads, self.note)
        # Whether NA is missing matters to a model only if it has an NA category.
        asked = {at for at in request.columns if not trained or _has_na_category(trained.get(at))}
        declared, undeclared = query.classify_na(asked)
        numbers = self._numeric_columns(request)

        def column(values: Arrow, at: int) -> Arrow:
            if at in declared:
                return pc.dictionary_encode(with_nulls(values, set(MISSING) - {"NA"}))
            return with_nulls(values, {"NA"}) if at in undeclared and at not in numbers else values

        read = query.rows(numbers, declared, request.batch_rows)
        for rows in self._without_footer(read, query, request):
            yield RowBatch([column(rows[at], at) for at in request.columns], len(rows))

    def _without_footer(
        self, batches: Iterator[Any], query: CsvQuery, request: ReadRequest
    ) -> Iterator[Any]:
        """Hold back rows that may be a footer, until data below them shows that they are not."""
        sample, done = self._layout.sample, 0
        held: list[Any] = []
        for rows in batches:
            if end := _end_of_data(rows, sample):
                yield from (*held, rows.slice(0, end))
                held, done = [], done + sum(map(len, held)) + end
            if end < len(rows):
                held.append(rows.slice(end))
        firsts = np.cumsum([0, *map(len, held)])
        filled = [
            (int(first + at), rows, at)
            for first, rows in zip(firsts, held, strict=False)
            for at in _filled_rows(rows)
        ]
        last = filled[-footer.MAX_ROWS :]
        start = footer.find_start(
            [_cells_of(rows, at) for _, rows, at in last],
            sample,
            request.trained,
            lambda at, columns: query.text(columns, done + last[at][0], request.batch_rows),
        )
        kept = int(firsts[-1])
        if count := len(last) - start:
            kept = filled[-count - 1][0] + 1 if count < len(filled) else 0  # skip blank rows too
            row = done + last[start][0]
            place = self.where(row) if row < _MAX_ROWS_COUNTED else super().where(row)
            self.note(footer.note(count, place))
        for first, rows in zip(firsts, held, strict=False):
            yield rows.slice(0, max(0, kept - first))

    def _numeric_columns(self, request: ReadRequest) -> set[int]:
        """Return the columns to read as numbers. Integers may still turn out to be codes."""
        if self._options.decimal == ",":
            return set()
        numeric, has_commas = set(), self._layout.dialect.delimiter == ","
        for at in set(request.columns) - request.text:
            cells = {row[at] for row in self._layout.sample}.difference(MISSING)
            if cells and all(map(_PLAIN.fullmatch, cells)) and not _are_versions(cells):
                are_integers = not any("." in cell for cell in cells)
                known = are_integers and at in request.trained and has_commas
                if known or any(map(_CLEAR_DECIMAL_POINT.match, cells)):
                    numeric.add(at)
        return numeric


def _end_of_data(rows: Any, sample: list[list[str]]) -> int:
    """Return the position after the last row that is neither empty nor a possible footer."""
    if len(rows):
        cells = _cells_of(rows, len(rows) - 1)
        if not header.is_empty(cells) and not footer.may_be_footer(cells, sample):
            return len(rows)  # as nearly always
    for count, at in enumerate(_filled_rows(rows)[::-1]):
        if count == footer.MAX_ROWS or not footer.may_be_footer(_cells_of(rows, at), sample):
            return int(at) + 1
    return 0


def _filled_rows(rows: Any) -> Array:
    filled = np.zeros(len(rows), bool)
    for values in rows.columns:
        if is_text(values.type):
            filled |= flags(pc.not_equal(pc.utf8_trim_whitespace(values), ""))
        else:
            filled |= flags(pc.is_valid(values))
    return np.flatnonzero(filled)


def _cells_of(rows: Any, at: int) -> list[str]:
    cells = (values[at].as_py() for values in rows.columns)
    return ["" if cell is None else str(cell) for cell in cells]


def _are_versions(cells: set[str]) -> bool:
    return max(map(len, cells)) <= _MAX_VERSION_LENGTH and are_versions(texts(list(cells)))


def _has_na_category(column: TrainedColumn | None) -> bool:
    return column is not None and "NA" in column.categories
