"""The plain numbers that a user's modules keep, such as a count of steps or a temperature.

No state_dict has them, and a batch that is run again with later values may not fail again.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from torch.nn import Module

from gradwood.debug.record.frames import USER, owner_of
from gradwood.loop.pytorch.buffers import modules_in

Numbers = Mapping[Module, Mapping[str, Any]]

_KINDS = frozenset({bool, int, float})


class ModuleNumbers:
    """Tells those that change as the run goes from settings, which a fix of the fault may alter."""

    def __init__(self) -> None:
        self._first: dict[Module, Mapping[str, Any]] = {}

    def track(self, roots: list[Module]) -> None:
        own = [module for module in modules_in(roots) if _is_users(type(module).__module__)]
        self._first = {module: self._first.get(module) or _numbers_of(module) for module in own}

    def take(self) -> Numbers:
        return {module: _numbers_of(module) for module in self._first}

    def changing(self, taken: Numbers) -> Numbers:
        """Leave out those that have their first values, both there and now."""
        return {
            module: {
                name: value
                for name, value in values.items()
                if not self._first.get(module, {}).get(name) == value == vars(module).get(name)
            }
            for module, values in taken.items()
        }


@contextmanager
def applied(numbers: Numbers) -> Iterator[None]:
    """Put these in their modules for a while. Only a number is replaced: they may be a file's."""
    now = {module: _numbers_of(module) for module in numbers}
    for module, values in numbers.items():
        vars(module).update({name: values[name] for name in values.keys() & now[module].keys()})
    try:
        yield
    finally:
        for module, values in now.items():
            vars(module).update(values)


def _numbers_of(module: Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if type(value) in _KINDS}


@lru_cache(maxsize=1024)
def _is_users(source: str) -> bool:
    filename = getattr(sys.modules.get(source), "__file__", None)  # a notebook has none
    return filename is None or owner_of(filename) == USER
