"""The size of the gradients: their norm, clipping, and the loss scale of float16."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gradwood.debug.steps.finite_check import norms_of
from gradwood.loop.torch_internals import foreach_multiply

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


class Measured(NamedTuple):
    """The gradients, with each one's norm, and that of all as a tensor and as a number."""

    gradients: list[Tensor]
    norms: Tensor
    total: Tensor
    norm: float

    def clip(self, max_norm: float | None) -> bool:
        """Clip as `clip_grad_norm_` does. Return whether that changed them."""
        if max_norm is None or not max_norm - 1e-6 < self.norm < math.inf:
            return False
        foreach_multiply(self.gradients, min((max_norm / (self.total + 1e-6)).item(), 1.0))
        return True


def measure(parameters: list[Tensor], factor: float = 1.0) -> Measured:
    """Multiply the gradients by `factor`, and take their norm."""
    gradients = values_of(parameters)
    if gradients and factor != 1:
        foreach_multiply(gradients, factor)
    norms = norms_of(gradients) if gradients else torch.zeros(0)
    total = torch.linalg.vector_norm(norms)
    norm = total.item()
    if norm == math.inf:  # perhaps only the squares overflowed
        norms = torch.stack([gradient.cpu().abs().double().norm() for gradient in gradients])
        total = torch.linalg.vector_norm(norms)
        norm = total.item()
    return Measured(gradients, norms, total, norm)
