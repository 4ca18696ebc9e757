"""SGD's back end for PyTorch parameters. `arrays` has the same functions for NumPy's."""

from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor

from gradwood.loop.torch_internals import count_dispatch_modes
from gradwood.optim.update import Factors, MemoryLayout, unfused_step

_FUSED_TYPES = {torch.float32: np.float32, torch.float64: np.float64}
_PLAIN = {Tensor, torch.nn.Parameter}  # a subclass may keep its values anywhere

_dtype, _shape, _is_cpu = map(attrgetter, ("dtype", "shape", "is_cpu"))
gradient_of = attrgetter("grad")


def is_trainable(parameter: Tensor) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()


def cast_like(values: Any, parameter: Tensor) -> Tensor:
    """Return the values as a dense tensor of the parameter's type and device."""
    if not isinstance(values, Tensor):
        values = torch.from_numpy(np.array(values))
    elif values.layout is not torch.strided:
        values = values.to_dense()
    if not torch.can_cast(values.dtype, parameter.dtype):
        raise TypeError(f"{values.dtype} does not fit {parameter.dtype}")
    return values.to(parameter.device, parameter.dtype)


def new_buffer(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter)


def memory_layout(parameters: list[Tensor], *others: list[Any]) -> MemoryLayout | None:
    """Return None unless each list's tensors are blocks of memory just like the parameters'.

    This runs for every tensor in every step, so each check is one sweep that stays in C.
    """
    every = list(chain(parameters, *others))
    if not _PLAIN.issuperset(map(type, every)):
        return None
    (dtype, *mixed), shapes = set(map(_dtype, every)), list(map(_shape, parameters))
    if mixed or dtype not in _FUSED_TYPES or not all(map(_is_cpu, every)):
        return None
    if any(list(map(_shape, tensors)) != shapes for tensors in others):
        return None
    try:
        contiguous = all(map(Tensor.is_contiguous, every))
        if not contiguous and not all(map(_same_format, parameters, *others)):
            return None
        addresses = [list(map(Tensor.data_ptr, tensors)) for tensors in (parameters, *others)]
    except RuntimeError:  # sparse, or a wrapper with no memory of its own
        return None
    if not all(map(all, addresses)):  # empty, or a zero that autograd never allocated
        return None
    return _FUSED_TYPES[dtype], list(map(Size.numel, shapes)), addresses


def _same_format(*tensors: Tensor) -> bool:
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return any(all(t.is_contiguous(memory_format=f) for t in tensors) for f in formats)


def fusing_threads() -> int:
    """Return the threads for the fused pass, or 0 under a tracer, which could not see it."""
    return 0 if count_dispatch_modes() else torch.get_num_threads()


def mark_changed(parameters: list[Tensor]) -> None:
    """Let autograd refuse a backward pass through values that were since overwritten."""
    torch.autograd.graph.increment_version(parameters)


@torch.no_grad()
def step(parameter: Tensor, gradient: Tensor, buffer: Any, first: bool, factors: Factors) -> None:
    """Update a parameter that can't be fused. Half precision is rounded once, at the end."""
    wide = torch.promote_types(parameter.dtype, torch.float32)
    value = parameter.to(wide)
    old = None if buffer is None or first else buffer.to(wide)
    velocity = unfused_step(value, gradient.to(wide), old, factors)
    if buffer is not None:
        buffer.copy_(velocity)
    if value is not parameter:
        parameter.copy_(value)


def copy(values: Tensor) -> Tensor:
    return values.detach().clone()
