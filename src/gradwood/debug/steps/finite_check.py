"""Whether weights, buffers or an optimizer's state hold NaN or Inf that is not there on purpose."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradwood.debug.record.scan import NEGATIVE_INF, floats, scan, state_tensors
from gradwood.loop.pytorch.buffers import SavedBuffer
from gradwood.loop.torch_internals import foreach_norm

_SAFE_NORM = 255.0  # its square fits every type of float


class NonFiniteCounts:
    """Each trained parameter's initial count of non-finite values, such as a mask's."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._counts = {parameter: _count(parameter) for parameter in _trained(parameters)}

    def replace(self, replacements: dict[Tensor, Tensor]) -> None:
        for old in replacements:
            self._counts.pop(old, None)
        self._counts |= NonFiniteCounts(list(replacements.values()))._counts

    def first_increased(self) -> Tensor | None:
        """Return the first parameter that now has more non-finite values."""
        for parameter, counts in self._counts.items():
            if any(now > then for now, then in zip(_count(parameter), counts, strict=True)):
                return parameter
        return None


def first_with_nan(parameters: list[Tensor]) -> Tensor | None:
    return next((parameter for parameter in _trained(parameters) if _count(parameter)[0]), None)


def norms_of(tensors: list[Tensor]) -> Tensor:
    """Each tensor's norm. `get_total_norm` takes 8 µs longer, and gives only their total."""
    norms: Sequence[Tensor] = foreach_norm(tensors)
    if not norms[0].is_cpu or not norms[-1].is_cpu:  # a model may span devices
        norms = [norm.to(norms[0].device) for norm in norms]
    return torch.stack(tuple(norms))


def may_overflow_state(norm: float, parameters: list[Tensor]) -> bool:
    """Say whether the square of a gradient, such as Adam keeps, might not fit its parameter."""
    if norm <= _SAFE_NORM:
        return False
    return not norm * norm < min(torch.finfo(p.dtype).max for p in parameters if p.requires_grad)


def spoiled_state(optimizer: Any, name_of: Callable[[Tensor], str]) -> str | None:
    """Name the first tensor of an optimizer's state that is not finite."""
    for parameter, name, tensor in state_tensors(optimizer):
        if scan(tensor):
            return f"{name} for {name_of(parameter)}"
    return None


def spoiled_buffer(saved: list[SavedBuffer]) -> Tensor | None:
    """Return a buffer that was finite when it was saved, and now holds NaN or +Inf."""
    pairs = [
        (live, old)
        for table, name, _, old in saved
        if (live := table.get(name)) is not None and floats(live) is live and live.itemsize > 1
    ]
    if not pairs or math.isfinite(norms_of([live for live, _ in pairs]).sum().item()):
        return None
    return next((live for live, old in pairs if scan(live) > NEGATIVE_INF and not scan(old)), None)


def _trained(parameters: list[Tensor]) -> list[Tensor]:
    return [p for p in parameters if p.requires_grad and not is_lazy(p)]


def _count(parameter: Tensor) -> tuple[int, int]:
    """Return the numbers of NaNs, and of all values that are not finite."""
    values = parameter.detach().to_dense()
    if values.sum().isfinite():  # far quicker, and nearly always enough
        return 0, 0
    return int(values.isnan().sum()), int((~values.isfinite()).sum())
