"""Summaries of numbers, which come out the same however the rows are divided."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array

FLOAT32_MAX = float(np.finfo(np.float32).max)
_HEAD = 64

#: Applies a function to a column's numbers, and returns its result for each piece on every worker.
MapPieces = Callable[[Callable[[Array], Any]], list[Any]]


def in_float32_range(values: Array) -> Array:
    return values[np.abs(values) <= FLOAT32_MAX]


class NumberSummary(NamedTuple):
    """A summary of consecutive rows. All but `n_missing` are of the values that float32 holds."""

    n_missing: int
    n_values: int
    low: float = np.inf
    high: float = -np.inf
    integral: bool = True
    consecutive: bool = True  # whether they are integers that go up by one from row to row
    head: Array = np.zeros(0)  # the first few

    @classmethod
    def of(cls, values: Array) -> "NumberSummary":
        low, high, n_missing = values.min(initial=np.inf), values.max(initial=-np.inf), 0
        if not -FLOAT32_MAX <= low <= high <= FLOAT32_MAX:
            n_missing, values = int(np.count_nonzero(np.isnan(values))), in_float32_range(values)
            if not len(values):
                return cls(n_missing, 0)
            low, high = values.min(), values.max()
        integral = bool((values[:100] % 1 == 0).all() and (np.floor(values) == values).all())
        consecutive = integral and high - low == len(values) - 1 and (np.diff(values) == 1).all()
        # Adding 0.0 turns -0.0 into 0.0, of which either may be taken for the lowest.
        low, high, head = float(low) + 0.0, float(high) + 0.0, values[:_HEAD].copy()
        return cls(n_missing, len(values), low, high, integral, bool(consecutive), head)

    def merge(self, later: "NumberSummary") -> "NumberSummary":
        follows = not (self.n_values and later.n_values) or later.low == self.high + 1
        return NumberSummary(
            self.n_missing + later.n_missing,
            self.n_values + later.n_values,
            min(self.low, later.low),
            max(self.high, later.high),
            self.integral and later.integral,
            self.consecutive and later.consecutive and follows,
            np.append(self.head, later.head)[:_HEAD],
        )


def summarize(map_pieces: MapPieces) -> NumberSummary:
    return reduce(NumberSummary.merge, map_pieces(NumberSummary.of))


class SparseRanges(NamedTuple):
    """The count and range of the finite values of each index that has any."""

    indices: Array
    counts: Array
    low: Array
    high: Array

    @classmethod
    def empty(cls) -> "SparseRanges":
        return cls(*(np.zeros(0, kind) for kind in (np.int32, np.int64, np.float32, np.float32)))

    @classmethod
    def of(cls, cells: SparseRows) -> "SparseRanges":
        present = np.isfinite(cells.values)
        values = cells.values[present] + np.float32(0)
        return cls(cells.columns[present], np.ones(len(values), np.int64), values, values)

    def merge(self, other: "SparseRanges") -> "SparseRanges":
        indices, counts, low, high = map(np.concatenate, zip(self, other, strict=True))
        order = np.argsort(indices)
        starts = np.flatnonzero(np.diff(indices[order], prepend=-1))
        return SparseRanges(
            indices[order[starts]],
            np.add.reduceat(counts[order], starts),
            np.minimum.reduceat(low[order], starts),
            np.maximum.reduceat(high[order], starts),
        )
