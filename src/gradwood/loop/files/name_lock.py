"""Reserving a file name for one run, from before the file exists until the run ends."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain, count
from pathlib import Path

from gradwood.runtime.files import locked
from gradwood.runtime.naming import numbered


class NameLock:
    """Locks the first of `preferred` that no live run holds, or else the first free numbered name.

    The lock is on a hidden file, so it ends with the process however that ends.
    """

    def __init__(self, path: Path, preferred: list[Path], is_free: Callable[[Path], bool]) -> None:
        self._held = ExitStack()
        names = (numbered(path, number) for number in count(1))
        with locked(path.parent):
            self.path = next(filter(self._try_lock, chain(preferred, filter(is_free, names))))

    def _try_lock(self, path: Path) -> bool:
        lock = path.absolute().with_name(f".{path.name}.lock")
        lock.touch()
        if not self._held.enter_context(locked(lock, wait=False)):
            self._held.close()
            return False
        self._lock = lock
        return True

    def close(self) -> None:
        with locked(self._lock.parent), self._held:
            self._lock.unlink(missing_ok=True)


def warn_name_taken(wanted: Path, instead: str) -> None:
    logging.getLogger("gradwood").warning(f"{wanted} is kept as it is. This run writes {instead}.")
