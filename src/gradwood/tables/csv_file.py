"""CSV and its relatives, read by DuckDB in the quickest of three ways that the file allows.

1. Columns whose first rows are plain decimals are read as numbers, and the rest as text.
   Once a number is seen to be missing, the file's widths are checked in a pass of their own.
2. If a later cell is not a number, every column is read as text.
3. If DuckDB refuses the file, Python's csv module goes through it, and either names the broken
   line or writes a regular copy (one kind of line end, no lines of spaces) for DuckDB.
"""

import csv
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables import duck
from gradwood.tables.cells import MISSING, Arrow, flags, is_text, texts
from gradwood.tables.csv_layout import Record, find_layout, records_of, unclosed_quote
from gradwood.tables.files import LONGEST_LINE, File, Scratch
from gradwood.tables.footer import MOST_FOOTER_ROWS, footer_note, is_footer
from gradwood.tables.header import is_empty
from gradwood.tables.options import ReadOptions
from gradwood.tables.part import Batch, Part, Request
from gradwood.tables.wording import counted

_PLAIN = re.compile(r"[+-]?(?:(?:0|[1-9]\d*)(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_POINT_BEYOND_DOUBT = re.compile(r"(?![+-]?[1-9]\d{0,2}\.\d{3}$).*\.", re.ASCII)
_MOST_LINES_CHECKED = 10_000  # in one quoted value
_END = "\0"  # a line put after the last, which only an unclosed quote can swallow


class CsvFile(Part):
    typed = False
    guesses_types = True
    options_used = ("encoding", "delimiter", "header", "skip_rows")

    def __init__(self, file: File, options: ReadOptions, scratch: Scratch, threads: int) -> None:
        super().__init__(file.name)
        self._file, self._options, self._scratch, self._threads = file, options, scratch, threads
        self._layout = find_layout(file, options)
        self._regular_copy: File | None = None
        self.names = self._layout.names
        self.named = options.header
        if len(self.names) == 1:
            self.advice = " If it has more columns, give --delimiter or --skip-rows."
        elif self.named:
            self.advice = " If those are not its column names, give --no-header or --skip-rows."
        self.usual_mark = None if self._layout.delimiter == ";" else "."
        self.notes += self._layout.notes

    def sample(self) -> list[Arrow]:
        return [texts(cells) for cells in zip(*self._layout.sample, strict=True)]

    def where(self, row: int) -> str:
        rows = (
            record
            for record in self._records()
            if not self._is_blank(record.cells) and not self._repeats_header(record.cells)
        )
        try:
            return f"line {next(islice(rows, row, None)).line} of {self.name}"
        except (OSError, StopIteration):  # the file has gone or changed since it was read
            return super().where(row)

    def batches(self, request: Request) -> Iterator[Batch]:
        for rows in self._without_footer(self._read(request)):
            yield Batch([rows.column(at) for at in request.columns], len(rows))

    def _without_footer(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Hold back rows that would be a footer, until data below them shows that they are not."""
        held: list[Any] = []
        for rows in batches:
            end, least = len(rows), max(0, len(rows) - MOST_FOOTER_ROWS)
            while end > least and is_footer(_cells_of(rows, end - 1), self._layout.sample):
                end -= 1
            if end:
                yield from (*held, rows.slice(0, end))
                held = []
            if end < len(rows):
                held.append(rows.slice(end))
        if held:
            self.note(footer_note(_cells_of(held[0], 0), sum(map(len, held)), self.name))

    def _read(self, request: Request) -> Iterator[Any]:
        if self._layout.irregular and self._regular_copy is None:
            self._regular_copy = self._write_regular_copy()
        numbers = self._plain_columns(request)
        gaps = any(row[at] in MISSING for row in self._layout.sample for at in numbers)
        done = 0  # rows yielded, which a new attempt passes over
        while True:
            seen = skipped = 0
            try:
                if gaps:
                    self._check_widths()
                for read in duck.query(self._sql(numbers, gaps), self._threads, request.batch_rows):
                    rows = self._data_rows(read, all_text=not numbers)
                    fresh = rows.slice(min(len(rows), max(0, done - seen)))
                    seen += len(rows)
                    skipped += len(read) - len(rows)
                    done += len(fresh)
                    yield fresh
                break
            except duck.ReadError as error:
                if numbers and not gaps:
                    gaps = True
                elif numbers:
                    numbers, gaps = set(), False
                elif self._regular_copy is None:
                    self._regular_copy = self._write_regular_copy()
                else:
                    raise GradwoodError(f"{self.name} cannot be read as CSV: {error}") from error
        if skipped:
            self.note(
                f"Skipped {counted(skipped, 'row')} of {self.name} with only empty fields or the "
                "column names again."
            )

    def _check_widths(self) -> None:
        """DuckDB overlooks a surplus field that spells null, as gaps among numbers must.

        A stray delimiter would then shift, unseen, a row that ends in a missing value.
        """
        for _ in duck.query(f"SELECT count(*) {self._sql(set(), False)}", self._threads):
            pass

    def _data_rows(self, rows: Any, all_text: bool) -> Any:
        """Drop rows that are empty or repeat the header, as in files that were joined."""
        named, surplus = rows.columns[: len(self.names)], rows.columns[len(self.names) :]
        if surplus and len(_rows_equal_to(surplus, [""] * len(surplus))) < len(rows):
            raise duck.ReadError("a row has more fields than there are names")
        if len(named) == 1:
            return rows  # a blank line is then a missing value
        dropped = _rows_equal_to(named, [""] * len(named))
        if len(dropped) and not all_text:
            raise duck.ReadError("only text tells an empty row from a row of NA")
        if all_text and self._repeats_header(self._layout.header):
            dropped = np.append(dropped, _rows_equal_to(named, self._layout.header))
        return rows.filter(~np.isin(np.arange(len(rows)), dropped)) if len(dropped) else rows

    def _is_blank(self, cells: list[str]) -> bool:
        return is_empty(cells) and len(self.names) > 1

    def _repeats_header(self, cells: list[str]) -> bool:
        """Tell whether a row is the header. Under one name, or numbers, such a row may be data."""
        header = self._layout.header
        return (
            len(header) > 1
            and [cell.strip() for cell in cells[: len(header)]] == header
            and not all(map(_PLAIN.fullmatch, header))
        )

    def _plain_columns(self, request: Request) -> set[int]:
        """Return the columns to read as numbers. Whole ones may yet prove to be codes."""
        if self._options.decimal == "," or self._regular_copy:
            return set()
        plain = set()
        for at in set(request.columns) - request.text:
            cells = {row[at] for row in self._layout.sample}.difference(MISSING)
            if cells and all(map(_PLAIN.fullmatch, cells)):
                whole = not any("." in cell for cell in cells)
                known = whole and at in request.numbers and self._layout.delimiter == ","
                if known or any(map(_POINT_BEYOND_DOUBT.match, cells)):
                    plain.add(at)
        return plain

    def _sql(self, numbers: set[int], gaps: bool) -> str:
        file = self._regular_copy or self._file
        every = range(self._layout.width)
        types = ", ".join(f"c{at}: '{'DOUBLE' if at in numbers else 'VARCHAR'}'" for at in every)
        nulls = ", ".join(map(duck.literal, MISSING)) if gaps else "chr(1)"  # no null
        text = ", ".join(f"'c{at}'" for at in every if at not in numbers)
        # DuckDB takes the first line break for the file's kind, even one between quotes.
        line_end = r", new_line = '\r\n'" if self._regular_copy else ""
        return f"""
            FROM read_csv(
                {duck.path_of(file)}, compression = {duck.compression_of(file)},
                auto_detect = false, hive_partitioning = false, header = false,
                skip = {0 if self._regular_copy else self._layout.lines_above},
                delim = {duck.literal(self._layout.delimiter)}, quote = '"', escape = '"',
                max_line_size = {LONGEST_LINE}, buffer_size = {2 * LONGEST_LINE},
                columns = {{{types}}}, nullstr = [{nulls}]{line_end}
                {f", force_not_null = [{text}]" if text else ""}
            )"""

    def _records(self) -> Iterator[Record]:
        layout = self._layout
        recent: deque[str] = deque(maxlen=_MOST_LINES_CHECKED)

        def lines() -> Iterator[str]:
            for line in chain(self._file.lines(), [_END]):
                recent.append(line)
                yield line

        for record in records_of(lines(), layout.delimiter, layout.lines_above, self.name):
            if record.cells == [_END]:
                return
            # An unclosed quote swallows lines as far as the next quote, which then looks stray.
            if 1 < (count := record.last_line - record.line + 1) <= len(recent):
                written = reversed(list(islice(reversed(recent), count)))
                try:
                    next(csv.reader(written, delimiter=layout.delimiter, strict=True))
                except csv.Error as error:
                    raise unclosed_quote(record.line, self.name) from error
            elif count > 1:
                raise unclosed_quote(record.line, self.name)
            yield record

    def _write_regular_copy(self) -> File:
        copy = replace(self._file, path=self._scratch.new_path(), gzipped=False)
        width, named = self._layout.width, len(self.names)
        with open(copy.path, "w", encoding="utf-8", newline="") as stream:
            writer = csv.writer(stream, delimiter=self._layout.delimiter)
            short_footer = None  # the first such record; it is ragged if data follows
            for record in self._records():
                cells = record.cells or [""]
                if self._is_blank(cells):
                    continue
                padded = cells + [""] * (width - len(cells))
                if (short_footer or len(cells) < width) and len(padded) == width:
                    short_footer = short_footer or record
                    if not is_footer(padded, self._layout.sample):
                        raise self._ragged(short_footer)
                elif len(cells) != width or not is_empty(cells[named:]):
                    raise self._ragged(record)
                writer.writerow(padded)
        return copy

    def _ragged(self, record: Record) -> GradwoodError:
        return GradwoodError(
            f"Line {record.line} of {self.name} is ragged: it has "
            f"{counted(len(record.cells), 'field')} where the table has {len(self.names)}. Mend "
            f"the line (a value with {self._layout.delimiter!r} in it needs quotes), or give "
            "--delimiter or --skip-rows if the layout was misjudged."
        )


def _cells_of(rows: Any, at: int) -> list[str]:
    cells = (values[at].as_py() for values in rows.columns)
    return ["" if cell is None else str(cell) for cell in cells]


def _rows_equal_to(columns: list[Arrow], cells: list[str]) -> Array:
    """Return the positions of the rows with these cells, once trimmed. A null number is ""."""
    found = None
    for values, cell in sorted(zip(columns, cells, strict=True), key=lambda x: is_text(x[0].type)):
        if found is not None:
            values = values.take(pa.array(found))
        if is_text(values.type):
            equal = flags(pc.equal(pc.utf8_trim_whitespace(values), cell))
        else:
            equal = flags(pc.is_null(values))
        found = np.flatnonzero(equal) if found is None else found[equal]
        if not len(found):
            break
    return np.arange(0) if found is None else found
