"""The first place at which two logs differ."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import groupby, zip_longest
from typing import Any, Literal, Protocol

from gradwood.debug.record.entries import IntermediateValue
from gradwood.debug.record.log import STATISTICS, Divergence, Log
from gradwood.runtime.errors import GradwoodError

_CAST = "aten._to_copy"


class _HasLog(Protocol):
    @property
    def log(self) -> Log: ...


def first_divergence(
    a: Iterable[IntermediateValue] | _HasLog,
    b: Iterable[IntermediateValue] | _HasLog,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    by: Literal["step", "module"] | None = None,
) -> Divergence | None:
    """Find the first operation at which two logs differ, or None. NaN equals NaN.

    By default, logs with different numbers of casts, as from autocast, are aligned by module.
    """
    if by not in ("step", "module", None):
        raise GradwoodError(f"by must be 'step' or 'module', not {by!r}.")
    logs: list[Any] = [list(getattr(side, "log", side)) for side in (a, b)]  # type: ignore[arg-type]
    if by is None:
        casts = {sum(entry.operation == _CAST for entry in log) for log in logs}
        by = "module" if len(casts) > 1 else "step"
    by_module = by == "module"
    for left, right in _pairs_by_module(*logs) if by_module else zip_longest(*logs):
        field = (
            _first_difference(left, right, rtol, atol, by_module) if left and right else "length"
        )
        if field is not None:
            first = min((entry for entry in (left, right) if entry), key=lambda entry: entry.step)
            return Divergence(first.step, first.operation, field, left, right)
    return None


def _pairs_by_module(a: Log, b: Log) -> list[tuple[Any, Any]]:
    """Pair the results that both logs have, and then any that only one of them has."""
    left, right = _results(a), _results(b)
    keys = sorted(left | right, key=lambda key: not (key in left and key in right))
    return [(left.get(key), right.get(key)) for key in keys]


def _results(log: Log) -> dict[tuple[Any, int], IntermediateValue]:
    """The last entry of each stay in a module, or on a line outside any, by its place and turn."""
    turns, results = Counter[Any](), {}
    computed = (entry for entry in log if entry.operation != _CAST)
    for place, entries in groupby(computed, lambda e: (e.phase, e.module or e.lineno)):
        turns[place] += 1
        results[place, turns[place]] = [*entries][-1]
    return results


def _first_difference(
    a: IntermediateValue, b: IntermediateValue, rtol: float, atol: float, by_module: bool
) -> str | None:
    for field in (*(() if by_module else ("step", "operation")), "shape", "has_nan", "has_inf"):
        if getattr(a, field) != getattr(b, field):
            return field
    if by_module:  # rounding follows the largest values, and would swamp a mean near zero
        atol += rtol * max((abs(x) for x in (a.min, a.max) if math.isfinite(x)), default=0)
    for field in STATISTICS:
        x, y = getattr(a, field), getattr(b, field)
        if not (math.isclose(x, y, rel_tol=rtol, abs_tol=atol) or (x != x and y != y)):
            return field
    return None
