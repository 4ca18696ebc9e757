"""A line through time for each series. Trees can't leave the range that they saw, and it can."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradwood.auto.model.derived.target_encoding import ValueEncoding, values_of_keys
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError

_MAX_EXPONENT = 80.0  # float32 holds its power


class TrendShape(NamedTuple):
    """A trend is flat before `start`, and from as long after `end` as that is after `start`."""

    start: float
    end: float
    is_exponential: bool
    floor: float
    centre: float  # its mean in training


@dataclass(frozen=True, eq=False)
class Trend:
    """One column, which is also added to the trees' margin.

    features  the time, and then any that name a series
    keys      (series,) int64, ascending: see `series_keys`
    lines     (series + 1, 3) float32: the height at `end`, and the slopes before and after it.
              The last is for any other series.
    """

    features: tuple[int, ...]
    keys: Array
    lines: Array
    shape: TrendShape

    @property
    def width(self) -> int:
        return 1

    def compute(self, x: Array) -> Array:
        return self._at(self._lines_of(x), x[:, self.features[0]])[:, None]

    def heights(self, x: Array, time: float) -> Array:
        """Return (rows,) float64: the trend of each row's series at one time."""
        return self._at(self._lines_of(x), np.full(len(x), time)).astype(np.float64)

    def contributions(self, x: Array) -> Array:
        """Return (rows, features): each one's part in the trend less its centre."""
        centre, middle = np.float32(self.shape.centre), (self.shape.start + self.shape.end) / 2
        values = self.compute(x) - centre
        if not (n_series := len(self.features) - 1):
            return values
        levels = self.heights(x, middle).astype(np.float32) - centre
        return np.column_stack([values[:, 0] - levels, *[levels / n_series] * n_series])

    def _lines_of(self, x: Array) -> Array:
        keys = series_keys(x, self.features[1:])
        places = np.searchsorted(self.keys, keys)
        is_known = np.append(self.keys, 0)[places] == keys
        return self.lines[np.where(is_known, places, -1)].astype(np.float64)

    def _at(self, lines: Array, times: Array) -> Array:
        start, end, is_exponential, floor, _ = self.shape
        ahead = np.nan_to_num(np.clip(times.astype(np.float64) - end, start - end, end - start))
        values = lines[:, 0] + ahead * np.where(ahead > 0, lines[:, 2], lines[:, 1])
        if is_exponential:
            values = np.exp(np.minimum(values, _MAX_EXPONENT))
        return np.maximum(values, floor).astype(np.float32)

    def names(self, sources: Sequence[str]) -> list[str]:
        return [f"trend({', '.join(sources)})"]

    def to_json(self) -> dict[str, Any]:
        table = {"keys": values_of_keys(self.keys, len(self.features) - 1)}
        table["lines"] = self.lines.tolist()
        return {"features": list(self.features), **self.shape._asdict(), **table}

    @staticmethod
    def to_arrays(trends: Sequence["Trend"]) -> dict[str, Array]:
        names = "features", "keys", "lines", "shape"
        return {f"trend.{name}": np.array(getattr(it, name)) for it in trends for name in names}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> list["Trend"]:
        if "trend.lines" not in arrays:
            return []
        names = "features", "keys", "lines", "shape"
        features, keys, lines, shape = (arrays[f"trend.{name}"] for name in names)
        if not (
            (features.shape in ((1,), (2,), (3,)) and shape.shape == (5,))
            and (keys.dtype == np.int64 and keys.ndim == 1 and lines.shape == (len(keys) + 1, 3))
            and (np.isfinite(lines).all() and np.isfinite(shape).all())
        ):
            raise GradwoodError("its trend is malformed.")
        start, end, is_exponential, floor, centre = shape.tolist()
        form = TrendShape(start, end, bool(is_exponential), floor, centre)
        return [cls(tuple(map(int, features)), keys, lines, form)]


def series_keys(x: Array, features: Sequence[int]) -> Array:
    """Return an int64 for each row's series. With no features, all rows are of one."""
    if not features:
        return np.zeros(len(x), np.int64)
    return ValueEncoding.keys_of([x[:, feature] for feature in features])
