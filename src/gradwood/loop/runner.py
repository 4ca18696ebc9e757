"""The training loop."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter, time_ns
from typing import Any

import numpy as np

from gradwood.loop.callback import Callback, CallbackAction, CallbackContext, require_at_least
from gradwood.loop.files.checkpoint_names import checkpoint_at, is_last
from gradwood.loop.files.state_file import read_state, write_state, written_at
from gradwood.loop.history import MetricsTracker, TrainResult
from gradwood.loop.run_state import Destination, ResumePoint, Run
from gradwood.loop.signals import DeferredSignals
from gradwood.loop.trainable import Trainable
from gradwood.runtime import workers
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath, remove_partials
from gradwood.runtime.threads import stop_if_abandoned

Hook = Callable[[CallbackContext], Any]
State = dict[str, Any]

_STOP, _SKIP_EPOCH = CallbackAction.STOP, CallbackAction.SKIP_EPOCH
_EVENTS = [name for name in vars(Callback) if name.startswith("on_")]


def run(
    model: Trainable,
    max_epochs: int,
    callbacks: Iterable[Callback] = (),
    *,
    history: MetricsTracker | None = None,
    log_interval: int = 10,
    resume: StrPath | State | None = None,
) -> TrainResult:
    """Train until `max_epochs` epochs have passed or a callback stops it.

    Each epoch is recorded in `history`. `resume` is a checkpoint, or the folder of a `Checkpoint`.
    Among several workers, all must take the same number of steps.
    """
    require_at_least(0, max_epochs=max_epochs)
    require_at_least(1, log_interval=log_interval)
    history = MetricsTracker() if history is None else history
    return _Runner(model, max_epochs, list(callbacks), history, log_interval).execute(resume)


@dataclass
class _Position:
    """The current epoch, how many of its steps are done, and their weighted losses."""

    epoch: int = 0
    step: int = 0
    loss_sum: float = 0.0
    weight: float = 0.0


class _Runner(Run):
    """Drives one call of `run`."""

    def __init__(
        self,
        model: Trainable,
        max_epochs: int,
        callbacks: list[Callback],
        history: MetricsTracker,
        log_interval: int,
    ) -> None:
        super().__init__(model, history, log_interval)
        self._max_epochs = max_epochs
        self._workers = workers.current()
        is_first = not self._workers.rank
        self._callbacks = [cb for cb in callbacks if is_first or getattr(cb, "every_worker", True)]
        self._position = _Position()
        self._length: int | None = None
        self._loss: float | None = 0.0
        self._best_loss: float | None = None
        self._val_loss: float | None = None
        self._metrics: Mapping[str, float] = {}
        self._saved: dict[Destination, tuple[int, int]] = {}
        self._signals = DeferredSignals()
        self._started = perf_counter()
        self._hooks_by_event = {event: self._hooks(event) for event in _EVENTS}
        # Workers may have different callbacks, and must still agree at the same moments.
        events = {event for event, hooks in self._hooks_by_event.items() if hooks}
        self._hooked = set().union(*self._workers.gather(sorted(events)))

    def execute(self, resume: StrPath | State | None) -> TrainResult:
        saved = self._workers.on_first(lambda: _read(resume))  # other machines may lack the file
        callback_states = {} if saved is None else self._resume(*saved)
        with self._signals, ExitStack() as cleanup:
            # These may refer back to the run, which would keep the model's data alive.
            cleanup.callback(self._due_at_end.clear)
            cleanup.callback(self._saved.clear)
            for close in self._hooks("close"):
                cleanup.callback(close)  # type: ignore[call-arg]
            if self._sync(self._fire("on_train_begin")) is _STOP:
                return TrainResult(0, 0.0, 0.0, True, perf_counter() - self._started)
            for name, callback in self._stateful_callbacks():
                if name in callback_states:
                    callback.load_state_dict(callback_states[name])
            stopped, first_step = self.finished, self.history.steps
            undoable = self.model.step_is_atomic and self._workers.size == 1
            while not stopped and self._position.epoch < self._max_epochs:
                # Interrupt only if no progress is lost. The first step may be a long compilation.
                unsaved = self._due_at_end and self.history.steps > first_step
                self._signals.may_interrupt = undoable and not unsaved
                stopped = self.interrupted or not self._run_epoch()
            self._due += [path for path, is_wanted in self._due_at_end.items() if is_wanted()]
            self._sync(_STOP, write=True)
            self._sync(None)  # a barrier, until the checkpoint is complete
            if not self.interrupted:
                self._fire("on_train_end")
        final_loss = self.history.losses[-1] if self.history.losses else 0.0
        best_loss = final_loss if self._best_loss is None else self._best_loss
        elapsed = perf_counter() - self._started
        return TrainResult(self.history.epoch, final_loss, best_loss, stopped, elapsed)

    def _run_epoch(self) -> bool:
        """Run the current epoch, or the rest of it. Return whether training goes on."""
        position = self._position
        if "on_epoch_begin" in self._hooked and not position.step:  # else it has begun
            action = self._sync(self._fire("on_epoch_begin"))
            if action is _STOP:
                return False
            if action is _SKIP_EPOCH:
                self._position = _Position(position.epoch + 1)
                return True
        return self._run_steps() and self._end_epoch()

    def _run_steps(self) -> bool:
        position, history, model = self._position, self.history, self.model
        batches, self._length = model.batches(position.epoch, position.step)
        has_step_hooks = "on_step_begin" in self._hooked
        for batch in batches:
            if has_step_hooks and self._sync(self._fire("on_step_begin")) is _STOP:
                # The batch is drawn but not trained on, so no resume from here would be exact.
                self._due_at_end.clear()
                return False
            stop_if_abandoned()
            outcome = model.step(batch)
            if outcome is None:
                self._loss = None
            else:
                self._loss, weight = outcome
                if weight:
                    position.loss_sum += self._loss * weight
                    position.weight += weight
            position.step += 1
            history.steps += 1
            action = self._sync(self._fire("on_step_end", behind=1), write=True)
            # An epoch of one step, such as a boosting round, is finished and recorded.
            if action is _STOP or (self.interrupted and self._length != 1):
                return False
        return True

    def _end_epoch(self) -> bool:
        position, history = self._position, self.history
        evaluation = self.model.end_epoch()
        history.learning_rates.append(self.model.lr)
        loss = position.loss_sum / position.weight if position.weight else None
        if evaluation is None:
            self._val_loss, self._metrics = None, {}
        else:
            self._val_loss, self._metrics = evaluation.val_loss, evaluation.metrics
            if evaluation.loss is not None:
                loss = evaluation.loss
            if evaluation.val_loss is not None:
                history.val_losses.append(evaluation.val_loss)
            for name, value in evaluation.metrics.items():
                history.metrics.setdefault(name, []).append(value)
        if not position.step:
            loss = 0.0
        elif loss is None and self._loss is not None:  # every step was dropped
            loss = math.nan
        self._loss = loss
        if loss is not None:
            history.losses.append(loss)
            if loss < (math.inf if self._best_loss is None else self._best_loss):
                self._best_loss = loss
        history.epoch += 1
        action = None
        if self._val_loss is not None or self._metrics:
            action = self._fire("on_validation")
        if self._fire("on_epoch_end") is _STOP:
            action = _STOP
        self._position = _Position(position.epoch + 1)
        return self._sync(action, write=True) is not _STOP

    def _sync(self, action: CallbackAction | None, write: bool = False) -> CallbackAction | None:
        """Adopt any worker's action or signal. With `write`, write the checkpoints that are due."""
        due = self._take_due() if write and self._due else []
        signal, saving = self._signals.pending, bool(due)
        if self._workers.size > 1:
            votes = np.array([action is _STOP, action is _SKIP_EPOCH, bool(signal), saving], "i8")
            self._workers.add_up(votes)
            stop, skip, signalled, saving = votes.tolist()
            action = _STOP if stop else _SKIP_EPOCH if skip else None
            signal = max(self._workers.gather(signal or 0)) if signalled else None
        if signal:
            self.interrupted = True
            self._signals.adopt(signal)
        if saving:
            is_over = self._position.epoch >= self._max_epochs
            self._write(due, is_over or self.interrupted or action is _STOP)
        return action

    def _hooks(self, event: str) -> list[Hook]:
        """Return the hooks that do something, so that an event nobody wants costs nothing."""
        hooks = (getattr(callback, event, None) for callback in self._callbacks)
        no_op = getattr(Callback, event)
        return [hook for hook in hooks if hook and getattr(hook, "__func__", None) is not no_op]

    def _fire(self, event: str, behind: int = 0) -> CallbackAction | None:
        """Call every hook. `behind` is 1 for an event about the step that was just counted."""
        if not (hooks := self._hooks_by_event[event]):
            return None
        context = CallbackContext(
            self._position.epoch,
            self._max_epochs,
            self._position.step - behind,
            self._length,
            self.history.steps - behind,
            self._loss,
            self.model.lr,
            self._best_loss,
            self._val_loss,
            perf_counter() - self._started,
            self._metrics,
            self,
        )
        result = None
        for hook in hooks:
            action = hook(context)
            if action is None or action is CallbackAction.CONTINUE:
                continue
            if not isinstance(action, CallbackAction):
                name = getattr(hook, "__qualname__", hook)
                raise GradwoodError(f"{name} returned {action!r}. Return None or a CallbackAction.")
            if result is not _STOP:
                result = action
        return result

    def _stateful_callbacks(self) -> Iterator[tuple[str, Callback]]:
        """Name callbacks by class, so that adding or dropping one doesn't mix up their states."""
        seen: Counter[str] = Counter()
        for callback in self._callbacks:
            if hasattr(callback, "state_dict"):
                seen[kind := type(callback).__name__] += 1
                yield f"{kind} {seen[kind]}", callback

    def _take_due(self) -> list[Destination]:
        here = (self._position.epoch, self._position.step)
        due, self._due = dict.fromkeys(self._due), []
        return [] if self._workers.rank else [path for path in due if self._saved.get(path) != here]

    def _write(self, destinations: list[Destination], ended: bool) -> None:
        """Called on every worker, since a model's state may be spread over them."""
        state = {
            "kind": self.model.kind,
            "position": vars(self._position),
            "ended": ended,
            "history": vars(self.history),
            "latest": (self._loss, self._val_loss, self._metrics),
            "model": self.model.state_dict(),
            "callbacks": {name: cb.state_dict() for name, cb in self._stateful_callbacks()},
        }
        now = time_ns()
        for destination in destinations:
            if callable(destination):
                destination(state)
            else:
                if destination not in self._saved:
                    remove_partials(destination)
                    for files in self.files.values():
                        files.rename_earlier()
                write_state(destination, state, now)
            self._saved[destination] = (self._position.epoch, self._position.step)

    def _resume(self, file: Path | None, written: int, state: State) -> State:
        """Load the model and the position, and return the callbacks' states."""
        path = file or "the checkpoint"
        misfit = f"{path} is damaged or does not fit this run: "
        try:
            kind, model_state = state["kind"], state["model"]
            self._position = _Position(**state["position"])
            history = replace(self.history, **state["history"])
            self._loss, self._val_loss, self._metrics = state["latest"]
            callback_states = dict(state["callbacks"])
        except (KeyError, TypeError, ValueError) as error:  # the block only unpacks the record
            raise GradwoodError(f"{misfit}{error!r}.") from error
        try:
            if kind != self.model.kind:
                raise GradwoodError("It was written for another kind of model.")
            self.model.load_state_dict(model_state)
        except GradwoodError as error:
            raise GradwoodError(f"Can't resume from {path}. ", error) from error
        except (LookupError, ValueError) as error:
            raise GradwoodError(f"{misfit}{error!r}.") from error
        vars(self.history).update(vars(history))
        self.resumed_from = ResumePoint(file, written, bool(state.get("ended")))
        self.is_fork = file is not None and not is_last(file)
        self.finished = bool(state.get("finished"))
        return callback_states


def _read(source: StrPath | State | None) -> tuple[Path | None, int, State] | None:
    if source is None:
        return None
    if isinstance(source, dict):
        return None, 0, source
    path = checkpoint_at(source)
    return path, written_at(path), read_state(path)  # the time first: a live run may replace it
