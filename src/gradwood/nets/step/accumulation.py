"""An accumulation window: the batches since the last update, and its form in a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from gradwood.debug.steps.module_numbers import Numbers
from gradwood.loop.pytorch.buffers import SavedBuffer
from gradwood.loop.pytorch.nests import to_device
from gradwood.loop.pytorch.randomness import RandomState
from gradwood.nets.data.batch import Batch, MappingBatch
from gradwood.nets.data.forward import Loss

BatchLoss = Callable[[Batch], Loss]

_TOTALS = ("count", "size", "expected_size", "loss_sum", "spoiled")


@dataclass
class Window:
    """The totals are over all workers. `buffers` and `replays` let this one run its batches again.

    Each loss is weighted by size / expected_size, and the sum is corrected once the true size is
    known. With equal batches the correction is 1, so the bits are those of the usual `loss / k`.
    """

    buffers: list[SavedBuffer]
    count: int = 0
    size: float = 0.0
    expected_size: float = 0.0
    loss_sum: float = 0.0
    spoiled: bool = False  # a loss was not finite, so the update will be skipped
    averaged: bool = False
    replays: list[tuple[BatchLoss, Batch, RandomState]] = field(default_factory=list)
    numbers: tuple[tuple[int, Numbers], ...] = ()  # by the index in `replays`; no file has them

    def state_dict(self, parameters: list[Tensor], with_batches: bool) -> dict[str, Any]:
        replays = self.replays if with_batches else []
        return {
            "totals": {name: getattr(self, name) for name in _TOTALS},
            "gradients": [parameter.grad for parameter in parameters],
            "replays": [((*batch, batch.size), random) for _, batch, random in replays],
            "mappings": [isinstance(batch, MappingBatch) for _, batch, _ in replays],
        }

    def load_state_dict(
        self,
        state: dict[str, Any],
        parameters: list[Tensor],
        loss_of: BatchLoss,
        device: torch.device,
    ) -> None:
        vars(self).update({name: state["totals"][name] for name in _TOTALS})
        are_mappings = chain(state.get("mappings", ()), repeat(False))  # version 2 has none
        self.replays = [
            (loss_of, (MappingBatch if is_mapping else Batch)(*to_device(parts, device)), random)
            for (parts, random), is_mapping in zip(state["replays"], are_mappings, strict=False)
        ]
        for parameter, gradient in zip(parameters, state["gradients"], strict=True):
            parameter.grad = None if gradient is None else _laid_out_like(parameter, gradient)


def window_for_rank(states: list[dict[str, Any]], rank: int, size: int) -> dict[str, Any]:
    """Return a worker's part of a saved window. In a group of another size, rank 0 takes it all."""
    if len(states) == size:
        return states[rank]
    taken = [] if rank else states
    gradients = []
    for index in range(len(states[0]["gradients"])):
        parts = [part for state in taken if (part := state["gradients"][index]) is not None]
        gradients.append(reduce(torch.add, parts) * (size / len(states)) if parts else None)
    replays = [replay for state in taken for replay in state["replays"]]
    mappings = [flag for state in taken for flag in state.get("mappings", ())]
    return states[0] | {"gradients": gradients, "replays": replays, "mappings": mappings}


def _laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """The order in memory decides the order of the norm's sum, and so its bits."""
    if gradient.is_sparse:
        return gradient.to(parameter.device)
    return torch.empty_like(parameter).copy_(gradient)
