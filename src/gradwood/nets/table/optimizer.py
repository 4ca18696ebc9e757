"""AdamW, with Muon's update for the layers' matrices: it needs far fewer passes over the rows."""

import math
from typing import Any

import torch
from torch import Tensor

from gradwood.nets.table.network import Network

_MOMENTUM = 0.9
_ITERATIONS = 3
_QUINTIC = 3.4445, -4.775, 2.0315  # Muon's coefficients, which lift small singular values fast


class Optimizer(torch.optim.AdamW):
    """`torch.optim.Muon` takes one matrix a parameter, and these hold one for each fold."""

    def __init__(self, network: Network, lr: float, weight_decay: float) -> None:
        matrices = [network.first, network.hidden]
        decayed = [network.ramps, network.slots, network.heads]
        taken = set(map(id, matrices + decayed))
        rest = [p for p in network.parameters() if id(p) not in taken]
        groups: list[dict[str, Any]] = [
            {"params": matrices},
            {"params": decayed},
            {"params": rest, "weight_decay": 0.0},
        ]
        super().__init__(groups, lr, (_MOMENTUM, 0.98), weight_decay=weight_decay, fused=True)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        for weights in group["params"]:
            gradient, weights.grad = weights.grad, None  # so that AdamW skips them
            if gradient is None:
                continue
            state = self.state[weights]
            if not state:  # AdamW looks for a step in every state that it loads
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(weights))
            nesterov = gradient.lerp(state["momentum"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
            like_adam = 0.2 * math.sqrt(max(weights.shape[-2:]))  # steps of about Adam's size
            weights.mul_(1 - group["lr"] * group["weight_decay"])
            weights.sub_(orthogonalized(nesterov), alpha=group["lr"] * like_adam)
        super().step()


def orthogonalized(matrices: Tensor) -> Tensor:
    """Push each matrix's singular values towards 1, by Newton-Schulz iteration."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalized(matrices.mT).mT
    x = matrices.flatten(0, -3)
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-9)
    linear, cubic, quintic = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.view(matrices.shape)
