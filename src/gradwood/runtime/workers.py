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
    """A group of one. The global order of the rows is rank 0's, then rank 1's, and so on."""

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
        """Run a job on rank 0 alone. Every worker gets its result, or raises its error."""
        if self.size == 1:
            return job()
        local = None if self.rank else _attempt(job)
        received: Any = self.from_first(local)
        return _unwrap(local if isinstance(local, Exception) else received)  # keep the traceback

    def on_each(self, job: Callable[[], T]) -> list[T]:
        """Run a job on every worker. All get every result, or raise the lowest rank's error."""
        if self.size == 1:
            return [job()]
        return [_unwrap(outcome) for outcome in self.gather(_attempt(job))]

    def place(self, count: int) -> tuple[int, int]:
        """Given a count of rows here, return the global index of the first, and the total."""
        counts = self.gather(count)
        return sum(counts[: self.rank]), sum(counts)


def _attempt(job: Callable[[], T]) -> T | Exception:
    """Return the job's result, or an error that is the user's to fix. A bug is raised at once."""
    try:
        return job()
    except (GradwoodError, OSError) as error:
        return error


def _unwrap(outcome: T | Exception) -> T:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


UNJOINED = _current = Workers()  # the current group outside any block that sets one
_override: ContextVar[Workers | None] = ContextVar("override", default=None)


def current() -> Workers:
    """Return the group that this process is training with."""
    return _override.get() or _current


def on_this_machine() -> int:
    """Return how many workers the launcher has started here, to share the cores and the memory."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(count)) if count.isdecimal() else 1


@contextmanager
def joined(workers: Workers) -> Iterator[Workers]:
    """Make `workers` the current group, on every thread."""
    global _current
    before, _current = _current, workers
    token = _override.set(None)
    try:
        yield workers
    finally:
        _override.reset(token)
        _current = before


@contextmanager
def alone() -> Iterator[Workers]:
    """Leave the group, to work on rows that every worker has. Other callers' threads stay in it."""
    token = _override.set(Workers())
    try:
        yield current()
    finally:
        _override.reset(token)
