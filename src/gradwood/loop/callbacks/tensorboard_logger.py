"""A run's scores as TensorBoard's events."""

import time
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

from gradwood.loop.callback import CallbackContext
from gradwood.loop.callbacks.logger import FileLogger
from gradwood.loop.files.name_lock import warn_name_taken
from gradwood.runtime.errors import import_extra
from gradwood.runtime.files import StrPath, errors_naming, locked
from gradwood.runtime.naming import existing_names, numbered

_FOLDER = "run"


class TensorBoardLogger(FileLogger):
    """Write each line's scores and rate as scalars, against the number of steps done.

    TensorBoard takes a folder for one run, and hides the steps that it sees repeated. So if the
    folder has another run's events, this run writes to `run-2` within it, and so on.
    """

    def __init__(self, directory: StrPath, log_interval: int | None = None) -> None:
        super().__init__(log_interval)
        import_extra("tensorboard", "tensorboard", "TensorBoardLogger")
        self.directory = self._folder = Path(directory)
        self._events = import_module("tensorboard.compat.proto.event_pb2")
        self._writer: Any = None
        self._steps_before = 0
        self._reset()

    def _reset(self) -> None:
        self._files: list[str] | None = []  # this run's, by which it knows its folder

    def on_train_begin(self, context: CallbackContext) -> None:
        super().on_train_begin(context)
        self.directory.mkdir(parents=True, exist_ok=True)
        self._steps_before = context.global_step

    def write(self, context: CallbackContext, steps: int, scores: dict[str, float]) -> None:
        scalars = {"lr": context.lr, **scores}
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        if self._writer is None:
            self._open()
        self._add(steps, summary={"value": values})

    def _open(self) -> None:
        writers = import_module("tensorboard.summary.writer.event_file_writer")
        with locked(self.directory):
            existing = self._existing_folder()
            self._folder = existing or self._free_folder()
            with errors_naming(self._folder):
                self._writer = writers.EventFileWriter(str(self._folder), flush_secs=10)
            self._files = _event_files(self._folder)
        if existing is not None:  # TensorBoard then drops what the broken run logged after this
            self._add(self._steps_before + 1, session_log={"status": "START"})
        if self._folder != self.directory:
            warn_name_taken(self.directory, str(self._folder))

    def _existing_folder(self) -> Path | None:
        if self._files is None:  # version 1 of the checkpoint names no files
            return self.directory if self._may_overwrite(False) else None
        for folder in (self.directory, *existing_names(self.directory / _FOLDER)):
            files = _event_files(folder)
            if self._files and set(self._files) <= set(files):
                return folder if self._may_overwrite(files != self._files) else None
        return None

    def _free_folder(self) -> Path:
        if not _event_files(self.directory):
            return self.directory
        names = (numbered(self.directory / _FOLDER, number) for number in count(2))
        return next(name for name in names if not name.exists())

    def _add(self, step: int, **content: Any) -> None:
        with errors_naming(self._folder):
            self._writer.add_event(self._events.Event(wall_time=time.time(), step=step, **content))

    def close(self) -> None:
        super().close()
        writer, self._writer = self._writer, None
        if writer is not None:
            with errors_naming(self._folder):
                writer.close()

    def state_dict(self) -> dict[str, Any]:
        return {"files": self._files}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._files = state.get("files")


def _event_files(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*tfevents*"))
