"""Target and count encoding of a categorical feature, or of a pair of them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError

_KEY_BASE = 2**25  # above every category's code, and a pair's key is still exact in JSON


class TargetEncoding(NamedTuple):
    """A lookup table by level. A level that is not listed gets zeros.

    keys    (levels,) int64, ascending: see `level_keys`
    values  (levels, width) float32: target means less the overall mean, and last the level's count
    """

    features: tuple[int, ...]
    keys: Array
    values: Array

    @property
    def width(self) -> int:
        return self.values.shape[1]

    def compute(self, x: Array) -> Array:
        if not len(self.keys):
            return np.zeros((len(x), self.width), np.float32)
        keys = level_keys([x[:, feature] for feature in self.features])
        levels = np.searchsorted(self.keys, keys) % len(self.keys)
        return np.where((self.keys[levels] == keys)[:, None], self.values[levels], np.float32(0))

    def names(self, sources: Sequence[str]) -> list[str]:
        means = ["mean"] if self.width == 2 else [f"mean{k}" for k in range(self.width - 1)]
        return [f"{statistic}({', '.join(sources)})" for statistic in (*means, "count")]

    def to_json(self) -> dict[str, Any]:
        table = {"keys": self.keys.tolist(), "values": self.values.tolist()}
        return {"features": list(self.features), "width": self.width, **table}

    @staticmethod
    def to_arrays(tables: Sequence["TargetEncoding"]) -> dict[str, Array]:
        return {
            f"levels.{index}.{name}": np.ascontiguousarray(field)
            for index, table in enumerate(tables)
            for name, field in table._asdict().items()
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> list["TargetEncoding"]:
        tables = []
        for index in range(sum(name.endswith(".keys") for name in arrays)):
            features, keys, values = (arrays[f"levels.{index}.{name}"] for name in cls._fields)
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


def level_keys(codes: Sequence[Array]) -> Array:
    """Return one int64 for each row's level in these columns. Missing is a level too."""
    keys = np.zeros(len(codes[0]), np.int64)
    for column in codes:
        keys = keys * _KEY_BASE + np.fmax(column + 1, 0).astype(np.int64)
    return keys
