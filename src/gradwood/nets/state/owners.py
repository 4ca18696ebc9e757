"""Finding the modules that own a Trainer's bare tensors."""

import gc
from collections.abc import Mapping
from contextlib import suppress

from torch import Tensor
from torch.nn import Module, Parameter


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
