"""Holding Ctrl-C and SIGTERM back until a step is over."""

import logging
import os
import signal
import threading
from _thread import interrupt_main
from types import FrameType
from typing import Any, Self

_PATIENCE = 0.4  # seconds that Ctrl-C may go unanswered


class HeldSignals:
    """Notes the first signal and delivers it on exit. A second one is delivered at once.

    If the step is slow to end, Ctrl-C cuts it short where `may_cut`, and else is acknowledged.
    """

    def __init__(self) -> None:
        self.may_cut = False
        self._timer: threading.Timer | None = None
        self.pending: int | None = None
        self._adopted: int | None = None
        self._usual: dict[int, Any] = {}
        self._process = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # None is a handler set outside Python, which could not be put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._usual[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_timer()
        while self._usual:
            signal.signal(*self._usual.popitem())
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

    def _answer(self) -> None:
        usual = self._usual.get(signal.SIGINT)
        if getattr(usual, "__wrapped__", usual) is signal.default_int_handler and self.may_cut:
            interrupt_main()
        else:
            logging.getLogger("gradwood").warning("Finishing this step. Ctrl-C again stops now.")

    def _hold(self, number: int, _: FrameType | None) -> None:
        repeated = self.pending is not None
        self.pending = number
        # Ctrl-C reaches a DataLoader's forked workers too, and the step may need their batch.
        # SIGTERM is how a child is ended, and there it can't wait.
        if repeated or (number == signal.SIGTERM and os.getpid() != self._process):
            self.__exit__()
            return
        if number == signal.SIGINT and os.getpid() == self._process:
            self._timer = threading.Timer(_PATIENCE, self._answer)
            self._timer.start()
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            # If the signal killed those workers, PyTorch's handler would raise within the step.
            self._usual[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
