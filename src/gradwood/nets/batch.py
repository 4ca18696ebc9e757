"""Batches, whose inputs and targets may be nested."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from gradwood.runtime.errors import GradwoodError


@dataclasses.dataclass(slots=True, eq=False)
class Batch:
    """`size` is what the loss is a mean over: by default the length of the targets.

    For nested targets that is the first array's length, and without targets, the inputs'.
    """

    inputs: Any
    targets: Any
    size: Any = None

    def __post_init__(self) -> None:
        if self.size is None:
            self.size = _length(self.inputs if self.targets is None else self.targets)
        elif hasattr(self.size, "item"):
            self.size = self.size.item()
        if not 0 <= self.size < math.inf:
            raise GradwoodError(f"A batch's size must be 0 or more, not {self.size!r}.")

    def __iter__(self) -> Iterator[Any]:
        return iter((self.inputs, self.targets))


def tensors_in(nest: Any) -> list[Tensor]:
    found = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    _map(note, nest)
    return found


def as_batch(item: Any, device: torch.device | None) -> Batch:
    """Return a Batch or a pair as a Batch, moved to the device if one is given."""
    if not isinstance(item, Batch):
        if not isinstance(item, tuple | list) or len(item) != 2:
            found = f" of {len(item)}" if isinstance(item, tuple | list) else ""
            fix = "Put several inputs in one tuple or dict."
            if isinstance(item, Tensor):
                fix = "Even a single pair goes in a list of batches: [(inputs, targets)]."
            raise GradwoodError(
                f"A batch must be a gw.Batch or an (inputs, targets) pair, not a "
                f"{type(item).__name__}{found}. {fix}"
            )
        item = Batch(*item)
    if device is None:
        return item
    return Batch(moved(item.inputs, device), moved(item.targets, device), item.size)


def listed(batches: Any) -> Iterable[Any]:
    if isinstance(batches, Batch):
        return [batches]
    return batches() if callable(batches) else batches


def is_many(inputs: Any) -> bool:
    if isinstance(inputs, list | tuple):
        return not inputs or isinstance(inputs[0], Batch)
    return callable(inputs) or isinstance(inputs, DataLoader | Iterator)


def inputs_of(item: Any) -> Any:
    """A DataLoader gives [inputs, targets], or [inputs] alone."""
    if isinstance(item, Batch):
        return item.inputs
    return item[0] if isinstance(item, tuple | list) and len(item) in (1, 2) else item


def moved(nest: Any, device: torch.device | str | None) -> Any:
    """Return the nest with its tensors on the device."""
    return nest if device is None else _map(lambda tensor: tensor.to(device), nest)


def concatenated(nests: list[Any]) -> Any:
    """Join nests of one structure along their tensors' first axis."""
    return _map(lambda *parts: torch.cat([torch.atleast_1d(part) for part in parts]), *nests)


def _map(function: Callable[..., Tensor], *nests: Any) -> Any:
    first = nests[0]
    if isinstance(first, Tensor):
        return function(*nests)
    if isinstance(first, torch.nn.utils.rnn.PackedSequence) and len(nests) == 1:
        # Its own `to` knows that its batch sizes must stay on the CPU.
        return first.to(device=function(first.data).device)  # type: ignore[call-arg]
    if isinstance(first, Mapping):
        result = copy.copy(first) if isinstance(first, MutableMapping) else {}
        for key in first:
            result[key] = _map(function, *(nest[key] for nest in nests))
        return result
    if isinstance(first, tuple | list):
        items = [_map(function, *parts) for parts in zip(*nests, strict=True)]
        return getattr(first, "_make", type(first))(items)
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in dataclasses.fields(first) if field.init]
        parts = {name: _map(function, *(getattr(nest, name) for nest in nests)) for name in names}
        return dataclasses.replace(first, **parts)
    return first


def _length(nest: Any) -> int:
    if hasattr(nest, "shape"):
        return nest.shape[0] if nest.shape else 1
    if isinstance(nest, Mapping) and nest:
        arrays = (value for value in nest.values() if hasattr(value, "shape"))
        return _length(next(arrays, next(iter(nest.values()))))
    if dataclasses.is_dataclass(nest):
        return _length(
            {field.name: getattr(nest, field.name) for field in dataclasses.fields(nest)}
        )
    if isinstance(nest, tuple | list):
        has_parts = bool(nest) and (getattr(nest[0], "ndim", 0) > 0)
        return _length(nest[0]) if has_parts else len(nest)
    raise GradwoodError(
        f"A batch's size can't be read from a {type(nest).__name__}. "
        "Give it as gw.Batch(inputs, targets, size)."
    )
