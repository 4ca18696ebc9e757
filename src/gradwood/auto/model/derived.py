"""Features derived from the schema's. docs/reference/formats.md gives their formulas."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradwood.matrix.forms import Matrix, to_dense
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError

_KEY_BASE = 2**25  # above every category's code, and a pair's key is still exact in JSON


class LevelTable(NamedTuple):
    """Numbers for each level of a categorical feature, or of a pair of them.

    keys    (levels,) int64, ascending: see `level_keys`
    values  (levels, width) float32: target means less the overall mean, and last the level's
            count. A level that is not listed has zeros.
    """

    features: tuple[int, ...]
    keys: Array
    values: Array

    def look_up(self, x: Array) -> Array:
        if not len(self.keys):
            return np.zeros((len(x), self.values.shape[1]), np.float32)
        keys = level_keys([x[:, feature] for feature in self.features])
        places = np.searchsorted(self.keys, keys) % len(self.keys)
        return np.where((self.keys[places] == keys)[:, None], self.values[places], np.float32(0))


class NumberPair(NamedTuple):
    """first + factor * second or, with no factor, first / second."""

    first: int
    second: int
    factor: float | None

    def compute(self, x: Array) -> Array:
        first, second = x[:, self.first], x[:, self.second]
        with np.errstate(all="ignore"):
            if self.factor is None:
                values = first / second
            else:
                values = first + np.float32(self.factor) * second
        values[np.isinf(values)] = np.nan
        return values


def level_keys(codes: Sequence[Array]) -> Array:
    """Return one int64 for each row's level in these columns. Missing is a level of its own."""
    keys = np.zeros(len(codes[0]), np.int64)
    for column in codes:
        keys = keys * _KEY_BASE + np.fmax(column + 1, 0).astype(np.int64)
    return keys


@dataclass(frozen=True)
class Derived:
    """The features that follow the schema's in a model's matrix: each table's, then the pairs."""

    tables: Sequence[LevelTable] = ()
    pairs: Sequence[NumberPair] = ()

    @property
    def sources(self) -> list[tuple[int, ...]]:
        """For each derived feature, the one or two of the schema's that it comes from."""
        of_tables = [table.features for table in self.tables for _ in table.values.T]
        return [*of_tables, *((pair.first, pair.second) for pair in self.pairs)]

    def widen(self, x: Matrix) -> Matrix:
        """Return the schema's matrix with the derived features after its own."""
        width = len(self.sources)
        if not width:
            return x
        wide, at = widened(x, width), x.shape[1]
        for table in self.tables:
            wide[:, at : at + table.values.shape[1]] = table.look_up(wide)
            at += table.values.shape[1]
        for place, pair in enumerate(self.pairs, at):
            wide[:, place] = pair.compute(wide)
        return wide

    def credit(self, amounts: Array, n_features: int) -> Array:
        """Hand the amounts of derived features, on the last axis, to their sources in halves."""
        own = amounts[..., :n_features].copy()
        for place, sources in enumerate(self.sources, n_features):
            for source in sources:
                own[..., source] += amounts[..., place] / len(sources)
        return own

    def names(self, features: Sequence[str]) -> list[str]:
        names = []
        for table in self.tables:
            of, means = ", ".join(features[i] for i in table.features), table.values.shape[1] - 1
            names += [f"mean{k if means > 1 else ''}({of})" for k in range(means)]
            names.append(f"count({of})")
        for first, second, factor in self.pairs:
            sign = "/" if factor is None else "+" if factor > 0 else "-"
            times = "" if factor is None or abs(factor) == 1 else f"{abs(factor):g} * "
            names.append(f"{features[first]} {sign} {times}{features[second]}")
        return names

    def to_json(self) -> dict[str, Any]:
        return {
            "levels": [
                {
                    "features": list(table.features),
                    "width": table.values.shape[1],
                    "keys": table.keys.tolist(),
                    "values": table.values.tolist(),
                }
                for table in self.tables
            ],
            "pairs": [pair._asdict() for pair in self.pairs],
        }

    def to_arrays(self) -> dict[str, Array]:
        """Return the same as `to_json`, for safetensors: tables can have millions of numbers."""
        arrays = {"pairs": np.array(self.pairs, np.float64).reshape(-1, 3)}  # None becomes NaN
        for index, table in enumerate(self.tables):
            for name, part in table._asdict().items():
                arrays[f"levels.{index}.{name}"] = np.ascontiguousarray(part)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], n_features: int) -> "Derived":
        """Rebuild and check what `to_arrays` gave, over a schema of `n_features`."""
        tables = []
        for index in range(sum(name.endswith(".keys") for name in arrays)):
            features, keys, values = (arrays[f"levels.{index}.{it}"] for it in LevelTable._fields)
            if not (
                features.shape in ((1,), (2,))
                and (keys.dtype == np.int64 and keys.ndim == 1)
                and (values.dtype == np.float32 and values.ndim == 2)
                and len(keys) == len(values)
                and values.shape[1]
                and (keys[1:] > keys[:-1]).all()
                and np.isfinite(values).all()
            ):
                raise GradwoodError("a table of levels is malformed.")
            tables.append(LevelTable(tuple(map(int, features)), keys, values))
        pairs = [
            NumberPair(int(first), int(second), None if np.isnan(factor) else factor)
            for first, second, factor in arrays["pairs"].tolist()
        ]
        derived = cls(tables, pairs)
        if not all(0 <= source < n_features for own in derived.sources for source in own):
            raise GradwoodError("a derived feature names one that the schema lacks.")
        return derived


def widened(x: Matrix, width: int) -> Array:
    """Return a copy of `x`, stored by columns, with room for `width` more."""
    wide = np.empty((x.shape[0], x.shape[1] + width), np.float32, order="F")
    wide[:, : x.shape[1]] = to_dense(x)
    return wide
