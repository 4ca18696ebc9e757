"""Writing results in batches, as Parquet or as CSV that a spreadsheet will not run."""

import gzip
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import pyarrow as pa

from gradwood.runtime.errors import GradwoodError, Option
from gradwood.runtime.files import StrPath, atomic_writer, errors_naming
from gradwood.tables.values import arrow
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow, texts
from gradwood.tables.values.wording import counted, quoted

_TERM = r"(?:[\d.]*\d|[A-Za-z]{1,3}\d{1,7})"  # a number or a cell's address
# After a sign or @, it takes an operator, a bracket or the like to make a formula, or else terms.
_FORMULA = (
    r"^[\s\p{Zs}]*(?:[=＝]|[-+@＋－＠]+(?:[\pL\pM\pN_ .,'@-]*[^-\pL\pM\pN_ .,'@]"
    rf"|(?: *-* *{_TERM})(?: *-+ *{_TERM})* *$))"
)
_HARMLESS = (
    r"^ *(?:[-+]?\p{Sc}?[\d.,]*\d\.?(?:[eE][-+]?\d+)?%?|[-+]+"
    r"|-\d+ days? \+?[\d:.]+) *$"  # the last is a duration
)
# Spreadsheets in many countries split at semicolons and tabs too.
_NEEDS_QUOTES = r'[",;\t\r\n]'
# Suffixes of formats that are not written.
_OTHER_SUFFIXES = (
    *(".xlsx", ".xls", ".xlsm", ".ods", ".json", ".jsonl", ".ndjson", ".html", ".xml", ".gw"),
    *(".feather", ".arrow", ".npy", ".pkl", ".zip", ".bz2", ".xz", ".zst", ".gzip", ".tar"),
)
_PARQUET = (".parquet", ".pq")


class ResultWriter:
    """Writes to a file, which appears only once complete, or with no path to arrow.standard output.

    The suffix chooses the format: .parquet, or else CSV (.tsv for tabs, and .gz to compress).
    """

    def __init__(self, path: StrPath | None = None, raw: bool = False) -> None:
        self._path = None if path is None or os.fspath(path) == "-" else path
        self._name = "" if self._path is None else os.fspath(self._path).lower()
        inner = self._name.removesuffix(".gz")
        if inner.endswith(_OTHER_SUFFIXES) or (inner != self._name and inner.endswith(_PARQUET)):
            raise GradwoodError(
                f"Cannot write {path}: results are CSV or Parquet. Use .csv, .tsv or .parquet."
            )
        if sys.stdout is None and self._name in ("", "/dev/stdout"):
            raise GradwoodError("Standard output is closed. Name a file with ", Option("out"), ".")
        self._raw = raw
        self._delimiter = "\t" if inner.endswith(".tsv") else ","
        self._stack = ExitStack()
        self._stream: Any = None
        self._parquet: Any = None
        self._started = False
        self._escaped = 0
        self._first_escaped = ""

    def __enter__(self) -> Self:
        if self._path is not None:
            self._stream = self._stack.enter_context(atomic_writer(self._path))
            if self._name.endswith(".gz"):
                packed = gzip.GzipFile("", "wb", 6, self._stream, mtime=0)
                self._stream = self._stack.enter_context(packed)
        return self

    def __exit__(self, *error: Any) -> None:
        with errors_naming(self._path or "standard output"):
            self._stack.__exit__(*error)

    @property
    def notes(self) -> list[str]:
        if not self._escaped:
            return []
        return [
            f"Escaped {counted(self._escaped, 'cell')} that a spreadsheet would run as a formula, "
            f"such as {quoted(self._first_escaped)}, with a leading '; --raw turns this off."
        ]

    def write(self, columns: Mapping[str, Any]) -> None:
        """Add a batch of NumPy or Arrow arrays, under the same names each time."""
        arrays = [
            arrow.standard(
                values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)
            )
            for values in columns.values()
        ]
        with errors_naming(self._path or "arrow.standard output"):
            if self._name.endswith(_PARQUET):
                self._write_parquet(pa.table(arrays, names=list(columns)))
                return
            if not self._started:
                self._write_lines([texts([name]) for name in columns])
                self._started = True
            self._write_lines(arrays)

    def _write_parquet(self, rows: Any) -> None:
        import pyarrow.parquet

        if self._parquet is None:
            writer = pyarrow.parquet.ParquetWriter(
                self._stream, rows.schema, write_page_checksum=True
            )
            self._parquet = self._stack.enter_context(writer)
        try:
            rows = rows.cast(self._parquet.schema)
        except pa.ArrowException as error:
            raise GradwoodError(
                f"A kept column changes type between input files ({error}). Write CSV instead."
            ) from error
        self._parquet.write_table(rows)

    def _write_lines(self, arrays: list[Arrow]) -> None:
        if not len(arrays[0]):
            return
        fields = [pc.fill_null(self._fields(values), "") for values in arrays]
        if len(fields) == 1:  # readers skip an empty line
            fields = [pc.replace_substring_regex(fields[0], "^$", '""')]
        lines = pc.binary_join_element_wise(*fields, texts([self._delimiter])[0])
        all_lines = pa.LargeListArray.from_arrays([0, len(lines)], lines)
        content = pc.binary_join(all_lines, texts(["\n"])[0])[0].as_buffer().to_pybytes() + b"\n"
        if self._stream is not None:
            self._stream.write(content)
        elif hasattr(sys.stdout, "buffer"):
            sys.stdout.flush()
            sys.stdout.buffer.write(content)
            sys.stdout.buffer.flush()
        else:  # as in a notebook
            sys.stdout.write(content.decode())

    def _fields(self, values: Arrow) -> Arrow:
        values = arrow.combined(values)
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        if arrow.RawColumn(values).form == "nested":
            values = texts([None if cell is None else str(cell) for cell in values.to_pylist()])
        if pa.types.is_duration(values.type):
            return _duration_texts(values)
        if pa.types.is_float64(values.type) and (pc.max(pc.abs(values)).as_py() or 0) >= 1e10:
            return arrow.as_text(values)  # a long id keeps its digits
        if not arrow.is_text(values.type):
            return values.cast(pa.large_string())
        encoded = pc.dictionary_encode(values.cast(pa.large_string()), null_encoding="encode")
        text = encoded.dictionary
        if not self._raw:
            risky = pc.and_not(
                pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _HARMLESS)
            )
            if pc.any(risky).as_py():
                self._first_escaped = self._first_escaped or text.filter(risky)[0].as_py()
                self._escaped += pc.sum(risky.take(encoded.indices)).as_py()
                text = pc.if_else(risky, pc.utf8_replace_slice(text, 0, 0, "'"), text)
        needs_quotes = pc.match_substring_regex(text, _NEEDS_QUOTES)
        if pc.any(needs_quotes).as_py():
            doubled = pc.replace_substring(text, '"', '""')
            wrapped = pc.replace_substring_regex(doubled, r"(?s)^(.*)$", r'"\1"')
            text = pc.if_else(needs_quotes, wrapped, text)
        return text.take(encoded.indices)


def _duration_texts(values: Arrow) -> Arrow:
    """Return durations as pandas writes them, such as "0 days 00:01:30"."""
    ticks = pc.fill_null(values.cast(pa.int64()), 0).to_numpy()
    per_second = arrow.TICKS_PER_SECOND[values.type.unit]
    days, rest = np.divmod(ticks, 86_400 * per_second)
    clock = pa.array(rest * (10**9 // per_second), pa.time64("ns")).cast(pa.string())
    clock = pc.replace_substring_regex(clock, r"\.0+$|000$", "")
    between = pc.if_else(days < 0, " days +", " days ")
    text = pc.binary_join_element_wise(pa.array(days).cast(pa.string()), clock, between)
    return pc.if_else(pc.is_valid(values), text, None).cast(pa.large_string())
