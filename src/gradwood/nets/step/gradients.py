"""The size of the gradients: their norm, clipping, and the loss scale of float16."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwood.loop.torch_internals import foreach_multiply, foreach_norm

_STEPS_BEFORE_GROWTH = 2000


@dataclass
class LossScale:
    """A power of two that keeps float16 gradients from vanishing, with GradScaler's defaults.

    GradScaler itself unscales apart from the accumulation's own rescaling, and hides whether it
    skipped an update.
    """

    value: float = 65536.0
    good_updates: int = 0

    def back_off(self) -> bool:
        """Halve after an overflow. Return False if the scale is too low to be the cause."""
        if self.value <= 1:
            return False
        self.value, self.good_updates = self.value / 2, 0
        return True

    def count_update(self) -> None:
        self.good_updates += 1
        if self.good_updates == _STEPS_BEFORE_GROWTH:
            self.value, self.good_updates = min(self.value * 2, 2.0**32), 0


def values_of(parameters: list[Tensor]) -> list[Tensor]:
    """Return the gradients as dense tensors, through which they can be changed."""
    values = []
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None:
            continue
        if gradient.is_sparse:
            parameter.grad = gradient = gradient.coalesce()
            gradient = gradient.values()
        values.append(gradient)
    return values


def rescale_and_clip(gradients: list[Tensor], factor: float, max_norm: float | None) -> float:
    """Multiply by `factor`, then clip as `clip_grad_norm_` does. Return the unclipped norm."""
    if not gradients:
        return 0.0
    if factor != 1:
        foreach_multiply(gradients, factor)
    total = _norm(foreach_norm(gradients))
    norm = total.item()
    if norm == math.inf:  # perhaps only the squares overflowed
        total = _norm([gradient.cpu().abs().double().norm() for gradient in gradients])
        norm = total.item()
    if max_norm is not None and max_norm - 1e-6 < norm < math.inf:
        foreach_multiply(gradients, min((max_norm / (total + 1e-6)).item(), 1.0))
    return norm


def _norm(norms: Sequence[Tensor]) -> Tensor:
    """`torch.nn.utils.get_total_norm` takes 8 µs longer, which a small net's step would feel."""
    if not norms[0].is_cpu or not norms[-1].is_cpu:  # a model may span devices
        norms = [norm.to(norms[0].device) for norm in norms]
    return torch.linalg.vector_norm(torch.stack(tuple(norms)))
