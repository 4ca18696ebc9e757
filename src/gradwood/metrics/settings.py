"""The parameters that metrics share with objectives, read from values or from a file's text."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.errors import GradwoodError, suggest

Parameters = Mapping[str, Any]


def number(parameters: Parameters, name: str, default: float) -> float:
    value = parameters.get(name)
    try:
        parsed = default if value is None else float(value)
    except (TypeError, ValueError):
        parsed = math.nan
    if not math.isfinite(parsed):
        raise GradwoodError(f"{name} must be a finite number, not {value!r}.")
    return parsed


def positive(parameters: Parameters, name: str, default: float) -> float:
    value = number(parameters, name, default)
    if value <= 0:
        raise GradwoodError(f"{name} must be above 0, not {value:g}.")
    return value


def flag(parameters: Parameters, name: str, default: bool) -> bool:
    value = parameters.get(name)
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    return bool(number(parameters, name, default))


def choice(parameters: Parameters, name: str, options: tuple[str, ...]) -> str:
    """Return the chosen option. The first is the default."""
    value = str(parameters.get(name) or options[0])
    if value not in options:
        raise GradwoodError(
            f"{name} must be one of {', '.join(options)}, not {value!r}.{suggest(value, options)}"
        )
    return value


def levels(parameters: Parameters, name: str) -> Array:
    """Return quantile_alpha or expectile_alpha as a float32 vector."""
    given = parameters.get(name)
    items = given.strip("[]() ").replace(",", " ").split() if isinstance(given, str) else given
    try:
        values = np.array(items, np.float32).reshape(-1)
    except (TypeError, ValueError):
        values = np.empty(0, np.float32)
    if not values.size or not ((values >= 0) & (values <= 1)).all():
        raise GradwoodError(
            f"{name} must be a number from 0 to 1, or a list of them such as [0.1, 0.5, 0.9], "
            f"not {given!r}."
        )
    return read_only(values, np.float32)
