"""Holding Ctrl-C and SIGTERM back until a step is over."""

import os
import signal
import threading
from types import FrameType
from typing import Any, Self


class HeldSignals:
    """Notes the first signal and delivers it on exit. A second one is delivered at once."""

    def __init__(self) -> None:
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
        while self._usual:
            signal.signal(*self._usual.popitem())
        number, self.pending, self._adopted = self.pending or self._adopted, None, None
        if number is not None:
            signal.raise_signal(number)

    def adopt(self, number: int) -> None:
        """Deliver another worker's signal on exit too. It doesn't count as a first one here."""
        self._adopted = number

    def _hold(self, number: int, _: FrameType | None) -> None:
        repeated = self.pending is not None
        self.pending = number
        # Ctrl-C reaches a DataLoader's forked workers too, and the step may need their batch.
        # SIGTERM is how a child is ended, and there it can't wait.
        if repeated or (number == signal.SIGTERM and os.getpid() != self._process):
            self.__exit__()
        elif hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            # If the signal killed those workers, PyTorch's handler would raise within the step.
            self._usual[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
