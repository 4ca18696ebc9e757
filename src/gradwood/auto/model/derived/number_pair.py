"""The weighted sum, or the ratio, of two numeric features."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError


class NumberPair(NamedTuple):
    """first + factor * second or, with no factor, first / second."""

    first: int
    second: int
    factor: float | None

    @property
    def features(self) -> tuple[int, ...]:
        return self.first, self.second

    @property
    def width(self) -> int:
        return 1

    def compute(self, x: Array) -> Array:
        a, b = x[:, self.first], x[:, self.second]
        with np.errstate(all="ignore"):
            values = a / b if self.factor is None else a + np.float32(self.factor) * b
        values[np.isinf(values)] = np.nan
        return values[:, None]

    def names(self, sources: Sequence[str]) -> list[str]:
        sign = "/" if self.factor is None else "+" if self.factor > 0 else "-"
        times = "" if self.factor is None or abs(self.factor) == 1 else f"{abs(self.factor):g} * "
        return [f"{sources[0]} {sign} {times}{sources[1]}"]

    def to_json(self) -> dict[str, Any]:
        return self._asdict()

    @staticmethod
    def to_arrays(pairs: Sequence["NumberPair"]) -> dict[str, Array]:
        return {"pairs": np.array(pairs, np.float64).reshape(-1, 3)}  # None becomes NaN

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> list["NumberPair"]:
        if (pairs := arrays["pairs"]).shape[1:] != (3,):
            raise GradwoodError("its pairs of numbers are malformed.")
        return [cls(int(a), int(b), None if np.isnan(k) else k) for a, b, k in pairs.tolist()]
