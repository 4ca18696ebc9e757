"""The sparse matrix that tables are read into and trees are grown on."""

from typing import NamedTuple

from gradwood.runtime.arrays import Array


class SparseRows(NamedTuple):
    """Compressed rows. An absent or NaN entry is missing; a stored zero is zero.

    starts   (n_rows + 1,) int64, ascending from 0
    columns  (n_entries,) int32, strictly ascending within a row, each < shape[1]
    values   (n_entries,) float32
    """

    starts: Array
    columns: Array
    values: Array
    shape: tuple[int, int]
