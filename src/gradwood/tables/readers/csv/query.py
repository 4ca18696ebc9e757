"""A CSV's rows, read by DuckDB. A read that fails resumes with the next, slower method.

1. Columns whose first rows are plain decimals are read as numbers, and the rest as text.
2. If a number is missing, the same with nulls, which costs a pass to check the rows' widths.
3. If a cell is not a number, every column is read as text.
4. If DuckDB refuses the file, the csv module names the broken line or writes a normalized copy.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables.files.input_file import MAX_LINE_BYTES, InputFile
from gradwood.tables.readers import duckdb
from gradwood.tables.readers.csv.byte_scan import scan_bytes
from gradwood.tables.readers.csv.records import Record
from gradwood.tables.readers.csv.rewrite import normalized_copy
from gradwood.tables.readers.csv.sniff import CsvLayout
from gradwood.tables.readers.layout.header import PADDING, is_quantity, mostly, repeats_note
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import MISSING, Arrow, flags, is_text


class DataRows(NamedTuple):
    """Which of a file's rows are data."""

    lines_above: int
    skips_repeats: bool  # of the header


def records_of(file: InputFile, layout: CsvLayout, data: DataRows) -> Iterator[Record]:
    return layout.dialect.records(file.lines(), data.lines_above, file.name, to_end=True)


class CsvQuery:
    """One read of a file. A temporary copy lasts as long as this object."""

    def __init__(
        self,
        file: InputFile,
        layout: CsvLayout,
        data: DataRows,
        threads: int,
        note: Callable[[str], None],
    ) -> None:
        self._layout, self._data, self._threads, self._note = layout, data, threads, note
        self._file, self._is_copy = file, False
        if layout.needs_rewrite:
            self._copy()
        self._file = self._file.materialized(keep_gzip=True)
        self._scan = scan_bytes(self._file)

    def rows(self, numbers: set[int], nullable: set[int], batch_rows: int) -> Iterator[Any]:
        """Yield batches of every column. `nullable` columns have null for an unquoted NA."""
        if self._scan.has_lenient_numbers or not self._file.size:
            numbers = set()
        has_nulls = any(row[at] in MISSING for row in self._layout.sample for at in numbers)
        done = skipped = 0  # rows yielded, which a new attempt skips
        while self._file.size:
            seen = skipped = 0
            nulls = (numbers if has_nulls else set()) | nullable
            try:
                if nulls:
                    self._check_widths()
                for read in self._read(numbers, nulls, batch_rows, quoted_nulls=not nullable):
                    rows = self._data_rows(read)
                    fresh = rows.slice(min(len(rows), max(0, done - seen)))
                    seen += len(rows)
                    skipped += len(read) - len(rows)
                    done += len(fresh)
                    yield fresh
                break
            except duckdb.ReadError as error:
                if numbers and not has_nulls:
                    has_nulls = True
                elif numbers:
                    numbers, has_nulls = set(), False
                else:
                    self._copy(error)
        if skipped:
            self._note(repeats_note(skipped, self._file.name))

    def text(self, columns: list[int], n_rows: int, batch_rows: int) -> Iterator[list[Arrow]]:
        """Yield some columns of the first rows again."""
        for rows in self.rows(set(), set(), batch_rows):
            if len(rows := rows.slice(0, max(0, n_rows))):
                yield [rows[at] for at in columns]
            n_rows -= len(rows)

    def classify_na(self, columns: set[int]) -> tuple[set[int], set[int]]:
        """Return the columns in which a quoted NA is a word, and those whose every NA is missing.

        Quotes tell nothing in a file that quotes every cell, or that quotes NA among numbers too.
        """
        with_word: set[int] = set()
        if columns and self._scan.quoted_na and not self._layout.quotes_all:
            with_word = self._columns_with_quoted_na()
        cells = {at: [row[at] for row in self._layout.sample] for at in with_word}
        if any(mostly(is_quantity, cells[at]) for at in with_word):
            return set(), set()
        with_word = {at for at in with_word if not mostly(_is_measurement, cells[at])}
        return columns & with_word, (columns & self._layout.quoted) - with_word

    def _columns_with_quoted_na(self) -> set[int]:
        columns = range(len(self._layout.names))
        tests = ", ".join(f"bool_or(c{at} = 'NA')" for at in columns)
        try:
            (results,) = self._read(
                set(), set(columns), query=f"SELECT {tests}", quoted_nulls=False
            )
        except duckdb.ReadError as error:
            self._copy(error)
            return self._columns_with_quoted_na()
        return {at for at in columns if results[at][0].as_py()}

    def _copy(self, error: Exception | None = None) -> None:
        if self._is_copy:
            raise GradwoodError(f"{self._file.name} cannot be read as CSV: {error}") from error
        records = records_of(self._file, self._layout, self._data)
        self._file, notes = normalized_copy(records, self._layout, self._file.name)
        self._is_copy = True
        for note in notes:
            self._note(note)

    def _check_widths(self) -> None:
        """DuckDB overlooks a surplus field that spells null, as missing numbers must.

        A stray delimiter would then shift, unseen, a row that ends in a missing value.
        """
        list(self._read(set(), set(), query="SELECT count(*)"))

    def _data_rows(self, rows: Any) -> Any:
        """Drop rows that repeat the header, as in files that were joined."""
        count = len(self._layout.names)
        named, surplus = rows.columns[:count], rows.columns[count:]
        if surplus and len(_rows_equal_to(surplus, [""] * len(surplus))) < len(rows):
            raise duckdb.ReadError("a row has more fields than there are names")
        if self._data.skips_repeats and len(repeats := _rows_equal_to(named, self._layout.header)):
            return rows.filter(~np.isin(np.arange(len(rows)), repeats))
        return rows

    def _read(
        self,
        numbers: set[int],
        nullable: set[int],
        batch_rows: int | None = None,
        query: str = "",
        quoted_nulls: bool = True,
    ) -> Iterator[Any]:
        columns = range(self._layout.width)
        types = ", ".join(f"c{at}: '{'DOUBLE' if at in numbers else 'VARCHAR'}'" for at in columns)
        nulls = ", ".join(map(duckdb.literal, MISSING)) if nullable else "chr(1)"  # no null
        text = ", ".join(f"'c{at}'" for at in columns if at not in numbers and at not in nullable)
        place = f"skip = {self._data.lines_above}, "
        place += f"delim = {duckdb.literal(self._layout.dialect.delimiter)}"
        if self._is_copy:  # DuckDB takes the first line break for the file's kind, even in quotes
            place = r"delim = ',', new_line = '\r\n'"
        arguments = f"""
            auto_detect = false, header = false, {place}, quote = '"', escape = '"',
            max_line_size = {MAX_LINE_BYTES}, buffer_size = {2 * MAX_LINE_BYTES},
            columns = {{{types}}}, nullstr = [{nulls}], allow_quoted_nulls = {quoted_nulls}
            {f", force_not_null = [{text}]" if text else ""}"""
        return duckdb.read(self._file, "read_csv", arguments, self._threads, batch_rows, query)


def _is_measurement(cell: str) -> bool:
    """Tell whether text may be a date or a number with a unit, among which NA is missing."""
    return re.search(r"^\W?[\d.,]+ ?\D+$|\d{4}|\d\D+\d+\D+\d", cell) is not None


def _rows_equal_to(columns: list[Arrow], cells: list[str]) -> Array:
    """Return the positions of the rows with these cells, once trimmed."""
    positions = None
    for values, cell in sorted(zip(columns, cells, strict=True), key=lambda x: is_text(x[0].type)):
        if positions is not None:
            values = values.take(pa.array(positions))
        if is_text(values.type):
            equal = flags(pc.equal(pc.utf8_trim(values, PADDING), cell))
        elif cell in MISSING:
            equal = flags(pc.is_null(values))
        else:
            try:
                equal = flags(pc.equal(values, float(cell)))
            except ValueError:  # a word would have stopped the reading of numbers
                return np.arange(0)
        positions = np.flatnonzero(equal) if positions is None else positions[equal]
        if not len(positions):
            break
    return np.arange(0) if positions is None else positions
