"""One pool of threads for the process, safe under concurrent callers and after a fork."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, TypeVar

from gradwood.runtime.quotas import core_quotas
from gradwood.runtime.workers import on_this_machine

T = TypeVar("T")

MAX_THREADS = 256

# For each `run_parallel` that this job is a part of, a list that its caller fills to cancel it.
_callers: ContextVar[tuple[list[bool], ...]] = ContextVar("callers", default=())


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(MAX_THREADS, "gradwood")  # threads start only when needed


_pool: ThreadPoolExecutor
_new_pool()


def thread_count(requested: int | None = None) -> int:
    """Return the threads to use: all that are available for None, zero or less."""
    if requested is not None and requested > 0:
        return min(requested, MAX_THREADS)
    return _available_cores()


@cache
def _available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1, MAX_THREADS, *core_quotas()]
    workers = on_this_machine()
    share = max(1, min(limits) // workers)
    # joblib sets this so that nested pools don't oversubscribe the machine. torchrun sets it to 1
    # by default, which would leave cores idle.
    omp_threads = os.environ.get("OMP_NUM_THREADS", "")
    if omp_threads.isdecimal() and int(omp_threads) > (1 if workers > 1 else 0):
        return min(*limits, int(omp_threads))
    return share


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)  # a forked child has none of the workers
    os.register_at_fork(after_in_child=_available_cores.cache_clear)  # and may be given fewer cores


def submit(job: Callable[..., T], *arguments: Any) -> Future[T] | None:
    """Start a job with the caller's context variables. None if the exiting interpreter refuses."""
    try:
        return _pool.submit(copy_context().run, job, *arguments)
    except RuntimeError:
        return None


def run_parallel(job: Callable[[int], T], count: int) -> list[T]:
    """Return [job(0), ..., job(count - 1)], run side by side; the caller runs the first."""
    if count <= 1:
        return [job(index) for index in range(count)]
    cancelled: list[bool] = []
    futures: list[Future[T] | None] = [None]
    token = _callers.set((*_callers.get(), cancelled))
    try:
        futures.extend(submit(job, index) for index in range(1, count))
        # The caller takes back what has not begun: a full pool could be waiting for itself.
        return [f.result() if f and not f.cancel() else job(i) for i, f in enumerate(futures)]
    except BaseException:
        cancelled.append(True)
        wait(f for f in futures if f and not f.cancel())  # they write to the caller's arrays
        raise
    finally:
        _callers.reset(token)


def stop_if_abandoned() -> None:
    """End a long job whose caller got an error or Ctrl-C, which only the main thread receives."""
    if any(_callers.get()):
        raise CancelledError


def run_over_range(job: Callable[[int, int], T], size: int, threads: int, grain: int) -> list[T]:
    """Return job(start, stop) for consecutive parts of range(size), one for each thread.

    Parts start at multiples of `grain`, which should be 100 µs of work or more: a smaller job is
    done before another thread wakes.
    """
    grains = size // grain
    parts = max(1, min(threads, grains))
    if parts == 1:
        return [job(0, size)]
    cuts = [grains * part // parts * grain for part in range(parts)] + [size]
    return run_parallel(lambda part: job(cuts[part], cuts[part + 1]), parts)


def run_queue(jobs: Sequence[Callable[[T], None]], queue: deque[T]) -> None:
    """Give each job a thread, which calls it on items from the queue until that is empty.

    A job may add items. An error or Ctrl-C stops all the threads.
    """

    def work(thread: int) -> None:
        try:
            while True:
                try:
                    item = queue.popleft()
                except IndexError:
                    return
                stop_if_abandoned()
                jobs[thread](item)
        except BaseException:
            queue.clear()
            raise

    run_parallel(work, len(jobs))


def run_blocks(job: Callable[[int, int], None], size: int, block: int, threads: int) -> None:
    """Call job(start, stop) on each block of range(size), on whichever thread is free."""
    starts = deque(range(0, size, block))
    count = min(threads, len(starts))
    run_queue([lambda start: job(start, min(start + block, size))] * count, starts)
