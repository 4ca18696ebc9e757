"""A run's scores as a CSV file."""

import csv
import io
import os
import zlib
from functools import reduce
from pathlib import Path
from typing import Any, TextIO

from gradwood.loop.callback import CallbackContext
from gradwood.loop.callbacks.logger import FileLogger
from gradwood.loop.files.name_lock import NameLock, warn_name_taken
from gradwood.runtime.files import StrPath, atomic_writer, errors_naming, is_stream
from gradwood.runtime.naming import existing_names

_LogRow = list[str]

_FIRST_COLUMNS = ["epoch", "step", "elapsed_secs", "lr"]


class CSVLogger(FileLogger):
    """Write a row for each line. A resumed run keeps the rows from before its checkpoint.

    If the file is another run's, or no log at all, this run writes `log-2.csv` for `log.csv`.
    """

    def __init__(self, path: StrPath, log_interval: int | None = None) -> None:
        super().__init__(log_interval)
        self.path = self._wanted = Path(path)
        self._claim: NameLock | None = None
        self._stream: TextIO | None = None
        self._steps_before = 0
        self._reset()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_wanted": state["path"], "_claim": None} | state)  # 0.1.0 has neither

    def _reset(self) -> None:
        self._columns: list[str] = []
        self._rows = 0
        self._checksum: int | None = 0  # of those rows, by which a resumed run knows its file

    def on_train_begin(self, context: CallbackContext) -> None:
        super().on_train_begin(context)
        self._wanted.parent.mkdir(parents=True, exist_ok=True)
        self._steps_before = context.global_step

    def write(self, context: CallbackContext, steps: int, scores: dict[str, float]) -> None:
        cells = {"epoch": context.epoch, "step": steps, "elapsed_secs": context.elapsed_secs}
        cells |= {"lr": context.lr, **scores}
        new = [name for name in cells if name not in self._columns]
        self._columns += new
        stream = self._reopen() if new or self._stream is None else self._stream
        row = [str(cells.get(name, "")) for name in self._columns]
        with errors_naming(self.path):
            csv.writer(stream).writerow(row)
            stream.flush()
        self._rows, self._checksum = self._rows + 1, _add_crc(self._checksum or 0, row)

    def _reopen(self) -> TextIO:
        """Rewrite the rows so far under the present header, and open the file for more."""
        self._close_stream()
        if is_stream(self._wanted):
            kept = []
        else:
            kept = self._choose_file() if self._claim is None else _rows_of(self.path)
        width, self._rows, self._checksum = len(self._columns), len(kept), reduce(_add_crc, kept, 0)
        # The apostrophe keeps a spreadsheet from running a metric's name as a formula.
        header = [f"'{name}" if name[:1] in "=+-@\t\r" else name for name in self._columns]
        text = io.StringIO()
        csv.writer(text).writerows([header, *((row + [""] * width)[:width] for row in kept)])
        with atomic_writer(self.path) as file:
            file.write(text.getvalue().encode())
        self._stream = open(self.path, "a", newline="", encoding="utf-8")  # noqa: SIM115
        return self._stream

    def _choose_file(self) -> list[_LogRow]:
        """Lock this run's existing file, or else a free name. Return the run's rows so far."""
        kept: list[_LogRow] = []
        ours: list[Path] = []
        for path in reversed(existing_names(self._wanted) if self._rows else []):
            rows = _rows_of(path)
            if self._match_checkpoint(rows[: self._rows], path):
                kept = rows[: self._rows]
                later = (row[1] for row in rows[self._rows :] if row[1:] and row[1].isdecimal())
                if self._may_overwrite(any(int(step) > self._steps_before for step in later)):
                    ours.insert(0, path)
        self._claim = NameLock(self._wanted, ours, _is_unused)
        self.path = self._claim.path
        if self.path != self._wanted:
            warn_name_taken(self._wanted, str(self.path))
        return kept

    def _match_checkpoint(self, rows: list[_LogRow], path: Path) -> bool:
        if self._checksum is None:  # version 1 of the checkpoint has none
            return len(rows) == self._rows and path == self._wanted
        return len(rows) == self._rows and reduce(_add_crc, rows, 0) == self._checksum

    def _close_stream(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            with errors_naming(self.path):
                stream.close()

    def close(self) -> None:
        super().close()
        claim, self._claim = self._claim, None
        try:
            self._close_stream()
        finally:
            if claim is not None:
                claim.close()

    def state_dict(self) -> dict[str, Any]:
        return {"columns": [*self._columns], "rows": self._rows, "checksum": self._checksum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._columns, self._rows = [*state["columns"]], state["rows"]
        self._checksum = state.get("checksum")


def _rows_of(path: Path) -> list[_LogRow]:
    """Return the rows below the header, or none if the file is no such log."""
    try:
        with open(path, newline="", encoding="utf-8") as stream:
            reader = csv.reader(stream)
            return list(reader) if next(reader, [])[:4] == _FIRST_COLUMNS else []
    except (OSError, UnicodeError, csv.Error):
        return []


def _add_crc(checksum: int, row: _LogRow) -> int:
    """Empty cells don't count, since a new column adds one to each row."""
    return zlib.crc32(",".join(filter(None, row)).encode(), checksum)


def _is_unused(path: Path) -> bool:
    return not os.path.lexists(path) or (path.is_file() and not path.stat().st_size)
