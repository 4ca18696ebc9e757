"""The rule for every name that gradwood chooses: it never replaces what is not this job's own.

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
    """Return the name that stands in for `path`. Number 1 is `path` itself."""
    return path if number == 1 else path.with_name(f"{path.stem}-{number}{path.suffix}")


def existing_names(path: Path) -> list[Path]:
    """Return those of `path` and its stand-ins that exist, in the order of their numbers."""
    pattern = re.compile(rf"{re.escape(path.stem)}-([2-9]|[1-9][0-9]+){re.escape(path.suffix)}")
    numbers = [1] if os.path.lexists(path) else []
    with suppress(OSError):
        matches = map(pattern.fullmatch, os.listdir(path.parent))
        numbers += sorted(int(match[1]) for match in matches if match)
    return [numbered(path, number) for number in numbers]


def free_name(path: Path, is_ours: Callable[[Path], bool] = lambda _: False) -> Path:
    """Return the first of `path` and its stand-ins that is unused or `is_ours`.

    None past a gap is looked at: `sales-2024.gw` is a name that the user gave.
    """
    names = (numbered(path, number) for number in count(1))
    return next(it for it in names if not os.path.lexists(it) or is_ours(it))
