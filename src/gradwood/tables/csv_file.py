"""CSV and its relatives, read by DuckDB in the quickest of three ways that the file allows.

1. Columns whose first rows are plain decimals are read as numbers, and the rest as text.
2. If a later cell is not a number, every column is read as text.
3. If DuckDB refuses the file, Python's csv module goes through it, and either names the broken
   line or writes a regular copy (one kind of line end, no lines of spaces) for DuckDB.
"""

import csv
import re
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
from gradwood.tables.cells import MISSING, Cells, flags, is_text, texts
from gradwood.tables.csv_layout import (
    LONGEST_LINE,
    Record,
    find_layout,
    lines_of,
    records_of,
    unclosed_quote,
)
from gradwood.tables.files import File, Scratch
from gradwood.tables.header import is_empty
from gradwood.tables.names import counted
from gradwood.tables.options import ReadOptions
from gradwood.tables.part import Batch, Part, Request

_PLAIN = re.compile(r"[+-]?(?:(?:0|[1-9]\d*)(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_POINT_BEYOND_DOUBT = re.compile(r"(?![+-]?[1-9]\d{0,2}\.\d{3}$).*\.", re.ASCII)
_END = "\0"  # a line put after the last, which only an unclosed quote can swallow


class CsvFile(Part):
    typed = False

    def __init__(self, file: File, options: ReadOptions, scratch: Scratch, threads: int) -> None:
        super().__init__(file.name)
        self._file, self._options, self._scratch, self._threads = file, options, scratch, threads
        self._layout = find_layout(file, options)
        self._regular_copy: File | None = None
        self.names = self._layout.names
        self.named = options.header
        self.usual_mark = None if self._layout.delimiter == ";" else "."
        if self._layout.title_lines:
            self.notes.append(
                f"Skipped {counted(self._layout.title_lines, 'line')} above the column names in "
                f"{self.name}; --skip-rows sets how many."
            )

    def sample(self) -> list[Cells]:
        return [Cells(texts(cells)) for cells in zip(*self._layout.sample, strict=True)]

    def where(self, row: int) -> str:
        rows = (record for record in self._records() if not is_empty(record.cells))
        try:
            return f"line {next(islice(rows, row, None)).line} of {self.name}"
        except (OSError, StopIteration):  # the file has gone or changed since it was read
            return super().where(row)

    def batches(self, request: Request) -> Iterator[Batch]:
        numbers = self._plain_columns(request)
        done = 0  # rows yielded, which a new attempt passes over
        while True:
            seen = empty = 0
            try:
                for rows in duck.query(self._sql(numbers), self._threads, request.batch_rows):
                    blank = _blank_rows(rows)
                    if len(blank) and numbers:
                        raise duck.ReadError("only text tells an empty row from a row of NA")
                    if len(blank):
                        rows = rows.filter(np.isin(np.arange(len(rows)), blank, invert=True))
                    if len(_blank_rows(rows.select(range(len(self.names), rows.num_columns)))) < (
                        len(rows) if rows.num_columns > len(self.names) else 0
                    ):
                        raise duck.ReadError("a row has more fields than there are names")
                    fresh = rows.slice(min(len(rows), max(0, done - seen)))
                    seen, empty = seen + len(rows), empty + len(blank)
                    done += len(fresh)
                    yield Batch([fresh.column(at) for at in request.columns], len(fresh))
                break
            except duck.ReadError as error:
                if numbers:
                    numbers = set()
                elif self._regular_copy is None:
                    self._regular_copy = self._write_regular_copy()
                else:
                    raise GradwoodError(f"{self.name} cannot be read as CSV: {error}") from error
        note = f"Skipped {counted(empty, 'row')} of {self.name} with every field empty."
        if empty and note not in self.notes:
            self.notes.append(note)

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

    def _sql(self, numbers: set[int]) -> str:
        file = self._regular_copy or self._file
        every = range(self._layout.width)
        types = ", ".join(f"c{at}: '{'DOUBLE' if at in numbers else 'VARCHAR'}'" for at in every)
        # DuckDB overlooks surplus fields that spell null, so with only text nothing spells it.
        nulls = ", ".join(map(duck.literal, MISSING)) if numbers else "chr(10)"
        text = ", ".join(f"'c{at}'" for at in every if at not in numbers)
        return f"""
            FROM read_csv(
                {duck.path_of(file)}, compression = {duck.compression_of(file)},
                auto_detect = false, hive_partitioning = false, header = false,
                skip = {0 if self._regular_copy else self._layout.lines_above},
                delim = {duck.literal(self._layout.delimiter)}, quote = '"', escape = '"',
                max_line_size = {LONGEST_LINE}, buffer_size = {2 * LONGEST_LINE},
                columns = {{{types}}}, nullstr = [{nulls}]
                {f", force_not_null = [{text}]" if text else ""}
            )"""

    def _records(self) -> Iterator[Record]:
        layout = self._layout
        lines = chain(lines_of(self._file), [_END])
        for record in records_of(lines, layout.delimiter, layout.lines_above, self.name):
            if record.cells == [_END]:
                return
            if record.cells and record.cells[-1].endswith(_END):
                raise unclosed_quote(record.line, self.name)
            yield record

    def _write_regular_copy(self) -> File:
        copy = replace(self._file, path=self._scratch.new_path(), gzipped=False)
        width, named = self._layout.width, len(self.names)
        with open(copy.path, "w", encoding="utf-8", newline="") as stream:
            writer = csv.writer(stream, delimiter=self._layout.delimiter)
            for line, last_line, cells in self._records():
                if is_empty(cells):
                    continue
                if len(cells) != width or not is_empty(cells[named:]):
                    if last_line > line:
                        raise unclosed_quote(line, self.name)
                    raise GradwoodError(
                        f"Line {line} of {self.name} is ragged: it has "
                        f"{counted(len(cells), 'field')} where the table has {named}. Mend the "
                        f"line (a value with {self._layout.delimiter!r} in it needs quotes), or "
                        "give --delimiter or --skip-rows if the layout was misjudged."
                    )
                writer.writerow(cells)
        return copy


def _blank_rows(rows: Any) -> Array:
    """Return the positions of the rows with nothing in any column."""
    found = None
    for values in sorted(rows.columns, key=lambda values: is_text(values.type)):
        if found is not None:
            values = values.take(pa.array(found))
        if is_text(values.type):
            blank = flags(pc.or_(pc.equal(pc.binary_length(values), 0), pc.utf8_is_space(values)))
        else:
            blank = flags(pc.is_null(values))
        found = np.flatnonzero(blank) if found is None else found[blank]
        if not len(found):
            break
    return np.arange(0) if found is None else found
