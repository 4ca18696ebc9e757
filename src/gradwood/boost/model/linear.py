"""A model body of linear weights. It predicts by the same methods as a `Forest`."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Self

import numpy as np

from gradwood.boost.model.tree_ensemble import ALL_TREES, TreeRange, check_rounds
from gradwood.matrix.forms import Matrix, cells_of
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.jit import kernel
from gradwood.runtime.threads import run_over_range

GRAIN = 1 << 17  # cells
_STRIP = 64  # rows


@dataclass(frozen=True)
class LinearModel:
    """A missing value counts as 0. Only the latest weights are kept, so spans are ignored."""

    weights: Array  # (n_features + 1, n_outputs) float32, the bias last
    n_rounds: int = 0
    booster = "gblinear"
    trees = ()

    @property
    def is_fitted(self) -> bool:
        return bool(self.n_rounds or self.weights.any())

    def copy(self) -> Self:
        return self

    def tree_range(self, begin: int, end: int) -> TreeRange:
        check_rounds(begin, end, self.n_rounds)
        only_latest = "gblinear keeps only its latest weights, so it can't select rounds."
        if begin:
            raise GradwoodError(only_latest)
        if 0 < end < self.n_rounds:  # scripts pass the best iteration whatever the booster
            warnings.warn(f"{only_latest} It predicts with all {self.n_rounds}.", stacklevel=4)
        return ALL_TREES

    def scorer(self, n_outputs: int, n_features: int) -> Self:
        return self

    def slice(self, begin: int, end: int, step: int) -> NoReturn:
        raise GradwoodError("Slice is not supported by gblinear, which keeps no separate rounds.")

    def snapshot(self) -> dict[str, Any]:
        return {"rounds": self.n_rounds, "scales": None, "weights": self.weights}

    def restored(self, snapshot: dict[str, Any]) -> Self:
        return type(self)(snapshot["weights"], snapshot["rounds"])

    def feature_scores(self, kind: str, trees: Iterable[int] | None) -> dict[int, Any]:
        """Return each feature's coefficient, or one for each output."""
        if kind != "weight" or trees is not None:
            raise GradwoodError("gblinear has no trees, and only the importance type 'weight'.")
        slopes = self.weights[:-1]
        return dict(enumerate((slopes[:, 0] if slopes.shape[1] == 1 else slopes).tolist()))

    def add_margins(
        self, x: Matrix, out: Array, begin: int = 0, end: int | None = None, threads: int = 1
    ) -> None:
        """Add the margins to `out`, (n_rows, n_outputs). x has at most n_features columns."""
        weights, n_rows = self.weights, x.shape[0]
        cells, starts, columns, row_step, column_step, n_columns = cells_of(x)
        assert n_columns < len(weights) and out.shape == (n_rows, weights.shape[1])
        slopes = read_only(weights[:n_columns].T, np.float32)
        sums = np.add(out.T, weights[-1, :, None], dtype=np.float32, order="C")
        if isinstance(x, SparseRows):
            job = partial(_add_sparse, starts, columns, cells, slopes, sums)
        else:
            job = partial(_add_dense, cells, (row_step, column_step), slopes, sums)
        run_over_range(job, n_rows, threads, GRAIN * n_rows // (cells.size + 1) + 1)
        out[:] = sums.T

    def contributions(self, x: Matrix, *_: object) -> Array:
        """Return each feature's term and then the bias, as (n_rows, n_outputs, n_features + 1)."""
        weights = self.weights
        out = np.zeros((x.shape[0], *weights.shape[::-1]), np.float32)
        if isinstance(x, SparseRows):
            terms = zero_for_missing(x.values)[:, None] * weights[x.columns]
            out[x.rows_of_entries(np.int32), :, x.columns] = terms
        else:
            out[:, :, : x.shape[1]] = zero_for_missing(x)[:, None, :] * weights[: x.shape[1]].T
        out[:, :, -1] = weights[-1]
        return out

    def contributions_against(self, x: Matrix, background: Matrix, *_: object) -> Array:
        """Return how far each feature's term is from its mean over the background."""
        mean = self.contributions(background).mean(axis=0, dtype=np.float64)
        return self.contributions(x) - mean.astype(np.float32)

    def interactions(self, x: Matrix, *_: object) -> Array:
        values, diagonal = self.contributions(x), np.arange(len(self.weights))
        pairs = np.zeros((*values.shape, len(diagonal)), np.float32)
        pairs[..., diagonal, diagonal] = values
        return pairs

    def leaves(self, *_: object) -> NoReturn:
        raise GradwoodError("gblinear has no leaves to predict. Use a tree booster.")


def zero_for_missing(values: Array) -> Array:
    copy = np.array(values, np.float32, order="C")
    copy[np.isnan(copy)] = 0
    return copy


@kernel
def _add_dense(
    cells: Array, steps: tuple[int, int], weights: Array, out: Array, start: int, stop: int
) -> None:
    """weights (n_outputs, n_columns); out (n_outputs, n_rows). Strips of rows suit both layouts."""
    for begin in range(start, stop, _STRIP):
        for k in range(len(out)):
            sums = out[k, begin : min(begin + _STRIP, stop)]
            for feature in range(weights.shape[1]):
                first, weight = begin * steps[0] + feature * steps[1], weights[k, feature]
                for i in range(sums.size):
                    value = cells[np.uint64(first + i * steps[0])]
                    sums[i] += value * weight if value == value else np.float32(0)


@kernel
def _add_sparse(
    starts: Array, columns: Array, values: Array, weights: Array, out: Array, start: int, stop: int
) -> None:
    for row in range(start, stop):
        for k in range(len(out)):
            total = out[k, row]
            for entry in range(starts[row], starts[row + 1]):
                if values[entry] == values[entry]:
                    total += values[entry] * weights[k, columns[entry]]
            out[k, row] = total
