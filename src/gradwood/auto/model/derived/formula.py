"""Arithmetic on a few numeric features."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError

#: "*" or "/" by the next feature, or a factor: add that many times the next feature.
Step = float | str
START, ADD, TIMES, OVER = range(4)  # as stored
_OPERATORS = {TIMES: "*", OVER: "/"}


class Formula(NamedTuple):
    """The first feature, and then a step with each of the others, from left to right."""

    features: tuple[int, ...]
    steps: tuple[Step, ...]

    @classmethod
    def of_pair(cls, first: float, second: float, factor: float | None) -> "Formula":
        """Read a pair as versions 1 and 2 stored it, where a ratio has no factor."""
        is_ratio = factor is None or np.isnan(factor)
        return cls((int(first), int(second)), ("/" if is_ratio else factor or 0.0,))

    def then(self, step: Step, feature: int) -> "Formula":
        return Formula((*self.features, feature), (*self.steps, step))

    @property
    def width(self) -> int:
        return 1

    def compute(self, x: Array) -> Array:
        values = x[:, self.features[0]]
        with np.errstate(all="ignore"):
            for step, feature in zip(self.steps, self.features[1:], strict=True):
                if isinstance(step, str):
                    values = values * x[:, feature] if step == "*" else values / x[:, feature]
                else:
                    values = values + np.float32(step) * x[:, feature]
        return np.where(np.isinf(values), np.float32(np.nan), values)[:, None]

    def names(self, sources: Sequence[str]) -> list[str]:
        name, is_sum = sources[0], False
        for step, source in zip(self.steps, sources[1:], strict=True):
            if isinstance(step, str):
                name = f"{f'({name})' if is_sum else name} {step} {source}"
            else:
                times = "" if abs(step) == 1 else f"{abs(step):g} * "
                name = f"{name} {'+' if step > 0 else '-'} {times}{source}"
            is_sum = not isinstance(step, str)
        return [name]

    def to_json(self) -> dict[str, Any]:
        return {"features": list(self.features), "steps": list(self.steps)}

    @staticmethod
    def to_arrays(formulas: Sequence["Formula"]) -> dict[str, Array]:
        codes = {operator: code for code, operator in _OPERATORS.items()}
        terms: list[tuple[float, ...]] = []
        for (first, *others), steps in formulas:
            terms.append((first, START, 0))
            terms += [
                (feature, codes[step], 0) if isinstance(step, str) else (feature, ADD, step)
                for feature, step in zip(others, steps, strict=True)
            ]
        return {"formulas": np.array(terms, np.float64).reshape(-1, 3)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> list["Formula"]:
        if (terms := arrays["pairs" if "pairs" in arrays else "formulas"]).shape[1:] != (3,):
            raise GradwoodError("its formulas are malformed.")
        if "pairs" in arrays:
            return [cls.of_pair(*pair) for pair in terms.tolist()]
        formulas: list[Formula] = []
        for feature, code, factor in terms.tolist():
            if code == START:
                formulas.append(cls((int(feature),), ()))
            else:
                step = factor if code == ADD else _OPERATORS[code]
                formulas[-1] = formulas[-1].then(step, int(feature))
        return formulas
