"""What the readers of Parquet, Feather and ORC share."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from gradwood.runtime.errors import GradwoodError
from gradwood.tables.files.compression import check_expansion
from gradwood.tables.readers.arrow.pandas_metadata import PandasMetadata, period_texts
from gradwood.tables.readers.base import FileReader, ReadRequest, RowBatch
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow, standard
from gradwood.tables.values.names import clean_names

TRIAL_ROWS = 128  # decoded at a time, to measure text whose size a file does not state
_FIX = "save it with no compression and no dictionary encoding"


class ArrowReader(FileReader):
    format = ""

    def _open(self) -> None:
        with self._opened() as stream:
            self._schema, self._n_rows = self._schema_and_rows(stream)
            self._pandas = PandasMetadata.of(self._schema, self._n_rows)
        self._fields = self._pandas.columns
        self.names = clean_names(self._fields, self.name)
        index_names = self._pandas.index_names
        self.index = tuple(self.names[at] for at in map(self._fields.index, index_names))

    @abstractmethod
    def _schema_and_rows(self, stream: Any) -> tuple[Any, int]:
        """Return the schema and the number of rows."""

    @abstractmethod
    def _read(self, stream: Any, fields: list[str], request: ReadRequest) -> Iterator[Arrow]:
        """Yield consecutive record batches of any size with these fields."""

    def batches(self, request: ReadRequest) -> Iterator[RowBatch]:
        wanted = [self._fields[at] for at in request.columns]
        stored = [field for field in wanted if field not in self._pandas.ranges]
        with self._opened() as stream:
            first = request.span.of(self._n_rows)[0] if self.divisible else 0
            for chunk in self._read(stream, stored, request):
                for start in range(0, len(chunk), request.batch_rows):
                    rows = chunk.slice(start, request.batch_rows)
                    columns = [self._column(rows, first, at, request) for at in request.columns]
                    yield RowBatch(columns, len(rows))
                    first += len(rows)

    def _column(self, rows: Any, first: int, at: int, request: ReadRequest) -> Arrow:
        field = self._fields[at]
        if field in self._pandas.ranges:
            return pa.array(self._pandas.ranges[field][first : first + len(rows)], pa.int64())
        values = rows.column(field)
        values.validate(full=True)  # Arrow trusts a file's text to be UTF-8
        if field in self._pandas.periods:
            return period_texts(values, self._pandas.periods[field], request.trained.get(at))
        return standard(values)

    def _check_size(self, expanded: float) -> None:
        check_expansion(self.name, self._file.size, expanded, _FIX)

    def _add_sizes(self, batches: Iterable[Any], expanded: int = 0) -> int:
        """Return `expanded` with the batches' bytes added, or raise if that passes the limit."""
        for rows in batches:
            self._check_size(expanded := expanded + rows.nbytes)
        return expanded

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            # Not mapped, since a file that shrank meanwhile would then end the process.
            with self._file.materialized().path() as path, pa.OSFile(path) as stream:
                yield stream
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, UnicodeError, json.JSONDecodeError) as error:
            reason = str(error).partition("\n")[0]
            if isinstance(error, pa.ArrowNotImplementedError):
                raise GradwoodError(
                    f"{self.name} uses a part of the {self.format} format that cannot be read "
                    f"({reason}). Save such columns as text or as 64-bit numbers."
                ) from error
            raise GradwoodError(
                f"{self.name} is a cut-off or damaged {self.format} file ({reason}). Copy it again."
            ) from error


def decoded_text_bytes(values: Arrow) -> int:
    """Return the size of the text in an array's dictionaries, once it is written out by row."""
    kind = values.type
    if pa.types.is_struct(kind):
        return sum(map(decoded_text_bytes, values.flatten()))
    if pa.types.is_nested(kind) and hasattr(values, "values"):
        return decoded_text_bytes(values.values)
    if pa.types.is_dictionary(kind) and not pa.types.is_primitive(kind.value_type):
        return pc.sum(byte_lengths(values.dictionary).take(values.indices)).as_py() or 0
    return 0


def byte_lengths(values: Arrow) -> Arrow:
    try:
        return pc.binary_length(values.cast(pa.large_binary()))
    except pa.ArrowNotImplementedError:  # not text
        return pa.repeat(0, len(values))
