"""Summaries of numbers, which come out the same however the rows are divided."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array

FLOAT32_MAX = float(np.finfo(np.float32).max)
_HEAD = 64

#: Returns what a function makes of a column's numbers, for each piece on every worker.
OverValues = Callable[[Callable[[Array], Any]], list[Any]]


class Extent(NamedTuple):
    """A run of a column's rows. The values that are `present` are those that float32 can hold."""

    missing: int
    present: int
    low: float = np.inf
    high: float = -np.inf
    whole: bool = True
    counting: bool = True  # whether they are whole, and go up by one from row to row
    head: Array = np.zeros(0)  # the first few

    @staticmethod
    def within(values: Array) -> Array:
        return values[np.abs(values) <= FLOAT32_MAX]

    @classmethod
    def of(cls, values: Array) -> "Extent":
        low, high, missing = values.min(initial=np.inf), values.max(initial=-np.inf), 0
        if not -FLOAT32_MAX <= low <= high <= FLOAT32_MAX:
            missing, values = int(np.count_nonzero(np.isnan(values))), cls.within(values)
            if not len(values):
                return cls(missing, 0)
            low, high = values.min(), values.max()
        whole = bool((values[:100] % 1 == 0).all() and (np.floor(values) == values).all())
        counting = whole and high - low == len(values) - 1 and bool((np.diff(values) == 1).all())
        # Adding 0.0 turns -0.0 into 0.0, of which either may be taken for the lowest.
        low, high = float(low) + 0.0, float(high) + 0.0
        return cls(missing, len(values), low, high, whole, counting, values[:_HEAD].copy())

    def merge(self, later: "Extent") -> "Extent":
        follows = not (self.present and later.present) or later.low == self.high + 1
        return Extent(
            self.missing + later.missing,
            self.present + later.present,
            min(self.low, later.low),
            max(self.high, later.high),
            self.whole and later.whole,
            self.counting and later.counting and follows,
            np.append(self.head, later.head)[:_HEAD],
        )


class SparseExtents(NamedTuple):
    """The count and range of the finite values of each index that has any."""

    indices: Array
    counts: Array
    low: Array
    high: Array

    @classmethod
    def none(cls) -> "SparseExtents":
        return cls(*(np.zeros(0, kind) for kind in (np.int32, np.int64, np.float32, np.float32)))

    @classmethod
    def of(cls, cells: SparseRows) -> "SparseExtents":
        present = np.isfinite(cells.values)
        values = cells.values[present] + np.float32(0)
        return cls(cells.columns[present], np.ones(len(values), np.int64), values, values)

    def merge(self, other: "SparseExtents") -> "SparseExtents":
        indices, counts, low, high = map(np.concatenate, zip(self, other, strict=True))
        order = np.argsort(indices)
        starts = np.flatnonzero(np.diff(indices[order], prepend=-1))
        return SparseExtents(
            indices[order[starts]],
            np.add.reduceat(counts[order], starts),
            np.minimum.reduceat(low[order], starts),
            np.maximum.reduceat(high[order], starts),
        )
