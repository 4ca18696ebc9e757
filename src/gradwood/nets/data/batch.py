"""Batches, whose inputs and targets may be nested."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from gradwood.loop.pytorch.nests import to_device
from gradwood.runtime.errors import GradwoodError

LABELS = "labels"
_IGNORED_LABEL = -100  # cross_entropy's default ignore_index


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


class MappingBatch(Batch):
    """A batch that came as one mapping. That is its inputs, and its labels are the targets."""

    __slots__ = ()


def as_batch(item: Any, device: torch.device | None, shifts: Callable[[], bool]) -> Batch:
    """Return a Batch, a pair or a mapping as a Batch, moved to the device if one is given.

    `shifts` says whether the model scores each label against the position before it.
    """
    if type(item) not in (tuple, list) and isinstance(item, Mapping):  # the second test is slow
        item = to_device(item, device)
        return MappingBatch(item, item.get(LABELS, item), _scored_labels(item, shifts))
    if not isinstance(item, Batch):
        if not isinstance(item, tuple | list) or len(item) != 2:
            length = f" of {len(item)}" if isinstance(item, tuple | list) else ""
            fix = "Put several inputs in one tuple or dict."
            if isinstance(item, Tensor):
                fix = "Even a single pair goes in a list of batches: [(inputs, targets)]."
            raise GradwoodError(
                f"A batch must be a gw.Batch, an (inputs, targets) pair or a mapping, not a "
                f"{type(item).__name__}{length}. {fix}"
            )
        item = Batch(*item)
    if device is None:
        return item
    return Batch(to_device(item.inputs, device), to_device(item.targets, device), item.size)


def _scored_labels(mapping: Mapping[str, Any], shifts: Callable[[], bool]) -> Any:
    """Count the labels that a loss averages over, or return None if they are not classes."""
    labels = mapping.get("shift_labels", mapping.get(LABELS))
    if not isinstance(labels, Tensor) or labels.is_floating_point() or not labels.is_signed():
        return None
    if labels.ndim == 2 and "shift_labels" not in mapping and shifts():
        labels = labels[:, 1:]
    return (labels != _IGNORED_LABEL).sum()


def iterable_of(batches: Any) -> Iterable[Any]:
    if isinstance(batches, Batch | Mapping):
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
