"""SGD's dealings with PyTorch parameters. `arrays` has the same functions for NumPy's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwood.optim.update import Factors, whole_array_step

FUSED_TYPES = {torch.float32: np.float32, torch.float64: np.float64}

_PLAIN = (Tensor, torch.nn.Parameter)  # a subclass may keep its values anywhere


def is_trainable(parameter: Tensor) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()


def own_gradient(parameter: Tensor) -> Tensor | None:
    return parameter.grad


def conform(values: Any, parameter: Tensor) -> Tensor:
    """Return the values as a dense tensor of the parameter's type and device."""
    if not isinstance(values, Tensor):
        values = torch.from_numpy(np.array(values))
    elif values.layout is not torch.strided:
        values = values.to_dense()
    if values.dtype is parameter.dtype and values.is_cpu and parameter.is_cpu:
        return values
    if not torch.can_cast(values.dtype, parameter.dtype):
        raise TypeError(f"{values.dtype} does not fit {parameter.dtype}")
    return values.to(parameter.device, parameter.dtype)


def new_buffer(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter)


def address(values: Tensor, parameter: Tensor) -> int:
    """Return where the values lie, if they are one block in the parameter's order, or else 0."""
    if type(values) not in _PLAIN or not values.is_cpu:
        return 0
    if parameter.is_contiguous():
        alike = values.is_contiguous()
    else:
        alike = values.is_contiguous(memory_format=torch.channels_last)
    return values.data_ptr() if alike else 0


size = Tensor.numel


def fusing_threads() -> int:
    """Return the threads for the fused pass, or 0 under a tracer, which could not see it."""
    return 0 if torch._C._len_torch_dispatch_stack() else torch.get_num_threads()


def mark_changed(parameters: list[Tensor]) -> None:
    """Let autograd refuse a backward pass through values that were since overwritten."""
    torch.autograd.graph.increment_version(parameters)


@torch.no_grad()
def step(parameter: Tensor, gradient: Tensor, buffer: Any, first: bool, factors: Factors) -> None:
    """Update a parameter that can't be fused. Half precision is rounded once, at the end."""
    wide = torch.promote_types(parameter.dtype, torch.float32)
    value = parameter.to(wide)
    old = None if buffer is None or first else buffer.to(wide)
    velocity = whole_array_step(value, gradient.to(wide), old, factors)
    if buffer is not None:
        buffer.copy_(velocity)
    if value is not parameter:
        parameter.copy_(value)


def copy(values: Tensor) -> Tensor:
    return values.detach().clone()
