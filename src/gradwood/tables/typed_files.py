"""Parquet, read by Arrow, and JSON Lines, read by DuckDB."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate

import pyarrow as pa
import pyarrow.compute as pc

from gradwood.runtime.errors import GradwoodError
from gradwood.tables import duck
from gradwood.tables.cells import Arrow, standard
from gradwood.tables.files import File
from gradwood.tables.names import tidy_names
from gradwood.tables.part import Batch, Part, Request
from gradwood.tables.wording import listed

_BUFFER = 1 << 16
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class ParquetFile(Part):
    divisible = True

    def __init__(self, file: File, threads: int) -> None:
        import pyarrow.parquet

        super().__init__(file.name)
        self._file, self._threads = file, threads
        try:
            schema = pyarrow.parquet.read_schema(file.path)
            described = (schema.pandas_metadata or {}).get("columns", [])
        except (pa.ArrowException, OSError, ValueError) as error:
            raise self._damaged(error) from error
        self._fields = [name for name in schema.names if not _PANDAS_INDEX.match(name)]
        self._categories = {  # Arrow restores only those that are text
            column.get("field_name")
            for column in described
            if column.get("pandas_type") == "categorical"
        }
        self.names = tidy_names(self._fields, self.name)

    def batches(self, request: Request) -> Iterator[Batch]:
        import pyarrow.parquet

        fields = [self._fields[at] for at in request.columns]
        try:
            # Pages are streamed through a small buffer, however large a row group is.
            with pyarrow.parquet.ParquetFile(
                self._file.path,
                buffer_size=_BUFFER,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",
            ) as file:
                sizes = [file.metadata.row_group(at).num_rows for at in range(file.num_row_groups)]
                first, last = request.span.of(sum(sizes))
                for group, end in enumerate(accumulate(sizes)):
                    at = end - sizes[group]
                    if max(at, first) >= min(end, last):
                        continue
                    threaded = self._threads > 1
                    for read in file.iter_batches(request.batch_rows, [group], fields, threaded):
                        rows = read[max(0, first - at) : last - at]
                        columns = [self._as_saved(rows.column(name), name) for name in fields]
                        yield Batch(columns, len(rows))
                        if (at := at + len(read)) >= last:
                            break
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from error

    def _as_saved(self, values: Arrow, field: str) -> Arrow:
        values.validate(full=True)  # Arrow trusts a file's text to be UTF-8
        return standard(pc.dictionary_encode(values) if field in self._categories else values)

    def _damaged(self, error: Exception) -> GradwoodError:
        reason = str(error).partition("\n")[0]
        return GradwoodError(
            f"{self.name} is a cut-off or damaged Parquet file ({reason}). Copy it again."
        )


class JsonFile(Part):
    """One object a line, or one array of objects."""

    options_used = ("encoding",)
    advice = " JSON needs one object for each row, on lines of their own or in one array."

    def __init__(self, file: File, in_array: bool, threads: int) -> None:
        super().__init__(file.name)
        self._file, self._in_array, self._threads = file, in_array, threads
        # Every row is looked at, since a key or a fraction may first appear anywhere.
        found = self._read_json(
            "sample_size = -1, maximum_depth = 2, field_appearance_threshold = 0, "
            "map_inference_threshold = -1"
        )
        (described,) = self._query(f"DESCRIBE {found}", None)
        self._keys = described["column_name"].to_pylist()
        kinds = described["column_type"].to_pylist()
        if all(kind.startswith("STRUCT") or kind.endswith("]") for kind in kinds):
            raise GradwoodError(
                f"{self.name} has only objects or lists under its keys, {listed(self._keys)}."
                f'{self.advice} pandas writes that with orient="records".'
            )
        # Anything else is read as text: DuckDB would take ambiguous dates as day first.
        stored = ("BIGINT", "UBIGINT", "DOUBLE", "BOOLEAN")
        self._types = [kind if kind in stored else "VARCHAR" for kind in kinds]
        self.typed = any(kind != "VARCHAR" for kind in self._types)
        self.names = tidy_names(self._keys, self.name)
        # Of two keys that differ only in case, DuckDB calls one `<key>_1` and reads nothing for it.
        stems = {key.removesuffix("_1") for key in self._keys}
        if len({stem.lower() for stem in stems}) < len(stems):
            self._check_lines()

    def where(self, row: int) -> str:
        return f"record {row + 1} of {self.name}"

    def batches(self, request: Request) -> Iterator[Batch]:
        types = ", ".join(
            f"{duck.literal(key)}: '{kind}'"
            for key, kind in zip(self._keys, self._types, strict=True)
        )
        for rows in self._query(self._read_json(f"columns = {{{types}}}"), request.batch_rows):
            yield Batch([rows.column(at) for at in request.columns], len(rows))

    def _read_json(self, settings: str) -> str:
        return f"""
            FROM read_json(
                {duck.path_of(self._file)}, compression = {duck.compression_of(self._file)},
                format = '{"array" if self._in_array else "newline_delimited"}', records = true,
                hive_partitioning = false, {settings}
            )"""

    def _query(self, sql: str, batch_rows: int | None) -> Iterator[Arrow]:
        try:
            yield from duck.query(sql, self._threads, batch_rows)
        except duck.ReadError as error:
            self._check_lines()
            reason = str(error).replace(str(self._file.path), self.name)
            raise GradwoodError(f"{self.name} cannot be read as JSON: {reason}") from error

    def _check_lines(self) -> None:
        """Name the line at fault, which DuckDB miscounts."""
        spellings: dict[str, str] = {}
        for number, line in enumerate(() if self._in_array else self._file.lines(), 1):
            try:
                keys = json.loads(line.strip() or "{}").keys()
            except (AttributeError, RecursionError, ValueError):
                raise GradwoodError(
                    f"{self.name} cannot be read as JSON Lines: line {number} is not one whole "
                    f"object. Mend or remove it.{self.advice}"
                ) from None
            for key in keys:
                if (other := spellings.setdefault(key.lower(), key)) != key:
                    raise GradwoodError(
                        f"Line {number} of {self.name} has the key {key!r}, which differs from "
                        f"{other!r} only in letter case. Rename one of them."
                    )
