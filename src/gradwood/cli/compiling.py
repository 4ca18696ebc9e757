"""While kernels compile, a command says so, and Ctrl-C ends it without waiting for the compiler."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
                    os.write(2, b"\nAborted!\n")  # as Click does
                    os._exit(1)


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
            try:
                yield
            finally:
                signal.set_wakeup_fd(usual)
