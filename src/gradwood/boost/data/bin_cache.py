"""A matrix's bins, built once and kept for as long as what they came from is unchanged."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from gradwood.boost.data.batches import BatchedRows
from gradwood.boost.data.convert import Features
from gradwood.metrics import Labels
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import current
from gradwood.trees.binning.binned_matrix import BinnedMatrix, Cuts, find_cuts
from gradwood.trees.cuda import OnDevice
from gradwood.trees.predict.from_bins import BinnedRows
from gradwood.trees.predict.traverse import CATEGORY_LIMIT


class MatrixBins:
    """The latest cuts and bins of one matrix. Learners on any thread may share them.

    Among several workers they are those of all the rows, so all must ask for them together.
    """

    def __init__(self) -> None:
        self.max_bin = 256
        #: Gives another matrix's cuts for (max_bin, threads), to use rather than finding any.
        self.reference: Callable[[int, int], Cuts] | None = None
        self._lock = threading.RLock()
        self._sources: tuple[Any, ...] = (None,) * 5
        self._types: list[str] | None = None
        self._cuts: Cuts | None = None
        self._binned: dict[type[Any], Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy finds its cuts again, in the same way."""
        return MatrixBins, (), {"max_bin": self.max_bin, "reference": self.reference}

    @property
    def trained_cuts(self) -> Cuts | None:
        """The cuts of the latest bins, if there are any."""
        return next((binned.cuts for binned in self._binned.values()), None)

    def cuts(self, features: Features, labels: Labels, max_bin: int, threads: int) -> Cuts:
        """Return the bin edges, which give each bin about the same weight."""
        workers = current()
        group = workers if workers.size > 1 else None
        sources = (features.x, labels.weights, labels.groups, self.reference, group)
        with self._lock:
            stale = (
                self._cuts is None
                or (max_bin, features.types) != (self.max_bin, self._types)
                or any(new is not old for new, old in zip(sources, self._sources, strict=True))
            )
            if any(workers.gather(stale)) or self._cuts is None:
                self._cuts, self._binned = None, {}
                if self.reference is None:
                    weights = None if labels.weights is None else _row_weights(features, labels)
                    find, categorical = _cut_finder(features.x), categorical_flags(features)
                    cuts = find(features.x, max_bin, categorical, weights, threads)
                    _check_codes(cuts, features.names)
                else:
                    cuts = self.reference(max_bin, threads)
                    check_reference(len(cuts.categorical), features.x.shape[1])
                self._cuts, self._sources = cuts, sources
                self.max_bin, self._types = max_bin, features.types
            return self._cuts

    def binned(
        self,
        features: Features,
        labels: Labels,
        max_bin: int,
        threads: int,
        bins_class: type[Any] = BinnedMatrix,
    ) -> Any:
        """Return the bins of every cell, as a BinnedMatrix or its GPU counterpart."""
        with self._lock:
            x, cuts = features.x, self.cuts(features, labels, max_bin, threads)
            if bins_class in self._binned:
                return self._binned[bins_class]
            if isinstance(x, BatchedRows) and bins_class is not BinnedMatrix:
                on_cpu = self.binned(features, labels, max_bin, threads)
                return self._binned.setdefault(bins_class, bins_class(on_cpu, on_cpu.cuts, threads))
            self._binned = {}
            if self.reference is not None:
                cuts = _extended_cuts(cuts, x, threads)
            binned = bins_class(x, cuts, threads)
            if isinstance(x, BatchedRows):
                x.training_bins = BinnedRows(cuts, binned.columns)
            return self._binned.setdefault(bins_class, binned)


def check_reference(reference_width: int, width: int) -> None:
    """Refuse to take cuts from a matrix with another number of columns."""
    if reference_width != width:
        raise GradwoodError(
            f"Invalid ref DMatrix: it has {reference_width} columns and this data has {width}, "
            "but they need the same number of features."
        )


def _cut_finder(x: Any) -> Callable[..., Cuts]:
    if not isinstance(x, OnDevice):
        return find_cuts
    from gradwood.trees.cuda import bins

    return bins.find_cuts


def _extended_cuts(cuts: Cuts, x: Any, threads: int) -> Cuts:
    """Move another matrix's outer edges out past these values.

    Those edges separate present values from missing ones. A value beyond them would be trained
    on one side of such a split and predicted on the other.
    """
    ranges = _cut_finder(x)(x, 2, cuts.categorical, None, threads)
    edges, firsts, lasts = cuts.edges.copy(), cuts.starts[:-1], cuts.starts[1:] - 1
    edges[firsts] = np.minimum(edges[firsts], ranges.edges[ranges.starts[:-1]])
    edges[lasts] = np.maximum(edges[lasts], ranges.edges[ranges.starts[1:] - 1])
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


def _check_codes(cuts: Cuts, names: list[str] | None) -> None:
    for column in np.flatnonzero(cuts.categorical).tolist():
        codes = cuts.edges[cuts.starts[column] : cuts.starts[column + 1] - 1]
        if ((codes < 0) | (codes >= CATEGORY_LIMIT) | (np.floor(codes) < codes)).any():
            name = repr(names[column]) if names else column
            raise GradwoodError(
                f"Invalid categorical value in column {name}: categories must be whole numbers "
                f"from 0 to {CATEGORY_LIMIT - 1}. Use NaN for a missing one."
            )
