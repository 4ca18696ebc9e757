"""A matrix's bins, built once and kept for as long as what they came from is unchanged."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from gradwood.boost.features import Features, column_values
from gradwood.metrics import Labels
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.bins import BinnedMatrix, Cuts, find_cuts
from gradwood.trees.cuda import OnDevice, on_host
from gradwood.trees.matrix import SparseRows
from gradwood.trees.walk import CATEGORY_LIMIT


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
        self._binned: Any = None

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
                    cuts = _cut_finder(features.x)(
                        features.x, max_bin, categorical, weights, threads
                    )
                self._cuts, self._sources = cuts, sources
                self.max_bin, self._types = max_bin, features.types
            return self._cuts

    def binned(
        self,
        features: Features,
        labels: Labels,
        max_bin: int,
        threads: int,
        kind: type[Any] = BinnedMatrix,
    ) -> Any:
        """Return the bins of every cell, as a BinnedMatrix or its like on a GPU."""
        with self._lock:
            cuts = self.cuts(features, labels, max_bin, threads)
            if not isinstance(self._binned, kind):
                if cuts is self.reference:
                    cuts = _stretched(cuts, features.x, threads)
                x = on_host(features.x) if kind is BinnedMatrix else features.x
                self._binned = kind(x, cuts, threads)
            return self._binned


def _cut_finder(x: Any) -> Callable[..., Cuts]:
    if not isinstance(x, OnDevice):
        return find_cuts
    from gradwood.trees.cuda import bins

    return bins.find_cuts


def _stretched(cuts: Cuts, x: Any, threads: int) -> Cuts:
    """Move another matrix's outer edges out past these values.

    Those edges part present values from missing ones. A value beyond them would be trained on one
    side of such a split and predicted on the other.
    """
    own = _cut_finder(x)(x, 2, cuts.categorical, None, threads)
    edges, firsts, lasts = cuts.edges.copy(), cuts.starts[:-1], cuts.starts[1:] - 1
    edges[firsts] = np.minimum(edges[firsts], own.edges[own.starts[:-1]])
    edges[lasts] = np.maximum(edges[lasts], own.edges[own.starts[1:] - 1])
    return cuts._replace(edges=edges)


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
        values = x.distinct(column) if isinstance(x, OnDevice) else column_values(x, column)
        if not _are_codes(values):
            name = repr(features.names[column]) if features.names else column
            raise GradwoodError(
                f"Invalid categorical value in column {name}: categories must be whole numbers "
                f"from 0 to {CATEGORY_LIMIT - 1}. Use NaN for a missing one."
            )


def _are_codes(values: Array) -> bool:
    return not ((values < 0) | (values >= CATEGORY_LIMIT) | (np.floor(values) < values)).any()
