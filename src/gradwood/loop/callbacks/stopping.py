"""Callbacks that end a run."""

from typing import Any

from gradwood.loop.callback import Callback, CallbackAction, CallbackContext, require_at_least
from gradwood.loop.callbacks.monitor import Watch
from gradwood.loop.run_state import Run


class EarlyStopping(Callback):
    """Stop after `patience` records in a row that don't beat the best score by over `min_delta`.

    Scores are recorded after each epoch, or every `validate_every` updates.

    `monitor` is "loss", "val_loss" or a metric's name; by default the validation loss if there is
    one. `restore_best` brings back the best epoch's model at the end, stopped early or not.
    """

    _midway: Run | None = None  # a run that is resumed in mid-epoch

    def __init__(
        self,
        patience: int = 10,
        min_delta: float = 0.0,
        monitor: str | None = None,
        restore_best: bool = False,
        *,
        maximize: bool | None = None,
    ) -> None:
        require_at_least(0, patience=patience, min_delta=min_delta)
        self.patience = patience
        self.min_delta = min_delta
        self.monitor = monitor
        self.restore_best = restore_best
        self.maximize = maximize
        self._reset()

    def _reset(self) -> None:
        self.best_epoch: int | None = None
        self.stopped = False
        self._watch = Watch(self.monitor, self.maximize, self.min_delta)
        self._waited = 0
        self._snapshot: Any = None

    @property
    def best_score(self) -> float | None:
        """The monitored score at `best_epoch`."""
        return self._watch.best

    def on_train_begin(self, context: CallbackContext) -> None:
        self._reset()
        self._watch.check(context)
        self._midway = context._run if context.step else None

    def close(self) -> None:
        self._midway = None

    def on_epoch_begin(self, context: CallbackContext) -> CallbackAction | None:
        return CallbackAction.STOP if self.stopped else None  # resumed after it had stopped

    def on_epoch_end(self, context: CallbackContext) -> CallbackAction:
        return self.on_interval_end(context) if context.scored else CallbackAction.CONTINUE

    def on_interval_end(self, context: CallbackContext) -> CallbackAction:
        if self._watch.improved(context):
            self.best_epoch, self._waited = context.epoch, 0
            if self.restore_best:
                self._snapshot = context.run.model.snapshot()
        else:
            self._waited += 1
            self.stopped = self._waited >= self.patience
        return CallbackAction.STOP if self.stopped else CallbackAction.CONTINUE

    def on_train_end(self, context: CallbackContext) -> None:
        if self.restore_best and self._snapshot is not None:
            context.run.model.restore(self._snapshot)

    def state_dict(self) -> dict[str, Any]:
        return {
            "best_score": self.best_score,
            "best_epoch": self.best_epoch,
            "waited": self._waited,
            "snapshot": self._snapshot,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._watch.best, self.best_epoch = state["best_score"], state["best_epoch"]
        self._waited, self._snapshot = state["waited"], state["snapshot"]
        self.stopped = self._waited >= max(self.patience, 1)
        if self.stopped and self._midway is not None:  # it has no on_epoch_begin to stop at
            self._midway.finished = True


class TimeLimit(Callback):
    """Stop after the step that passes `seconds` since this call began."""

    def __init__(self, seconds: float) -> None:
        require_at_least(0, seconds=seconds)
        self.seconds = seconds

    def on_step_end(self, context: CallbackContext) -> CallbackAction | None:
        if context.step + 1 == context.steps_per_epoch:  # let the finished epoch be recorded
            return None
        return self.on_epoch_end(context)

    def on_epoch_end(self, context: CallbackContext) -> CallbackAction | None:
        return CallbackAction.STOP if context.elapsed_secs >= self.seconds else None
