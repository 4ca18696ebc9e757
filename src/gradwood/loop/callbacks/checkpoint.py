"""When checkpoints are written, and under which names."""

import filecmp
from pathlib import Path
from time import monotonic
from typing import Any

from gradwood.loop.callback import Callback, CallbackContext, require_at_least
from gradwood.loop.callbacks.monitor import Watch
from gradwood.loop.files import checkpoint_names as names
from gradwood.loop.files.checkpoint_names import LAST, CheckpointFiles, best_beside
from gradwood.loop.files.state_file import written_at
from gradwood.loop.history import MetricsTracker
from gradwood.loop.run_state import Run
from gradwood.runtime.files import StrPath
from gradwood.runtime.naming import existing_names


class Checkpoint(Callback):
    """Keep `last.ckpt`, and with `save_best` also `best.ckpt`, in a folder.

    The last is written at each given interval (every epoch if none is given), and when the run
    ends or is interrupted. The best is written when the monitored score improves. An earlier
    run's files are never replaced: they become `last-2.ckpt` and `best-2.ckpt`, and so on.
    """

    every_worker = False
    _pair: CheckpointFiles | None = None  # during a call
    # Of the latest call: its last checkpoint, its history, and the times of the files that it left.
    _last: Path | None = None
    _history: MetricsTracker | None = None
    _left: tuple[int, int] | None = None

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
        self.every_steps = every_steps
        self.every_epochs = every_epochs
        self.every_seconds = every_seconds
        self.save_best = save_best
        self.monitor = monitor
        self.maximize = maximize
        self._watch = Watch(monitor, maximize)
        self._saved_at = monotonic()

    @property
    def last_path(self) -> Path:
        """This run's last checkpoint. Before a run, that of the newest in the folder."""
        return self._find_last() or self._last or names.newest_last(self.directory)

    def _find_last(self) -> Path | None:
        """Find the latest call's files, which a later run may have renamed or continued."""
        if self._last is None or self._left is None:
            return None
        lasts = (self._last, *existing_names(self.directory / LAST))
        return next((last for last in lasts if _times(last) == self._left), None)

    @property
    def best_path(self) -> Path:
        """The best checkpoint that goes with `last_path`."""
        return best_beside(self.last_path)

    def on_train_begin(self, context: CallbackContext) -> None:
        run = context.run
        self._watch.check(context)
        self.directory.mkdir(parents=True, exist_ok=True)  # fail now, not hours in
        continues = run.continues(self._history)
        if not continues:  # or else a second call must beat the first one's best
            self._watch = Watch(self.monitor, self.maximize)
        if (folder := self.directory.resolve()) not in run.files:
            run.files[folder] = self._choose_files(run, continues)
        self._last, self._history, self._left = run.files[folder].last, run.history, None
        self._saved_at = monotonic()
        run.save(self._last, at_end=True)

    def _choose_files(self, run: Run, continues: bool) -> CheckpointFiles:
        replaceable, best, resumed = [], None, run.resumed_from
        if continues:
            replaceable, best = [*filter(None, [self._find_last()])], self.best_path
        elif resumed is not None and (source := resumed.path) is not None:
            # This run may replace only the checkpoint that it resumed from.
            replaceable = [
                last
                for last in existing_names(self.directory / LAST)
                if written_at(last) == resumed.written and _is_same(last, source)
            ]
            best = names.best_for(source)
        files = self._pair = CheckpointFiles(self.directory, replaceable)
        if resumed is not None:
            run.is_fork = files.is_new and (run.is_fork or not run.files)
        if files.is_new and self.save_best and best is not None and best.exists():
            files.inherit_best(best)
        return files

    def close(self) -> None:
        if self._last is not None and self._left is None:
            self._left = _times(self._last)
        pair, self._pair = self._pair, None
        if pair is not None:
            pair.close()

    def on_step_end(self, context: CallbackContext) -> None:
        if context.steps_per_epoch != 1:  # or else the epoch's end follows at once
            self._save_if(_is_due(context.global_step + 1, self.every_steps), context)

    def on_interval_end(self, context: CallbackContext) -> None:
        self._save_if_best(context)
        self._save_if(self.every_epochs == 1, context)  # a stream's epoch may never end

    def _save_if_best(self, context: CallbackContext) -> None:
        measured = self.monitor or context.loss is not None or context.val_loss is not None
        if self.save_best and measured and self._watch.improved(context):
            context.run.save(self.best_path)

    def on_epoch_end(self, context: CallbackContext) -> None:
        if context.scored:
            self._save_if_best(context)
        due = _is_due(context.epoch + 1, self.every_epochs)
        self._save_if(due or _is_due(context.global_step, self.every_steps), context)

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


def _times(last: Path) -> tuple[int, int]:
    return written_at(last), written_at(best_beside(last))


def _is_same(first: Path, second: Path) -> bool:
    """Copies count as the same checkpoint, as do a best and a last written together."""
    return first.samefile(second) or filecmp.cmp(first, second, shallow=False)


def _is_due(count: int, interval: int | None) -> bool:
    return interval is not None and count % interval == 0
