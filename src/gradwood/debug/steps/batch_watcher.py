"""Following a loop's batches and losses, so that those since the last update can be run again."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gradwood.debug.health.history import Health
from gradwood.debug.pytorch.listeners import Listener
from gradwood.debug.steps.module_numbers import ModuleNumbers
from gradwood.debug.steps.replaying import StepFn
from gradwood.debug.steps.saved_step import tensors_of
from gradwood.debug.steps.tape import Recorder, Tape
from gradwood.debug.steps.window import Entry, Window
from gradwood.debug.torch_internals import current_node
from gradwood.loop.pytorch import buffers, randomness
from gradwood.loop.pytorch.nests import loss_in, tensors_in


class BatchWatcher(Listener, ABC):
    """Is told of each batch by `begin`, or else tapes the model's calls."""

    def __init__(self, model: Module, optimizers: list[Any]) -> None:
        self.health = Health(partial(tensors_of, model))
        self.iteration = -1  # the index of the latest batch
        self.autocast: torch.dtype | None = None  # that the model turns on itself
        self._model, self._optimizers = model, optimizers
        self._with_buffers = buffers.with_buffers([model])
        self._numbers = ModuleNumbers()
        self._numbers.track([model])
        self._window = Window(model, self._with_buffers, self._numbers)
        self._is_told = self._is_replaying = self._in_closure = self._in_update = False
        self._unlogged: Tensor | None = None  # the latest loss, unless log_loss gives a better one
        self._logged_at = -1
        self._recorder = Recorder()
        self._calls: list[int | None] = []  # the places on the tape of those still running
        self._undo = ExitStack()
        self._hook(model, self._undo)
        # A program may call only parts, as a GAN's does. These go once the whole model is called.
        self._part_hooks = self._undo.enter_context(ExitStack())
        for part in _parts_of(model):
            self._hook(part, self._part_hooks)
        self._undo.callback(self.listen().stop)
        self._undo.callback(self._recorder.pause)

    def _hook(self, module: Module, undo: ExitStack) -> None:
        if isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
            return
        before, after = Hook(self._before_call), Hook(self._after_call)
        undo.push(module.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
        undo.push(module.register_forward_hook(after, always_call=True))

    @property
    def _device(self) -> torch.device:
        return next(p for group in self._optimizers[0].param_groups for p in group["params"]).device

    @abstractmethod
    def _check_buffers(self, stopped: bool = True) -> None:
        """Called before batches are forgotten, since one of them may have spoiled a buffer."""

    def detach(self) -> None:
        self._undo.close()

    def begin(self, step_fn: StepFn, batch: Any) -> None:
        """Note the batch that is about to be trained on, and how to do that again."""
        self._is_told, self._recorder.tape = True, None
        self._recorder.pause()
        self._part_hooks.close()
        self._add(step_fn, batch)

    def log_loss(self, loss: Tensor | float) -> None:
        """Give the health page the batch's loss, in place of the one that goes backward."""
        if not self._is_replaying:
            self._logged_at, self._unlogged = self.iteration, None
            value = loss.item() if isinstance(loss, Tensor) else float(loss)
            self.health.add_loss(max(self.iteration, 0), value)

    def _add(self, step_fn: StepFn, batch: Any) -> None:
        self._log_seen_loss()
        if self._window.is_used or not self._window.entries:
            self._window = Window(self._model, self._with_buffers, self._numbers)
            self._window.autocast = self.autocast
        self._in_update = False
        self.iteration += 1
        random = randomness.get_state(self._device, quick=True)
        self._window.entries.append(
            Entry(self.iteration, step_fn, batch, random, self._numbers.take())
        )
        if torch.is_autocast_enabled(self._device.type):
            self._window.autocast = torch.get_autocast_dtype(self._device.type)

    def _before_call(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_ignored = self._is_told or self._is_replaying or self._in_closure or self._calls
        if is_ignored or not torch.is_grad_enabled() or current_node() is not None:
            return self._calls.append(None)
        self._recorder.pause()
        if model is self._model:
            self._part_hooks.close()
        tape, entries = self._recorder.tape, self._window.entries
        is_open = tape is not None and not tape.is_finished and not self._window.is_used
        if tape and is_open and tape.is_doubted:  # the program has skipped that batch
            self._check_buffers(stopped=False)
            entries.pop()
            is_open = False
        elif tape and is_open and tape.is_abandoned(self._model.training):
            entries.pop()
            self.iteration, self._unlogged, is_open = self.iteration - 1, None, False
        if tape is None or not is_open:
            tape = self._recorder.tape = Tape(self._device, self._model.training)
            self._add(tape, None)
        self._calls.append(tape.add(model, args, kwargs))

    def _after_call(self, model: Module, args: tuple[Any, ...], outputs: Any) -> None:
        call, tape = self._calls.pop() if self._calls else None, self._recorder.tape
        if call is not None and tape is not None and outputs is not None:
            tape.returned(call, tensors_in(outputs))
            if (loss := loss_in(outputs)) is not None:
                self._unlogged = loss.detach()
            self._recorder.start()

    def scaling(self, loss: Tensor) -> None:
        """The first form of an iteration's loss is the one least divided or scaled."""
        if self._recorder.tape is not None and not self._is_replaying:
            self._recorder.tape.finish(loss)
        if self._unlogged is None and self._logged_at != self.iteration and not self._is_replaying:
            self._unlogged = loss.detach()

    def _log_seen_loss(self) -> None:
        if self._unlogged is not None:
            self.log_loss(self._unlogged)

    def calling_backward(self) -> None:
        self._recorder.pause()  # or clipping would pay for it, once for each parameter

    def starting_backward(self, loss: Tensor) -> None:
        if self._recorder.tape is None and not (
            self._is_told or self._is_replaying or self._in_closure
        ):
            seen, self._unlogged = self._unlogged, None
            self._add(lambda _: None, None)  # no module was called
            self._unlogged = seen
        window = self._window
        if self._is_replaying or self._in_closure or window.is_used or not window.entries:
            return
        if window.was_discarded(self._parameters()):
            self._check_buffers(stopped=False)
            later = [entry for entry in window.entries if entry.iteration > window.passed_at]
            window.keep(later or [window.entries[-1]])
            window.losses.clear()
        self.scaling(loss)
        window.losses.append(loss.detach())
        window.passed_at = self.iteration

    def _parameters(self, optimizer: Any = None) -> list[Tensor]:
        optimizers = self._optimizers if optimizer is None else [optimizer]
        return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def _parts_of(model: Module) -> list[Module]:
    """Its children, and in place of one that can't be called, such as a ModuleList, that one's."""
    parts = []
    for child in model.children():
        parts += (
            _parts_of(child)
            if getattr(child.forward, "__func__", None) is Module.forward
            else [child]
        )
    return list(dict.fromkeys(parts))


class Hook:
    """A hook that a copy or a pickle of its model holds as one that does nothing."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function and torch.compiler.disable(function)

    def __call__(self, *args: Any) -> Any:
        return None if self._function is None else self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()
