"""Threads that share the phases of one kernel without returning to Python in between.

A leader announces each phase as a few tasks, and anyone may claim any of them. The leader waits
only for tasks that were claimed, so a helper that is late, or never runs, costs time and nothing
else. Handing a phase over this way takes under a microsecond; the pool takes fifty.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gradwood.runtime.arrays import Array
from gradwood.runtime.kernels.jit import compiled_for, inline
from gradwood.runtime.threads import MAX_THREADS, submit

# The board is the threads' shared state, with a cache line for each row.
# Rows from _MEMBERS on belong to a task and a member.
_TICKET, _FINISHED, _SPIN_LIMIT, _MEMBERS = range(4)
_VALUE, _PRESENT, _FAILED = range(3)
_TASK_RANGE = 2 * MAX_THREADS  # a ticket is phase number * _TASK_RANGE + task count
_SPINS = 256  # polls of the board between yields to the scheduler
_IDLE_SPINS = 2000 * _SPINS  # about a millisecond
_FOREVER = 2**62


class ThreadTeam:
    """Runs `work(*arguments, board, member)` as member 0, with helpers as the other members."""

    def __init__(self, size: int, work: Callable[..., int], *arguments: Any) -> None:
        self._board = np.zeros((_MEMBERS + size, 16), np.int64)
        self._arguments = (*arguments, self._board)
        self._work = compiled_for(work, *self._arguments, 0)
        self._helpers = range(1, size)
        self._failure: BaseException | None = None

    def run(self, keep_spinning: bool) -> int:
        """Return the leader's result. With `keep_spinning`, helpers briefly await another call."""
        board = self._board
        try:
            board[_SPIN_LIMIT, _VALUE] = _FOREVER
            for member in self._helpers:
                if not board[_MEMBERS + member, _PRESENT]:
                    board[_MEMBERS + member, _PRESENT] = 1
                    submit(self._help, member)
            result = self._work(*self._arguments, 0)
        finally:
            board[_SPIN_LIMIT, _VALUE] = _IDLE_SPINS if keep_spinning else 0
        if self._failure is not None:
            raise self._failure
        return result

    def _help(self, member: int) -> None:
        try:
            self._work(*self._arguments, member)
        except BaseException as error:
            self._failure = error
            self._board[_FINISHED, _FAILED] = 1


@inline
def announce(board: Array, tasks: int) -> int:
    """Open a phase, and return its ticket."""
    ticket = (board[_TICKET, _VALUE] // _TASK_RANGE + 1) * _TASK_RANGE + tasks
    board[_FINISHED, _VALUE] = 0
    _fetch_max(board[_TICKET], ticket)
    return ticket


@inline
def next_ticket(board: Array, member: int, last: int) -> int:
    """Wait for a phase later than `last`. Return 0 when the helper should leave."""
    spins = 0
    while spins < _load(board[_SPIN_LIMIT]):
        ticket = _load(board[_TICKET])
        if ticket > last:
            return ticket
        spins += 1
        if spins % _SPINS == 0:
            _yield_thread()
    board[_MEMBERS + member, _PRESENT] = 0
    return 0


@inline
def claim(board: Array, member: int, ticket: int) -> int:
    """Return a task that is now this member's, or -1. Its own comes first, for a warm cache."""
    tasks = ticket % _TASK_RANGE
    for step in range(tasks):
        task = (member + step) % tasks
        line = board[_MEMBERS + task]
        if _load(line) < ticket and _fetch_max(line, ticket) < ticket:
            return task
    return -1


@inline
def report_done(board: Array) -> None:
    _fetch_add(board[_FINISHED], 1)


@inline
def await_tasks(board: Array, ticket: int) -> bool:
    """Wait until every task of the phase is done. Return False if a helper failed."""
    spins = 0
    while _load(board[_FINISHED]) < ticket % _TASK_RANGE:
        if board[_FINISHED, _FAILED]:
            return False
        spins += 1
        if spins % _SPINS == 0:
            _yield_thread()
    return True


def _first_cell(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return context.make_array(signature.args[0])(context, builder, arguments[0]).data


def _atomic(operation: str) -> Any:
    """Make a function that updates line[0] atomically and returns what it held."""

    def update(_: Any, line: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            cell = _first_cell(context, builder, signature, arguments)
            return builder.atomic_rmw(operation, cell, arguments[1], "acq_rel")

        return types.int64(line, types.int64), emit

    return intrinsic(update)


def _load_first(_: Any, line: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cell = _first_cell(context, builder, signature, arguments)
        return builder.load_atomic(cell, "acquire", 8, typ=ir.IntType(64))

    return types.int64(line), emit


def _emit_yield(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        name = "SwitchToThread" if os.name == "nt" else "sched_yield"
        kind = ir.FunctionType(ir.IntType(32), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])

    return types.void(), emit


_fetch_add, _fetch_max = _atomic("add"), _atomic("max")
_load: Any = intrinsic(_load_first)
_yield_thread: Any = intrinsic(_emit_yield)
