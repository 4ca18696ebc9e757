"""Finding modules that a Trainer was not given: its tensors' owners, and those that it calls."""

import gc
import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from gradwood.debug.record.frames import FRAMEWORK, owner_of

_MAX_ITEMS = 200  # a longer list holds data, not layers
_MAX_DEPTH = 4


def owners_of(tensors: list[Tensor]) -> list[Module]:
    """Return the modules that hold any of these, at any depth: the best fit first.

    That is the smallest module among those that hold the most. A parameter has no link to its
    module, so this looks through all live objects, once.
    """
    index_of = {id(p): index for index, p in enumerate(tensors) if isinstance(p, Parameter)}
    ranked = []
    for module in _live_modules() if index_of else ():
        with suppress(AttributeError):  # its __init__ has not run
            indices = (index_of.get(id(p)) for p in Module.parameters(module))
            if held := [index for index in indices if index is not None]:
                ranked.append(((-len(held), len([*Module.modules(module)]), min(held)), module))
    return [module for _, module in sorted(ranked, key=lambda pair: pair[0])]


def _live_modules() -> list[Module]:
    kinds = _with_subclasses(Module)  # isinstance would wake every lazy proxy
    return [obj for obj in gc.get_objects() if type(obj) in kinds]


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, type.__subclasses__(kind)))


def outermost(modules: list[Module]) -> list[Module]:
    inner = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in inner]


def named_buffers(owners: list[Module], named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the buffers of the owners' state_dicts, under names that go with those of `named`."""
    given = {id(tensor): str(name) for name, tensor in named.items()}
    seen, buffers = set(given), dict[str, Tensor]()
    for owner in owners:
        state = owner.state_dict(keep_vars=True)
        held = {id(buffer) for buffer in owner.buffers()} - seen
        added = {path: value for path, value in state.items() if id(value) in held}
        seen |= held
        pairs = ((given[id(value)], path) for path, value in state.items() if id(value) in given)
        name, path = next(pairs, ("", ""))
        prefix = name.removesuffix(path) if name.endswith(f".{path}") else ""
        if any(prefix + path in buffers or prefix + path in named for path in added):
            prefix = f"{name}."
        buffers |= {prefix + path: buffer for path, buffer in added.items()}
    return buffers


def modules_referenced_by(*functions: Any) -> list[Module]:
    """Return the modules that these functions' code refers to, such as a lambda's Dropout."""
    modules: dict[int, Module] = {}
    seen: set[tuple[int, tuple[str, ...]]] = set()

    def visit(value: Any, names: tuple[str, ...], depth: int) -> None:
        if issubclass(type(value), Module):
            modules[id(value)] = value
        elif depth and (id(value), names) not in seen:
            seen.add((id(value), names))
            parts, names = _parts(value, names)
            for part in parts:
                visit(part, names, depth - 1)

    for function in functions:
        visit(function, (), _MAX_DEPTH)
    return list(modules.values())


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
