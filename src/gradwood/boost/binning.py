"""A matrix's bins, built once and kept for as long as what they came from is unchanged."""

import threading
from typing import Any

import numpy as np

from gradwood.boost.features import Features, column_values
from gradwood.metrics import Labels
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.bins import BinnedMatrix, Cuts, find_cuts
from gradwood.trees.matrix import SparseRows

CODE_LIMIT = 2**24  # float32 holds every whole number below this


class MatrixBins:
    """The latest cuts and bins of one matrix. Learners on any thread may share them."""

    def __init__(self) -> None:
        self.max_bin = 256
        #: Another matrix's cuts, to use rather than finding any.
        self.reference: Cuts | None = None
        self._lock = threading.RLock()
        self._sources: tuple[Any, ...] = (None,) * 4
        self._types: list[str] | None = None
        self._cuts: Cuts | None = None
        self._binned: BinnedMatrix | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return MatrixBins, ()

    def cuts(self, features: Features, labels: Labels, max_bin: int, threads: int) -> Cuts:
        """Return the bin edges, which give each bin about the same weight."""
        sources = (features.x, labels.weights, labels.groups, self.reference)
        with self._lock:
            if (
                self._cuts is None
                or (max_bin, features.types) != (self.max_bin, self._types)
                or any(new is not old for new, old in zip(sources, self._sources, strict=True))
            ):
                self._cuts = self._binned = None
                categorical = categorical_flags(features)
                _check_codes(features, categorical)
                cuts = self.reference
                if cuts is None:
                    weights = None if labels.weights is None else _row_weights(features, labels)
                    cuts = find_cuts(features.x, max_bin, categorical, weights, threads)
                self._cuts, self._sources = cuts, sources
                self.max_bin, self._types = max_bin, features.types
            return self._cuts

    def binned(
        self, features: Features, labels: Labels, max_bin: int, threads: int
    ) -> BinnedMatrix:
        """Return the bins of every cell."""
        with self._lock:
            cuts = self.cuts(features, labels, max_bin, threads)
            if self._binned is None:
                self._binned = BinnedMatrix(features.x, cuts, threads)
            return self._binned


def categorical_flags(features: Features) -> Array:
    """Return whether each feature is categorical."""
    if features.types is None:
        return np.zeros(features.x.shape[1], bool)
    return np.array([kind == "c" for kind in features.types], bool)


def _row_weights(features: Features, labels: Labels) -> Array:
    if labels.n_rows == 0:  # no labels, as under a custom objective
        labels = Labels(np.empty(features.x.shape[0]), labels.weights, labels.groups)
    return labels.row_weights


def _check_codes(features: Features, categorical: Array) -> None:
    x = features.x
    if isinstance(x, SparseRows) and _are_codes(x.values[categorical[x.columns]]):
        return  # in one pass, rather than one for each column
    for column in np.flatnonzero(categorical).tolist():
        if not _are_codes(column_values(x, column)):
            name = repr(features.names[column]) if features.names else column
            raise GradwoodError(
                f"Invalid categorical value in column {name}: categories must be whole numbers "
                f"from 0 to {CODE_LIMIT - 1}. Use NaN for a missing one."
            )


def _are_codes(values: Array) -> bool:
    return not ((values < 0) | (values >= CODE_LIMIT) | (np.floor(values) < values)).any()
