"""The base classes of the callbacks that log scores."""

from abc import ABC, abstractmethod

from gradwood.loop.callback import Callback, CallbackContext, require_at_least
from gradwood.loop.history import MetricsTracker
from gradwood.loop.run_state import Run


class Logger(Callback, ABC):
    """Calls `write` every `log_interval` steps, and whenever scores are recorded.

    Where an epoch is one step, its end is that step's line, and the run's last is always written.
    """

    every_worker = False

    def __init__(self, log_interval: int | None = None) -> None:
        require_at_least(1, log_interval=log_interval)
        self.log_interval = log_interval
        self._interval = log_interval or 10
        self._unwritten: CallbackContext | None = None

    @abstractmethod
    def write(self, context: CallbackContext, steps: int, scores: dict[str, float]) -> None:
        """Write one line, for the moment when `steps` steps were done."""

    def on_train_begin(self, context: CallbackContext) -> None:
        self._interval = self.log_interval or context.run.log_interval
        self._unwritten = None

    def on_step_end(self, context: CallbackContext) -> None:
        steps = context.global_step + 1
        if steps % self._interval == 0 and context.steps_per_epoch != 1:
            losses = {} if context.loss is None else {"loss": context.loss, **context.parts}
            self.write(context, steps, {f"step_{name}": value for name, value in losses.items()})

    def on_interval_end(self, context: CallbackContext) -> None:
        self._unwritten = context
        self._write_epoch()

    def on_epoch_end(self, context: CallbackContext) -> None:
        if not context.scored:
            return
        self._unwritten = context
        if context.steps_per_epoch != 1 or context.global_step % self._interval == 0:
            self._write_epoch()

    def on_train_end(self, context: CallbackContext) -> None:
        self._write_epoch()

    def _write_epoch(self) -> None:
        if context := self._unwritten:
            self._unwritten = None
            self.write(context, context.global_step, context.scores())


class FileLogger(Logger):
    """Logs to a file, without ever dropping or mixing in the lines of another run."""

    _run: Run | None = None
    _history: MetricsTracker | None = None  # of the previous call

    @abstractmethod
    def _reset(self) -> None:
        """Start a new log."""

    def on_train_begin(self, context: CallbackContext) -> None:
        super().on_train_begin(context)
        run = self._run = context.run
        if not run.continues(self._history):
            self._reset()
        self._history = run.history

    def _may_overwrite(self, has_later_lines: bool) -> bool:
        """Say whether this run may replace the lines that follow its checkpoint in a log."""
        run = self._run
        if run is None or run.resumed_from is None or run.resumed_from.ended:
            return not has_later_lines  # they could only be another run's
        return not run.is_fork

    def close(self) -> None:
        self._run = None
