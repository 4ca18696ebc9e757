"""A command says when kernels compile, and Ctrl-C ends it at once in a compiler or an import."""

import os
import signal
import socket
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import FrameType
from typing import Any

from numba.core import event


class _Compiling(event.Listener):
    def __init__(self, remark: Callable[[str], None]) -> None:
        self._remark, self._has_spoken, self._depth = remark, False, 0

    def on_start(self, _: Any) -> None:
        self._depth += 1
        if not self._has_spoken:
            self._has_spoken = True
            self._remark("Compiling kernels for this machine. They are cached for later runs.")

    def on_end(self, _: Any) -> None:
        self._depth -= 1

    def hear(self, signals: socket.socket) -> None:
        """Python runs no handler until LLVM returns, but it notes each signal on a socket."""
        with signals:
            while numbers := signals.recv(16):
                if self._depth and signal.SIGINT in numbers:
                    _abort()


def _abort() -> None:
    os.write(2, b"\nAborted!\n")  # as Click does
    os._exit(1)


@wraps(signal.default_int_handler)
def _interrupt(number: int, frame: FrameType | None) -> None:
    """Libraries that try an import swallow whatever it raises, and keep half of the module."""
    if any(each.f_code.co_name == "_find_and_load" for each, _ in traceback.walk_stack(frame)):
        _abort()
    signal.default_int_handler(number, frame)


@contextmanager
def attended(remark: Callable[[str], None]) -> Iterator[None]:
    compiling = _Compiling(remark)
    with event.install_listener("numba:compile", compiling):
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        heard, told = socket.socketpair()
        with told:
            told.setblocking(False)
            threading.Thread(target=compiling.hear, args=[heard], daemon=True).start()
            usual = signal.set_wakeup_fd(told.fileno(), warn_on_full_buffer=False)
            handler = signal.getsignal(signal.SIGINT)
            if handler is signal.default_int_handler:
                signal.signal(signal.SIGINT, _interrupt)
            try:
                yield
            finally:
                signal.signal(signal.SIGINT, handler)
                signal.set_wakeup_fd(usual)
