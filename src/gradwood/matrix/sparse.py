"""The sparse matrix that tables are read into and trees are grown on."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from gradwood.runtime.arrays import Array, read_only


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

    @property
    def sparse(self) -> bool:
        return True

    @property
    def folder(self) -> None:
        return None

    @staticmethod
    def frozen(
        starts: Array, columns: Array, values: Array, shape: tuple[int, int]
    ) -> "SparseRows":
        """Return a matrix of read-only arrays, in the types that kernels take."""
        index = read_only(starts, np.int64), read_only(columns, np.int32)
        return SparseRows(*index, read_only(values, np.float32), (int(shape[0]), int(shape[1])))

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

    def blocks(self) -> "Iterator[tuple[slice, SparseRows]]":
        yield slice(0, self.shape[0]), self

    def take(self, rows: Array) -> "SparseRows":
        lengths = self.starts[rows + 1] - self.starts[rows]
        shifts = self.starts[rows] - (np.cumsum(lengths) - lengths)
        entries = np.repeat(shifts, lengths) + np.arange(lengths.sum())
        return self.from_lengths(
            lengths, self.columns[entries], self.values[entries], self.shape[1]
        )

    def column(self, index: int) -> Array:
        entries = np.flatnonzero(self.columns == index)
        values = np.full(self.shape[0], np.nan, np.float32)
        values[self.rows_of(entries)] = self.values[entries]
        return values

    def to_host(self) -> "SparseRows":
        return self

    def to_dense(self, start: int = 0, stop: int | None = None) -> Array:
        starts = self.starts[start : None if stop is None else stop + 1]
        n_rows, width, entries = len(starts) - 1, self.shape[1], slice(starts[0], starts[-1])
        dense = np.full((n_rows, width), np.nan, np.float32)
        offsets = np.repeat(np.arange(n_rows) * width, np.diff(starts))
        dense.ravel()[offsets + self.columns[entries]] = self.values[entries]
        return dense

    def to_sparse(self) -> "SparseRows":
        return self

    def rows_of(self, entries: npt.ArrayLike) -> Array:
        """Return the row of each of these entries."""
        return np.searchsorted(self.starts, entries, side="right") - 1

    def rows_of_entries(self, dtype: npt.DTypeLike = np.intp) -> Array:
        return np.repeat(np.arange(self.shape[0], dtype=dtype), np.diff(self.starts))
