"""The state of modules that is not a parameter: train or eval mode, and buffers."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from gradwood.loop.torch_internals import COMPILED_CHILD, buffers_of, children_of

# A module's table of buffers, the name in it, the buffer, and a copy of its values.
SavedBuffer = tuple[dict[str, Tensor | None], str, Tensor, Tensor]
# The same values in a checkpoint, by the module's index in a list and the buffer's name.
IndexedBuffers = dict[tuple[int, str], Tensor]


def unwrapped(module: Module) -> Module:
    """Return the module whose names files hold: the one within DDP and torch.compile."""
    if isinstance(module, DistributedDataParallel):
        return unwrapped(module.module)
    inner = children_of(module).get(COMPILED_CHILD)
    return module if inner is None else unwrapped(inner)


class TrainModes:
    """Puts in train mode a model that comes in eval mode, all but its frozen parts.

    A part is frozen if it has parameters and the optimizer trains none of them. A model that is in
    train mode already is left alone, so whatever the user put in eval mode stays there.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._frozen: list[Module] = []  # left in eval mode, until they are unfrozen

    def start(self, roots: list[Module]) -> None:
        in_eval = list(filterfalse(_is_training, dict.fromkeys([*roots, *self._frozen])))
        self._frozen = []
        if not in_eval:
            return
        groups = self._optimizer.param_groups
        trained = {p for group in groups for p in group["params"] if p.requires_grad}
        for root in in_eval:
            if not trained.isdisjoint(root.parameters()):
                frozen = list(_frozen_parts(root, trained))
                modes = _modes(frozen)
                root.train()
                _set_modes(modes)
                self._frozen += frozen
            elif root not in roots:
                self._frozen.append(root)


def _is_training(module: Module) -> bool:
    """A new wrapper is in train mode whatever it wraps."""
    inner = module.module if isinstance(module, DataParallel) else unwrapped(module)
    return module.training and inner.training


def _frozen_parts(module: Module, trained: set[Tensor]) -> Iterator[Module]:
    for child in module.children():
        if not trained.isdisjoint(parameters := list(child.parameters())):
            yield from _frozen_parts(child, trained)
        elif parameters:
            yield child


def _modes(roots: list[Module]) -> list[tuple[Module, bool]]:
    return [(module, module.training) for root in roots for module in root.modules()]


def _set_modes(modes: list[tuple[Module, bool]]) -> None:
    for module, training in modes:  # parents first, through `train`, which may be overridden
        if module.training != training:
            module.train(training)


@contextmanager
def evaluating(roots: list[Module]) -> Iterator[None]:
    """Turn gradients off and eval mode on, then restore each submodule's mode."""
    modes = _modes(roots)
    try:
        for root in roots:
            root.eval()
        with torch.no_grad():
            yield
    finally:
        _set_modes(modes)


def with_buffers(roots: list[Module]) -> list[Module]:
    """In the order of `modules()`, which is too slow for each `train_step`: it builds names."""
    seen: dict[Module, None] = {}
    stack: list[Module | None] = [*reversed(roots)]
    while stack:
        if (module := stack.pop()) is not None and module not in seen:
            seen[module] = None
            stack += [*children_of(module).values()][::-1]
    return [module for module in seen if buffers_of(module)]


def save_buffers(modules: list[Module]) -> list[SavedBuffer]:
    return [
        (buffers_of(module), name, buffer, buffer.detach().clone())
        for module in modules
        for name, buffer in buffers_of(module).items()
        if buffer is not None and not torch.nn.parameter.is_lazy(buffer)
    ]


def restore_buffers(saved: list[SavedBuffer]) -> None:
    """Undo both ways of changing a buffer: writing into it, and assigning another."""
    for table, name, buffer, values in saved:
        if buffer.shape == values.shape and buffer.is_contiguous():
            buffer.detach().copy_(values)
            table[name] = buffer
        else:  # resized, or an expanded view that can't be written
            table[name] = values.to(buffer.device, copy=True)


def by_index(saved: list[SavedBuffer], owners: list[Module]) -> IndexedBuffers:
    indices = {id(buffers_of(owner)): index for index, owner in enumerate(owners)}
    return {(indices[id(table)], name): values for table, name, _, values in saved}


def from_indexed(
    buffers: IndexedBuffers, owners: list[Module], device: torch.device
) -> list[SavedBuffer]:
    saved = []
    for (index, name), values in buffers.items():
        table = buffers_of(owners[index])
        live = table[name]
        saved.append((table, name, values.to(device) if live is None else live, values))
    return saved
