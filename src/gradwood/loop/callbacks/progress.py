"""The progress bar."""

import math
import sys
from datetime import timedelta
from typing import Any, TextIO

from gradwood.loop.callback import CallbackContext
from gradwood.loop.callbacks.logger import Logger

_REDRAW_SECS = 0.1


class Progress(Logger):
    """A bar with the time left on a terminal, and plain lines elsewhere, on standard error."""

    _in_interval = False  # the line that is being written is for on_interval_end

    def __init__(
        self, log_interval: int | None = None, *, unit: str = "epoch", stream: TextIO | None = None
    ) -> None:
        super().__init__(log_interval)
        self.unit = unit
        self.stream = stream
        self._bar: Any = None
        self._drawn_at = -_REDRAW_SECS
        self._first_epoch = self._first_step = 0
        self._last_length = 0  # the best guess for an epoch of unknown length

    def on_train_begin(self, context: CallbackContext) -> None:
        super().on_train_begin(context)
        self._first_epoch, self._first_step = context.epoch, context.step
        self._first_update = context.updates
        self._drawn_at = -_REDRAW_SECS
        stream = self.stream or sys.stderr
        if stream is not None and stream.isatty():
            self._bar = _start_bar(stream)

    def on_step_end(self, context: CallbackContext) -> None:
        if self._bar is None:
            super().on_step_end(context)
        elif context.steps_per_epoch != 1 and self._is_stale(context):
            self.write(context, context.global_step + 1, context.scores())

    def on_interval_end(self, context: CallbackContext) -> None:
        self._in_interval = True
        super().on_interval_end(context)
        self._in_interval = False

    def on_epoch_end(self, context: CallbackContext) -> None:
        self._last_length = context.step
        if self._bar is None:
            super().on_epoch_end(context)
        elif context.scored:
            self._unwritten = context
            if self._is_stale(context):
                self._write_epoch()

    def on_train_end(self, context: CallbackContext) -> None:
        super().on_train_end(context)
        self.close()

    def _is_stale(self, context: CallbackContext) -> bool:
        return context.elapsed_secs - self._drawn_at >= _REDRAW_SECS

    def write(self, context: CallbackContext, steps: int, scores: dict[str, float]) -> None:
        place, done, done_here = self._by_epochs(context, steps)
        if context.max_steps and context.updates / context.max_steps >= done:
            place = f"update {context.updates}/{context.max_steps}"
            done = context.updates / context.max_steps
            done_here = done - self._first_update / context.max_steps
        if context.val_loss in context.metrics.values():  # it is shown under its own name
            scores.pop("val_loss", None)
        parts = [f"{name} {value:.5g}" for name, value in scores.items()]
        if done_here > 0:
            left = context.elapsed_secs / done_here * (1 - done)
            parts.append(f"{timedelta(seconds=round(left))} left")
        if self._bar is None:
            print(place, *parts, sep="  ", file=self.stream or sys.stderr, flush=True)
        else:
            self._drawn_at = context.elapsed_secs
            (task,) = self._bar.task_ids
            self._bar.update(task, completed=done, place=place, rest="  ".join(parts), refresh=True)

    def _by_epochs(self, context: CallbackContext, steps: int) -> tuple[str, float, float]:
        """Return the place in words, the share of the run that is done, and that of this call."""
        length, total = context.steps_per_epoch, context.max_epochs
        place = f"{self.unit} {context.epoch + 1}" + (f"/{total}" if total < math.inf else "")
        step = context.step + (steps > context.global_step)
        done: float = context.epoch + 1
        if steps > context.global_step or self._in_interval:  # within the epoch
            place += f" step {step}" + (f"/{length}" if length else "")
            length = length or self._last_length
            done = context.epoch + (min(step / length, 1) if length else 0)
        else:
            length = context.step
        done_here = done - self._first_epoch - (self._first_step / length if length else 0)
        return place, done / total, done_here / total

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


def _start_bar(stream: TextIO) -> Any:
    from rich import console, progress

    bar = progress.Progress(
        progress.TextColumn("{task.fields[place]}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.TextColumn("{task.fields[rest]}", markup=False),
        console=console.Console(file=stream),
        auto_refresh=False,
        redirect_stdout=sys.stdout.isatty(),  # piped output must stay in its pipe
    )
    bar.add_task("", total=1, place="", rest="")
    bar.start()
    return bar
