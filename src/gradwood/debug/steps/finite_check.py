"""Whether weights, buffers or an optimizer's state hold NaN or Inf that is not there on purpose."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradwood.debug.record.scan import NAN, NEGATIVE_INF, floats, scan, state_tensors, unobserved
from gradwood.debug.tracing import Trace
from gradwood.loop.pytorch.buffers import SavedBuffer, restore_buffers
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


class BufferCheck:
    """Learns, by their names, which buffers hold Inf or NaN on purpose, as a running minimum."""

    def __init__(self) -> None:
        self._allowed: dict[str, int] = {}  # the flags of `scan`

    def spoiled(self, saved: list[SavedBuffer], forward: Callable[[], object]) -> Tensor | None:
        """Return a buffer that has gained NaN or +Inf. `forward` runs the batches since `saved`."""
        watched = [entry for entry in saved if _is_float(_live(entry))]
        if not watched:
            return None
        with unobserved():
            for _, name, _, old in [entry for entry in watched if entry[1] not in self._allowed]:
                self._allowed[name] = self._allowed.get(name, NEGATIVE_INF) | scan(old)
            live: list[Any] = [table[name] for table, name, _, _ in watched]
            if math.isfinite(norms_of(live).sum().item()):
                return None
            flags = list(map(scan, live))
        for (table, name, _, old), buffer, found in zip(watched, live, flags, strict=True):
            if not found & ~self._allowed[name]:
                continue
            with unobserved():
                was_there = not found & ~(scan(old) | NEGATIVE_INF)
            if not (was_there or (found < NAN and _is_written(saved, table, name, forward))):
                return buffer
            self._allowed[name] |= found
        return None


def _live(saved: SavedBuffer) -> Tensor | None:
    table, name, _, _ = saved
    return table[name] if name in table else None  # noqa: SIM401  (a ScriptModule's has no `get`)


def _is_float(buffer: Tensor | None) -> bool:
    return buffer is not None and floats(buffer) is buffer and buffer.itemsize > 1


def _is_written(
    saved: list[SavedBuffer], table: dict[str, Any], name: str, forward: Callable[[], object]
) -> bool:
    """Say whether the batches put Inf there again, and as a constant rather than by overflow."""
    now = [
        (*entry[:2], live, live.detach().clone())
        for entry in saved
        if (live := _live(entry)) is not None
    ]
    restore_buffers(saved)
    try:
        with Trace() as trace:
            forward()
        return trace.blame is None and scan(table[name]) > NEGATIVE_INF
    except Exception:  # it must not hide the fault
        return False
    finally:
        restore_buffers(now)


def _trained(parameters: list[Tensor]) -> list[Tensor]:
    return [p for p in parameters if p.requires_grad and not is_lazy(p)]


def _count(parameter: Tensor) -> tuple[int, int]:
    """Return the numbers of NaNs, and of all values that are not finite."""
    values = parameter.detach().to_dense()
    if values.sum().isfinite():  # far quicker, and nearly always enough
        return 0, 0
    return int(values.isnan().sum()), int((~values.isfinite()).sum())
