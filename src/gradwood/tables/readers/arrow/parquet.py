"""Parquet, streamed by row group."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import pyarrow as pa

from gradwood.tables.readers.arrow.base import (
    TRIAL_ROWS,
    ArrowReader,
    byte_lengths,
    decoded_text_bytes,
)
from gradwood.tables.readers.base import ReadRequest
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow

_BUFFER = 1 << 16


class ParquetReader(ArrowReader):
    format = "Parquet"
    divisible = True

    def _schema_and_rows(self, stream: Any) -> tuple[Any, int]:
        file = _parquet(stream)
        self._check_size(8 * file.metadata.num_rows)
        return file.schema_arrow, file.metadata.num_rows

    def _read(self, stream: Any, fields: list[str], request: ReadRequest) -> Iterator[Arrow]:
        file = _parquet(stream)
        sizes = [file.metadata.row_group(at).num_rows for at in range(file.num_row_groups)]
        first, last = request.span.of(sum(sizes))
        starts = [0, *accumulate(sizes)]
        groups = [
            at for at in range(len(sizes)) if max(starts[at], first) < min(starts[at + 1], last)
        ]
        self._check_expansion(stream, file, groups, fields)
        levels = self._lost_categories(file, fields)
        for group in groups:
            at = starts[group]
            for read in file.iter_batches(request.batch_rows, [group], fields, self._threads > 1):
                rows = read[max(0, first - at) : last - at]
                for field, known in levels.items():
                    values = _as_categories(rows.column(field), known)
                    rows = rows.set_column(rows.schema.get_field_index(field), field, values)
                yield rows
                if (at := at + len(read)) >= last:
                    break

    def _lost_categories(self, file: Any, fields: list[str]) -> dict[str, Arrow | None]:
        """Return pandas' categories that Arrow does not restore, which are those that are not text.

        The file does not store their order, so ordered categories are sorted by value.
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
                    trial = file.iter_batches(TRIAL_ROWS, [group], [leaf.path], False)
                    expanded = self._add_sizes(trial, expanded)
                elif leaf.length <= 0 and _may_repeat_long_text(chunk, coded, group):
                    for rows in coded.iter_batches(row_groups=[group], columns=[leaf.path]):
                        expanded += decoded_text_bytes(rows[0])
                self._check_size(expanded)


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
    longest = pc.max(byte_lengths(first.dictionary)).as_py()
    return longest is None or bool(longest > 100)
