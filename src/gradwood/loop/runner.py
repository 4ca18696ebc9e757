"""The training loop."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from time import perf_counter, time_ns
from typing import Any

import numpy as np

from gradwood.loop.callback import (
    EVENTS,
    Callback,
    CallbackAction,
    CallbackContext,
    require_at_least,
    require_known_hooks,
)
from gradwood.loop.files.checkpoint_names import checkpoint_at, is_last
from gradwood.loop.files.state_file import read_state, write_state, written_at
from gradwood.loop.history import MetricsTracker, TrainResult
from gradwood.loop.run_state import Destination, ResumePoint, Run
from gradwood.loop.signals import DeferredSignals
from gradwood.loop.trainable import Evaluation, Trainable
from gradwood.runtime import workers
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath, remove_partials
from gradwood.runtime.threads import stop_if_abandoned

Hook = Callable[[CallbackContext], Any]
State = dict[str, Any]

_STOP, _SKIP_EPOCH = CallbackAction.STOP, CallbackAction.SKIP_EPOCH
_MAX_SKIPS = 1000  # in a row


def run(
    model: Trainable,
    max_epochs: int | None,
    callbacks: Iterable[Callback] = (),
    *,
    history: MetricsTracker | None = None,
    log_interval: int = 10,
    resume: StrPath | State | None = None,
    max_steps: int | None = None,
    validate_every: int | None = None,
) -> TrainResult:
    """Train until `max_epochs` epochs or `max_steps` updates have passed, or a callback stops it.

    Scores are recorded in `history` after each epoch, or else every `validate_every` updates.
    `resume` is a checkpoint, or the folder of a `Checkpoint`. Among several workers, all must take
    the same number of steps.
    """
    if max_epochs is None and max_steps is None:
        raise GradwoodError("Say how long to train: give max_epochs, max_steps or both.")
    for name, count in ("max_steps", max_steps), ("validate_every", validate_every):
        if count is not None and not isinstance(count, Integral):
            raise GradwoodError(f"{name} must be a whole number of updates, not {count!r}.")
    require_at_least(0, max_epochs=max_epochs, max_steps=max_steps)
    require_at_least(1, log_interval=log_interval, validate_every=validate_every)
    history = MetricsTracker() if history is None else history
    limits = _Limits(math.inf if max_epochs is None else max_epochs, max_steps, validate_every)
    return _Runner(model, limits, list(callbacks), history, log_interval).execute(resume)


@dataclass(frozen=True)
class _Limits:
    max_epochs: Any  # a whole number, or infinity
    max_steps: int | None
    validate_every: int | None


@dataclass
class _Position:
    """The current epoch, its steps that are done, and the weighted losses not yet recorded."""

    epoch: int = 0
    step: int = 0
    loss_sum: float = 0.0
    weight: float = 0.0
    part_sums: dict[str, tuple[float, float]] = field(default_factory=dict)
    was_last_step: bool = False  # of the epoch, whose end is still to come
    first_update: int = 0  # the model's count when the run began
    scored_at: int = 0  # the run's count of updates at the latest record

    def add_parts(self, parts: Mapping[str, tuple[float, float]]) -> None:
        for name, (value, weight) in parts.items():
            total, total_weight = self.part_sums.get(name, (0.0, 0.0))
            self.part_sums[name] = total + value * weight, total_weight + weight

    def next_epoch(self) -> None:
        self.epoch, self.step, self.was_last_step = self.epoch + 1, 0, False


class _Runner(Run):
    """Drives one call of `run`."""

    def __init__(
        self,
        model: Trainable,
        limits: _Limits,
        callbacks: list[Callback],
        history: MetricsTracker,
        log_interval: int,
    ) -> None:
        super().__init__(model, history, log_interval)
        self._limits = limits
        self._by_steps = limits.max_steps is not None or limits.validate_every is not None
        for callback in callbacks:
            require_known_hooks(callback)
        self._workers = workers.current()
        is_first = not self._workers.rank
        self._callbacks = [cb for cb in callbacks if is_first or getattr(cb, "every_worker", True)]
        self._position = _Position(first_update=model.updates(history.steps))
        self._length: int | None = None
        self._loss: float | None = 0.0
        self._best_loss: float | None = None
        self._val_loss: float | None = None
        self._metrics: Mapping[str, float] = {}
        self._parts: Mapping[str, float] = {}
        self._deferred: CallbackAction | None = None  # from a hook within a step or an evaluation
        self._saved: dict[Destination, tuple[int, int]] = {}
        self._signals = DeferredSignals()
        self._started = perf_counter()
        self._hooks_by_event = {event: self._hooks(event) for event in EVENTS}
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
            cleanup.callback(self.model.notify_of_updates, None, None)
            self.model.notify_of_updates(*map(self._notifier, ("on_update_begin", "on_update_end")))
            for close in self._hooks("close"):
                cleanup.callback(close)  # type: ignore[call-arg]
            if self._sync(self._fire("on_train_begin")) is _STOP:
                return TrainResult(0, 0.0, 0.0, True, perf_counter() - self._started)
            for name, callback in self._stateful_callbacks():
                if name in callback_states:
                    callback.load_state_dict(callback_states[name])
            stopped = self._sync(_STOP if self.finished else None) is _STOP
            first_step = self.history.steps
            undoable = self.model.step_is_atomic and self._workers.size == 1
            while not stopped and not self._is_over():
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

    def _updates(self) -> int:
        return self.model.updates(self.history.steps) - self._position.first_update

    def _is_out_of_steps(self) -> bool:
        return self._limits.max_steps is not None and self._updates() >= self._limits.max_steps

    def _is_over(self) -> bool:
        if self._position.epoch >= self._limits.max_epochs:
            return True
        return self._is_out_of_steps() and not self._position.was_last_step

    def _is_interval_over(self) -> bool:
        every, scored_at = self._limits.validate_every, self._position.scored_at
        is_due = every is not None and self._updates() // every > scored_at // every
        return is_due or self._is_out_of_steps()

    def _run_epoch(self) -> bool:
        """Run the current epoch, or the rest of it. Return False if the run was stopped."""
        position = self._position
        if "on_epoch_begin" in self._hooked and not position.step:  # else it has begun
            action = self._sync(self._fire("on_epoch_begin"))
            if action is _STOP:
                return False
            if action is _SKIP_EPOCH:
                position.next_epoch()
                return True
        return self._run_steps() and (self._is_over() or self._end_epoch())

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
                parts = model.details().parts
                self._parts = {name: value for name, (value, _) in parts.items()}
                position.add_parts(parts)
            position.step += 1
            position.was_last_step = position.step == self._length
            history.steps += 1
            action = self._fire("on_step_end", behind=1)
            if self._by_steps and not position.was_last_step and self._is_interval_over():
                self._record(self._evaluate(None))
                self._defer("on_interval_end")
            action = self._sync(action, write=True)
            # An epoch of one step, such as a boosting round, is finished and recorded.
            if action is _STOP or (self.interrupted and self._length != 1):
                return False
            if self._by_steps:
                if self._is_over():
                    break
                self._require_progress()
        return True

    def _require_progress(self) -> None:
        if self._limits.max_epochs == math.inf and self.model.skips_in_a_row() >= _MAX_SKIPS:
            raise GradwoodError(
                f"{_MAX_SKIPS:,} updates in a row were skipped, so max_steps may never be reached. "
                'Check that the batches are not empty, and use on_nonfinite="raise" to find a NaN.'
            )

    def _end_epoch(self) -> bool:
        position, limits = self._position, self._limits
        evaluation = self.model.end_epoch()
        position.add_parts(self.model.details().parts)  # of an update that it has just made
        if not position.step and limits.max_epochs == math.inf and limits.max_steps is not None:
            raise GradwoodError("An epoch had no batches, so max_steps would never be reached.")
        is_last = position.epoch + 1 >= limits.max_epochs and self._updates() > position.scored_at
        scored = limits.validate_every is None or is_last or self._is_interval_over()
        evaluation = self._evaluate(evaluation) if scored else None
        self.history.epoch += 1
        if scored:
            self._record(evaluation)
        action = self._fire("on_epoch_end", scored=scored)
        position.next_epoch()
        return self._sync(action, write=True) is not _STOP

    def _evaluate(self, given: Evaluation | None) -> Evaluation | None:
        if not self.model.validates:
            return given
        self._defer("on_validation_begin")
        return self.model.evaluate()

    def _record(self, evaluation: Evaluation | None) -> None:
        """Record an evaluation, and the training losses since the last record."""
        position, history = self._position, self.history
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
        self._parts = {name: total / weight for name, (total, weight) in position.part_sums.items()}
        for name, value in self._parts.items():
            history.metrics.setdefault(name, []).append(value)
        position.loss_sum, position.weight, position.part_sums = 0.0, 0.0, {}
        position.scored_at = self._updates()
        if self._val_loss is not None or self._metrics:
            self._defer("on_validation")

    def _notifier(self, event: str) -> Callable[[], None] | None:
        return partial(self._defer, event) if self._hooks_by_event[event] else None

    def _defer(self, event: str) -> None:
        """Fire an event whose STOP takes effect once the step or the epoch is complete."""
        if self._fire(event) is _STOP:
            self._deferred = _STOP

    def _sync(self, action: CallbackAction | None, write: bool = False) -> CallbackAction | None:
        """Adopt any worker's action or signal. With `write`, write the checkpoints that are due."""
        action, self._deferred = self._deferred or action, None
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
            self._write(due, self._is_over() or self.interrupted or action is _STOP)
        return action

    def _hooks(self, event: str) -> list[Hook]:
        """Return the hooks that do something, so that an event nobody wants costs nothing."""
        hooks = (getattr(callback, event, None) for callback in self._callbacks)
        no_op = getattr(Callback, event)
        return [hook for hook in hooks if hook and getattr(hook, "__func__", None) is not no_op]

    def _fire(self, event: str, behind: int = 0, scored: bool = True) -> CallbackAction | None:
        """Call every hook. `behind` is 1 for an event about the step that was just counted."""
        if not (hooks := self._hooks_by_event[event]):
            return None
        details = self.model.details()
        context = CallbackContext(
            self._position.epoch,
            self._limits.max_epochs,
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
            self._updates(),
            self._limits.max_steps,
            scored,
            self._parts,
            details.batch,
            details.grad_norm,
            details.loss_scale,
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
