"""When checkpoints are written, and under which names."""

import filecmp
import os
import shutil
from pathlib import Path
from time import monotonic
from typing import Any

from gradwood.loop.callback import Callback, CallbackContext, require_at_least
from gradwood.loop.checkpoint_names import LAST, best_beside, is_best, is_last, newest_last
from gradwood.loop.claims import Claim, say_taken
from gradwood.loop.history import MetricsTracker
from gradwood.loop.runner import Run
from gradwood.loop.state_file import written_at
from gradwood.loop.watch import Watch
from gradwood.runtime.files import StrPath, atomic_writer
from gradwood.runtime.naming import existing_names


class Checkpoint(Callback):
    """Keep `last.ckpt`, and with `save_best` also `best.ckpt`, in a folder.

    The last is written at each given interval (every epoch if none is given), and when the run
    ends or is interrupted. The best is written when the monitored score improves. Another
    run's files are never replaced: this run then writes `last-2.ckpt` and `best-2.ckpt`, and so on.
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
        self.every_steps = every_steps
        self.every_epochs = every_epochs
        self.every_seconds = every_seconds
        self.save_best = save_best
        self.monitor = monitor
        self.maximize = maximize
        self._watch = Watch(monitor, maximize)
        self._saved_at = monotonic()
        self._last: Path | None = None
        self._claim: Claim | None = None
        self._history: MetricsTracker | None = None  # of the previous call
        self._left = (0, 0)  # the times of the files as that call left them

    @property
    def last_path(self) -> Path:
        """This run's last checkpoint. Before a run, that of the newest in the folder."""
        return self._last or newest_last(self.directory)

    @property
    def best_path(self) -> Path:
        """The best checkpoint that goes with `last_path`."""
        return best_beside(self.last_path)

    def on_train_begin(self, context: CallbackContext) -> None:
        run = context.run
        self._watch.check(context)
        self.directory.mkdir(parents=True, exist_ok=True)  # fail now, not hours in
        goes_on = run.history is self._history and run.history.steps > 0 and run.source is None
        if not goes_on:  # or else a second call must beat the first one's best
            self._watch = Watch(self.monitor, self.maximize)
        if (folder := self.directory.resolve()) not in run.last_paths:
            run.last_paths[folder] = self._choose_name(run, goes_on)
        self._last, self._history = run.last_paths[folder], run.history
        self._saved_at = monotonic()
        run.save(self._last, at_end=True)

    def _choose_name(self, run: Run, goes_on: bool) -> Path:
        wanted, own, best = self.directory / LAST, [], None
        if goes_on:
            own, best = [self.last_path] * (self._times() == self._left), self.best_path
        elif run.source is not None and (source := run.source.path) is not None:
            # Only the very checkpoint that it resumed from is this run's to replace.
            alike = (it for it in existing_names(wanted) if written_at(it) == run.source.written)
            own = [it for it in alike if _is_same(it, source)]
            best = best_beside(source) if is_last(source) else source if is_best(source) else None
        self._claim = Claim(wanted, own, _is_unused)
        last = self._claim.path
        if run.source is not None:
            run.is_fork = last not in own and (run.is_fork or not run.last_paths)
        if last not in own:
            if last != wanted:
                say_taken(wanted, f"{last}" + f" and {best_beside(last).name}" * self.save_best)
            if self.save_best and best is not None and best.exists():  # it is still the best
                with open(best, "rb") as old, atomic_writer(best_beside(last)) as new:
                    shutil.copyfileobj(old, new)
        return last

    def _times(self) -> tuple[int, int]:
        return written_at(self.last_path), written_at(self.best_path)

    def close(self) -> None:
        if self._claim is not None:
            self._left = self._times()
            self._claim.release()
            self._claim = None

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


def _is_unused(last: Path) -> bool:
    return not (os.path.lexists(last) or os.path.lexists(best_beside(last)))


def _is_same(first: Path, second: Path) -> bool:
    """A copy of a checkpoint is that checkpoint, and so is a best that was written with it."""
    return first.samefile(second) or filecmp.cmp(first, second, shallow=False)


def _reached(count: int, interval: int | None) -> bool:
    return interval is not None and count % interval == 0
