"""JSON Lines, or one array of objects, read by DuckDB."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from gradwood.runtime.errors import GradwoodError
from gradwood.tables.readers import duckdb
from gradwood.tables.readers.base import FileReader, ReadRequest, RowBatch
from gradwood.tables.values.arrow import Arrow
from gradwood.tables.values.names import clean_names
from gradwood.tables.values.wording import listed

# Anything else is read as text: DuckDB would take ambiguous dates as day first.
_NATIVE_TYPES = ("BIGINT", "UBIGINT", "DOUBLE", "BOOLEAN")
_SHAPE = " JSON needs one object for each row, one per line or in one array."


class JsonReader(FileReader):
    options_used = ("encoding",)
    advice = (_SHAPE,)

    def _open(self) -> None:
        head = self._file.head(1 << 16)
        if head.startswith(codecs.BOM_UTF8):  # which DuckDB refuses in JSON
            file = self._file.materialized() if self._file.encoding else self._file
            self._file = replace(file, encoding="utf-8-sig")
        self._in_array = bool(re.match(rb'\s*\[\s*\{\s*["}]', head.removeprefix(codecs.BOM_UTF8)))
        # Every row is looked at, since a key or a fraction may first appear anywhere.
        (described,) = self._read(
            "records = true, sample_size = -1, maximum_depth = 2, field_appearance_threshold = 0, "
            "map_inference_threshold = -1",
            query="DESCRIBE",
        )
        self._keys = described["column_name"].to_pylist()
        kinds = described["column_type"].to_pylist()
        if all(kind.startswith("STRUCT") or kind.endswith("]") for kind in kinds):
            raise GradwoodError(
                f"{self.name} has only objects or lists under its keys, {listed(self._keys)}."
                f'{_SHAPE} pandas writes that with orient="records".'
            )
        self._types = [kind if kind in _NATIVE_TYPES else "VARCHAR" for kind in kinds]
        self.typed = any(kind != "VARCHAR" for kind in self._types)
        self.names = clean_names(self._keys, self.name)
        # Of two keys that differ only in case, DuckDB calls one `<key>_1` and reads nothing for it.
        stems = {key.removesuffix("_1") for key in self._keys}
        if len({stem.lower() for stem in stems}) < len(stems):
            self._check_spellings()

    def where(self, row: int) -> str:
        return f"record {row + 1} of {self.name}"

    def batches(self, request: ReadRequest) -> Iterator[RowBatch]:
        types = list(self._types)
        for at in self._long_integer_columns([at for at in request.text if types[at] == "DOUBLE"]):
            types[at] = "VARCHAR"
        for rows in self._read(self._columns(types), request.batch_rows):
            yield RowBatch([rows.column(at) for at in request.columns], len(rows))

    def _long_integer_columns(self, columns: list[int]) -> list[int]:
        """Return those of the columns that hold integers that a float would round."""
        if not columns:
            return []
        tests = (f"bool_or(regexp_full_match(#{at + 1}, '-?[0-9]{{17,}}'))" for at in columns)
        as_text = self._columns(["VARCHAR"] * len(self._keys))
        (results,) = self._read(as_text, query=f"SELECT {', '.join(tests)}")
        return [at for at, test in zip(columns, results.columns, strict=True) if test[0].as_py()]

    def _columns(self, types: list[str]) -> str:
        pairs = map("{}: '{}'".format, map(duckdb.literal, self._keys), types)
        return f"records = true, columns = {{{', '.join(pairs)}}}"

    def _read(
        self, settings: str, batch_rows: int | None = None, query: str = ""
    ) -> Iterator[Arrow]:
        settings += f", format = '{'array' if self._in_array else 'newline_delimited'}'"
        file = self._file.materialized(keep_gzip=True)
        try:
            yield from duckdb.read(file, "read_json", settings, self._threads, batch_rows, query)
        except duckdb.ReadError as error:
            self._check_lines()
            raise GradwoodError(f"{self.name} cannot be read as JSON: {error}") from error

    def _check_spellings(self) -> None:
        spellings: dict[str, str] = {}
        number = 0
        as_json = "records = false, columns = {record: 'JSON'}"
        for rows in self._read(as_json, 10_000, "SELECT json_keys(record)"):
            for keys in rows.column(0).to_pylist():
                number += 1
                for key in keys or ():
                    if (other := spellings.setdefault(key.lower(), key)) != key:
                        raise GradwoodError(
                            f"{self._place(number)} of {self.name} has the key {key!r}, which "
                            f"differs from {other!r} only in letter case. Rename one of them."
                        )

    def _place(self, record: int) -> str:
        if self._in_array:
            return f"Record {record}"
        numbers = (number for number, line in enumerate(self._file.lines(), 1) if line.strip())
        return f"Line {next(islice(numbers, record - 1, None))}"

    def _check_lines(self) -> None:
        """Name the invalid line, which DuckDB miscounts."""
        for number, line in enumerate(() if self._in_array else self._file.lines(), 1):
            if line.endswith("\r"):
                raise GradwoodError(
                    f"Line {number} of {self.name} ends in a carriage return alone, and JSON Lines "
                    "needs line feeds. Save it with those."
                )
            try:
                record = json.loads(line.strip() or "{}")
            except (RecursionError, ValueError):
                record = None
            if not isinstance(record, dict):
                raise GradwoodError(
                    f"{self.name} cannot be read as JSON Lines: line {number} is not one whole "
                    f"object. Fix or remove it.{_SHAPE}"
                )
