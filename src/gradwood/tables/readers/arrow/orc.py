"""ORC, streamed by stripe."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from gradwood.tables.readers.arrow.base import TRIAL_ROWS, ArrowReader
from gradwood.tables.readers.base import ReadRequest
from gradwood.tables.values.arrow import Arrow


class OrcReader(ArrowReader):
    format = "ORC"

    def _schema_and_rows(self, stream: Any) -> tuple[Any, int]:
        import pyarrow.orc

        file = pyarrow.orc.ORCFile(stream)
        self._check_size(8 * file.nrows)
        return file.schema, file.nrows

    def _read(self, stream: Any, fields: list[str], request: ReadRequest) -> Iterator[Arrow]:
        import pyarrow.dataset
        import pyarrow.orc

        types = {field: self._schema.field(field).type for field in fields}
        if varying := [field for field in fields if not pa.types.is_primitive(types[field])]:
            fragment = pyarrow.dataset.OrcFileFormat().make_fragment(stream)
            self._add_sizes(
                fragment.to_batches(
                    columns=varying, batch_size=TRIAL_ROWS, batch_readahead=0, use_threads=False
                )
            )
        file = pyarrow.orc.ORCFile(stream)
        for stripe in range(file.nstripes):
            yield file.read_stripe(stripe, fields or None)
