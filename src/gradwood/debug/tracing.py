"""A trace: a recorder attached to this thread's PyTorch operations and boosting rounds."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

from gradwood.debug.record.blame import Blame, NonFiniteError
from gradwood.debug.record.conditions import Predicate
from gradwood.debug.record.entries import IntermediateValue
from gradwood.debug.record.exceptions import blame_outside, may_be_guard
from gradwood.debug.record.frames import user_line
from gradwood.debug.record.recorder import MAX_ENTRIES, Action, BlameRecorder
from gradwood.runtime.errors import GradwoodError

if TYPE_CHECKING:
    from gradwood.debug.pytorch.dispatch import Tracer


class _Open(threading.local):
    traces: tuple["Trace", ...] = ()


_open = _Open()


def open_traces() -> tuple["Trace", ...]:
    """The traces that are recording this thread, outermost first."""
    return _open.traces


def mark_batch(iteration: int, batch: Any) -> None:
    """Tell the open traces which batch of a loop they are about to see."""
    for each in _open.traces:
        each._batch = iteration, batch


class Trace(BlameRecorder):
    """Records what runs inside a `with` block. Made by `trace`."""

    _tracer: "Tracer | None" = None
    _exits: ExitStack | None = None  # while it is open

    @property
    def blame(self) -> Blame | None:
        """Where the NaN or Inf that did harm was born, or None for a healthy run."""
        if self._blame is None and self._exits is not None and self._tracer is not None:
            return self._tracer.outstanding()
        return self._blame

    def check(self, tensor: Any) -> Blame | None:
        """Treat a tensor as a loss, so that NaN or Inf in it is blamed. Returns `blame`."""
        if self._blame is None and not (self._tracer and self._tracer.check(tensor)):
            value = IntermediateValue.from_tensor(self.step_count, "checked", tensor)
            if value.has_nan or value.has_inf:
                filename, lineno = user_line()
                self._report(
                    Blame(
                        phase="input",
                        operation="check",
                        filename=filename,
                        lineno=lineno,
                        reached="a checked value",
                        output=value,
                        hint="Only PyTorch tensors can be followed back to where they were made.",
                    )
                )
        return self.blame

    def __enter__(self) -> Self:
        if self._exits is not None:
            raise GradwoodError("This trace is already open. To nest traces, make another.")
        exits = ExitStack()
        if _has_torch():
            from gradwood.debug.pytorch.dispatch import Tracer
            from gradwood.debug.pytorch.hooks import hooked

            self._tracer = self._tracer or Tracer(self)
            exits.enter_context(hooked(self._tracer))
        self._exits = exits
        _open.traces += (self,)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._exits is not None
        _open.traces = tuple(other for other in _open.traces if other is not self)
        self._exits.close()
        self._exits = None
        if self._blame is None and isinstance(error, NonFiniteError):
            self._blame = error.blame
        if self._blame is None:
            blame = self._tracer.outstanding(error) if self._tracer else None
            if blame := blame or (None if error is None else blame_outside(error)):
                self._report(blame)


def _has_torch() -> bool:
    try:
        return find_spec("torch") is not None
    except ImportError:  # an import hook forbids it
        return False


if hasattr(os, "register_at_fork"):  # a DataLoader's forked workers have nobody to report to
    os.register_at_fork(after_in_child=lambda: setattr(_open, "traces", ()))


def trace(
    *conditions: Predicate,
    action: Action = "log",
    max_entries: int = MAX_ENTRIES,
    on_blame: Callable[[Blame], object] | None = None,
) -> Trace:
    """Record the PyTorch operations and boosting rounds of a `with` block.

    Operations that meet a condition are logged, and `action` is taken. `on_blame` is called as
    soon as there is a blame, and may raise to stop the run.
    """
    return Trace(*conditions, action=action, max_entries=max_entries, on_blame=on_blame)


def find_cause(replay: Callable[[], Any], error: BaseException) -> Blame | None:
    """Run again a function that raised `error`, and give the blame if a NaN or Inf is why."""
    replayed = Trace()
    try:
        with replayed:
            replay()
    except type(error):
        return replayed.blame
    except Exception:  # such as a freed graph; it must not hide the first error
        pass
    return None


def add_blame(error: BaseException, replay: Callable[[], object]) -> Blame | None:
    """If a NaN or Inf made PyTorch or the user's own check raise, say where it was born."""
    blame = find_cause(replay, error) if may_be_guard(error) else None
    if blame is not None:
        vars(error).setdefault("blame", blame)
        add_note(error, f"This may be why:\n{blame}")
    return blame


def add_note(error: BaseException, note: str) -> None:
    if isinstance(error, SystemExit):  # Python prints no notes of an exit
        logging.getLogger("gradwood").warning(note)
    else:
        error.add_note(note)


def find_blame(replay: Callable[[], Any]) -> Blame | None:
    """Run a function under a trace, check what it returns, and give the blame."""
    with Trace() as replayed:
        result = replay()
        if result is not None:
            replayed.check(result)
    if replayed.blame is not None:
        for outer in open_traces():
            outer._report(replayed.blame)
    return replayed.blame
