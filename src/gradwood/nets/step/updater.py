"""From batches to updates: accumulation windows, and the guard against non-finite values."""

import inspect
import logging
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gradwood.debug import NonFiniteError
from gradwood.nets.config import TrainConfig, clipping_on_resume
from gradwood.nets.data.batch import Batch
from gradwood.nets.distributed.replicas import Replicas, added_up
from gradwood.nets.state import modules, randomness
from gradwood.nets.state.parameter_list import Replacements
from gradwood.nets.step import finite_check, gradients, nonfinite_report
from gradwood.nets.step.window import LossOf, Window, share_of
from gradwood.optim.replacing import replace_parameters
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import current


class Updater:
    """Runs each batch backward, and steps the optimizer when a window closes.

    With `replicas`, each choice rests on losses and gradients that all the workers share.
    """

    def __init__(
        self,
        optimizer: Any,
        config: TrainConfig,
        device: torch.device,
        name_of: Callable[[Tensor], str],
    ) -> None:
        self.optimizer = optimizer
        self.updates = 0
        self.skipped = 0
        self.replicas: Replicas | None = None
        self._config = config
        self._device = device
        self._name_of = name_of
        self.window_length = max(config.gradient_accumulation_steps, 1)
        self._max_grad_norm = config.max_grad_norm
        self._scale = gradients.LossScale() if config.dtype is torch.float16 else None
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty
        self.parameters: list[Tensor] = []
        self._with_buffers: list[Module] = []
        self._window: Window | None = None
        self._step = 0
        self._baseline: finite_check.Baseline | None = None  # taken before a run's first update
        self._replaced: Replacements = {}  # since the last update

    @property
    def lr(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def set_lr(self, lr: float) -> None:
        if not 0 <= lr < math.inf:
            raise GradwoodError(f"The learning rate must be finite and 0 or more, not {lr!r}.")
        for group in self.optimizer.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(lr)
            else:
                group["lr"] = lr

    def watch(self, parameters: list[Tensor], roots: list[Module]) -> None:
        """Name what is trained. The optimizer may hold more, such as a loss's own parameters."""
        held = (tensor for group in self.optimizer.param_groups for tensor in group["params"])
        self.parameters = list(dict.fromkeys([*parameters, *held]))
        self._with_buffers = modules.with_buffers(roots)

    def replace(self, replacements: Replacements) -> None:
        replace_parameters(self.optimizer, replacements)
        self.parameters = [replacements.get(each, each) for each in self.parameters]
        for tensor in (*replacements, *replacements.values()):
            tensor.grad = None
        if self._baseline:
            self._baseline.replace(replacements)
        self._replaced |= replacements

    def _require_replacements_used(self) -> None:
        replaced, self._replaced = self._replaced, {}
        for old, new in replaced.items():
            if old.grad is not None and new.grad is None and old not in set(self.parameters):
                raise GradwoodError(
                    f"forward_fn still uses the tensor that was replaced as {self._name_of(new)}. "
                    "Make it read trainer.params, or copy the values in with copy_()."
                )

    def add(self, loss_of: LossOf, batch: Batch, size: float, step: int) -> tuple[float, float]:
        """Take in a batch, where `size` is that of all the workers' batches together.

        Return their loss and that size, or 0 for it if the loss doesn't count.
        """
        window, self._step = self._window, step
        if window is None:
            self._zero_gradients()
            window = self._window = Window(modules.save_buffers(self._with_buffers))
        closing, value = window.count + 1 >= self.window_length, 0.0
        if size:  # a mean over nothing is NaN, but no fault
            window.expected_size = window.expected_size or size * self.window_length
            loss = self._forward(loss_of, batch, window) if batch.size else None
            weight = self._weight(batch, window) * self._loss_scale
            if self.replicas:
                # Also a meeting point: no worker waits for gradients from one whose batch failed.
                value = added_up(0 if loss is None else loss.item() * batch.size)[0] / size
                if loss is not None:
                    if closing:
                        self.replicas.begin_average(self.parameters)
                    self._backward(loss, weight)
                if closing:
                    self._average(window)
            elif loss is not None:
                try:
                    value = self._backward(loss, weight)
                except (Exception, SystemExit) as error:  # as from anomaly mode, or a hook's check
                    self._explain(error, window)
                    raise
            window.size += size
            window.loss_sum += value * size
            if not math.isfinite(value):
                self._fault(window, f"The loss is {value}")
                size = 0
        window.count += 1
        if closing:
            self.close_window()
        return value, size

    def _forward(self, loss_of: LossOf, batch: Batch, window: Window) -> Tensor:
        window.replays.append((loss_of, batch, randomness.get_state(self._device, quick=True)))
        try:
            return loss_of(batch)
        except (Exception, SystemExit) as error:
            self._explain(error, window)
            raise

    def _explain(self, error: BaseException, window: Window) -> None:
        """Drop the window if a NaN caused the error. Otherwise only the failed batch leaves it."""
        gradients = [parameter.grad for parameter in self.parameters]
        buffers = modules.save_buffers(self._with_buffers)
        if nonfinite_report.add_blame(error, partial(self._replay_unscaled, window)):
            self._undo(window)
            self._window = None
            return
        window.replays.pop()
        modules.restore_buffers(buffers)
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient

    def _weight(self, batch: Batch, window: Window) -> float:
        """The workers' gradients are averaged, so each counts for that many times its share."""
        n_workers = self.replicas.size if self.replicas else 1
        return float(batch.size * n_workers / window.expected_size)

    def _average(self, window: Window) -> None:
        if self.replicas and not window.averaged:
            self.replicas.average(self.parameters)
            window.averaged = True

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
            norm = self._finish_gradients(window)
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
        if self._baseline and (spoiled := self._baseline.spoiled()) is not None:
            raise NonFiniteError(
                f"An update at or before step {self._step} left NaN or Inf in the weights, such as "
                f"{self._name_of(spoiled)}, though its loss and gradients were finite. No "
                f"checkpoint holds them. {nonfinite_report.ADVICE}"
            )

    def _finish_gradients(self, window: Window) -> float:
        self._average(window)
        factor = window.expected_size / window.size / self._loss_scale
        values = gradients.values_of(self.parameters)
        return gradients.rescale_and_clip(values, factor, self._max_grad_norm)

    def _update(self, window: Window) -> None:
        if self._replaced:
            self._require_replacements_used()
        self._baseline = self._baseline or finite_check.Baseline(self.parameters)
        if self._needs_closure:
            self.optimizer.step(self._closure(window))
        else:
            self.optimizer.step()
        self.updates += 1
        if self._scale is not None:
            self._scale.count_update()

    def _closure(self, window: Window) -> Callable[[], float]:
        """For LBFGS, which asks for the loss and gradients here, and then at other weights."""
        known = [window.loss_sum / window.size]

        def closure() -> float:
            if known:
                return known.pop()
            self._undo(window)
            window.averaged = False
            loss_sum = self._replay(window, self._loss_scale)
            self._finish_gradients(window)
            return added_up(loss_sum)[0] / window.size

        return closure

    def _replay(self, window: Window, loss_scale: float) -> float:
        """Run the window's batches again with the same random draws. Return their summed loss."""
        random_now, loss_sum = randomness.get_state(self._device), 0.0
        try:
            for loss_of, batch, random_state in window.replays:
                randomness.set_state(random_state, self._device)
                weight = self._weight(batch, window) * loss_scale
                loss_sum += self._backward(loss_of(batch), weight) * batch.size
        finally:
            randomness.set_state(random_now, self._device)
        return loss_sum

    def _fault(self, window: Window, what: str) -> None:
        self._undo(window)
        what = f"{what} at step {self._step}."
        # After spoiled weights no step could be sound, so there is no use in skipping.
        baseline = self._baseline
        spoiled = baseline.spoiled() if baseline else finite_check.first_with_nan(self.parameters)
        if self._config.on_nonfinite == "skip" and spoiled is None:
            if not self.skipped and not current().rank:
                warnings.warn(
                    f"{what} This update is skipped, as any like it will be.", stacklevel=2
                )
            self.skipped += not window.spoiled
            window.spoiled = True
            return

        self._window = None
        name = None if spoiled is None else self._name_of(spoiled)
        batches = [batch for _, batch, _ in window.replays]
        try:
            raise nonfinite_report.explained(
                what, name, batches, partial(self._replay_unscaled, window)
            )
        finally:
            self._undo(window)

    def _replay_unscaled(self, window: Window) -> None:
        self._undo(window)
        self._replay(window, 1.0)

    def _undo(self, window: Window) -> None:
        modules.restore_buffers(window.buffers)
        self._zero_gradients()

    def _zero_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """Every worker calls this, and gets the same."""
        self.require_finite_weights()  # or they would replace the last good checkpoint
        window, opened = self._window, None
        if window is not None:
            opened = window.state_dict(self.parameters, self._needs_closure)
            opened["buffers"] = modules.by_place(window.buffers, self._with_buffers)
        return {
            "optimizer_kind": _kind(self.optimizer),
            "optimizer": self.optimizer.state_dict(),
            "max_grad_norm": None if self._max_grad_norm is None else float(self._max_grad_norm),
            "counts": (self.updates, self.skipped),
            "scale": None if self._scale is None else vars(self._scale),
            "buffers": current().gather(self.buffers()),
            "windows": opened and current().gather(opened),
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
        # Version 1 does not say, and comes from a release that clipped to 1 unless told otherwise.
        self._max_grad_norm = clipping_on_resume(self._config, state.get("max_grad_norm", 1.0))
        if self._max_grad_norm != self._config.max_grad_norm and not current().rank:
            logging.getLogger("gradwood").warning(
                f"The run goes on clipping its gradients to {self._max_grad_norm}, as it began. "
                "TrainConfig(max_grad_norm=None) turns that off."
            )
        if self._scale is not None and state["scale"] is not None:
            self._scale = gradients.LossScale(**state["scale"])
        workers = current()
        self.load_buffers(state["buffers"][workers.rank % len(state["buffers"])])
        self._window = None
        if state["windows"]:
            opened = share_of(state["windows"], workers.rank, workers.size)
            self._window = Window(self._placed(opened["buffers"]))
            self._window.load_state_dict(opened, self.parameters, loss_of)

    def buffers(self) -> modules.PlacedBuffers:
        """Copy all buffers: also those outside a state_dict, or in a module that is only called."""
        return modules.by_place(modules.save_buffers(self._with_buffers), self._with_buffers)

    def load_buffers(self, buffers: modules.PlacedBuffers) -> None:
        modules.restore_buffers(self._placed(buffers))

    def _placed(self, buffers: modules.PlacedBuffers) -> list[modules.SavedBuffer]:
        return modules.from_places(buffers, self._with_buffers, self._device)


def _kind(optimizer: Any) -> str:
    return f"{type(optimizer).__module__.partition('.')[0]}'s {type(optimizer).__name__}"
