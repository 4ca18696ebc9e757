"""A folder's checkpoints. Each run has a pair: last.ckpt and best.ckpt, last-2.ckpt and so on."""

from pathlib import Path

from gradwood.loop.state_file import written_at
from gradwood.runtime.files import StrPath
from gradwood.runtime.naming import existing_names

LAST = "last.ckpt"
BEST = "best.ckpt"


def best_beside(last: Path) -> Path:
    return last.with_name(last.name.replace("last", "best", 1))


def is_last(path: Path) -> bool:
    return path in existing_names(path.with_name(LAST))


def is_best(path: Path) -> bool:
    return path in existing_names(path.with_name(BEST))


def newest_last(directory: Path) -> Path:
    """Return the last checkpoint of the run that wrote one most recently."""
    found = existing_names(directory / LAST) or [directory / LAST]
    return max(reversed(found), key=written_at) if found[1:] else found[0]


def checkpoint_at(path: StrPath) -> Path:
    """Return the file that a path stands for: itself, or a folder's newest."""
    return newest_last(Path(path)) if Path(path).is_dir() else Path(path)
