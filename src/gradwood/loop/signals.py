"""Deferring Ctrl-C and SIGTERM until a step is over."""

import logging
import os
import signal
import threading
from _thread import interrupt_main
from types import FrameType
from typing import Any, Self

_PATIENCE = 0.4  # seconds that Ctrl-C may go unanswered


class DeferredSignals:
    """Records the first signal and delivers it on exit. A second one is delivered at once.

    If the step is slow to end, Ctrl-C interrupts it if `may_interrupt`, or else prints a notice.
    """

    def __init__(self) -> None:
        self.may_interrupt = False
        self._timer: threading.Timer | None = None
        self.pending: int | None = None
        self._adopted: int | None = None
        self._old_handlers: dict[int, Any] = {}
        self._process = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # None is a handler set outside Python, which could not be put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._old_handlers[number] = signal.signal(number, self._defer)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_timer()
        while self._old_handlers:
            signal.signal(*self._old_handlers.popitem())
        number, self.pending, self._adopted = self.pending or self._adopted, None, None
        if number is not None:
            signal.raise_signal(number)

    def adopt(self, number: int) -> None:
        """Deliver another worker's signal on exit too. It doesn't count as a first one here."""
        self._adopted = number
        self._stop_timer()  # the step is over

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _on_timeout(self) -> None:
        handler = self._old_handlers.get(signal.SIGINT)
        is_default = getattr(handler, "__wrapped__", handler) is signal.default_int_handler
        if is_default and self.may_interrupt:
            interrupt_main()
        else:
            logging.getLogger("gradwood").warning("Finishing this step. Ctrl-C again stops now.")

    def _defer(self, number: int, _: FrameType | None) -> None:
        repeated = self.pending is not None
        self.pending = number
        # Ctrl-C reaches a DataLoader's forked workers too, and the step may need their batch.
        # SIGTERM is how a child is ended, and there it can't wait.
        if repeated or (number == signal.SIGTERM and os.getpid() != self._process):
            self.__exit__()
            return
        if number == signal.SIGINT and os.getpid() == self._process:
            self._timer = threading.Timer(_PATIENCE, self._on_timeout)
            self._timer.start()
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            # If the signal killed those workers, PyTorch's handler would raise within the step.
            self._old_handlers[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
