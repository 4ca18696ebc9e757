"""The check before each update, for a loop that is not the Trainer's."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.nn import Module

from gradwood.debug.health.history import SWEEP_INTERVAL
from gradwood.debug.pytorch.hints import NORM_OVERFLOW
from gradwood.debug.record.blame import Blame, NonFiniteError
from gradwood.debug.record.exceptions import may_be_guard
from gradwood.debug.record.frames import user_line
from gradwood.debug.record.scan import scan, stored
from gradwood.debug.steps import finite_check
from gradwood.debug.steps.batch_watcher import BatchWatcher, Hook
from gradwood.debug.steps.failure import record_failure
from gradwood.debug.steps.replaying import Replay, StepFn, listed
from gradwood.debug.steps.saved_step import SavedStep, tensors_of
from gradwood.debug.tracing import add_note
from gradwood.loop.pytorch import buffers
from gradwood.loop.pytorch.nests import loss_in
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath

_OUTSIDE_MODEL = (
    "No line is named: the guard can run again only the calls of the model, and PyTorch's from "
    "there to the loss. Put the loop's body in a function, and call guard.run(step_fn, batch)."
)
_NOT_REPEATED = (
    "A replay did not repeat it, so no line is named: the step has state of its own, or changes "
    "its inputs. Run the program with `gradwood debug` to find the line."
)
_OVERFLOW = (
    "Check the learning rate, Adam's eps, and any code of your own that changes the weights. "
    "`gradwood debug` would name the operation."
)


def guard(model: Module, optimizer: Any, *, directory: StrPath | None = ".") -> "Guard":
    """Check every update from now on, and raise `NonFiniteError` at one that would ruin the run.

    The failing step and a health page are then saved in `directory`, unless that is None.
    """
    return Guard(model, optimizer, directory)


class Guard(BatchWatcher):
    """Made by `guard`. A doubtful update is made on trial, and undone if it does harm."""

    def __init__(self, model: Module, optimizer: Any, directory: StrPath | None) -> None:
        self._optimizers = listed(optimizer)
        if (
            not isinstance(model, Module)
            or not self._optimizers
            or not all(isinstance(each, torch.optim.Optimizer) for each in self._optimizers)
        ):
            raise GradwoodError("guard takes a torch.nn.Module, and then its optimizer or a list.")
        if set(model.parameters()).isdisjoint(self._parameters()):
            raise GradwoodError("The optimizer holds none of the model's parameters.")
        super().__init__(model, self._optimizers)
        self._folder = None if directory is None else Path(directory).absolute()
        self._counts: finite_check.NonFiniteCounts | None = None  # taken before the first update
        self._buffers = finite_check.BufferCheck()
        self._trial: tuple[SavedStep, str | None] | None = None
        self._was_stepped = False  # since GradScaler's last step
        self._pending: tuple[list[Tensor], list[float], bool] | None = None  # for the health page
        self._step_line: tuple[str | None, int | None] = None, None  # of the first update
        self._clip_factor = 1.0
        self._norm_overflow: Blame | None = None
        for each in self._optimizers:
            self._undo.push(each.register_step_pre_hook(Hook(self._before_step)))
            self._undo.push(each.register_step_post_hook(Hook(self._after_step)))

    def run(self, step_fn: StepFn, batch: Any) -> Any:
        """Return `step_fn(batch)`. Any line of that function can then be blamed."""
        self.begin(step_fn, batch)
        try:
            result = step_fn(batch)
        except (Exception, SystemExit) as error:
            self.explain(error)
            raise
        if (loss := result if isinstance(result, float) else loss_in(result)) is not None:
            self.log_loss(loss)
        self._log_seen_loss()
        window = self._window
        if window.passed_at != self.iteration and not window.is_used:  # the program skipped it
            self._check_buffers(stopped=False)
            window.entries.pop()
        return result

    def close(self) -> None:
        """Remove the hooks, and look once more at the weights and the optimizer's state."""
        self.detach()
        if self.health.failure is None:
            self._sweep()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return self.close()
        self.detach()
        self.explain(error)

    def explain(self, error: BaseException) -> None:
        """If a NaN or Inf made PyTorch or the program raise, add a blame and save the step."""
        window = self._window
        if (
            hasattr(error, "blame")
            or window.is_used
            or not (window.entries and may_be_guard(error))
        ):
            return
        gradients = [(parameter, parameter.grad) for parameter in self._parameters()]
        buffers_now = buffers.save_buffers(self._with_buffers)
        step = window.capture(self._optimizers)
        blame, failure = self._replay(step, None if self._is_told else error)
        if blame is None or not isinstance(failure, type(error)):  # the program may carry on
            buffers.restore_buffers(buffers_now)
            for parameter, gradient in gradients:
                parameter.grad = gradient
        else:
            window.is_used = True
            vars(error)["blame"] = blame
            add_note(error, f"This may be why:\n{blame}")
            record_failure(error, blame, self.health, self._folder, lambda: step)

    def clipping(self, parameters: list[Tensor], max_norm: float, norm: Tensor) -> None:
        if self._is_replaying or set(parameters).isdisjoint(self._parameters()):
            return
        value = norm.item()
        if math.isfinite(value):
            self._clip_factor = min(float(max_norm) / (value + 1e-6), 1.0)
        elif not any(p.grad is not None and scan(p.grad) for p in parameters):
            self._norm_overflow = _blame_at(
                user_line(), "clip_grad_norm_", "the gradient norm", NORM_OVERFLOW, self.iteration
            )

    def scaler_stepped(self, scaler: torch.amp.GradScaler, optimizer: Any) -> None:
        if self._is_replaying or not any(optimizer is each for each in self._optimizers):
            return
        was_stepped, self._was_stepped = self._was_stepped, False
        if was_stepped:
            return
        self.health.add_skip(self.iteration)
        self._window.is_used, self._clip_factor, self._norm_overflow = True, 1.0, None
        is_hopeless = scaler.get_scale() <= 1
        if is_hopeless or self._spoiled_buffer() is not None:
            scaler.update()  # or it would refuse the replay's step
            self._check_buffers()
            self._fail("The gradients are not finite even with a loss scale of 1")

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._recorder.pause()
        if self._is_replaying or self._in_update:  # a subclass's step calls its base's
            return None
        closure = args[1] if args[1:] else kwargs.get("closure")
        if not callable(closure):
            return self._check_update(optimizer)

        def checked() -> Any:
            loss = closure()
            if not self._in_closure:  # a line search may try bad weights, and come back
                self._check_update(optimizer)
                self._in_closure = True
            return loss

        return args[:1], kwargs | {"closure": checked}

    def _check_update(self, optimizer: Any) -> None:
        self._recorder.pause()
        if getattr(optimizer, "found_inf", False):  # GradScaler asks a fused optimizer to skip
            return
        window, self._was_stepped = self._window, True
        factor, self._clip_factor = self._clip_factor, 1.0
        overflow, self._norm_overflow = self._norm_overflow, None
        if not self._is_told:
            self._log_seen_loss()
        if not window.is_used and (loss := window.bad_loss()) is not None:
            self._fail(f"The loss is {loss}")
        if overflow is not None:
            self._fail("The gradient norm overflows", overflow)
        pairs = [(p, p.grad) for p in self._parameters(optimizer) if p.grad is not None]
        parameters = [parameter for parameter, _ in pairs]
        gradients: list[Any] = [g if g.layout is torch.strided else stored(g) for _, g in pairs]
        norms = finite_check.norms_of(gradients).tolist() if gradients else []
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            factor *= float(scale)  # a fused optimizer unscales them itself
        norm = math.hypot(*norms)
        if math.isfinite(norm):
            self._check_buffers()
        if is_first := self._counts is None:
            self._counts = finite_check.NonFiniteCounts(self._parameters())
            self._step_line = user_line()
        if is_first or finite_check.may_overflow_state(norm, parameters):
            self._sweep()
            fault = f"The gradient norm is {norm}" if any(map(scan, gradients)) else None
            self._trial = window.capture(self._optimizers), fault
        if factor != 1:
            norms = [value / factor for value in norms]
        self._pending = parameters, norms, factor < 1 and scale is None
        if self._trial is None or math.isfinite(norm):
            self._count_update()
        self._in_update = True

    def _count_update(self) -> None:
        if self._pending is not None:
            self.health.add_update(max(self.iteration, 0), *self._pending)
        self._pending = None

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if self._is_replaying or not self._in_update:
            return
        self._in_update = self._in_closure = False
        self._window.is_used = True
        trial, self._trial = self._trial, None
        if trial is not None:
            step, fault = trial
            if spoiled := self._spoiled():
                what = fault or f"The update puts NaN or Inf in {spoiled}"
                self._fail(what, step=step)
            self._check_buffers(stopped=False)
            self._count_update()
        elif not self.health.updates % SWEEP_INTERVAL:
            self._sweep()

    def _spoiled_buffer(self) -> Tensor | None:
        def forward() -> None:
            with self._replaying():
                self._window.run_forward(self._device, self._parameters())

        return self._buffers.spoiled(self._window.buffers, forward)

    def _check_buffers(self, stopped: bool = True) -> None:
        if (buffer := self._spoiled_buffer()) is not None:
            self._fail(f"The buffer {self._name_of(buffer)} is no longer finite", stopped=stopped)

    def _spoiled(self) -> str | None:
        weight = self._counts.first_increased() if self._counts else None
        if weight is not None:
            return f"the parameter {self._name_of(weight)}"
        states = (finite_check.spoiled_state(each, self._name_of) for each in self._optimizers)
        return next((f"the optimizer's {state}" for state in states if state), None)

    def _sweep(self) -> None:
        """Catch harm from an update that gave no cause for a trial."""
        if spoiled := self._spoiled():
            name = f"{type(self._optimizers[0]).__name__}.step"
            error = NonFiniteError(
                f"An update at or before iteration {self.iteration} left NaN or Inf in {spoiled}, "
                "though its gradients were finite.",
                _blame_at(self._step_line, name, spoiled, _OVERFLOW, None),
            )
            capture = partial(self._window.capture, self._optimizers)
            record_failure(error, error.blame, self.health, self._folder, capture)
            raise error

    def _fail(
        self,
        what: str,
        fallback: Blame | None = None,
        step: SavedStep | None = None,
        stopped: bool = True,
    ) -> NoReturn:
        window, self._pending = self._window, None
        window.is_used, self._in_update, self._in_closure = True, False, False
        if step is None:
            self._sweep()  # weights that were bad already would be taken for bad data
        saved = step or window.capture(self._optimizers)
        blame = self._replay(saved)[0]
        if fallback is not None and (blame is None or not self._is_told):  # a tape has no clipping
            blame = fallback
        sentences = [f"{what} at iteration {self.iteration}."]
        sentences += ["The weights are as they were before it."] * stopped
        if blame is None:
            sentences.append(_NOT_REPEATED if self._is_told else _OUTSIDE_MODEL)
        elif blame.phase == "input" and not self._is_told:
            sentences.append(
                "What was computed before the model's call counts as data; see guard.run."
            )
        error = NonFiniteError(" ".join(sentences), blame)
        record_failure(error, blame, self.health, self._folder, lambda: saved)
        raise error

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        self._recorder.pause()
        self._is_replaying = True
        try:
            yield
        finally:
            self._is_replaying = False

    def _replay(
        self, step: SavedStep, ending: BaseException | None = None
    ) -> tuple[Blame | None, BaseException | None]:
        functions = [entry.step_fn for entry in self._window.entries]
        replay = Replay(step, functions, self._model, self._optimizers)
        with self._replaying():
            try:
                blame = replay.blame(ending)
            finally:
                step.restore(self._model, self._optimizers)
        return blame, replay.failure

    def _name_of(self, tensor: Tensor) -> str:
        names = (name for name, each in tensors_of(self._model).items() if each is tensor)
        return next(names, f"of shape {list(tensor.shape)}")


def _blame_at(
    line: tuple[str | None, int | None],
    operation: str,
    reached: str,
    hint: str,
    iteration: int | None,
) -> Blame:
    filename, lineno = line
    return Blame(
        phase="optimizer",
        operation=operation,
        filename=filename,
        lineno=lineno,
        reached=reached,
        hint=hint,
        iteration=iteration,
    )
