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
    tensors = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    _map(collect, nest)
    return tensors


def as_batch(item: Any, device: torch.device | None) -> Batch:
    """Return a Batch or a pair as a Batch, moved to the device if one is given."""
    if not isinstance(item, Batch):
        if not isinstance(item, tuple | list) or len(item) != 2:
            length = f" of {len(item)}" if isinstance(item, tuple | list) else ""
            fix = "Put several inputs in one tuple or dict."
            if isinstance(item, Tensor):
                fix = "Even a single pair goes in a list of batches: [(inputs, targets)]."
            raise GradwoodError(
                f"A batch must be a gw.Batch or an (inputs, targets) pair, not a "
                f"{type(item).__name__}{length}. {fix}"
            )
        item = Batch(*item)
    if device is None:
        return item
    return Batch(to_device(item.inputs, device), to_device(item.targets, device), item.size)


def iterable_of(batches: Any) -> Iterable[Any]:
    if isinstance(batches, Batch):
        return [batches]
    return batches() if callable(batches) else batches


def is_batch_source(inputs: Any) -> bool:
    if isinstance(inputs, list | tuple):
        return not inputs or isinstance(inputs[0], Batch)
    return callable(inputs) or isinstance(inputs, DataLoader | Iterator)


def inputs_of(item: Any) -> Any:
    """A DataLoader gives [inputs, targets], or [inputs] alone."""
    if isinstance(item, Batch):
        return item.inputs
    return item[0] if isinstance(item, tuple | list) and len(item) in (1, 2) else item


def to_device(nest: Any, device: torch.device | str | None) -> Any:
    """Return the nest with its tensors on the device."""
    return nest if device is None else _map(lambda tensor: tensor.to(device), nest)


def copied_to_cpu(nest: Any) -> Any:
    """A loader or a model may write its next batch into the same memory."""
    return _map(lambda tensor: tensor.to("cpu", copy=True), nest)


def _map(function: Callable[[Tensor], Tensor], nest: Any) -> Any:
    if isinstance(nest, Tensor):
        return function(nest)
    if isinstance(nest, torch.nn.utils.rnn.PackedSequence):
        # PackedSequence.to keeps the batch sizes on the CPU, where they must be.
        return nest.to(device=function(nest.data).device)  # type: ignore[call-arg]
    if isinstance(nest, Mapping):
        result = copy.copy(nest) if isinstance(nest, MutableMapping) else {}
        for key in nest:
            result[key] = _map(function, nest[key])
        return result
    if isinstance(nest, tuple | list):
        return getattr(nest, "_make", type(nest))([_map(function, part) for part in nest])
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        names = [field.name for field in dataclasses.fields(nest) if field.init]
        parts = {name: _map(function, getattr(nest, name)) for name in names}
        return dataclasses.replace(nest, **parts)
    return nest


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
