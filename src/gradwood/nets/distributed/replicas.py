"""Data-parallel replicas of a model: keeping their weights, buffers and losses equal."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import compress

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from gradwood.loop.torch_internals import broadcast_coalesced
from gradwood.nets.distributed.reduction import Reducer, wrapped_parameters
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import current


class Replicas:
    """Every method is a collective call, except that a worker may skip `begin_average`."""

    def __init__(self, roots: list[Module]) -> None:
        self.size = current().size
        self._group = torch.distributed.group.WORLD
        self._roots = roots
        self._wrappers = _wrappers_in(roots)
        self._trained: list[int] = []
        self._reducers: list[Reducer] = []
        self._begun = False
        for wrapper in self._wrappers:
            if wrapper.static_graph or wrapper.process_group.size() != self.size:
                raise GradwoodError(
                    "The Trainer can't drive a DistributedDataParallel that has static_graph=True "
                    "or only some of the workers. Leave that option out, or pass the bare module."
                )
            wrapper.require_forward_param_sync = False  # or a forward pass would wait for all

    def fits(self, roots: list[Module]) -> bool:
        return self._group is torch.distributed.group.WORLD and roots == self._roots

    @contextmanager
    def manual_sync(self) -> Iterator[None]:
        """Turn off the automatic gradient sync of the user's DistributedDataParallel wrappers."""
        syncing = [ddp for ddp in self._wrappers if ddp.require_backward_grad_sync]
        for wrapper in syncing:
            wrapper.require_backward_grad_sync = wrapper.require_forward_param_sync = False
        try:
            yield
        finally:
            for wrapper in syncing:
                wrapper.require_backward_grad_sync = True

    def broadcast_weights(self, parameters: list[Tensor]) -> None:
        """Give every worker rank 0's parameters and buffers."""
        tensors = [*parameters, *self._buffers()]
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            raise GradwoodError(
                "Several workers can't train a lazy module before it has its shapes. "
                "Call it on one batch first."
            )
        shapes = [(tuple(t.shape), str(t.dtype), t.requires_grad) for t in tensors]
        first, *others = current().gather(shapes)
        for rank, theirs in enumerate(others, 1):
            if theirs != first:
                raise GradwoodError(
                    f"Worker {rank}'s model differs from worker 0's in the number, shape, type or "
                    "requires_grad of its tensors. Build the same model on every worker."
                )
        _broadcast(tensors, 0)

    def begin_average(self, parameters: list[Tensor]) -> None:
        """Overlap the all-reduce with the next backward pass."""
        self._wrap(parameters)
        self._begun = True
        # Two at once would interleave their messages differently on each worker.
        for reducer in self._reducers[:1]:
            reducer.begin()

    def average(self, parameters: list[Tensor]) -> None:
        """Replace each gradient by its mean over the workers, and share the buffers."""
        if not self._begun:
            self._wrap(parameters)
        self._begun = False
        used = [flag for reducer in self._reducers for flag in reducer.finish()]
        counts = np.array([*used, *[0] * self.size], np.int64)
        counts[len(used) + current().rank] = any(used)
        current().add_up(counts)
        held = (p for reducer in self._reducers for p in reducer.parameters)
        for parameter in compress(held, counts == 0):
            parameter.grad = None  # zeros would still decay it, and move it by its momentum
        _broadcast(self._buffers(), int(counts[len(used) :].argmax()))

    def _wrap(self, parameters: list[Tensor]) -> None:
        trained = [p for p in parameters if p.requires_grad]
        if (identities := list(map(id, trained))) == self._trained:
            return
        self._trained, self._reducers = identities, list(map(Reducer, self._wrappers))
        taken = {p for wrapper in self._wrappers for p in wrapped_parameters(wrapper)}
        if rest := [p for p in trained if p not in taken]:
            self._reducers.append(Reducer.over(rest, self._roots))

    def _buffers(self) -> list[Tensor]:
        unshared = {
            buffer
            for wrapper in self._wrappers
            for name, buffer in wrapper.module.named_buffers()
            if not wrapper.broadcast_buffers or name in wrapper.parameters_to_ignore
        }
        buffers = dict.fromkeys(buffer for root in self._roots for buffer in root.buffers())
        return [buffer for buffer in buffers if buffer not in unshared]


def is_rank_zero() -> bool:
    """Say whether this is rank 0 or a single process, without waiting for any other worker."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return not torch.distributed.get_rank()
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


def sum_over_workers(*values: float) -> list[float]:
    """Return each value's sum over the workers, taken in the order of their ranks."""
    workers = current()
    table = np.zeros((workers.size, len(values)))
    table[workers.rank] = values
    workers.add_up(table.view(np.int64))  # the other rows are zeros, so every bit arrives
    return [sum(column) for column in table.T.tolist()]


def _wrappers_in(roots: list[Module]) -> list[DistributedDataParallel]:
    modules = dict.fromkeys(module for root in roots for module in root.modules())
    return [module for module in modules if isinstance(module, DistributedDataParallel)]


def _broadcast(tensors: Iterable[Tensor], source: int) -> None:
    # An expanded view can't be written to, so it is a constant.
    dense = [t.detach() for t in tensors if t.layout is torch.strided]
    if writable := [t for t in dense if 0 not in t.stride()]:
        broadcast_coalesced(writable, source)
