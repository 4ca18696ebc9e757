"""Workers that talk through torch.distributed. They exchange plain data, never pickles.

A worker that fails leaves its message in the group's store and closes its connections. That wakes
the others from whichever exchange they are waiting in, and they look the message up.
"""

import atexit
import json
import os
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.distributed import plain_data
from gradwood.runtime.distributed.rendezvous import keep_to_loopback, rendezvous
from gradwood.runtime.errors import GradwoodError, Option, import_extra
from gradwood.runtime.polling import wait_until
from gradwood.runtime.workers import UNJOINED, T, Workers, current, joined

TIMEOUT = 600.0
_OLDEST_TORCH = "2.13"

# A launcher ends every worker once one exits, so that one gives the rest time to read its message.
_GRACE_SECONDS = 5.0
_MAX_SPIN_SECONDS = 0.02  # and never longer than the work since the last sum took
_LENGTH_BYTES, _SHORT_BYTES = 8, 504
_OPTION_QUOTE = "\x1eoption\x1e"
_cached: "_TorchWorkers | None" = None  # the Trainer enters for each call, even for a single step


class WorkerError(GradwoodError):
    """Another worker has failed, or has stopped answering."""


@contextmanager
def distributed(timeout: float | None = None) -> Iterator[Workers]:
    """Train with the other processes of torchrun, or of PyTorch's default group. Or train alone.

    The value has this worker's `rank` and the group's `size`. An exception that leaves the block on
    one worker is raised on all, and so is a wait of over `timeout` seconds (at first 600) for
    another worker. The connections last until then, or until the process ends.
    """
    global _cached
    if timeout is not None and not 0 < timeout <= 1e9:
        raise GradwoodError(f"timeout is a number of seconds above 0, not {timeout!r}.")
    if current() is not UNJOINED or _group_size() == 1:
        yield current()
        return
    timeout = timeout or (TIMEOUT if _cached is None else _cached.timeout)
    if _cached is None or not _cached.is_open():
        _cached = _TorchWorkers(timeout)
    workers = _cached
    workers.set_timeout(timeout)
    try:
        with joined(workers):
            yield workers
        workers.finish()
    except BaseException as error:
        if isinstance(error, SystemExit) and not error.code:
            workers.finish()
        elif (cause := workers.fail(error)) is not None:
            raise cause from None
        raise


def _group_size() -> int:
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    # Some clusters set WORLD_SIZE for every process of a job, launched as a worker or not.
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


class _TorchWorkers(Workers):
    """Has a gloo group of its own, since the default one may be NCCL's, or busy with gradients."""

    def __init__(self, timeout: float) -> None:
        self._torch = import_extra("torch", "torch", "Training on several workers")
        if self._torch.__version__ < _OLDEST_TORCH:  # PyTorch's string compares as a version
            raise GradwoodError(
                f"Training on several workers needs PyTorch {_OLDEST_TORCH} or later, and this is "
                f"{self._torch.__version__}. Upgrade it, or train in one process."
            )
        self._dist = dist = self._torch.distributed
        self.timeout = timeout
        self._owns_world = not dist.is_initialized()
        wait = timedelta(seconds=timeout)
        keep_to_loopback(_group_size())
        try:
            if self._owns_world:
                store, rank, size = rendezvous(dist, wait)
                has_nccl = dist.is_nccl_available() and self._torch.cuda.is_available()
                backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
                hook = sys.excepthook  # each new default group would wrap it once more
                dist.init_process_group(backend, None, wait, size, rank, store)
                sys.excepthook = hook
            with _batch_scheduling():
                self._group = dist.new_group(backend="gloo", timeout=wait)
        except (OSError, RuntimeError, ValueError) as error:
            raise WorkerError(
                f"The workers could not all connect, with a time-out of {timeout:g} s: {error}"
            ) from None
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._store = self._group.get_group_store()
        self._last_sum = time.monotonic()
        self._world = weakref.ref(dist.group.WORLD)
        atexit.register(self.close)

    def is_open(self) -> bool:
        """The user may have destroyed the default group, which takes ours with it."""
        world = self._dist.group.WORLD
        return self._group is not None and world is not None and world is self._world()

    def set_timeout(self, seconds: float) -> None:
        if seconds != self.timeout:
            self.timeout = seconds
            for group in (self._group, *[self._dist.group.WORLD] * self._owns_world):
                group.set_timeout(timedelta(seconds=seconds))

    def add_up(self, integers: Array) -> None:
        signed = integers.view(f"i{integers.itemsize}")  # the same bits, in a type that gloo has
        self._collective(self._all_reduce, self._torch.from_numpy(signed))

    def _all_reduce(self, tensor: Any, group: Any) -> None:
        """A core that falls idle is slow to wake, so spin for a short while before sleeping."""
        work, now = group.allreduce([tensor]), time.monotonic()
        deadline = now + min(now - self._last_sum, _MAX_SPIN_SECONDS)
        while hasattr(os, "sched_yield") and not work.is_completed():
            if time.monotonic() > deadline:
                break
            os.sched_yield()
        work.wait()
        self._last_sum = time.monotonic()

    def gather(self, value: T) -> list[T]:
        messages = self._gather_bytes(plain_data.to_bytes(value), self.size)
        return list(map(plain_data.from_bytes, messages))

    def from_first(self, value: T) -> T:
        (message,) = self._gather_bytes(b"" if self.rank else plain_data.to_bytes(value), 1)
        return plain_data.from_bytes(message) if self.rank else value

    def _gather_bytes(self, message: bytes, senders: int) -> list[memoryview]:
        """Return the messages of the first `senders` workers: of one, or of all.

        Their lengths go first, in a row with room for a short message, which most are.
        """
        head = len(message).to_bytes(_LENGTH_BYTES) + message[:_SHORT_BYTES]
        rows = self._gather_rows(head, senders, _LENGTH_BYTES + _SHORT_BYTES)
        lengths = [int.from_bytes(row[:_LENGTH_BYTES].data) for row in rows]
        rows = rows[:, _LENGTH_BYTES:]
        if max(lengths) > _SHORT_BYTES:
            rows = self._gather_rows(message, senders, max(lengths))
        return [row[:length].data for row, length in zip(rows, lengths, strict=True)]

    def _gather_rows(self, message: bytes, senders: int, width: int) -> Array:
        rows = np.zeros((senders, width), np.uint8)
        if self.rank < senders:
            rows[self.rank, : len(message)] = np.frombuffer(message, np.uint8)
        tensors = list(map(self._torch.from_numpy, rows))
        if senders == 1:
            self._collective(self._dist.broadcast, tensors[0], 0)
        else:
            self._collective(self._dist.all_gather, tensors, tensors[self.rank])
        return rows

    def finish(self) -> None:
        """Wait at a barrier, since another worker may still fail."""
        self._collective(self._dist.barrier)

    def _collective(self, collective: Callable[..., Any], *arguments: Any) -> None:
        if self._group is None:
            raise GradwoodError(
                "The process group is closed. Train inside `with gw.distributed()`."
            )
        started = time.monotonic()
        try:
            collective(*arguments, group=self._group)
            return
        except RuntimeError as error:  # not chained: its frames would keep the connections open
            if "gloo" not in str(error).lower():
                raise
        if time.monotonic() - started >= self.timeout:
            reason = (
                f"A worker has not answered for {self.timeout:g} s. If it is only slow, raise "
                "--worker-timeout, or the timeout of gw.distributed."
            )
        else:
            reason = "A worker is gone: it was killed, it crashed, or its network failed."
        raise WorkerError(*_parts(self._first_failure(reason)))

    def _first_failure(self, message: str) -> str:
        try:
            return self._store.compare_set("failure", "", message).decode()
        except RuntimeError:  # the store has gone with its machine
            return message

    def fail(self, error: BaseException) -> WorkerError | None:
        """Publish the error. If it is only a symptom of another worker's failure, return that."""
        if isinstance(error, GradwoodError):
            text = error.spelled(_quoted)
        elif isinstance(error, OSError):
            text = str(error)
        else:
            text = "".join(traceback.format_exception_only(error)).strip()
        message = text if isinstance(error, WorkerError) else f"Worker {self.rank} failed: {text}"
        message = message.encode(errors="backslashreplace").decode()
        first = self._first_failure(message)
        self.close()
        with suppress(RuntimeError):
            self._store.add("notified", 1)
            wait_until(lambda: self._store.add("notified", 0) >= self.size, _GRACE_SECONDS)
        is_symptom = first != message and isinstance(error, RuntimeError)
        return WorkerError(*_parts(first)) if is_symptom else None

    def close(self) -> None:
        if self.is_open():
            self._dist.destroy_process_group(None if self._owns_world else self._group)
        self._group = None


def _quoted(option: Option) -> str:
    """Spell an option so that `_parts` recovers it: the store holds only text."""
    return f"{_OPTION_QUOTE}{json.dumps(option, default=str)}{_OPTION_QUOTE}"


def _parts(message: str) -> list[str | Option]:
    pieces = enumerate(message.split(_OPTION_QUOTE))
    return [Option(*json.loads(piece)) if index % 2 else piece for index, piece in pieces]


@contextmanager
def _batch_scheduling() -> Iterator[None]:
    """On Linux, threads started here never take the core from another thread when they wake.

    Otherwise, with every core in use, gloo's threads interrupt each other in mid-exchange, and a
    small sum takes milliseconds: about four times as long.
    """
    with ExitStack() as undo:
        with suppress(AttributeError, OSError):  # another system, or a sandbox
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
