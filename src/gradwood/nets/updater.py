"""From batches to updates: accumulation windows, and the guard against non-finite values."""

import inspect
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gradwood.debug import NonFiniteError, find_blame
from gradwood.nets import gradients, modules, randomness, soundness
from gradwood.nets.batch import Batch
from gradwood.nets.config import TrainConfig
from gradwood.runtime.errors import GradwoodError

LossOf = Callable[[Batch], Tensor]

_IN_TIME = "Training stopped before it reached the weights."
_NOT_REPEATED = (
    "A replay of the batches did not repeat it, so no line is named: the step has state of its "
    "own, or changes its inputs. Run the program with `gradwood debug` to find the line."
)
_ADVICE = "Check the learning rate, and Adam's eps. `gradwood debug` follows the optimizer too."
_TOO_LATE = (
    f"The weights were not finite before it: they began so, or an update overflowed. {_ADVICE}"
)


@dataclass
class _Window:
    """The batches since the last update, and what it takes to run them again.

    Each loss is weighted by size / expected_size, and the sum is corrected once the true size is
    known. With equal batches the correction is 1, so the bits are those of the usual `loss / k`.
    """

    buffers: list[modules.SavedBuffer]
    count: int = 0
    size: float = 0.0
    expected_size: float = 0.0
    loss_sum: float = 0.0
    spoiled: bool = False
    replays: list[tuple[LossOf, Batch, randomness.RandomState]] = field(default_factory=list)


class Updater:
    """Runs each batch backward, and steps the optimizer when a window closes."""

    def __init__(self, optimizer: Any, config: TrainConfig, device: torch.device) -> None:
        self.optimizer = optimizer
        self.updates = 0
        self.skipped = 0
        self._config = config
        self._device = device
        self._length = max(config.gradient_accumulation_steps, 1)
        self._scale = gradients.LossScale() if config.dtype is torch.float16 else None
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty
        self._parameters: list[Tensor] = []
        self._with_buffers: list[Module] = []
        self._window: _Window | None = None
        self._step = 0
        self._baseline: soundness.Baseline | None = None  # taken before a run's first update

    def watch(self, parameters: list[Tensor], roots: list[Module]) -> None:
        """Name what is trained. The optimizer may hold more, such as a loss's own parameters."""
        held = (tensor for group in self.optimizer.param_groups for tensor in group["params"])
        self._parameters = list(dict.fromkeys([*parameters, *held]))
        self._with_buffers = modules.with_buffers(roots)

    def add(self, loss_of: LossOf, batch: Batch, step: int) -> tuple[float, float]:
        """Take in a batch. Return its loss and its size, which is 0 if the loss doesn't count."""
        window, self._step = self._window, step
        if window is None:
            self._zero_gradients()
            window = self._window = _Window(modules.save_buffers(self._with_buffers))
        value, size = 0.0, batch.size
        if size:  # a mean over nothing is NaN, but no fault
            random_state = randomness.get_state(self._device, quick=True)
            window.expected_size = window.expected_size or size * self._length
            value = self._backward(loss_of(batch), size / window.expected_size * self._loss_scale)
            window.replays.append((loss_of, batch, random_state))
            window.size += size
            window.loss_sum += value * size
            if not math.isfinite(value):
                self._fault(window, f"The loss is {value}")
                size = 0
        window.count += 1
        if window.count >= self._length:
            self.close_window()
        return value, size

    @property
    def _loss_scale(self) -> float:
        return 1.0 if self._scale is None else self._scale.value

    def _backward(self, loss: Tensor, weight: float) -> float:
        if not loss.requires_grad:
            warnings.warn(
                "The loss does not depend on any parameter that requires a gradient, so nothing "
                "is learned. Check forward_fn, and requires_grad on the parameters.",
                stacklevel=2,
            )
        elif weight == 1:
            loss.backward()
        else:
            (loss.to(torch.promote_types(loss.dtype, torch.float32)) * weight).backward()
        return loss.item()

    def close_window(self) -> None:
        """Apply the gradients gathered so far, if there are any and they are sound."""
        window = self._window
        if window is None:
            return
        self._window = None
        if window.spoiled:
            self._undo(window)
        elif window.size:
            norm = self._finish_gradients(window, self._loss_scale)
            if math.isfinite(norm):
                self._update(window)
            elif self._scale is not None and self._scale.back_off():
                self._zero_gradients()
            else:
                self._fault(window, f"The gradient norm is {norm}")

    def begin_run(self) -> None:
        self._window = self._baseline = None

    def require_finite_weights(self) -> None:
        """No loss shows an overflow in the last update, or in rows that no batch looks up."""
        if self._baseline and self._baseline.is_exceeded():
            raise NonFiniteError(
                f"An update at or before step {self._step} left NaN or Inf in the weights, though "
                f"its loss and gradients were finite. No checkpoint holds them. {_ADVICE}"
            )

    def _finish_gradients(self, window: _Window, loss_scale: float) -> float:
        factor = window.expected_size / window.size / loss_scale
        values = gradients.values_of(self._parameters)
        return gradients.rescale_and_clip(values, factor, self._config.max_grad_norm)

    def _update(self, window: _Window) -> None:
        self._baseline = self._baseline or soundness.Baseline(self._parameters)
        if self._needs_closure:
            self.optimizer.step(self._closure(window))
        else:
            self.optimizer.step()
        self.updates += 1
        if self._scale is not None:
            self._scale.count_update()

    def _closure(self, window: _Window) -> Callable[[], float]:
        """For LBFGS, which asks for the loss and gradients here, and then at other weights."""
        known = [window.loss_sum / window.size]

        def closure() -> float:
            if known:
                return known.pop()
            self._undo(window)
            loss = self._replay(window, self._loss_scale)
            self._finish_gradients(window, self._loss_scale)
            return loss

        return closure

    def _replay(self, window: _Window, loss_scale: float) -> float:
        """Run the window's batches again with the same random draws, and return the mean loss."""
        random_now, loss_sum = randomness.get_state(self._device), 0.0
        try:
            for loss_of, batch, random_state in window.replays:
                randomness.set_state(random_state, self._device)
                weight = batch.size / window.expected_size * loss_scale
                loss_sum += self._backward(loss_of(batch), weight) * batch.size
        finally:
            randomness.set_state(random_now, self._device)
        return loss_sum / window.size

    def _fault(self, window: _Window, what: str) -> None:
        self._undo(window)
        what = f"{what} at step {self._step}."
        # After spoiled weights no step could be sound, so there is no use in skipping.
        baseline = self._baseline
        too_late = baseline.is_exceeded() if baseline else soundness.holds_nan(self._parameters)
        if self._config.on_nonfinite == "skip" and not too_late:
            if not self.skipped:
                warnings.warn(
                    f"{what} This update is skipped, as any like it will be.", stacklevel=2
                )
            self.skipped += not window.spoiled
            window.spoiled = True
            return

        self._window = None
        raise self._explained(window, f"{what} {_TOO_LATE if too_late else _IN_TIME}")

    def _explained(self, window: _Window, message: str) -> NonFiniteError:
        """A replay that fails, say on a graph that is used up, must not hide the fault."""
        failure: Exception | None = None

        def replay() -> None:
            nonlocal failure
            try:
                self._replay(window, 1.0)
            except Exception as error:
                failure = error

        try:
            blame = find_blame(replay)
        finally:
            self._undo(window)
        error = NonFiniteError(message if blame else f"{message} {_NOT_REPEATED}", blame)
        error.__cause__ = None if blame else failure
        return error

    def _undo(self, window: _Window) -> None:
        modules.restore_buffers(window.buffers)
        self._zero_gradients()

    def _zero_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        self.require_finite_weights()  # or they would replace the last good checkpoint
        window, opened = self._window, None
        if window is not None:
            replays = window.replays if self._needs_closure else []
            opened = {
                "totals": {name: getattr(window, name) for name in _TOTALS},
                "gradients": [parameter.grad for parameter in self._parameters],
                "buffers": _by_place(window.buffers, self._with_buffers),
                "replays": [((*batch, batch.size), random) for _, batch, random in replays],
            }
        return {
            "optimizer_kind": _kind(self.optimizer),
            "optimizer": self.optimizer.state_dict(),
            "counts": (self.updates, self.skipped),
            "scale": None if self._scale is None else vars(self._scale),
            "buffers": self.buffers(),
            "window": opened,
        }

    def require_same_optimizer(self, state: dict[str, Any]) -> None:
        if state["optimizer_kind"] != _kind(self.optimizer):
            raise GradwoodError(
                f"Its optimizer is {state['optimizer_kind']}, and this one is "
                f"{_kind(self.optimizer)}. Use the same, or take only the weights with load()."
            )

    def load_state_dict(self, state: dict[str, Any], loss_of: LossOf) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self.updates, self.skipped = state["counts"]
        if self._scale is not None and state["scale"] is not None:
            self._scale = gradients.LossScale(**state["scale"])
        self.load_buffers(state["buffers"])
        self._window = None
        if opened := state["window"]:
            self._window = _Window(self._placed(opened["buffers"]), **opened["totals"])
            for parts, random_state in opened["replays"]:
                self._window.replays.append((loss_of, Batch(*parts), random_state))
            for parameter, gradient in zip(self._parameters, opened["gradients"], strict=True):
                parameter.grad = None if gradient is None else _laid_out_like(parameter, gradient)

    def buffers(self) -> dict[tuple[int, str], Tensor]:
        """Copy all buffers: also those outside a state_dict, or in a module that is only called."""
        return _by_place(modules.save_buffers(self._with_buffers), self._with_buffers)

    def load_buffers(self, buffers: dict[tuple[int, str], Tensor]) -> None:
        modules.restore_buffers(self._placed(buffers))

    def _placed(self, buffers: dict[tuple[int, str], Tensor]) -> list[modules.SavedBuffer]:
        saved = []
        for (index, name), values in buffers.items():
            table = self._with_buffers[index]._buffers
            live = table[name]
            saved.append((table, name, values.to(self._device) if live is None else live, values))
        return saved


_TOTALS = ("count", "size", "expected_size", "loss_sum", "spoiled")


def _by_place(
    saved: list[modules.SavedBuffer], owners: list[Module]
) -> dict[tuple[int, str], Tensor]:
    indices = {id(owner._buffers): index for index, owner in enumerate(owners)}
    return {(indices[id(table)], name): values for table, name, _, values in saved}


def _laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """The order in memory decides the order of the norm's sum, and so its bits."""
    if gradient.is_sparse:
        return gradient.to(parameter.device)
    return torch.empty_like(parameter).copy_(gradient)


def _kind(optimizer: Any) -> str:
    return f"{type(optimizer).__module__.partition('.')[0]}'s {type(optimizer).__name__}"
