"""Feather: the Arrow IPC format, as a file or as a stream."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from gradwood.tables.readers.arrow.base import ArrowReader, decoded_text_bytes
from gradwood.tables.readers.arrow.pandas_metadata import PandasMetadata
from gradwood.tables.readers.base import ReadRequest
from gradwood.tables.values.arrow import Arrow

_ZSTD_MAGIC = 0xFD2FB528


class FeatherReader(ArrowReader):
    format = "Feather"

    def _schema_and_rows(self, stream: Any) -> tuple[Any, int]:
        self._check_size(_zstd_sizes(stream))
        try:
            schema, batches = _arrow_batches(stream)
        except TypeError as error:  # pandas fails to restore the intervals of pd.cut
            raise pa.ArrowNotImplementedError(
                "a pandas extension type, such as intervals"
            ) from error
        needs_count = PandasMetadata.of(schema, None).ranges
        return schema, sum(map(len, batches)) if needs_count else 0

    def _read(self, stream: Any, fields: list[str], request: ReadRequest) -> Iterator[Arrow]:
        expanded = 0
        for rows in _arrow_batches(stream)[1]:
            rows = rows.select(fields)
            rows.validate(full=True)
            expanded += 8 * len(rows) + sum(map(decoded_text_bytes, rows.columns))
            self._check_size(expanded)
            yield rows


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
