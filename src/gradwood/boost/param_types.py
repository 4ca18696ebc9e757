"""Parameters, and the types of value that they take, each read from Python or from text."""

import ast
import json
import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gradwood.runtime.errors import GradwoodError


class ParameterType(NamedTuple):
    """What values are allowed, in words, and a function that raises on any other."""

    allowed: str
    parse: Callable[[Any], Any]

    def checked(self, value: Any, subject: str, hint: str = "") -> Any:
        """Parse a value, or raise an error that names `subject`."""
        try:
            return self.parse(value)
        except (ValueError, TypeError, KeyError, OverflowError, SyntaxError, RecursionError):
            raise GradwoodError(
                f"Invalid value {reprlib.repr(value)} for {subject}: "
                f"it must be {self.allowed}.{hint}"
            ) from None


class Parameter(NamedTuple):
    """A default of None depends on the data or the objective."""

    name: str
    default: Any
    kind: ParameterType
    meaning: str
    alias: str | None = None


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def number(
    low: float = -math.inf, high: float = math.inf, *, above: bool = False, below: bool = False
) -> ParameterType:
    """A finite number. `above` and `below` leave out the ends of the range."""

    def parse(value: Any) -> float:
        value = float(value)
        _require(math.isfinite(value) and low <= value <= high)
        _require(not (above and value == low) and not (below and value == high))
        return value

    if high < math.inf:
        words = f"a number in {'(' if above else '['}{low:g}, {high:g}{')' if below else ']'}"
    else:
        words = f"a number {'>' if above else '≥'} {low:g}" if low > -math.inf else "a number"
    return ParameterType(words, parse)


def _integer(value: Any) -> int:
    if isinstance(value, str):
        value = json.loads(value)
    _require(value == int(value))
    return int(value)


def integer(low: int | None = None, high: int = 2**31 - 1) -> ParameterType:
    """A whole number; with no `low`, any at all."""

    def parse(value: Any) -> int:
        value = _integer(value)
        _require(low is None or low <= value <= high)
        return value

    if low is None:
        return ParameterType("a whole number", parse)
    limit = f"from {low} to {high}" if high < 2**31 - 1 else f"≥ {low}"
    return ParameterType(f"a whole number {limit}", parse)


def choice(*options: str) -> ParameterType:
    """One of a few words."""

    def parse(value: Any) -> str:
        _require(value in options)
        return str(value)

    return ParameterType("one of " + ", ".join(options), parse)


def _flag(value: Any) -> bool:
    return {"1": True, "true": True, "0": False, "false": False}[str(value).lower()]


def _text(value: Any) -> str:
    _require(isinstance(value, str))
    return str(value)


def _items(value: Any) -> list[Any]:
    """Return the items of a sequence, of a lone value, or of text such as "(1, 0)"."""
    if isinstance(value, str):
        value = ast.literal_eval(value.strip() or "()")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return [value] if isinstance(value, int | float) else list(value)


def numbers(each: ParameterType) -> ParameterType:
    """One number or several, returned as a tuple."""

    def parse(value: Any) -> tuple[float, ...]:
        items = tuple(each.parse(item) for item in _items(value))
        _require(bool(items))
        return items

    return ParameterType(f"{each.allowed}, or a list of them", parse)


def _names(value: Any) -> tuple[str, ...]:
    items = value.split(",") if isinstance(value, str) else value
    return tuple(dict.fromkeys(name for item in items if (name := _text(item).strip())))


def _direction(value: Any) -> int:
    _require(value in (-1, 0, 1))
    return int(value)


def _directions(value: Any) -> tuple[int, ...] | dict[str, int]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = ast.literal_eval(value.strip())
    if isinstance(value, Mapping):
        return {str(name): _direction(sign) for name, sign in value.items()}
    return tuple(_direction(sign) for sign in _items(value))


def _feature_groups(value: Any) -> tuple[tuple[int | str, ...], ...]:
    groups = _items(value)
    _require(not any(isinstance(group, str) for group in groups))
    return tuple(
        tuple(str(member) if isinstance(member, str) else _integer(member) for member in group)
        for group in groups
    )


def as_text(value: Any) -> str:
    """Return text that parses back to a parsed value."""
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, tuple) and value and all(isinstance(item, str) for item in value):
        return ",".join(value)
    if isinstance(value, tuple) and value and all(isinstance(item, int) for item in value):
        return f"({','.join(map(str, value))})"
    if isinstance(value, tuple | dict):
        return json.dumps(value, ensure_ascii=False) if value else ""
    return str(value)


NON_NEGATIVE, POSITIVE, PROBABILITY = number(0), number(0, above=True), number(0, 1)
FLAG = ParameterType("true or false", _flag)
NAME = ParameterType("a name", _text)
NAMES = ParameterType("a name or a list of names", _names)
DIRECTIONS = ParameterType(
    "a list of -1, 0 or 1, or a mapping from feature names to those", _directions
)
FEATURE_GROUPS = ParameterType("a list of lists of feature numbers or names", _feature_groups)
