"""When checkpoints are written."""

import logging
from pathlib import Path
from time import monotonic
from typing import Any

from gradwood.loop.callback import Callback, CallbackContext, require_at_least
from gradwood.loop.watch import Watch
from gradwood.runtime.files import StrPath

LAST = "last.ckpt"
BEST = "best.ckpt"


class Checkpoint(Callback):
    """Keep `last.ckpt`, and with `save_best` also `best.ckpt`, in a folder.

    The last is written at each given interval (every epoch if none is given), and when the run
    ends or is interrupted. The best is written when the monitored score improves.
    """

    every_worker = False

    def __init__(
        self,
        directory: StrPath,
        *,
        every_steps: int | None = None,
        every_epochs: int | None = None,
        every_seconds: float | None = None,
        save_best: bool = True,
        monitor: str | None = None,
        maximize: bool | None = None,
    ) -> None:
        require_at_least(1, every_steps=every_steps, every_epochs=every_epochs)
        require_at_least(0, every_seconds=every_seconds)
        if every_steps is None and every_epochs is None and every_seconds is None:
            every_epochs = 1
        self.directory = Path(directory)
        self.last_path = self.directory / LAST
        self.best_path = self.directory / BEST
        self.every_steps = every_steps
        self.every_epochs = every_epochs
        self.every_seconds = every_seconds
        self.save_best = save_best
        self.monitor = monitor
        self.maximize = maximize
        self._watch = Watch(monitor, maximize)
        self._saved_at = monotonic()

    def on_train_begin(self, context: CallbackContext) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)  # fail now, not hours in
        if not context.run.history.steps:  # a second call must beat the first one's best
            self._watch = Watch(self.monitor, self.maximize)
            if self.last_path.exists() and not context.run.resumed:
                logging.getLogger("gradwood").warning(
                    f"This run starts afresh, and will replace the checkpoints in {self.directory}."
                    " To carry on from them, stop it and pass that folder as resume."
                )
        self._saved_at = monotonic()
        context.run.save(self.last_path, at_end=True)

    def on_step_end(self, context: CallbackContext) -> None:
        if context.steps_per_epoch != 1:  # or else the epoch's end follows at once
            self._save_if(_reached(context.global_step + 1, self.every_steps), context)

    def on_epoch_end(self, context: CallbackContext) -> None:
        measured = self.monitor or context.loss is not None or context.val_loss is not None
        if self.save_best and measured and self._watch.improved(context):
            context.run.save(self.best_path)
        due = _reached(context.epoch + 1, self.every_epochs)
        self._save_if(due or _reached(context.global_step, self.every_steps), context)

    def _save_if(self, due: bool, context: CallbackContext) -> None:
        if self.every_seconds is not None and monotonic() - self._saved_at >= self.every_seconds:
            due = True
        if due:
            self._saved_at = monotonic()
            context.run.save(self.last_path)

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self._watch.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._watch.best = state["best_score"]


def _reached(count: int, interval: int | None) -> bool:
    return interval is not None and count % interval == 0
