"""Averaging gradients through DistributedDataParallel, whichever of them a worker happens to have.

DistributedDataParallel waits for every parameter's gradient, and must be told at the forward pass
that they are coming. Here it is told just before a window's last backward pass, and whatever that
pass leaves out is then given zeros. So the forward pass may be any function, and a worker may skip
parameters or have no batch at all.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from gradwood.loop.torch_internals import fix_buckets, parameters_of


class Reducer:
    """Drives one wrapper. All workers create it together, and `finish` together."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper = wrapper
        self.parameters = wrapped_parameters(wrapper)
        self._sparse = sparse_tables([wrapper])
        self._nodes = [get_gradient_edge(parameter).node for parameter in self.parameters]
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._had_gradient: dict[Tensor, bool] = {}
        # Left alone, it regroups the gradients after the first update. That reorders the sums
        # over three workers or more, and a resumed run would not give the unbroken one's bits.
        fix_buckets(wrapper)

    @classmethod
    def over(cls, parameters: list[Tensor], roots: list[nn.Module]) -> "Reducer":
        """Wrap tensors, last first, which is about the order in which their gradients come."""
        sparse, holders = sparse_tables(roots), nn.ModuleList()
        for parameter in reversed(parameters):
            holders.append(sparse[parameter] if parameter in sparse else _Holder(parameter))
        return cls(DistributedDataParallel(holders, init_sync=False))

    def begin(self) -> None:
        """Make the next backward pass all-reduce its gradients as they are computed."""
        wrapper = self._wrapper
        module, syncing = wrapper.module, wrapper.require_backward_grad_sync
        wrapper.module = _FakeForward(self.parameters if wrapper.find_unused_parameters else [])
        wrapper.require_backward_grad_sync, wrapper.require_forward_param_sync = True, False
        try:
            wrapper(None)
        finally:
            wrapper.module = module
            wrapper.require_backward_grad_sync, wrapper.require_forward_param_sync = syncing, False
        self._hooks = [
            node.register_prehook(partial(self._record, parameter))
            for node, parameter in zip(self._nodes, self.parameters, strict=True)
        ]

    def _record(self, parameter: Tensor, incoming: tuple[Tensor | None]) -> None:
        self._had_gradient[parameter] = incoming[0] is not None or parameter.grad is not None

    def finish(self) -> list[bool]:
        """Leave the means in `.grad`. Return which parameters had a gradient on this worker."""
        if not self._hooks:
            self.begin()
        while self._hooks:
            self._hooks.pop().remove()
        sent, self._had_gradient = self._had_gradient, {}
        used = [sent.get(p, p.grad is not None) for p in self.parameters]
        if rest := [p for p in self.parameters if p not in sent]:
            torch.autograd.backward(rest, [self._zeros(p) for p in rest])
        return used

    def _zeros(self, parameter: Tensor) -> Tensor:
        if parameter not in self._sparse:
            return parameter.new_zeros(()).expand_as(parameter)
        rows = parameter.new_empty((1, 0), dtype=torch.int64)
        values = parameter.new_empty((0, *parameter.shape[1:]))
        return torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=False)


def wrapped_parameters(wrapper: DistributedDataParallel) -> list[Tensor]:
    named, ignored = wrapper.module.named_parameters(), wrapper.parameters_to_ignore
    return [p for name, p in named if p.requires_grad and name not in ignored]


def sparse_tables(roots: list[nn.Module]) -> dict[Tensor, nn.Module]:
    """Return the embeddings whose gradients are sparse, by their weights."""
    modules = (module for root in roots for module in root.modules())
    tables = (m for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {table.weight: table for table in tables if table.sparse}


class _Holder(nn.Module):
    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        parameters_of(self)["tensor"] = tensor  # it need not be a Parameter


class _FakeForward(nn.Module):
    """Stands in for a forward pass that uses these parameters."""

    def __init__(self, used: list[Tensor]) -> None:
        super().__init__()
        self._used = used

    def forward(self, _: None) -> list[Tensor]:
        return [p.view_as(p) for p in self._used]
