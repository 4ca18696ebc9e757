"""Rows that have been read and not yet given a meaning."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from gradwood.runtime.arrays import Array
from gradwood.tables.cells import Arrow, Cells

if TYPE_CHECKING:
    from gradwood.tables.source import Source


class SparseCells(NamedTuple):
    """Compressed rows, laid out as the trees take them. An absent entry is missing.

    starts   (n_rows + 1,) int64, ascending from 0
    columns  (n_entries,) int32, strictly ascending within a row, each < shape[1]
    values   (n_entries,) float32
    """

    starts: Array
    columns: Array
    values: Array
    shape: tuple[int, int]

    def rows_of_entries(self) -> Array:
        return np.repeat(np.arange(self.shape[0]), np.diff(self.starts))

    def take(self, rows: Array) -> "SparseCells":
        lengths = np.diff(self.starts)[rows]
        starts = starts_of(lengths)
        entries = np.repeat(self.starts[rows] - starts[:-1], lengths) + np.arange(starts[-1])
        shape = (len(rows), self.shape[1])
        return SparseCells(starts, self.columns[entries], self.values[entries], shape)

    @staticmethod
    def stack(blocks: "list[SparseCells]") -> "SparseCells":
        starts = starts_of(np.concatenate([np.diff(block.starts) for block in blocks]))
        return SparseCells(
            starts,
            np.concatenate([block.columns for block in blocks]),
            np.concatenate([block.values for block in blocks]),
            (len(starts) - 1, max(block.shape[1] for block in blocks)),
        )


def starts_of(lengths: Array) -> Array:
    """Return where each row starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


class Table:
    """A whole source or one batch of it. LibSVM's features are in `sparse`, as `f<index>`."""

    def __init__(
        self,
        source: "Source",
        columns: dict[str, Arrow],
        rows: Array,
        sparse: SparseCells | None = None,
    ) -> None:
        self.source = source
        self.sparse = sparse
        self._cells = {name: Cells(values) for name, values in columns.items()}
        self._rows = rows  # each row's position in the source

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def names(self) -> list[str]:
        return list(self._cells)

    def cells(self, name: str) -> Cells:
        return self._cells[name if name in self._cells else self.source.find(name)]

    def column(self, name: str) -> Arrow:
        """Return a column as it was read."""
        return self.cells(name).values

    def take(self, rows: npt.ArrayLike) -> "Table":
        """Return the rows at these positions, or under this mask."""
        every = np.arange(len(self))
        chosen = every[np.asarray(rows)] if np.size(rows) else every[:0]
        if np.array_equal(chosen, every):
            return self
        positions = pa.array(chosen)
        columns = {name: cells.values.take(positions) for name, cells in self._cells.items()}
        sparse = None if self.sparse is None else self.sparse.take(chosen)
        return Table(self.source, columns, self._rows[chosen], sparse)

    def where(self, row: int) -> str:
        """Return a row's place for a message, such as "line 12 of a.csv". It may read the file."""
        return self.source.where(int(self._rows[row]))
