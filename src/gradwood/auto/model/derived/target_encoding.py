"""Target and count encoding of a feature, or of a pair of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError

KEY_BASE = 2**25  # above every category's code, and a pair's key is still exact in JSON
_FIELDS = "features", "keys", "values"


@dataclass(frozen=True, eq=False)
class TargetEncoding:
    """A lookup table by level. A level that is not listed gets zeros.

    keys    (levels,) int64, ascending: see `keys_of`
    values  (levels, width) float32: target means less the overall mean, and last the level's count
    """

    features: tuple[int, ...]
    keys: Array
    values: Array

    kind: ClassVar[str] = "levels"

    @staticmethod
    def keys_of(columns: Sequence[Array]) -> Array:
        """Return one int64 for each row's level in these columns. Missing is a level too."""
        keys = np.zeros(len(columns[0]), np.int64)
        for codes in columns:
            keys = keys * KEY_BASE + np.fmax(codes + 1, 0).astype(np.int64)
        return keys

    @property
    def width(self) -> int:
        return self.values.shape[1]

    def compute(self, x: Array) -> Array:
        if not len(self.keys):
            return np.zeros((len(x), self.width), np.float32)
        keys = self.keys_of([x[:, feature] for feature in self.features])
        levels = np.searchsorted(self.keys, keys) % len(self.keys)
        return np.where((self.keys[levels] == keys)[:, None], self.values[levels], np.float32(0))

    def levels(self) -> Array:
        """Return (levels, features) float32: the values that each key stands for."""
        places = KEY_BASE ** np.arange(len(self.features))[::-1]
        codes = (self.keys[:, None] // places % KEY_BASE - 1).astype(np.float32)
        return np.where(codes < 0, np.float32(np.nan), codes)

    def names(self, sources: Sequence[str]) -> list[str]:
        means = ["mean"] if self.width == 2 else [f"mean{k}" for k in range(self.width - 1)]
        return [f"{statistic}({', '.join(sources)})" for statistic in (*means, "count")]

    def to_json(self) -> dict[str, Any]:
        table = {"keys": self.keys.tolist(), "values": self.values.tolist()}
        return {"features": list(self.features), "width": self.width, **table}

    @staticmethod
    def to_arrays(tables: Sequence["TargetEncoding"]) -> dict[str, Array]:
        return {
            f"{table.kind}.{index}.{name}": np.ascontiguousarray(getattr(table, name))
            for index, table in enumerate(tables)
            for name in _FIELDS
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> list[Self]:
        tables, names = [], [name for name in arrays if name.startswith(f"{cls.kind}.")]
        for index in range(sum(name.endswith(".keys") for name in names)):
            features, keys, values = (arrays[f"{cls.kind}.{index}.{name}"] for name in _FIELDS)
            if not (
                features.shape in ((1,), (2,))
                and (keys.dtype == np.int64 and keys.ndim == 1)
                and (values.dtype == np.float32 and values.ndim == 2)
                and (len(keys) == len(values) and values.shape[1])
                and ((keys[1:] > keys[:-1]).all() and np.isfinite(values).all())
            ):
                raise GradwoodError("a target encoding is malformed.")
            tables.append(cls(tuple(map(int, features)), keys, values))
        return tables


class ValueEncoding(TargetEncoding):
    """Its levels are exact values, so its features may be numbers."""

    kind = "by_value"

    @staticmethod
    def keys_of(columns: Sequence[Array]) -> Array:
        """Return the float32 bits of one column, or of two side by side."""
        keys = np.zeros(len(columns[0]), np.int64)
        for column in columns:
            # One NaN, and no -0.0, so that equal values have equal bits.
            cells = np.where(np.isnan(column), np.float32(np.nan), column + np.float32(0))
            keys = keys << 32 | cells.astype(np.float32, copy=False).view(np.uint32)
        return keys

    def levels(self) -> Array:
        values = values_of_keys(self.keys, len(self.features))
        return np.array(values, np.float32).reshape(-1, len(self.features))

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"keys": values_of_keys(self.keys, len(self.features))}


def values_of_keys(keys: Array, n_features: int) -> list[list[float | None]]:
    """Undo `ValueEncoding.keys_of`, with None for a missing value."""
    cells = (keys[:, None] >> 32 * np.arange(n_features)[::-1]).astype(np.uint32).view(np.float32)
    return [[None if math.isnan(cell) else cell for cell in key] for key in cells.tolist()]
