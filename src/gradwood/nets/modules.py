"""The state of modules that is not a parameter: train or eval mode, and buffers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

# A module's table of buffers, the name in it, the buffer, and a copy of its values.
SavedBuffer = tuple[dict[str, Tensor | None], str, Tensor, Tensor]
# The same values in a checkpoint, by the module's place in a list and the buffer's name.
PlacedBuffers = dict[tuple[int, str], Tensor]


def unwrapped(module: Module) -> Module:
    """Return the module whose names files hold: the one within DDP and torch.compile."""
    if isinstance(module, DistributedDataParallel):
        return unwrapped(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def start_training(roots: list[Module]) -> None:
    """A root that is in train mode already is left alone, so its frozen parts stay frozen."""
    for root in roots:
        if not root.training:
            root.train()


@contextmanager
def evaluating(roots: list[Module]) -> Iterator[None]:
    """Turn gradients off and eval mode on, then give each submodule its own mode back."""
    modes = [(module, module.training) for root in roots for module in root.modules()]
    try:
        for root in roots:
            root.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:  # parents first, through `train`, which may be overridden
            if module.training != training:
                module.train(training)


def with_buffers(roots: list[Module]) -> list[Module]:
    modules = dict.fromkeys(module for root in roots for module in root.modules())
    return [module for module in modules if module._buffers]


def save_buffers(modules: list[Module]) -> list[SavedBuffer]:
    return [
        (module._buffers, name, buffer, buffer.detach().clone())
        for module in modules
        for name, buffer in module._buffers.items()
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


def by_place(saved: list[SavedBuffer], owners: list[Module]) -> PlacedBuffers:
    indices = {id(owner._buffers): index for index, owner in enumerate(owners)}
    return {(indices[id(table)], name): values for table, name, _, values in saved}


def from_places(
    buffers: PlacedBuffers, owners: list[Module], device: torch.device
) -> list[SavedBuffer]:
    saved = []
    for (index, name), values in buffers.items():
        table = owners[index]._buffers
        live = table[name]
        saved.append((table, name, values.to(device) if live is None else live, values))
    return saved
