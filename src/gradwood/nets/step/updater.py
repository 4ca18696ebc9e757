"""From batches to updates: accumulation windows, and the guard against non-finite values."""

import logging
import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gradwood.debug.health.history import SWEEP_INTERVAL
from gradwood.debug.record.blame import NonFiniteError
from gradwood.debug.record.scan import scan, unobserved
from gradwood.debug.steps import finite_check, module_numbers
from gradwood.debug.steps.finite_check import NonFiniteCounts, first_with_nan
from gradwood.debug.steps.module_numbers import Numbers
from gradwood.debug.tracing import add_blame, find_blame, mark_batch
from gradwood.loop.callbacks.schedule import set_rate
from gradwood.loop.pytorch import buffers, randomness
from gradwood.loop.pytorch.buffers import IndexedBuffers, SavedBuffer
from gradwood.nets.config import TrainConfig, clipping_on_resume
from gradwood.nets.data.batch import Batch
from gradwood.nets.data.forward import Loss
from gradwood.nets.distributed.replicas import Replicas, sum_over_workers
from gradwood.nets.state.parameter_list import Replacements
from gradwood.nets.step import gradients, nonfinite_report, optimizers
from gradwood.nets.step.accumulation import BatchLoss, Window, window_for_rank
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
        failures: nonfinite_report.Failures,
    ) -> None:
        self.optimizer = optimizer
        self.updates = 0
        self.skipped = self.skips_in_a_row = 0
        self.reports_loss = True  # to the health page
        self.replicas: Replicas | None = None
        self._config = config
        self._device = device
        self._failures, self._name_of = failures, failures.name_of
        self.before_update: Callable[[], None] | None = None
        self.after_update: Callable[[], None] | None = None
        self.grad_norm: float | None = None  # of the latest update, before clipping
        self.parts: dict[str, tuple[float, float]] = {}  # the latest batch's, with its size
        self.window_length = max(config.gradient_accumulation_steps, 1)
        self._max_grad_norm = config.max_grad_norm
        self._scale = gradients.LossScale() if config.dtype is torch.float16 else None
        self._needs_closure = self._keeps_batches = optimizers.needs_closure(optimizer)
        self.parameters: list[Tensor] = []
        self._with_buffers: list[Module] = []
        self._buffer_check = finite_check.BufferCheck()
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
        set_rate(self.optimizer, lr)

    def track(self, parameters: list[Tensor], roots: list[Module]) -> None:
        """Set what is trained. The optimizer may hold more, such as a loss's parameters."""
        held = (tensor for group in self.optimizer.param_groups for tensor in group["params"])
        self.parameters = list(dict.fromkeys([*parameters, *held]))
        self._with_buffers = buffers.with_buffers(roots)
        self._failures.numbers.track(roots)

    def replace(self, replacements: Replacements) -> None:
        for optimizer in optimizers.members_of(self.optimizer):
            replace_parameters(optimizer, replacements)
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
        window, self._step, self.parts = self._window, step, {}
        if window is None:
            self._zero_gradients()
            window = self._window = Window(buffers.save_buffers(self._with_buffers))
        closing, value = window.count + 1 >= self.window_length, 0.0
        if size:  # an empty batch's mean is NaN, which is not an error
            window.expected_size = window.expected_size or size * self.window_length
            loss, parts = self._forward(loss_of, batch, window) if batch.size else (None, {})
            weight = self._weight(batch, window) * self._loss_scale
            if self.replicas:
                # Also a barrier: no worker waits for gradients from one whose batch failed.
                own = 0 if loss is None else loss.item() * batch.size
                total, any_parts = sum_over_workers(own, bool(parts))
                value, parts = total / size, _mean_parts(parts, batch.size) if any_parts else {}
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
            else:
                self.parts = {name: (part, size) for name, part in parts.items()}
                if self.reports_loss:
                    self._failures.health.add_loss(step, value)
        window.count += 1
        if closing:
            self.close_window()
        return value, size

    def _forward(self, loss_of: BatchLoss, batch: Batch, window: Window) -> Loss:
        mark_batch(self._step, (batch.inputs, batch.targets))
        if numbers := self._failures.numbers.take():
            window.numbers += ((len(window.replays), numbers),)
        window.replays.append((loss_of, batch, randomness.get_state(self._device, quick=True)))
        try:
            return loss_of(batch)
        except (Exception, SystemExit) as error:
            self._explain(error, window)
            raise

    def _explain(self, error: BaseException, window: Window) -> None:
        """Drop the window if a NaN caused the error. Otherwise only the failed batch leaves it."""
        gradients = [parameter.grad for parameter in self.parameters]
        saved_buffers = buffers.save_buffers(self._with_buffers)
        if add_blame(error, partial(self._replay_unscaled, window)):
            self._roll_back(window)
            self._failures.record(error, partial(self._failures.capture, window, self._step))
            self._window = None
            return
        window.replays.pop()
        buffers.restore_buffers(saved_buffers)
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
    def loss_scale(self) -> float | None:
        return None if self._scale is None else self._scale.value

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
        self._window, updates = None, self.updates
        self._apply(window)
        self.skips_in_a_row = 0 if self.updates > updates else self.skips_in_a_row + 1
        if self.after_update is not None and self.updates > updates:
            self.after_update()

    def _apply(self, window: Window) -> None:
        if window.spoiled:
            return self._roll_back(window)
        if not window.size:
            return
        measured = self._finish_gradients(window)
        self.grad_norm = measured.norm
        if not math.isfinite(measured.norm) and self._scale is not None and self._scale.back_off():
            self._failures.health.add_skip(self._step)
            return self._zero_gradients()
        if self.before_update is not None:  # it may change the gradients, or repair them
            self.before_update()
            measured = gradients.measure(self.parameters)
            self.grad_norm = measured.norm
        if not math.isfinite(measured.norm):
            self._on_nonfinite(window, f"The gradient norm is {measured.norm}")
        elif window.buffers and (name := self._spoiled_buffer(window)):
            self._on_nonfinite(window, f"The buffer {name} is no longer finite")
        else:
            self._update(window, measured)

    def _spoiled_buffer(self, window: Window) -> str | None:
        forward = partial(self._replay, window, None, dict(window.numbers))
        buffer = self._buffer_check.spoiled(window.buffers, forward)
        name = None if buffer is None else self._name_of(buffer)
        if self.replicas and sum_over_workers(name is not None)[0]:
            return next(filter(None, current().gather(name)))
        return name

    def begin_run(self) -> None:
        self._window = self._initial_counts = None
        self.skips_in_a_row = 0

    def require_finite_weights(self) -> None:
        """No loss shows an overflow in the last update, or in rows that no batch looks up."""
        counts = self._initial_counts
        if not counts:
            return
        if (bad_weight := counts.first_increased()) is not None:
            spoiled = f"the weights, such as {self._name_of(bad_weight)}"
        elif (state := self._spoiled_state()) is not None:
            spoiled = f"the optimizer's state, such as {state}"
        else:
            return
        error = NonFiniteError(
            f"An update at or before step {self._step} left NaN or Inf in {spoiled}, though its "
            f"loss and gradients were finite. No checkpoint holds them. {nonfinite_report.ADVICE}"
        )
        self._failures.record(error, None)
        raise error

    def _spoiled_state(self) -> str | None:
        members = (it for it in optimizers.members_of(self.optimizer) if hasattr(it, "state"))
        with unobserved():
            names = (finite_check.spoiled_state(member, self._name_of) for member in members)
            return next(filter(None, names), None)

    def _finish_gradients(self, window: Window) -> gradients.Measured:
        self._average(window)
        factor = window.expected_size / window.size / self._loss_scale
        return gradients.measure(self.parameters, factor)

    def _update(self, window: Window, measured: gradients.Measured) -> None:
        clipped = measured.clip(self._max_grad_norm)
        with_gradients = [p for p in self.parameters if p.grad is not None]
        self._failures.health.add_update(
            self._step, with_gradients, measured.norms.tolist(), clipped
        )
        if self._replaced:
            self._require_replacements_used()
        self._initial_counts = self._initial_counts or NonFiniteCounts(self.parameters)
        if self._needs_closure:
            self.optimizer.step(self._closure(window))
        elif not clipped and finite_check.may_overflow_state(measured.norm, with_gradients):
            self._step_under_trace(window)
        else:
            self.optimizer.step()
        self.updates += 1
        if self._scale is not None:
            self._scale.count_update()
        if not self.updates % (10 * SWEEP_INTERVAL):  # a long run may take no checkpoints
            self.require_finite_weights()

    def _step_under_trace(self, window: Window) -> None:
        """Gradients whose squares overflow would freeze Adam's weights, with no other sign."""
        saved = self._failures.capture(window, self._step)
        blame = find_blame(lambda: self.optimizer.step() and None)
        if (state := self._spoiled_state()) is not None:
            error = NonFiniteError(
                f"The update at step {self._step} left Inf in the optimizer's state, such as "
                f"{state}: the gradient norm is {self.grad_norm:.3g}. Set max_grad_norm.",
                blame,
            )
            self._failures.record(error, None if current().rank else lambda: saved)
            raise error

    def _closure(self, window: Window) -> Callable[[], float]:
        """For LBFGS, which asks for the loss and gradients here, and then at other weights."""
        known = [window.loss_sum / window.size]

        def closure() -> float:
            if known:
                return known.pop()
            self._roll_back(window)
            window.averaged = False
            loss_sum = self._replay(window, self._loss_scale, {})
            self._finish_gradients(window).clip(self._max_grad_norm)
            return sum_over_workers(loss_sum)[0] / window.size

        return closure

    def _replay(
        self, window: Window, loss_scale: float | None, numbers: Mapping[int, Numbers]
    ) -> float:
        """Run the window's batches again with the same random draws. Return their summed loss.

        With no `loss_scale`, run only their forward passes.
        """
        random_now, loss_sum = randomness.get_state(self._device), 0.0
        try:
            first_step = self._step - len(window.replays) + 1
            for step, (loss_of, batch, random_state) in enumerate(window.replays, first_step):
                randomness.set_state(random_state, self._device)
                mark_batch(step, (batch.inputs, batch.targets))
                with module_numbers.applied(numbers.get(step - first_step, {})):
                    loss = loss_of(batch).total
                    if loss_scale is not None:
                        weight = self._weight(batch, window) * loss_scale
                        loss_sum += self._backward(loss, weight) * batch.size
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
            if not window.spoiled:
                self.skipped += 1
                self._failures.health.add_skip(self._step)
            window.spoiled = True
            return

        self._window = None
        name = None if bad_weight is None else self._name_of(bad_weight)
        batches = [batch for _, batch, _ in window.replays]
        replay = partial(self._replays_finite, window)
        try:
            error, is_ours = nonfinite_report.nonfinite_error(
                what, name, batches, replay, self._step
            )
        finally:
            self._roll_back(window)
        capture = partial(self._failures.capture, window, self._step)
        self._failures.record(error, capture if is_ours else None)
        raise error

    def _replay_unscaled(self, window: Window) -> float:
        self._roll_back(window)
        return self._replay(window, 1.0, dict(window.numbers))

    def _replays_finite(self, window: Window) -> bool:
        loss = self._replay_unscaled(window)
        with unobserved():
            return math.isfinite(loss) and not any(map(scan, gradients.values_of(self.parameters)))

    def _roll_back(self, window: Window) -> None:
        buffers.restore_buffers(window.buffers)
        self._zero_gradients()

    def _zero_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """Every worker calls this, and gets the same."""
        self.require_finite_weights()  # or they would replace the last good checkpoint
        window, saved = self._window, None
        if window is not None:
            saved = window.state_dict(self.parameters, self._keeps_batches)
            saved["buffers"] = buffers.by_index(window.buffers, self._with_buffers)
        return {
            "optimizer_kind": self._kind(),
            "optimizer": self.optimizer.state_dict(),
            "max_grad_norm": None if self._max_grad_norm is None else float(self._max_grad_norm),
            "counts": (self.updates, self.skipped),
            "scale": None if self._scale is None else vars(self._scale),
            "buffers": current().gather(self.buffers()),
            "windows": saved and current().gather(saved),
        }

    def _kind(self) -> str:
        return optimizers.kind_of(self.optimizer)

    def require_same_optimizer(self, state: dict[str, Any]) -> None:
        if state["optimizer_kind"] != self._kind():
            raise GradwoodError(
                f"Its optimizer is {state['optimizer_kind']}, and this one is "
                f"{self._kind()}. Use the same, or take only the weights with load()."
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
            self._window.load_state_dict(saved, self.parameters, loss_of, self._device)

    def buffers(self) -> IndexedBuffers:
        """Copy all buffers: also those outside a state_dict, or in a module that is only called."""
        return buffers.by_index(buffers.save_buffers(self._with_buffers), self._with_buffers)

    def load_buffers(self, indexed: IndexedBuffers) -> None:
        buffers.restore_buffers(self._from_indexed(indexed))

    def _from_indexed(self, indexed: IndexedBuffers) -> list[SavedBuffer]:
        return buffers.from_indexed(indexed, self._with_buffers, self._device)


def _mean_parts(parts: Mapping[str, float], size: float) -> dict[str, float]:
    """Average each part over the workers that have it, weighted by their batches' sizes."""
    gathered = current().gather((dict(parts), size))
    return {
        name: sum(theirs[name] * n for theirs, n in gathered if name in theirs)
        / sum(n for theirs, n in gathered if name in theirs)
        for name in dict.fromkeys(name for theirs, _ in gathered for name in theirs)
    }
