"""Finding the modules and optimizers that a function uses without being given them."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar

from gradwood.debug.record.frames import FRAMEWORK, owner_of

T = TypeVar("T")

_MAX_ITEMS = 200  # a longer list holds data, not layers
_MAX_DEPTH = 4


def referenced_by(kind: type[T], *functions: Any) -> list[T]:
    """Return the objects of a class that these functions refer to, such as a lambda's Dropout."""
    found: dict[int, T] = {}
    seen: set[tuple[int, tuple[str, ...]]] = set()

    def visit(value: Any, names: tuple[str, ...], depth: int) -> None:
        if issubclass(type(value), kind):
            found[id(value)] = value
        elif depth and (id(value), names) not in seen:
            seen.add((id(value), names))
            parts, names = _parts(value, names)
            for part in parts:
                visit(part, names, depth - 1)

    for function in functions:
        visit(function, (), _MAX_DEPTH)
    return list(found.values())


def _parts(value: Any, names: tuple[str, ...]) -> tuple[Iterable[Any], tuple[str, ...]]:
    """Return what code can reach from a value, and the names that this code mentions."""
    kind = type(value)
    if kind is FunctionType:
        return _parts_of_function(inspect.unwrap(value))
    if kind is MethodType:
        parts, names = _parts(value.__func__, ())
        return [value.__self__, *parts], names
    if kind is partial:
        parts, names = _parts(value.func, ())
        return [value.func, *value.args, *value.keywords.values(), *parts], names
    if kind in (list, tuple, dict):
        items = value.values() if kind is dict else value
        return (list(items) if len(items) <= _MAX_ITEMS else ()), names
    if isinstance(call := vars(kind).get("__call__"), FunctionType):
        names += _names_in(call.__code__)
    attributes = vars(value) if kind.__dictoffset__ else {}
    return [attributes[name] for name in names if name in attributes], names


def _parts_of_function(function: Any) -> tuple[list[Any], tuple[str, ...]]:
    if type(function) is not FunctionType:
        return [function], ()
    if owner_of(function.__code__.co_filename) == FRAMEWORK:
        return [], ()
    names = _names_in(function.__code__)
    parts = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            parts.append(cell.cell_contents)
    parts += [function.__globals__[name] for name in names if name in function.__globals__]
    return parts, names


def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (const for const in code.co_consts if isinstance(const, CodeType))
    return code.co_names + tuple(name for const in inner for name in _names_in(const))
