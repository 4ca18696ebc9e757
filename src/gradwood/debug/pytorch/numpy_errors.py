"""The lines at which NumPy made a NaN or Inf, from its floating-point error handler."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from gradwood.debug.record.blame import Blame
from gradwood.debug.record.frames import FRAMEWORK, owner_of, user_line

_PREFIX = "numpy."
_HINT = (
    "NumPy reported {message} here, and {place} was the first line to use a NaN or Inf from "
    "outside PyTorch. If this line's result is masked out, the data held one already."
)


class _Event(NamedTuple):
    message: str  # such as "invalid value encountered in log"
    line: tuple[str | None, int | None]
    library: tuple[str | None, int | None]
    iteration: int
    first_iteration: int  # in which this line reported it


class NumpyErrors:
    """Takes over the errors that NumPy would warn of, and still warns of them."""

    def __init__(self, iteration: Callable[[], int]) -> None:
        self._iteration = iteration
        self._events: dict[tuple[Any, ...], _Event] = {}  # the latest last

    @contextmanager
    def watching(self) -> Iterator[None]:
        outer, modes = np.geterrcall(), np.geterr()
        self._outer = outer if isinstance(outer, NumpyErrors) else None
        taken: Any = {k: "log" for k, mode in modes.items() if mode == "warn" and k != "under"}
        is_free = outer is None or self._outer is not None  # or else the program has a handler
        with np.errstate(call=self, **taken) if is_free else np.errstate():
            yield

    def write(self, text: str) -> None:
        """NumPy calls this with a line such as "Warning: overflow encountered in exp"."""
        message = text.removeprefix("Warning: ").strip()
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_globals.get("__name__", "").startswith(_PREFIX):
            frame = frame.f_back
        if frame is not None and owner_of(frame.f_code.co_filename) != FRAMEWORK:
            self._note(message, user_line(), (frame.f_code.co_filename, frame.f_lineno))
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _note(self, message: str, line: tuple[Any, Any], innermost: tuple[str, int]) -> None:
        now, earlier = self._iteration(), self._events.pop((message, line), None)
        library = (None, None) if innermost == line else innermost
        first = now if earlier is None else earlier.first_iteration
        self._events[message, line] = _Event(message, line, library, now, first)
        if self._outer is not None:
            self._outer._note(message, line, innermost)

    def explain(self, blame: Blame, has_nan: bool) -> Blame:
        """Move a blame for bad data to the NumPy line that most likely made it, if there is one."""
        now = self._iteration()
        events = [
            event
            for event in reversed(self._events.values())
            if event.message.startswith("invalid") == has_nan
            # A line that reported in earlier iterations did no harm then, unless it ran only once.
            and event.first_iteration in (now, event.iteration)
            and event.iteration in (0, now)
        ]
        if not events:
            return blame
        event = events[0]
        cause, _, function = event.message.partition(" encountered in ")
        hint = _HINT.format(message=repr(cause), place=f"{blame.filename}:{blame.lineno}")
        return replace(
            blame,
            operation=_PREFIX + function.removeprefix("scalar "),
            filename=event.line[0],
            lineno=event.line[1],
            library_filename=event.library[0],
            library_lineno=event.library[1],
            inputs=(),
            output=None,
            module=None,
            hint=hint,
        )


def is_from_numpy(blame: Blame) -> bool:
    return blame.operation.startswith(_PREFIX)
