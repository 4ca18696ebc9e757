"""A matrix whose rows are computed on demand, from another that may lie in scratch files."""

from collections.abc import Callable

import numpy as np

from gradwood.matrix.batches import Batches
from gradwood.matrix.forms import AnyMatrix, Matrix, form_of, is_sparse, stored_values, to_host
from gradwood.runtime.arrays import Array

_BLOCK_CELLS = 2**20


class RowView(Batches):
    """Batches with random access. `entries` is the number in a typical row, if they are sparse."""

    def __init__(
        self, shape: tuple[int, int], take: Callable[[Array], Matrix], entries: int | None = None
    ) -> None:
        n_rows, step = shape[0], max(1, _BLOCK_CELLS // (entries or shape[1] or 1))
        starts = range(0, n_rows, step)
        super().__init__(
            shape,
            lambda: (take(np.arange(start, min(start + step, n_rows))) for start in starts),
            entries is not None,
        )
        self._take, self.entries = take, entries

    @staticmethod
    def of(x: AnyMatrix) -> "RowView":
        if isinstance(x, RowView):
            return x
        x = to_host(x)
        entries = len(stored_values(x)) // max(1, x.shape[0]) + 1 if is_sparse(x) else None
        return RowView((x.shape[0], x.shape[1]), form_of(x).take, entries)

    def take(self, rows: Array) -> Matrix:
        return self._take(rows)

    def select(self, rows: Array) -> "RowView":
        """Return a view of the rows at these indices, without reading them."""
        return RowView((len(rows), self.shape[1]), lambda at: self.take(rows[at]), self.entries)
