"""Callbacks that write a run's scores down."""

import csv
import io
import time
from abc import ABC, abstractmethod
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

from gradwood.loop.callback import Callback, CallbackContext, require_at_least
from gradwood.runtime.errors import import_extra
from gradwood.runtime.files import StrPath, atomic_writer


class Logger(Callback, ABC):
    """Decides when a line is due: every `log_interval` steps, and at each epoch's end.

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
            self.write(context, steps, {} if context.loss is None else {"step_loss": context.loss})

    def on_epoch_end(self, context: CallbackContext) -> None:
        self._unwritten = context
        if context.steps_per_epoch != 1 or context.global_step % self._interval == 0:
            self._write_epoch()

    def on_train_end(self, context: CallbackContext) -> None:
        self._write_epoch()

    def _write_epoch(self) -> None:
        if context := self._unwritten:
            self._unwritten = None
            self.write(context, context.global_step, context.scores())


class CSVLogger(Logger):
    """Write a row for each line. A resumed run keeps the rows from before its checkpoint."""

    def __init__(self, path: StrPath, log_interval: int | None = None) -> None:
        super().__init__(log_interval)
        self.path = Path(path)
        self._columns: list[str] = []
        self._rows = 0
        self._stream: TextIO | None = None

    def on_train_begin(self, context: CallbackContext) -> None:
        super().on_train_begin(context)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not context.run.history.steps:  # a second call on one trainer carries on the file
            self._columns, self._rows = [], 0

    def write(self, context: CallbackContext, steps: int, scores: dict[str, float]) -> None:
        row = {"epoch": context.epoch, "step": steps, "elapsed_secs": context.elapsed_secs}
        row |= {"lr": context.lr, **scores}
        new = [name for name in row if name not in self._columns]
        self._columns += new
        stream = self._reopen() if new or self._stream is None else self._stream
        csv.writer(stream).writerow([row.get(name, "") for name in self._columns])
        stream.flush()
        self._rows += 1

    def _reopen(self) -> TextIO:
        """Rewrite the rows so far under the present header, and open the file for more."""
        self.close()
        kept = []
        if self._rows and self.path.exists():
            with open(self.path, newline="", encoding="utf-8") as stream:
                kept = list(csv.reader(stream))[1 : self._rows + 1]
        width, self._rows = len(self._columns), len(kept)
        # The apostrophe keeps a spreadsheet from running a metric's name as a formula.
        header = [f"'{name}" if name[:1] in "=+-@\t\r" else name for name in self._columns]
        text = io.StringIO()
        csv.writer(text).writerows([header, *((row + [""] * width)[:width] for row in kept)])
        with atomic_writer(self.path) as whole:
            whole.write(text.getvalue().encode())
        self._stream = open(self.path, "a", newline="", encoding="utf-8")  # noqa: SIM115
        return self._stream

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def state_dict(self) -> dict[str, Any]:
        return {"columns": self._columns, "rows": self._rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._columns, self._rows = state["columns"], state["rows"]


class TensorBoardLogger(Logger):
    """Write each line's scores and rate as scalars, against the number of steps done."""

    def __init__(self, directory: StrPath, log_interval: int | None = None) -> None:
        super().__init__(log_interval)
        import_extra("tensorboard", "tensorboard", "TensorBoardLogger")
        self.directory = Path(directory)
        self._events = import_module("tensorboard.compat.proto.event_pb2")
        self._writer: Any = None

    def on_train_begin(self, context: CallbackContext) -> None:
        super().on_train_begin(context)
        writers = import_module("tensorboard.summary.writer.event_file_writer")
        self._writer = writers.EventFileWriter(str(self.directory), flush_secs=10)
        if context.run.resumed:  # TensorBoard then drops what the broken run logged after this
            self._add(context.global_step + 1, session_log={"status": "START"})

    def write(self, context: CallbackContext, steps: int, scores: dict[str, float]) -> None:
        scalars = {"lr": context.lr, **scores}
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        self._add(steps, summary={"value": values})

    def _add(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._events.Event(wall_time=time.time(), step=step, **content))

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
