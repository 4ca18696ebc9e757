"""Tensors nested in tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


def tensors_in(nest: Any) -> list[Tensor]:
    if isinstance(nest, Tensor):
        return [nest]
    if isinstance(nest, Mapping):
        nest = list(nest.values())
    elif dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        nest = [getattr(nest, field.name) for field in dataclasses.fields(nest) if field.init]
    is_sequence = isinstance(nest, tuple | list)
    return [tensor for part in nest for tensor in tensors_in(part)] if is_sequence else []


def loss_in(outputs: Any) -> Tensor | None:
    """Return the loss that a model computed itself: `.loss`, `["loss"]`, or a lone scalar."""
    if isinstance(outputs, Tensor):
        return None if outputs.ndim else outputs
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None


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
