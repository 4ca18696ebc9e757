"""A training step with all that it started from, in memory and as a file."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from gradwood.debug.steps.module_numbers import Numbers
from gradwood.loop.files.state_file import PLAIN, StateFormat, read_state, write_state
from gradwood.loop.pytorch.buffers import unwrapped
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath, locked
from gradwood.runtime.naming import free_name

FORMAT = StateFormat("gradwood training step", 1, "saved step")
FILE_NAME = "failed-step.ckpt"

#: A module, or its tensors by name.
Model = Module | Mapping[str, Any]


@dataclass
class SavedStep:
    """The batches since the last update, each between its iteration and its random state."""

    batches: list[tuple[int, Any, Any]]
    weights: dict[str, Any]
    modes: dict[str, bool]
    optimizers: list[dict[str, Any]]
    autocast: str | None  # a type's name
    # For each batch, by the names of the module and of its attribute.
    numbers: list[dict[str, dict[str, bool | int | float]]] = field(default_factory=list)

    @classmethod
    def capture(
        cls,
        model: Model,
        optimizers: Sequence[Any],
        batches: list[tuple[int, Any, Any]],
        autocast: torch.dtype | None,
        numbers: Sequence[Numbers],
    ) -> Self:
        modules = _modules_of(model)
        copies: dict[Tensor, Tensor] = {}  # tied weights stay one tensor
        return cls(
            batches,
            _copied(tensors_of(model), copies),
            {name: module.training for name, module in modules.items()},
            [_copied(optimizer.state_dict(), copies) for optimizer in optimizers],
            None if autocast is None else str(autocast).removeprefix("torch."),
            [
                {name: dict(each[module]) for name, module in modules.items() if each.get(module)}
                for each in numbers
            ],
        )

    def numbers_for(self, index: int, model: Model) -> Numbers:
        saved = self.numbers[index] if index < len(self.numbers) else {}
        return {module: saved[name] for name, module in _modules_of(model).items() if name in saved}

    def fits(self, model: Model) -> bool:
        live = tensors_of(model)
        return self.weights.keys() <= live.keys() and all(
            live[name].shape == saved.shape
            for name, saved in self.weights.items()
            if isinstance(live[name], torch.nn.Parameter)
        )

    def restore(self, model: Model, optimizers: Sequence[Any]) -> None:
        live = tensors_of(model)
        for name, saved in self.weights.items():
            target = live[name]
            if target.is_sparse or target.shape != saved.shape or 0 in target.stride():
                target.data = saved.to(target.device, copy=True)
            else:
                target.detach().copy_(saved)
            target.grad = None
        for name, module in _modules_of(model).items():
            module.training = self.modes.get(name, module.training)
        for optimizer, state in zip(optimizers, self.optimizers, strict=False):
            optimizer.load_state_dict(copy.deepcopy(state))  # it would adopt our tensors
            optimizer.zero_grad()

    def write(self, folder: Path) -> Path:
        """Write it under a name that no earlier failure has."""
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            path = free_name(folder / FILE_NAME)
            write_state(path, vars(self) | {"batches": _plain(self.batches)}, form=FORMAT)
        return path

    @classmethod
    def read(cls, path: StrPath) -> Self:
        import msgspec

        try:
            step = msgspec.convert(read_state(path, FORMAT), cls)
        except msgspec.ValidationError as error:
            raise GradwoodError(f"{path} is damaged ({error}). Use another saved step.") from error
        if not all(isinstance(value, Tensor) for value in step.weights.values()):
            raise GradwoodError(
                f"{path} is damaged: a weight is no tensor. Use another saved step."
            )
        return step


def tensors_of(model: Model) -> dict[str, Tensor]:
    """The live parameters and buffers, with those that a state_dict leaves out."""
    if isinstance(model, Module):
        module = unwrapped(model)
        model = dict(module.named_parameters()) | dict(module.named_buffers())
    tensors = ((name, value) for name, value in model.items() if isinstance(value, Tensor))
    return {str(name): value for name, value in tensors if not torch.nn.parameter.is_lazy(value)}


def _modules_of(model: Model) -> dict[str, Module]:
    return dict(unwrapped(model).named_modules()) if isinstance(model, Module) else {}


def _plain(nest: Any) -> Any:
    """An object that no file can hold, such as an image's path, must not cost the whole step."""
    if is_dataclass(nest) and not isinstance(nest, type | Mapping):
        nest = {each.name: getattr(nest, each.name) for each in fields(nest) if each.init}
    if isinstance(nest, Mapping):
        return {_plain(key): _plain(value) for key, value in nest.items()}
    if isinstance(nest, list | tuple):
        return (list if isinstance(nest, list) else tuple)(map(_plain, nest))
    if isinstance(nest, np.ndarray) and nest.dtype.hasobject:
        return _plain(nest.tolist())
    is_held = isinstance(nest, Tensor | np.ndarray | np.number | np.bool_ | np.str_ | bytes)
    return nest if is_held or type(nest) in PLAIN else f"<{type(nest).__name__}>"


def _copied(nest: Any, copies: dict[Tensor, Tensor]) -> Any:
    """Copy to the CPU, since a device that trains has little memory to spare."""
    if isinstance(nest, Tensor):
        if nest not in copies:
            copies[nest] = nest.detach().to("cpu", copy=True)
        return copies[nest]
    if isinstance(nest, dict):
        return {key: _copied(value, copies) for key, value in nest.items()}
    return [_copied(item, copies) for item in nest] if isinstance(nest, list) else nest
