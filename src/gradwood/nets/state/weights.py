"""The trained tensors by name, and their safetensors file."""

import json
import os
from collections.abc import Mapping, MutableMapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from gradwood.loop.files.tensor_types import from_stored, is_storable, to_storable
from gradwood.loop.pytorch.buffers import unwrapped
from gradwood.loop.torch_internals import parameters_of
from gradwood.nets.distributed.replicas import is_rank_zero
from gradwood.nets.state.owners import named_buffers, outermost, owners_of
from gradwood.nets.state.parameter_list import Replacements
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath, atomic_writer

FILE_VERSION = 2

_DAMAGE = (KeyError, RuntimeError, ValueError, safetensors.SafetensorError)


class Weights:
    """A module's, a mapping's or a list's tensors, with their owners' buffers."""

    def __init__(self, params: Any) -> None:
        self.module = params if isinstance(params, Module) else None
        self._given = params if isinstance(params, list | MutableMapping) else []
        self._named: dict[str, Tensor] = {}
        if isinstance(params, Mapping):
            self._named = dict(params)
        elif self.module is None:
            for index, entry in enumerate([params] if isinstance(params, Tensor) else params):
                name, tensor = entry if isinstance(entry, tuple) else (f"param_{index}", entry)
                self._named[name] = tensor
        for name, tensor in self._named.items():
            if not isinstance(tensor, Tensor):
                raise GradwoodError(
                    f"Parameter {name!r} is a {type(tensor).__name__}. A Trainer takes a module, "
                    "a list of tensors, or a mapping of names to tensors."
                )

    def parameters(self) -> list[Tensor]:
        """Return each parameter once, even if it has several names."""
        if self.module is not None:
            return list(self.module.parameters())
        return list(dict.fromkeys(self._named.values()))

    @cached_property
    def _owners(self) -> list[Module]:
        return owners_of(self.parameters())

    @cached_property
    def roots(self) -> list[Module]:
        """The module, or else the outermost ones that own the tensors."""
        return outermost(self._owners) if self.module is None else [self.module]

    def named(self) -> dict[str, Any]:
        """Return the live parameters and buffers under all their names."""
        if self.module is None:
            return self._named | named_buffers(self._owners, self._named)
        return unwrapped(self.module).state_dict(keep_vars=True)

    def name_of(self, parameter: Tensor) -> str:
        names = (repr(name) for name, tensor in self.named().items() if tensor is parameter)
        return next(names, f"one of shape {list(parameter.shape)}")

    def move_to(self, device: torch.device) -> None:
        if self.module is not None or any(p.device != device for p in self.parameters()):
            for root in self.roots:
                root.to(device)
        for tensor in self._named.values():
            tensor.data = tensor.data.to(device)

    def replace(self, replacements: Replacements) -> None:
        """Put new tensors wherever the old ones are: in modules, and in the user's list or dict."""
        modules = dict.fromkeys(module for root in self.roots for module in root.modules())
        if any(isinstance(module, DistributedDataParallel) for module in modules):
            raise GradwoodError(
                "DistributedDataParallel would go on exchanging the old parameter's gradient. "
                "Give the Trainer the bare module, or copy the values in with copy_()."
            )
        for module in modules:
            for name, parameter in list(parameters_of(module).items()):
                if parameter in replacements:
                    setattr(module, name, replacements[parameter])
        tables: list[Any] = [self._named, self._given]
        for table in tables:
            for key, entry in list(enumerate(table) if isinstance(table, list) else table.items()):
                is_pair = isinstance(entry, tuple)
                if (new := replacements.get(entry[1] if is_pair else entry)) is not None:
                    table[key] = (entry[0], new) if is_pair else new

    def copy(self) -> dict[str, Any]:
        """Return a copy on the CPU, in which tied weights are still one tensor."""
        named = self.named()
        tensors = {value for value in named.values() if isinstance(value, Tensor)}
        copies = {id(tensor): tensor.detach().to("cpu", copy=True) for tensor in tensors}
        return {name: copies.get(id(value), value) for name, value in named.items()}

    def assign(self, values: Mapping[str, Any], source: str) -> None:
        """Copy values in. Unless all their names and shapes fit, nothing changes."""
        live = self.named()
        if self.module is None:  # a file may hold just the tensors, as those of version 1 do
            live = live if live.keys() & (values.keys() - self._named.keys()) else self._named
        misfits = [f"lacks {name!r}" for name in live if name not in values]
        misfits += [f"has {name!r}, which the model lacks" for name in values if name not in live]
        misfits += [
            f"has shape {tuple(values[name].shape)} for {name!r}, not {tuple(tensor.shape)}"
            for name, tensor in live.items()
            if name in values
            and isinstance(tensor, Tensor)
            and not torch.nn.parameter.is_lazy(tensor)
            and values[name].shape != tensor.shape
        ]
        if misfits:
            more = f" (and {len(misfits) - 1} more differences)" if misfits[1:] else ""
            raise GradwoodError(
                f"{source} {misfits[0]}{more}. Build the model as it was built when it was saved."
            )
        if self.module is not None:
            unwrapped(self.module).load_state_dict(values)
            return
        with torch.no_grad():
            for name, tensor in live.items():
                tensor.copy_(values[name])

    def save(
        self, path: StrPath, metadata: dict[str, str], parameter_names: Sequence[str] | None
    ) -> None:
        """Write each tensor once. "aliases" maps a name to the one that its tensor is under."""
        parameters = self.parameters()
        renamed = {} if parameter_names is None else _renaming(parameters, parameter_names)
        if not parameters:
            raise GradwoodError("There are no parameters to save. Give the Trainer some.")
        stored: dict[str, Tensor] = {}
        aliases: dict[str, str] = {}
        names_by_memory: dict[tuple[Any, ...], str] = {}
        for name, tensor in self.named().items():
            if not isinstance(tensor, Tensor) or not is_storable(tensor):
                raise GradwoodError(
                    f"{name!r} is not a dense tensor, so safetensors can't hold it. "
                    "Use a Checkpoint for this model."
                )
            place = (tensor.device, tensor.data_ptr() or id(tensor))
            memory = (*place, tensor.dtype, tensor.shape, tensor.stride())
            if memory not in names_by_memory:
                names_by_memory[memory] = stored_name = renamed.get(id(tensor), name)
                if stored_name in stored:
                    raise GradwoodError(f"Two tensors are named {stored_name!r}. Rename one.")
                stored[stored_name] = tensor
            if names_by_memory[memory] != name:
                aliases[name] = names_by_memory[memory]
        if is_rank_zero():
            stored, types = to_storable(stored)
            header = {"format": "pt", "version": str(FILE_VERSION), "aliases": json.dumps(aliases)}
            header["types"] = json.dumps(types)
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with atomic_writer(path) as stream:
                stream.write(safetensors.torch.save(stored, metadata | header))

    def load(self, path: StrPath) -> None:
        """Read a file of ours, or any safetensors file with the same names."""
        where = os.fspath(path)
        try:
            with safetensors.safe_open(where, "pt") as file:
                metadata = file.metadata() or {}
                stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            aliases = msgspec.convert(json.loads(metadata.get("aliases", "{}")), dict[str, str])
            version = int(metadata["version"]) if "aliases" in metadata else FILE_VERSION
            if "aliases" in metadata:
                stored = from_stored(stored, json.loads(metadata.get("types", "{}")))
            values = {name: stored[stored_name] for name, stored_name in aliases.items()}
        except _DAMAGE as error:
            raise GradwoodError(
                f"{where} is not a safetensors file, or is cut off or damaged ({error}). "
                "Copy it again, or write a new one."
            ) from error
        if version > FILE_VERSION:
            raise GradwoodError(f"{where} has format version {version}. Upgrade gradwood.")
        live = self.named()
        if live.keys() == stored.keys() and not aliases.keys() <= live.keys():
            values = stored  # saved under names that this model really has
        else:
            aliased = set(aliases.values()) - live.keys()
            values = {name: stored[name] for name in stored if name not in aliased} | values
        # Other writers keep one name of a tied weight, and leave no note of the rest.
        tied = {id(live[name]): value for name, value in values.items() if name in live}
        filled = {name: tied[id(tensor)] for name, tensor in live.items() if id(tensor) in tied}
        self.assign(filled | values, where)


def is_checkpoint(path: StrPath) -> bool:
    with open(path, "rb") as stream:
        start = stream.read(512)
    if (is_zip := start.startswith(b"PK\x03\x04")) and b"/data.pkl" in start:
        raise GradwoodError(
            f"{path} was written by torch.save, and gradwood opens no pickles. "
            "Use model.load_state_dict(torch.load(path))."
        )
    return is_zip


def _renaming(parameters: list[Tensor], names: Sequence[str]) -> dict[int, str]:
    if len(names) != len(parameters):
        raise GradwoodError(
            f"param_names length {len(names)} doesn't match the number of parameters, "
            f"{len(parameters)}. Give one name for each."
        )
    return {id(parameter): name for parameter, name in zip(parameters, names, strict=True)}
