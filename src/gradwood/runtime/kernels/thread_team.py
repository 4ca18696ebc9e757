"""Threads that share the phases of one kernel without returning to Python in between.

The leader publishes each phase as a few tasks, and any thread may claim any of them. It waits
only for tasks that were claimed, so a helper that is late, or never runs, costs time and nothing
else. Handing a phase over this way takes under a microsecond; the pool takes fifty.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.kernels.intrinsics import atomic_load, atomic_update, yield_thread
from gradwood.runtime.kernels.jit import compiled_for, inline
from gradwood.runtime.threads import MAX_THREADS, submit

# `shared` is the threads' common state, with a cache line for each row. Row _SLOTS + i holds the
# last phase in which task i was claimed, and whether thread i is running.
_PHASE, _FINISHED, _SPIN_LIMIT, _SLOTS = range(4)
_VALUE, _RUNNING, _FAILED = range(3)
_TASK_RANGE = 2 * MAX_THREADS  # a phase's id is its number * _TASK_RANGE + its task count
_SPINS = 256  # polls between yields to the scheduler
_IDLE_SPINS = 2000 * _SPINS  # about a millisecond
_FOREVER = 2**62


class ThreadTeam:
    """Runs `work(*arguments, shared, thread)` as thread 0, the leader, and on helper threads."""

    def __init__(self, size: int, work: Callable[..., int], *arguments: Any) -> None:
        self._shared = np.zeros((_SLOTS + size, 16), np.int64)
        self._arguments = (*arguments, self._shared)
        self._work = compiled_for(work, *self._arguments, 0)
        self._helpers = range(1, size)
        self._failure: BaseException | None = None

    def run(self, keep_spinning: bool) -> int:
        """Return the leader's result. With `keep_spinning`, helpers briefly await another call."""
        shared = self._shared
        try:
            shared[_SPIN_LIMIT, _VALUE] = _FOREVER
            for thread in self._helpers:
                if not shared[_SLOTS + thread, _RUNNING]:
                    shared[_SLOTS + thread, _RUNNING] = 1
                    submit(self._run_helper, thread)
            result = self._work(*self._arguments, 0)
        finally:
            shared[_SPIN_LIMIT, _VALUE] = _IDLE_SPINS if keep_spinning else 0
        if self._failure is not None:
            raise self._failure
        return result

    def stop_spinning(self) -> None:
        """Let the helpers go now, and the arguments with them. On a busy machine they'd linger."""
        self._shared[_SPIN_LIMIT, _VALUE] = 0

    def _run_helper(self, thread: int) -> None:
        try:
            self._work(*self._arguments, thread)
        except BaseException as error:
            self._failure = error
            self._shared[_FINISHED, _FAILED] = 1


@inline
def publish_phase(shared: Array, tasks: int) -> int:
    """Offer at most one task for each thread, and return the phase's id."""
    phase_id = (shared[_PHASE, _VALUE] // _TASK_RANGE + 1) * _TASK_RANGE + tasks
    shared[_FINISHED, _VALUE] = 0
    atomic_update("max", shared[_PHASE], phase_id)
    return phase_id


@inline
def wait_for_phase(shared: Array, thread: int, last: int) -> int:
    """Wait for a phase later than `last`. Return 0 when the helper should leave."""
    spins = 0
    while spins < atomic_load(shared[_SPIN_LIMIT]):
        phase_id = atomic_load(shared[_PHASE])
        if phase_id > last:
            return phase_id
        spins += 1
        if spins % _SPINS == 0:
            yield_thread()
    shared[_SLOTS + thread, _RUNNING] = 0
    return 0


@inline
def claim_task(shared: Array, thread: int, phase_id: int) -> int:
    """Take a task, or return -1. A thread tries its own number first, for a warm cache."""
    tasks = phase_id % _TASK_RANGE
    for step in range(tasks):
        task = (thread + step) % tasks
        line = shared[_SLOTS + task]
        if atomic_load(line) < phase_id and atomic_update("max", line, phase_id) < phase_id:
            return task
    return -1


@inline
def finish_task(shared: Array) -> None:
    atomic_update("add", shared[_FINISHED], 1)


@inline
def wait_for_tasks(shared: Array, phase_id: int) -> bool:
    """Wait until every task of the phase is done. Return False if a helper failed."""
    spins = 0
    while atomic_load(shared[_FINISHED]) < phase_id % _TASK_RANGE:
        if shared[_FINISHED, _FAILED]:
            return False
        spins += 1
        if spins % _SPINS == 0:
            yield_thread()
    return True
