"""The sparse matrix that tables are read into and trees are grown on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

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

    @staticmethod
    def from_lengths(lengths: Array, columns: Array, values: Array, width: int) -> "SparseRows":
        starts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
        return SparseRows(starts, columns, values, (len(lengths), width))

    @staticmethod
    def stack(blocks: "Sequence[SparseRows]") -> "SparseRows":
        return SparseRows.from_lengths(
            np.concatenate([np.diff(block.starts) for block in blocks]),
            np.concatenate([block.columns for block in blocks]),
            np.concatenate([block.values for block in blocks]),
            max(block.shape[1] for block in blocks),
        )

    def take(self, rows: Array) -> "SparseRows":
        lengths = self.starts[rows + 1] - self.starts[rows]
        shifts = self.starts[rows] - (np.cumsum(lengths) - lengths)
        entries = np.repeat(shifts, lengths) + np.arange(lengths.sum())
        return self.from_lengths(
            lengths, self.columns[entries], self.values[entries], self.shape[1]
        )

    def rows_of_entries(self) -> Array:
        return np.repeat(np.arange(self.shape[0]), np.diff(self.starts))
