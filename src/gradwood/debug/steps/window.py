"""The batches and losses that a guarded model has seen since its last update."""

import math
import threading
from collections import deque
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from gradwood.debug.pytorch.listeners import Listener
from gradwood.debug.steps import module_numbers
from gradwood.debug.steps.module_numbers import ModuleNumbers, Numbers
from gradwood.debug.steps.replaying import StepFn
from gradwood.debug.steps.saved_step import SavedStep
from gradwood.debug.steps.tape import Tape
from gradwood.loop.pytorch import buffers, randomness

_MAX_BATCHES = 1024  # a loop that never updates must not fill the memory


class Entry(NamedTuple):
    iteration: int
    step_fn: StepFn
    batch: Any
    random: randomness.RandomState
    numbers: Numbers


class _AtBackward(BaseException):
    """Not an Exception, so that the program's own handlers let it through."""


class _StopAtBackward(Listener):
    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def calling_backward(self) -> None:
        if threading.get_ident() == self._thread:
            raise _AtBackward

    def starting_backward(self, loss: Tensor) -> None:
        self.calling_backward()


class Window:
    """Holds references to the batches, and a copy of the buffers from before the first."""

    def __init__(self, model: Module, with_buffers: list[Module], numbers: ModuleNumbers) -> None:
        self._model, self._with_buffers, self._numbers = model, with_buffers, numbers
        self.entries: deque[Entry] = deque(maxlen=_MAX_BATCHES)
        self.losses: deque[Tensor] = deque(maxlen=_MAX_BATCHES)  # one for each backward pass
        self.passed_at = -1  # the iteration of the latest backward pass
        self.buffers = buffers.save_buffers(with_buffers)
        self.autocast: torch.dtype | None = None
        self.is_used = False  # an update has been made or skipped

    def bad_loss(self) -> float | None:
        """The losses are read only now, so that a device never waits before a backward pass."""
        return next(
            (value for loss in self.losses if not math.isfinite(value := loss.item())), None
        )

    def was_discarded(self, parameters: list[Tensor]) -> bool:
        """Say whether the program has thrown away the gradients of the earlier passes."""
        if not self.losses:
            return False
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        return not gradients or (self.bad_loss() is not None and not any(map(torch.any, gradients)))

    def keep(self, entries: list[Entry]) -> None:
        self.entries = deque(entries, maxlen=_MAX_BATCHES)

    def run_forward(self, device: torch.device, parameters: list[Tensor]) -> None:
        """Run each batch again as far as its backward pass, so that no update is made."""
        with ExitStack() as stack:
            stack.callback(randomness.set_state, randomness.get_state(device), device)
            stack.callback(_StopAtBackward().listen().stop)
            stack.enter_context(torch.enable_grad())
            for parameter in parameters:  # the program may zero them in place, or freeze them
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
                stack.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            for entry in self.entries:
                randomness.set_state(entry.random, device)
                with module_numbers.applied(entry.numbers), suppress(_AtBackward):
                    entry.step_fn(entry.batch)

    def capture(self, optimizers: list[Any]) -> SavedStep:
        """Copy the state that the window began from."""
        now = buffers.save_buffers(self._with_buffers)
        buffers.restore_buffers(self.buffers)
        batches = [
            (iteration, step_fn.batch if isinstance(step_fn, Tape) else batch, random)
            for iteration, step_fn, batch, random, _ in self.entries
        ]
        numbers = [self._numbers.changing(entry.numbers) for entry in self.entries]
        try:
            return SavedStep.capture(self._model, optimizers, batches, self.autocast, numbers)
        finally:
            buffers.restore_buffers(now)
