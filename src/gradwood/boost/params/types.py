"""The kinds of value that a parameter can take, each read from Python or from text."""

import ast
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np


class Kind(NamedTuple):
    """What values are allowed, in words, and a function that raises on any other."""

    allowed: str
    parse: Callable[[Any], Any]


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def number(
    least: float = -math.inf, most: float = math.inf, *, above: bool = False, below: bool = False
) -> Kind:
    """A finite number. `above` and `below` leave out the ends of the range."""

    def parse(value: Any) -> float:
        value = float(value)
        _require(math.isfinite(value) and least <= value <= most)
        _require(not (above and value == least) and not (below and value == most))
        return value

    if most < math.inf:
        words = f"a number in {'(' if above else '['}{least:g}, {most:g}{')' if below else ']'}"
    else:
        words = f"a number {'>' if above else '≥'} {least:g}" if least > -math.inf else "a number"
    return Kind(words, parse)


def _whole(value: Any) -> int:
    if isinstance(value, str):
        value = json.loads(value)
    _require(value == int(value))
    return int(value)


def whole(least: int | None = None, most: int = 2**31 - 1) -> Kind:
    """A whole number; with no `least`, any at all."""

    def parse(value: Any) -> int:
        value = _whole(value)
        _require(least is None or least <= value <= most)
        return value

    if least is None:
        return Kind("a whole number", parse)
    limit = f"from {least} to {most}" if most < 2**31 - 1 else f"≥ {least}"
    return Kind(f"a whole number {limit}", parse)


def choice(*options: str) -> Kind:
    """One of a few words."""

    def parse(value: Any) -> str:
        _require(value in options)
        return str(value)

    return Kind("one of " + ", ".join(options), parse)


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


def numbers(each: Kind) -> Kind:
    """One number or several, returned as a tuple."""

    def parse(value: Any) -> tuple[float, ...]:
        items = tuple(each.parse(item) for item in _items(value))
        _require(bool(items))
        return items

    return Kind(f"{each.allowed}, or a list of them", parse)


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
        tuple(str(member) if isinstance(member, str) else _whole(member) for member in group)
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


FLAG = Kind("true or false", _flag)
NAME = Kind("a name", _text)
NAMES = Kind("a name or a list of names", _names)
DIRECTIONS = Kind("a list of -1, 0 or 1, or a mapping from feature names to those", _directions)
FEATURE_GROUPS = Kind("a list of lists of feature numbers or names", _feature_groups)
