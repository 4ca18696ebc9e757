"""Default file names, which never overwrite a file that another job wrote.

`sales.gw` gives way to `sales-2.gw`, `sales-3.gw` and so on. To choose a name and write it with no
other process in between, hold `files.locked` on the folder.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path


def numbered(path: Path, number: int) -> Path:
    """Return `path` with a number in its name. Number 1 is `path` itself."""
    return path if number == 1 else path.with_name(f"{path.stem}-{number}{path.suffix}")


def existing_names(path: Path) -> list[Path]:
    """Return those of `path` and its numbered names that exist, in the order of their numbers."""
    pattern = re.compile(rf"{re.escape(path.stem)}-([2-9]|[1-9][0-9]+){re.escape(path.suffix)}")
    numbers = [1] if os.path.lexists(path) else []
    with suppress(OSError):
        matches = map(pattern.fullmatch, os.listdir(path.parent))
        numbers += sorted(int(match[1]) for match in matches if match)
    return [numbered(path, number) for number in numbers]


def free_name(path: Path, is_ours: Callable[[Path], bool] = lambda _: False) -> Path:
    """Return the first of `path` and its numbered names that is unused or `is_ours`.

    The search stops at the first gap: `sales-2024.gw` is a name that the user gave.
    """
    names = (numbered(path, number) for number in count(1))
    return next(name for name in names if not os.path.lexists(name) or is_ours(name))
