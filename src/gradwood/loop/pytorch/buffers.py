"""A module's buffers, saved and put back, and the module within its wrappers."""

import torch
from torch import Tensor
from torch.nn import Module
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
    children = children_of(module)  # a ScriptModule's tables are not dicts, and have no `get`
    return unwrapped(children[COMPILED_CHILD]) if COMPILED_CHILD in children else module


def with_buffers(roots: list[Module]) -> list[Module]:
    return [module for module in modules_in(roots) if buffers_of(module)]


def modules_in(roots: list[Module]) -> list[Module]:
    """In the order of `modules()`, which is too slow for each `train_step`: it builds names."""
    seen: dict[Module, None] = {}
    stack: list[Module | None] = [*reversed(roots)]
    while stack:
        if (module := stack.pop()) is not None and module not in seen:
            seen[module] = None
            stack += [*children_of(module).values()][::-1]
    return list(seen)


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
