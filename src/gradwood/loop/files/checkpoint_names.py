"""A folder's checkpoints. Each run has a pair: last.ckpt and best.ckpt, last-2.ckpt and so on."""

import logging
import os
from contextlib import closing
from pathlib import Path

from gradwood.loop.files.name_lock import NameLock, warn_name_taken
from gradwood.loop.files.state_file import is_state_file, written_at
from gradwood.runtime.files import StrPath, atomic_writer
from gradwood.runtime.naming import existing_names

LAST = "last.ckpt"
BEST = "best.ckpt"


class CheckpointFiles:
    """The names that one run writes to: one of `replaceable`, or else last.ckpt and best.ckpt.

    Programs load those two by name, so an earlier run's files are renamed out of the way. If a live
    run or a file that is not a checkpoint has the names, this run takes a free numbered pair.
    """

    def __init__(self, directory: Path, replaceable: list[Path]) -> None:
        default = directory / LAST
        may_take = all(map(is_state_file, _files_of(default)))
        self._lock = NameLock(default, [*replaceable, *[default] * may_take], _is_unused)
        self.last, self.best = self._lock.path, best_beside(self._lock.path)
        self.is_new = self._must_rename = self.last not in replaceable
        if self.is_new and self.last != default:
            warn_name_taken(default, f"{self.last} and {self.best.name}")

    def rename_earlier(self) -> None:
        """Called before each write, so a run that fails before its first has renamed nothing."""
        if self._must_rename and (files := _files_of(self.last)):
            with closing(NameLock(self.last.with_name(LAST), [], _is_unused)) as free:
                names = {self.last: free.path, self.best: best_beside(free.path)}
                kept = " and ".join(str(file.rename(names[file])) for file in files)
            logging.getLogger("gradwood").warning(f"An earlier run is kept as {kept}.")
        self._must_rename = False

    def inherit_best(self, source: Path) -> None:
        content = source.read_bytes()  # first, since the next line may rename it
        self.rename_earlier()
        with atomic_writer(self.best) as stream:
            stream.write(content)

    def close(self) -> None:
        self._lock.close()


def _files_of(last: Path) -> list[Path]:
    return [path for path in (last, best_beside(last)) if os.path.lexists(path)]


def _is_unused(last: Path) -> bool:
    return not _files_of(last)


def best_beside(last: Path) -> Path:
    return last.with_name(last.name.replace("last", "best", 1))


def is_last(path: Path) -> bool:
    return path in existing_names(path.with_name(LAST))


def best_for(path: Path) -> Path | None:
    """Return the best checkpoint of the run that wrote `path`, if its name tells."""
    is_best = path in existing_names(path.with_name(BEST))
    return best_beside(path) if is_last(path) else path if is_best else None


def newest_last(directory: Path) -> Path:
    """Return the last checkpoint of the run that wrote one most recently."""
    lasts = existing_names(directory / LAST) or [directory / LAST]
    return max(reversed(lasts), key=written_at) if lasts[1:] else lasts[0]


def checkpoint_at(path: StrPath) -> Path:
    """Return the file that a path stands for: itself, or a folder's newest."""
    return newest_last(Path(path)) if Path(path).is_dir() else Path(path)
