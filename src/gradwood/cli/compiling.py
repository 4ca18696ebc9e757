"""Ctrl-C ends a command at once, even in a compiler or an import."""

import os
import signal
import socket
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from types import FrameType

from gradwood.runtime.kernels.jit import is_compiling


def _watch_signals(signals: socket.socket) -> None:
    """Python runs no handler until LLVM returns, but it writes each signal to a socket."""
    with signals:
        while numbers := signals.recv(16):
            if is_compiling() and signal.SIGINT in numbers:
                _abort()


def _abort() -> None:
    os.write(2, b"\nAborted!\n")  # as Click does
    os._exit(1)


@wraps(signal.default_int_handler)
def _interrupt(number: int, frame: FrameType | None) -> None:
    """Libraries that try an import swallow whatever it raises, and keep half of the module."""
    if any(caller.f_code.co_name == "_find_and_load" for caller, _ in traceback.walk_stack(frame)):
        _abort()
    signal.default_int_handler(number, frame)


@contextmanager
def watch_compiling() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()
    with writer:
        writer.setblocking(False)
        threading.Thread(target=_watch_signals, args=[reader], daemon=True).start()
        previous_fd = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        handler = signal.getsignal(signal.SIGINT)
        if handler is signal.default_int_handler:
            signal.signal(signal.SIGINT, _interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
            signal.set_wakeup_fd(previous_fd)
