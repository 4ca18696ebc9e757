"""Parquet, Feather and ORC, read by Arrow with all that they declare about their columns."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradwood.runtime.errors import GradwoodError
from gradwood.tables.files.compression import check_expansion
from gradwood.tables.files.input_file import File
from gradwood.tables.readers.base import Batch, Part, Request
from gradwood.tables.readers.pandas_metadata import PandasMetadata, period_texts
from gradwood.tables.values.arrow import Arrow, standard
from gradwood.tables.values.names import tidy_names

_BUFFER = 1 << 16
_TRIAL_ROWS = 128  # decoded at a time, to measure text whose size a file does not state
_ZSTD_MAGIC = 0xFD2FB528
_FIX = "save it with no compression and no dictionary encoding"


class _ArrowFile(Part):
    format = ""

    def __init__(self, file: File, threads: int) -> None:
        super().__init__(file.name)
        self._file, self._threads = file, threads
        with self._opened() as stream:
            self._schema, n_rows = self._describe(stream)
            self._pandas = PandasMetadata.of(self._schema, n_rows)
        self._fields = self._pandas.columns
        self.names = tidy_names(self._fields, self.name)
        self.index = tuple(self.names[self._fields.index(it)] for it in self._pandas.named_index)

    @abstractmethod
    def _describe(self, stream: Any) -> tuple[Any, int]:
        """Return the schema and the number of rows."""

    @abstractmethod
    def _read(self, stream: Any, fields: list[str], request: Request) -> Iterator[tuple[int, Any]]:
        """Yield record batches with these fields, each after the position of its first row."""

    def batches(self, request: Request) -> Iterator[Batch]:
        wanted = [self._fields[at] for at in request.columns]
        stored = [field for field in wanted if field not in self._pandas.ranges]
        with self._opened() as stream:
            for first, rows in self._read(stream, stored, request):
                columns = [self._column(rows, first, at, request) for at in request.columns]
                yield Batch(columns, len(rows))

    def _column(self, rows: Any, first: int, at: int, request: Request) -> Arrow:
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

    def _measured(self, batches: Iterable[Any], expanded: int = 0) -> int:
        """Return `expanded` with the batches' bytes added, unless that passes the limit."""
        for rows in batches:
            self._check_size(expanded := expanded + rows.nbytes)
        return expanded

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            # Not mapped, since a file that shrank meanwhile would then end the process.
            with self._file.plain().path() as path, pa.OSFile(path) as stream:
                yield stream
        except (GradwoodError, MemoryError):
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            if isinstance(error, pa.ArrowNotImplementedError):
                raise GradwoodError(
                    f"{self.name} uses a part of the {self.format} format that cannot be read "
                    f"({reason}). Save such columns as text or as 64-bit numbers."
                ) from error
            raise GradwoodError(
                f"{self.name} is a cut-off or damaged {self.format} file ({reason}). Copy it again."
            ) from error


class ParquetFile(_ArrowFile):
    format = "Parquet"
    divisible = True

    def _describe(self, stream: Any) -> tuple[Any, int]:
        file = _parquet(stream)
        self._check_size(8 * file.metadata.num_rows)
        return file.schema_arrow, file.metadata.num_rows

    def _read(self, stream: Any, fields: list[str], request: Request) -> Iterator[tuple[int, Any]]:
        file = _parquet(stream)
        sizes = [file.metadata.row_group(at).num_rows for at in range(file.num_row_groups)]
        first, last = request.span.of(sum(sizes))
        starts = [0, *accumulate(sizes)]
        groups = [
            at for at in range(len(sizes)) if max(starts[at], first) < min(starts[at + 1], last)
        ]
        self._check_expansion(stream, file, groups, fields)
        levels = self._lost_levels(file, fields)
        for group in groups:
            at = starts[group]
            for read in file.iter_batches(request.batch_rows, [group], fields, self._threads > 1):
                rows = read[max(0, first - at) : last - at]
                for field, known in levels.items():
                    values = _as_categories(rows.column(field), known)
                    rows = rows.set_column(rows.schema.get_field_index(field), field, values)
                yield max(at, first), rows
                if (at := at + len(read)) >= last:
                    break

    def _lost_levels(self, file: Any, fields: list[str]) -> dict[str, Arrow | None]:
        """Return pandas' categories that Arrow does not restore, which are those that are not text.

        The file lacks their order, so ordered ones have their values, sorted, for levels.
        """
        levels: dict[str, Arrow | None] = {}
        for field in set(fields) & self._pandas.ordered.keys():
            if not pa.types.is_dictionary(self._schema.field(field).type):
                levels[field] = None
                if self._pandas.ordered[field]:
                    seen = [pc.unique(rows[0]) for rows in file.iter_batches(columns=[field])]
                    levels[field] = seen and pc.unique(pa.concat_arrays(seen)).drop_null().sort()
        return levels

    def _check_expansion(
        self, stream: Any, file: Any, groups: list[int], fields: list[str]
    ) -> None:
        """Refuse, before it is decoded, text that the file stores once and repeats too often."""
        leaves = {
            at: leaf
            for at, leaf in enumerate(map(file.schema.column, range(file.metadata.num_columns)))
            if "BYTE_ARRAY" in leaf.physical_type
            and (leaf.path in fields or leaf.path.partition(".")[0] in fields)
        }
        coded = _parquet(stream, metadata=file.metadata, read_dictionary=list(leaves))
        expanded = 0
        for group in groups:
            described = file.metadata.row_group(group)
            self._check_size(expanded := expanded + described.total_byte_size)
            for at, leaf in leaves.items():
                chunk = described.column(at)
                expanded += chunk.num_values * max(0, leaf.length)
                if "DELTA_BYTE_ARRAY" in chunk.encodings:  # each text may repeat the one before
                    trial = file.iter_batches(_TRIAL_ROWS, [group], [leaf.path], False)
                    expanded = self._measured(trial, expanded)
                elif leaf.length <= 0 and _may_repeat_long_text(chunk, coded, group):
                    for rows in coded.iter_batches(row_groups=[group], columns=[leaf.path]):
                        expanded += _repeated_bytes(rows[0])
                self._check_size(expanded)


class FeatherFile(_ArrowFile):
    """Arrow's own format, as a file or as a stream."""

    format = "Feather"

    def _describe(self, stream: Any) -> tuple[Any, int]:
        self._check_size(_zstd_sizes(stream))
        try:
            schema, batches = _arrow_batches(stream)
        except TypeError as error:  # pandas fails to restore the intervals of its own pd.cut
            raise pa.ArrowNotImplementedError("a type of pandas' own, such as intervals") from error
        needs_count = PandasMetadata.of(schema, None).ranges
        return schema, sum(map(len, batches)) if needs_count else 0

    def _read(self, stream: Any, fields: list[str], request: Request) -> Iterator[tuple[int, Any]]:
        first = expanded = 0
        for rows in _arrow_batches(stream)[1]:
            rows = rows.select(fields)
            rows.validate(full=True)
            expanded += 8 * len(rows) + sum(map(_repeated_bytes, rows.columns))
            self._check_size(expanded)
            for start in range(0, len(rows), request.batch_rows):
                yield first + start, rows.slice(start, request.batch_rows)
            first += len(rows)


class OrcFile(_ArrowFile):
    format = "ORC"

    def _describe(self, stream: Any) -> tuple[Any, int]:
        import pyarrow.orc

        file = pyarrow.orc.ORCFile(stream)
        self._check_size(8 * file.nrows)
        return file.schema, file.nrows

    def _read(self, stream: Any, fields: list[str], request: Request) -> Iterator[tuple[int, Any]]:
        import pyarrow.dataset
        import pyarrow.orc

        if varying := [
            it for it in fields if not pa.types.is_primitive(self._schema.field(it).type)
        ]:
            whole = pyarrow.dataset.OrcFileFormat().make_fragment(stream)
            self._measured(
                whole.to_batches(
                    columns=varying, batch_size=_TRIAL_ROWS, batch_readahead=0, use_threads=False
                )
            )
        file, first = pyarrow.orc.ORCFile(stream), 0
        for stripe in range(file.nstripes):
            rows = file.read_stripe(stripe, fields or None)
            for start in range(0, len(rows), request.batch_rows):
                yield first + start, rows.slice(start, request.batch_rows)
            first += len(rows)


def _parquet(stream: Any, **settings: Any) -> Any:
    import pyarrow.parquet

    # Pages are streamed through a small buffer, however large a row group is.
    return pyarrow.parquet.ParquetFile(
        stream,
        buffer_size=_BUFFER,
        pre_buffer=False,
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
        **settings,
    )


def _arrow_batches(stream: Any) -> tuple[Any, Iterator[Any]]:
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if is_file:
        file = pa.ipc.open_file(stream)
        return file.schema, map(file.get_batch, range(file.num_record_batches))
    reader = pa.ipc.open_stream(stream)
    return reader.schema, iter(reader)


def _zstd_sizes(stream: Any) -> int:
    """Return what a Feather file's buffers expand to, which Arrow only tells by expanding them.

    Each starts at a multiple of 8 bytes, with its size. LZ4 cannot expand as far as the limit.
    """
    total, before = 0, b""
    while block := stream.read(1 << 22):
        words = np.frombuffer(before + block, "<u8", (len(before) + len(block)) // 8)
        sizes = words[:-1][words[1:].astype(np.uint32) == _ZSTD_MAGIC]
        total, before = total + int(sizes[sizes < 2**40].sum()), block[-8:]
    stream.seek(0)
    return total


def _as_categories(values: Arrow, levels: Arrow | None) -> Arrow:
    if levels is None:
        return pc.dictionary_encode(values)
    return pa.DictionaryArray.from_arrays(pc.index_in(values, levels), levels, ordered=True)


def _may_repeat_long_text(chunk: Any, coded: Any, group: int) -> bool:
    """Tell whether a column chunk's dictionary has a long entry. It comes with the first row."""
    if not any("DICTIONARY" in encoding for encoding in chunk.encodings):
        return False
    if "." in chunk.path_in_schema:  # the first row of a nested column may have no values
        return True
    first = next(coded.iter_batches(1, [group], [chunk.path_in_schema], False))[0]
    if not pa.types.is_dictionary(first.type):
        return False
    longest = pc.max(_lengths(first.dictionary)).as_py()
    return longest is None or bool(longest > 100)


def _repeated_bytes(values: Arrow) -> int:
    """Return the size of the text in an array's dictionaries, once it is written out by row."""
    kind = values.type
    if pa.types.is_struct(kind):
        return sum(map(_repeated_bytes, values.flatten()))
    if pa.types.is_nested(kind) and hasattr(values, "values"):
        return _repeated_bytes(values.values)
    if pa.types.is_dictionary(kind) and not pa.types.is_primitive(kind.value_type):
        return pc.sum(_lengths(values.dictionary).take(values.indices)).as_py() or 0
    return 0


def _lengths(values: Arrow) -> Arrow:
    try:
        return pc.binary_length(values.cast(pa.large_binary()))
    except pa.ArrowNotImplementedError:  # not text
        return pa.repeat(0, len(values))
