"""Train and eval mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor
from torch.nn import DataParallel, Module

from gradwood.loop.pytorch.buffers import unwrapped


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
