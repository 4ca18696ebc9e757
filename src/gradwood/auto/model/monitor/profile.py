"""Coarse histograms of training's columns and predictions, which a model stores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gradwood.matrix.forms import Matrix, feature_values
from gradwood.runtime.arrays import Array
from gradwood.tables import Feature

_BINS, _LARGEST = 10, 3e38
_MIN_ROWS = 10  # of a bin, so that it tells of no single row
_MAX_COLUMNS = 1000  # of a wider table, those with most gain
EXPOSURE = -1  # in place of a feature's index
GAPS, USUAL, OTHERS = 0, 1, 2  # the positions in `counts`; the bins begin at the last


@dataclass(frozen=True)
class Histogram:
    """Counts of the gaps, of one usual value such as 0, and of the others in bins.

    edges  between the bins; or for categories, the codes that have a bin each, before the rest's
    """

    feature: int
    usual: float | None
    edges: list[float]
    is_categorical: bool
    counts: list[int]

    def __post_init__(self) -> None:
        if len(self.counts) != OTHERS + len(self.edges) + 1 or self.edges != sorted(self.edges):
            raise ValueError("its histograms are malformed")

    @classmethod
    def of(cls, values: Array, index: int = 0, feature: Feature | None = None) -> "Histogram":
        levels, sizes = np.unique(values[~np.isnan(values)], return_counts=True)
        usual, is_categorical = None, feature is not None and feature.categorical
        if not len(levels) or (feature is not None and feature.date_part):  # dates always move on
            edges = levels[:0]
        elif is_categorical:
            commonest = np.argsort(-sizes, kind="stable")[: 2 * _BINS]
            edges = np.sort(levels[commonest[sizes[commonest] >= 2 * _MIN_ROWS]])
        else:
            if feature is not None and sizes.max() >= max(_MIN_ROWS, sizes.sum() / 3):
                usual = float(levels[top := sizes.argmax()])
                levels, sizes = np.delete(levels, top), np.delete(sizes, top)
            n_bins = min(_BINS, sizes.sum() // _MIN_ROWS)
            ends = np.searchsorted(
                np.cumsum(sizes), np.arange(1, n_bins) * sizes.sum() / max(n_bins, 1)
            )
            ends = np.unique(ends[ends < len(levels) - 1])
            edges = levels[ends] / 2 + levels[ends + 1] / 2
            if len(levels):  # and a bin on each side for what lies far from them all
                low, high = float(levels[0]), float(levels[-1])
                room = (high - low or abs(low - (usual or 0))) / 2
                edges = np.clip([low - room, *edges, high + room], -_LARGEST, _LARGEST)
        empty = cls(index, usual, edges.tolist(), is_categorical, [0] * (OTHERS + len(edges) + 1))
        return empty.of_others(values)

    def values_in(self, x: Matrix, exposures: Array | None) -> Array:
        if self.feature == EXPOSURE and exposures is not None:
            return exposures.astype(np.float32)
        return feature_values(x, self.feature)

    def of_others(self, values: Array) -> "Histogram":
        return replace(self, counts=self.count(values).tolist())

    @cached_property
    def _edges(self) -> Array:
        return np.array([*self.edges, np.inf], np.float32)

    def count(self, values: Array) -> Array:
        """Return what `counts` would be for these values."""
        bins = np.minimum(np.searchsorted(self._edges, values), len(self.edges))
        if self.is_categorical:
            bins[self._edges[bins] != values] = len(self.edges)
        bins += OTHERS
        bins[values == self.usual] = USUAL
        bins[np.isnan(values)] = GAPS
        return np.bincount(bins, minlength=len(self.counts))


@dataclass(frozen=True)
class Profile:
    """`predictions` are those out of fold, and those of the saved model on rows that it learnt.

    New rows' lie between the two: the first are noisier, and the second surer of themselves.
    """

    columns: dict[str, Histogram]
    predictions: list[Histogram]

    @classmethod
    def of(
        cls,
        x: Matrix,
        features: Sequence[Feature],
        gains: Mapping[int, float],
        outputs: Sequence[Array],
        has_classes: bool,
    ) -> "Profile":
        firsts: dict[str, int] = {}
        for index, feature in enumerate(features):
            firsts.setdefault(feature.column, index)
        kept = sorted(
            sorted(firsts.values(), key=lambda index: -gains.get(index, 0))[:_MAX_COLUMNS]
        )
        columns = {
            features[i].column: Histogram.of(feature_values(x, i), i, features[i]) for i in kept
        }
        kind = Feature("", "", categorical=True) if has_classes else None
        return cls(columns, [Histogram.of(summary(each, has_classes), 0, kind) for each in outputs])


def summary(outputs: Array, has_classes: bool) -> Array:
    """Return a number for each row's outputs: the middle one, or the likeliest of many classes."""
    if has_classes:
        return outputs.argmax(axis=1).astype(np.float32)
    return outputs[:, outputs.shape[1] // 2]
