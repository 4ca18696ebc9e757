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
from gradwood.nets.distributed.replicas import Replicas, sum_over_workers
from gradwood.nets.state import modules, randomness
from gradwood.nets.state.parameter_list import Replacements
from gradwood.nets.step import gradients, nonfinite_report
from gradwood.nets.step.accumulation import BatchLoss, Window, window_for_rank
from gradwood.nets.step.finite_check import NonFiniteCounts, first_with_nan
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
        self._initial_counts: NonFiniteCounts | None = None  # taken before a run's first update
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

    def track(self, parameters: list[Tensor], roots: list[Module]) -> None:
        """Set what is trained. The optimizer may hold more, such as a loss's parameters."""
        held = (tensor for group in self.optimizer.param_groups for tensor in group["params"])
        self.parameters = list(dict.fromkeys([*parameters, *held]))
        self._with_buffers = modules.with_buffers(roots)

    def replace(self, replacements: Replacements) -> None:
        replace_parameters(self.optimizer, replacements)
        self.parameters = [replacements.get(p, p) for p in self.parameters]
        for tensor in (*replacements, *replacements.values()):
            tensor.grad = None
        if self._initial_counts:
            self._initial_counts.replace(replacements)
        self._replaced |= replacements

    def _require_replacements_used(self) -> None:
        replaced, self._replaced = self._replaced, {}
        for old, new in replaced.items():
            if old.grad is not None and new.grad is None and old not in set(self.parameters):
                raise GradwoodError(
                    f"forward_fn still uses the tensor that was replaced as {self._name_of(new)}. "
                    "Make it read trainer.params, or copy the values in with copy_()."
                )

    def add(self, loss_of: BatchLoss, batch: Batch, size: float, step: int) -> tuple[float, float]:
        """Add a batch to the window, where `size` is that of all the workers' batches together.

        Return their loss and that size, or 0 for it if the loss doesn't count.
        """
        window, self._step = self._window, step
        if window is None:
            self._zero_gradients()
            window = self._window = Window(modules.save_buffers(self._with_buffers))
        closing, value = window.count + 1 >= self.window_length, 0.0
        if size:  # an empty batch's mean is NaN, which is not an error
            window.expected_size = window.expected_size or size * self.window_length
            loss = self._forward(loss_of, batch, window) if batch.size else None
            weight = self._weight(batch, window) * self._loss_scale
            if self.replicas:
                # Also a barrier: no worker waits for gradients from one whose batch failed.
                value = sum_over_workers(0 if loss is None else loss.item() * batch.size)[0] / size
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
                self._on_nonfinite(window, f"The loss is {value}")
                size = 0
        window.count += 1
        if closing:
            self.close_window()
        return value, size

    def _forward(self, loss_of: BatchLoss, batch: Batch, window: Window) -> Tensor:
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
            self._roll_back(window)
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
        """Apply the gradients gathered so far, if there are any and they are finite."""
        window = self._window
        if window is None:
            return
        self._window = None
        if window.spoiled:
            self._roll_back(window)
        elif window.size:
            norm = self._finish_gradients(window)
            if math.isfinite(norm):
                self._update(window)
            elif self._scale is not None and self._scale.back_off():
                self._zero_gradients()
            else:
                self._on_nonfinite(window, f"The gradient norm is {norm}")

    def begin_run(self) -> None:
        self._window = self._initial_counts = None

    def require_finite_weights(self) -> None:
        """No loss shows an overflow in the last update, or in rows that no batch looks up."""
        counts = self._initial_counts
        if counts and (bad_weight := counts.first_increased()) is not None:
            raise NonFiniteError(
                f"An update at or before step {self._step} left NaN or Inf in the weights, such as "
                f"{self._name_of(bad_weight)}, though its loss and gradients were finite. No "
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
        self._initial_counts = self._initial_counts or NonFiniteCounts(self.parameters)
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
            self._roll_back(window)
            window.averaged = False
            loss_sum = self._replay(window, self._loss_scale)
            self._finish_gradients(window)
            return sum_over_workers(loss_sum)[0] / window.size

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

    def _on_nonfinite(self, window: Window, what: str) -> None:
        self._roll_back(window)
        what = f"{what} at step {self._step}."
        # Once the weights are not finite, every step fails, so skipping is useless.
        counts = self._initial_counts
        bad_weight = counts.first_increased() if counts else first_with_nan(self.parameters)
        if self._config.on_nonfinite == "skip" and bad_weight is None:
            if not self.skipped and not current().rank:
                message = f"{what} This update is skipped, as any like it will be."
                warnings.warn(message, stacklevel=2)
            self.skipped += not window.spoiled
            window.spoiled = True
            return

        self._window = None
        name = None if bad_weight is None else self._name_of(bad_weight)
        batches = [batch for _, batch, _ in window.replays]
        replay = partial(self._replay_unscaled, window)
        try:
            raise nonfinite_report.nonfinite_error(what, name, batches, replay)
        finally:
            self._roll_back(window)

    def _replay_unscaled(self, window: Window) -> None:
        self._roll_back(window)
        self._replay(window, 1.0)

    def _roll_back(self, window: Window) -> None:
        modules.restore_buffers(window.buffers)
        self._zero_gradients()

    def _zero_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """Every worker calls this, and gets the same."""
        self.require_finite_weights()  # or they would replace the last good checkpoint
        window, saved = self._window, None
        if window is not None:
            saved = window.state_dict(self.parameters, self._needs_closure)
            saved["buffers"] = modules.by_index(window.buffers, self._with_buffers)
        return {
            "optimizer_kind": _kind(self.optimizer),
            "optimizer": self.optimizer.state_dict(),
            "max_grad_norm": None if self._max_grad_norm is None else float(self._max_grad_norm),
            "counts": (self.updates, self.skipped),
            "scale": None if self._scale is None else vars(self._scale),
            "buffers": current().gather(self.buffers()),
            "windows": saved and current().gather(saved),
        }

    def require_same_optimizer(self, state: dict[str, Any]) -> None:
        if state["optimizer_kind"] != _kind(self.optimizer):
            raise GradwoodError(
                f"Its optimizer is {state['optimizer_kind']}, and this one is "
                f"{_kind(self.optimizer)}. Use the same, or take only the weights with load()."
            )

    def load_state_dict(self, state: dict[str, Any], loss_of: BatchLoss) -> None:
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
            saved = window_for_rank(state["windows"], workers.rank, workers.size)
            self._window = Window(self._from_indexed(saved["buffers"]))
            self._window.load_state_dict(saved, self.parameters, loss_of)

    def buffers(self) -> modules.IndexedBuffers:
        """Copy all buffers: also those outside a state_dict, or in a module that is only called."""
        return modules.by_index(modules.save_buffers(self._with_buffers), self._with_buffers)

    def load_buffers(self, buffers: modules.IndexedBuffers) -> None:
        modules.restore_buffers(self._from_indexed(buffers))

    def _from_indexed(self, buffers: modules.IndexedBuffers) -> list[modules.SavedBuffer]:
        return modules.from_indexed(buffers, self._with_buffers, self._device)


def _kind(optimizer: Any) -> str:
    return f"{type(optimizer).__module__.partition('.')[0]}'s {type(optimizer).__name__}"
