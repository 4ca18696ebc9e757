"""Labelled rows as plain arrays: what is left of a table once its schema has been applied."""

from dataclasses import dataclass

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.keyed import key_for, uniforms
from gradwood.tables import SparseCells
from gradwood.trees.matrix import Matrix, SparseRows


@dataclass(frozen=True)
class Rows:
    """
    x        (n, features)
    labels   (n,) float64: numbers, or positions among the classes
    weights  (n,) float64, or None
    queries  (n,) int64, or None. Ascending, so that each query's rows lie together.
    groups   (n,) int64, or None. Numbers from 0 for rows that validation keeps together.
    """

    x: Matrix
    labels: Array
    weights: Array | None = None
    queries: Array | None = None
    groups: Array | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, positions: Array) -> "Rows":
        return Rows(
            take_rows(self.x, positions),
            self.labels[positions],
            None if self.weights is None else self.weights[positions],
            None if self.queries is None else self.queries[positions],
            None if self.groups is None else self.groups[positions],
        )

    def sample(self, size: int) -> "Rows":
        """Return about `size` rows, always the same ones, with their queries whole."""
        if len(self) <= size:
            return self
        units = np.arange(len(self)) if self.queries is None else self.queries
        draws = uniforms(key_for("sample"), units)
        return self.take(np.flatnonzero(draws <= np.partition(draws, size - 1)[size - 1]))

    def query_bounds(self) -> Array | None:
        """Return where each query starts, and where the last one ends."""
        if self.queries is None:
            return None
        return np.concatenate([[0], np.flatnonzero(np.diff(self.queries)) + 1, [len(self)]])

    def unit_weights(self) -> Array | None:
        """Return weights as the engine takes them: one a row, or one a query if there are any."""
        bounds = self.query_bounds()
        if self.weights is None or bounds is None:
            return self.weights
        return self.weights[bounds[:-1]]


def take_rows(x: Matrix, positions: Array) -> Matrix:
    if not isinstance(x, SparseRows):
        return np.take(x.T, positions, axis=1).T if x.flags.f_contiguous else x[positions]
    return SparseRows(*SparseCells(*x).take(positions))


def feature_values(x: Matrix, feature: int) -> Array:
    """Return one column of the matrix, with NaN where it is missing."""
    if not isinstance(x, SparseRows):
        return x[:, feature]
    entries = np.flatnonzero(x.columns == feature)
    values = np.full(x.shape[0], np.nan, np.float32)
    values[np.searchsorted(x.starts, entries, side="right") - 1] = x.values[entries]
    return values


def dense(x: Matrix) -> Array:
    if not isinstance(x, SparseRows):
        return x
    cells = np.full(x.shape, np.nan, np.float32)
    cells[np.repeat(np.arange(x.shape[0]), np.diff(x.starts)), x.columns] = x.values
    return cells
