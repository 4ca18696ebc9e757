"""A bounded sample of a column's texts. It is the same on any workers."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for, uniforms
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.text.terms import MAX_CHARACTERS, cleaned
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow, RawColumn

_MAX_ROWS, _MAX_BYTES = 400_000, 24_000_000


class TextSample(NamedTuple):
    """
    texts    distinct and cleaned, in the order of their first rows
    origins  (n,) int64, ascending: the index in the table of each sampled row that has a text
    ids      (n,) the position in `texts` of each of those
    """

    texts: Arrow
    origins: Array
    ids: Array

    def counts(self) -> Array:
        return np.bincount(self.ids, minlength=len(self.texts))


def sample_texts(scan: ColumnScan, max_rows: int = _MAX_ROWS) -> TextSample:
    table, start = scan.table, scan.table.shard.first
    sizes = np.sum(scan.each(_sizes), axis=0)
    share = min(max_rows / max(1, sizes[0]), _MAX_BYTES / max(1, sizes[1]))
    parts = []
    for piece in table.pieces(scan.name):
        distinct = piece.cells(scan.name).distinct
        origins = np.arange(start, start := start + len(piece))
        kept = distinct.present()[distinct.rows] & (uniforms(key_for("texts"), origins) < share)
        used, ids = np.unique(distinct.rows[kept], return_inverse=True)
        parts.append((origins[kept], cleaned(distinct.text.take(used)).take(ids)))
    parts = [part for of_worker in table.workers.gather(parts) for part in of_worker]
    encoded = pc.dictionary_encode(pa.concat_arrays([texts for _, texts in parts]))
    origins = np.concatenate([origins for origins, _ in parts])
    return TextSample(encoded.dictionary, origins, encoded.indices.to_numpy())


def _sizes(cells: RawColumn) -> tuple[int, int]:
    """Return the number of rows that have a text, and their bytes."""
    lengths = np.minimum(pc.binary_length(cells.text).fill_null(0).to_numpy(), MAX_CHARACTERS)
    counts = cells.distinct.counts()
    return int(counts[cells.distinct.present()].sum()), int((counts * lengths).sum())
