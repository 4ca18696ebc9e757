"""The processes that train one model together. On its own, a process is a group of one.

Every worker must make the same calls in the same order, and from one thread.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError

T = TypeVar("T")


class Workers:
    """A group of one. The overall order of the rows is rank 0's, then rank 1's, and so on."""

    rank, size = 0, 1

    def add_up(self, integers: Array) -> None:
        """Replace a contiguous integer array by its sum over the workers."""

    def gather(self, value: T) -> list[T]:
        """Return every worker's value, in the order of their ranks."""
        return [value]

    def from_first(self, value: T) -> T:
        """Return rank 0's value."""
        return value

    def on_first(self, job: Callable[[], T]) -> T:
        """Do a job on rank 0 alone. Every worker gets its result, or its refusal."""
        if self.size == 1:
            return job()
        result: Any = None
        refusal = None
        if not self.rank:
            try:
                result = job()
            except (GradwoodError, OSError) as error:
                refusal = error
        result, told = self.from_first((result, refusal))
        if told is not None:
            raise refusal or told
        return result

    def place(self, count: int) -> tuple[int, int]:
        """Given a count of rows here, return the overall index of the first, and the total."""
        counts = self.gather(count)
        return sum(counts[: self.rank]), sum(counts)


UNJOINED = _current = Workers()  # the current group outside any block that has chosen one
_apart: ContextVar[Workers | None] = ContextVar("apart", default=None)


def current() -> Workers:
    """Return the group that this process is training with."""
    return _apart.get() or _current


def on_this_machine() -> int:
    """Return how many workers the launcher has started here, to share the cores and the memory."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(count)) if count.isdecimal() else 1


@contextmanager
def joined(workers: Workers) -> Iterator[Workers]:
    """Make `workers` the current group, on every thread."""
    global _current
    before, _current = _current, workers
    token = _apart.set(None)
    try:
        yield workers
    finally:
        _apart.reset(token)
        _current = before


@contextmanager
def alone() -> Iterator[Workers]:
    """Leave the group, to work on rows that every worker has. Other callers' threads stay in it."""
    token = _apart.set(Workers())
    try:
        yield current()
    finally:
        _apart.reset(token)
