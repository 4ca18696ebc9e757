"""What Linux's control groups allow this process: in a container, a service or a batch job."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")


def core_quotas() -> Iterator[int]:
    """Yield each quota of processor time, rounded up to whole cores."""
    for folder in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            if numbers := _numbers(folder, names):
                quota, period = numbers
                yield math.ceil(quota / period)


def memory_quotas() -> Iterator[int]:
    """Yield each limit on memory, in bytes."""
    for folder in _groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            yield from _numbers(folder, [name])


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and of those above it, whose limits bind it too.

    A container may see only its own group, at the top, so some of them don't exist.
    """
    with suppress(OSError):  # not Linux
        for line in _MEMBERSHIP.read_text(errors="surrogateescape").splitlines():
            _, controllers, name = line.split(":", 2)
            # Version 2 has one tree and names no controllers; version 1 has a tree for each.
            if not controllers or controller in controllers.split(","):
                tree = _MOUNT / controller if controllers else _MOUNT
                group = PurePosixPath(name.lstrip("/"))
                yield from (tree / ancestor for ancestor in (group, *group.parents))


def _numbers(folder: Path, names: list[str]) -> list[int]:
    """Return the numbers in these files, or none if they set no limit, as "max" and -1 don't."""
    try:
        words = " ".join((folder / name).read_text() for name in names).split()
    except OSError:
        return []
    return list(map(int, words)) if all(map(str.isdecimal, words)) else []
