"""The protocol of a derived feature, the table of its kinds, and a model's list of them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from gradwood.auto.model.derived.formula import Formula
from gradwood.auto.model.derived.one_row import RowFiller
from gradwood.auto.model.derived.target_encoding import TargetEncoding, ValueEncoding
from gradwood.auto.model.derived.trend import Trend
from gradwood.matrix.forms import Matrix, to_dense
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError


class DerivedFeature(Protocol):
    """Computes `width` columns from the schema's `features`, whose names are `sources`.

    `to_json` is for exports. A .gw file stores all those of one kind as safetensors arrays,
    which a file from before that kind lacks.
    """

    @property
    def features(self) -> tuple[int, ...]: ...
    @property
    def width(self) -> int: ...
    def compute(self, x: Array) -> Array: ...
    def names(self, sources: Sequence[str]) -> list[str]: ...
    def to_json(self) -> dict[str, Any]: ...
    @staticmethod
    def to_arrays(of_kind: Sequence[Any], /) -> dict[str, Array]: ...
    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Sequence["DerivedFeature"]: ...


#: Each kind by its key in an exported encoding, in the order of their columns.
KINDS: dict[str, type[DerivedFeature]] = {
    "levels": TargetEncoding,
    "by_value": ValueEncoding,
    "trend": Trend,
    "formulas": Formula,
}


class Derived:
    """The features that follow the schema's in a model's matrix."""

    def __init__(self, *features: DerivedFeature) -> None:
        self._by_kind = {key: [f for f in features if type(f) is KINDS[key]] for key in KINDS}
        self._features = [feature for of_kind in self._by_kind.values() for feature in of_kind]
        *starts, self.width = accumulate((it.width for it in self._features), initial=0)
        self._starts = list(zip(self._features, starts, strict=True))
        #: The trend's position in a widened matrix, counted back from the end.
        self.trend_column = next(
            (at - self.width for it, at in self._starts if type(it) is Trend), 0
        )
        self.trend = next((feature for feature in features if isinstance(feature, Trend)), None)

    def widen(self, x: Matrix) -> Matrix:
        """Return the schema's matrix with the derived columns appended."""
        if not self.width:
            return x
        wide, start = widened(x, self.width), x.shape[1]
        if len(wide) == 1:
            return self._row_filler.fill(wide, start)
        for feature in self._features:
            wide[:, start : start + feature.width] = feature.compute(wide)
            start += feature.width
        return wide

    @cached_property
    def _row_filler(self) -> RowFiller:
        return RowFiller(self._starts)

    def __iter__(self) -> Iterator[DerivedFeature]:
        return iter(self._features)

    def attribute(self, amounts: Array, n_features: int) -> Array:
        """Share each derived column's amount, on the last axis, equally among its sources."""
        shares = amounts[..., :n_features].copy()
        columns = (feature.features for feature in self._features for _ in range(feature.width))
        for column, sources in enumerate(columns, n_features):
            for source in sources:
                shares[..., source] += amounts[..., column] / len(sources)
        return shares

    def names(self, sources: Sequence[str]) -> list[str]:
        return [name for f in self._features for name in f.names([sources[i] for i in f.features])]

    def to_json(self) -> dict[str, Any]:
        return {key: [feature.to_json() for feature in self._by_kind[key]] for key in KINDS}

    def to_arrays(self) -> dict[str, Array]:
        stored = (kind.to_arrays(self._by_kind[key]) for key, kind in KINDS.items())
        return {name: array for arrays in stored for name, array in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], n_features: int) -> "Derived":
        """Rebuild and check what `to_arrays` gave, over a schema of `n_features`."""
        features = [feature for kind in KINDS.values() for feature in kind.from_arrays(arrays)]
        if not all(0 <= index < n_features for feature in features for index in feature.features):
            raise GradwoodError("a derived feature names one that the schema lacks.")
        return cls(*features)


def widened(x: Matrix, width: int) -> Array:
    """Return a column-major copy of `x`, with room for `width` more columns."""
    wide = np.empty((x.shape[0], x.shape[1] + width), np.float32, order="F")
    wide[:, : x.shape[1]] = to_dense(x)
    return wide
