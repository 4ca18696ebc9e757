"""Tensors in safetensors, which lacks some of PyTorch's types. Those are stored as their bytes."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any


def is_storable(tensor: Any) -> bool:
    """Say whether a tensor is dense, with its values in memory."""
    unusual = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout is import_module("torch").strided and not unusual


def to_storable(tensors: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return copies that safetensors takes, and the true type of each that became bytes."""
    copies, types = {}, {}
    for name, tensor in tensors.items():
        # A copy, since safetensors refuses tensors that share memory.
        copies[name] = copy = tensor.detach().to("cpu", copy=True).contiguous()
        if not _is_native(copy.dtype):
            types[name] = str(copy.dtype).removeprefix("torch.")
            copies[name] = copy.unsqueeze(-1).view(import_module("torch").uint8)
    return copies, types


def from_stored(tensors: Mapping[str, Any], types: object) -> dict[str, Any]:
    """Undo `to_storable`. `types` comes from a file: a bad one raises ValueError or KeyError."""
    import msgspec

    torch, restored = import_module("torch"), dict(tensors)
    for name, type_name in msgspec.convert(types, dict[str, str]).items():
        if not isinstance(dtype := vars(torch).get(type_name), torch.dtype):
            raise ValueError(f"this PyTorch has no type {type_name!r}")
        restored[name] = tensors[name].clone().view(dtype).squeeze(-1)  # a copy is aligned
    return restored


@cache
def _is_native(dtype: Any) -> bool:
    """The list grows with safetensors' version, and it writes some types that it can't read."""
    library = import_module("safetensors.torch")
    sample = import_module("torch").empty(1, dtype=dtype)
    try:
        return library.load(library.save({"": sample}))[""].dtype == dtype
    except Exception:  # which one depends on the version
        return False
