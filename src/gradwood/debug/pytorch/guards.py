"""The program's own checks for NaN and Inf, and whether one of them is why it ended."""

from collections.abc import Iterable
from dataclasses import replace
from types import CodeType
from typing import NamedTuple

from torch import Tensor

from gradwood.debug.pytorch.attribution import Attributor
from gradwood.debug.pytorch.origins import Cause, Origin, next_serial
from gradwood.debug.pytorch.sinks import Sinks
from gradwood.debug.record import exceptions
from gradwood.debug.record.blame import Blame
from gradwood.debug.record.frames import user_frame
from gradwood.debug.record.scan import POSITIVE_INF, scan

_INFINITY_TESTS = frozenset({"isinf", "isneginf", "isposinf", "ne"})  # isfinite ends in ne


class _Check(NamedTuple):
    origin: Origin
    blame: Blame
    is_scalar: bool
    is_loss: bool  # it was on its way to a backward pass
    is_cast: bool  # to integers


class Guards:
    """A check stays open until the program continues past it: by a repair, or a backward pass."""

    def __init__(self, sinks: Sinks, attributor: Attributor) -> None:
        self._sinks, self._attributor = sinks, attributor
        self._continued_at = -1  # as a serial of the origins
        self.open_check: _Check | None = None
        self._skipped: _Check | None = None  # the first loss or gradient continued past
        self._tested: _Check | None = None  # since the last backward pass, repaired or not
        self._tested_in: CodeType | None = None
        self._last: _Check | None = None

    def observe(self, tensors: Iterable[Tensor], how: str) -> None:
        """The program turns these tensors into truth values, integers or Python's numbers."""
        for tensor in tensors:
            origin = self._sinks.origin_of(tensor)
            if origin is None or origin.scaled or _is_harmless(origin, tensor, how):
                continue
            is_scalar = tensor.numel() == 1
            is_new = origin.serial > self._continued_at
            in_graph = origin.in_graph or tensor.requires_grad
            is_loss = is_new and in_graph and (is_scalar or how != "read")
            if self.open_check is None or is_loss >= self.open_check.is_loss:
                blame = self._sinks.blame(origin, tensor, "", "forward")
                is_cast = how in ("_to_copy", "to")
                self.open_check = self._last = _Check(origin, blame, is_scalar, is_loss, is_cast)
            return

    def branched(self) -> None:
        """Python reads a truth value or a count. What follows may be a report, not a repair."""
        if self.open_check is not None and self.open_check.origin.kind is Cause.FAULT:
            frame = user_frame()
            self._tested, self._tested_in = self.open_check, frame.f_code if frame else None

    def repaired(self) -> None:
        """An operation has made finite values of ones that were not, as a mask or a fill does."""
        if self.open_check is not None and not self.open_check.is_scalar:
            self._continue()

    def before_backward(self) -> None:
        self._continue()
        self._continued_at, self._tested = next_serial(), None

    def _continue(self) -> None:
        seen, self.open_check = self.open_check, None
        if seen is not None and ((seen.is_loss and seen.is_scalar) or seen.origin.in_gradient):
            self._skipped = self._skipped or seen

    def cause_of(self, error: BaseException | None) -> Blame | None:
        """Return the blame for a run that ends with this error, or with none."""
        seen = self.open_check
        if error is None:
            loss = seen if seen and seen.is_loss and not seen.origin.in_gradient else None
            return loss and replace(loss.blame, reached=exceptions.reached_by(error))
        if not exceptions.may_be_guard(error):
            return None
        is_symptom = exceptions.is_symptom(error)
        if exceptions.is_bad_index(error) and not (is_symptom or (seen and seen.is_cast)):
            return None
        has_failed = not (isinstance(error, SystemExit) and error.code in (0, None))
        if seen is None and has_failed and exceptions.passes_through(error, self._tested_in):
            seen = self._tested
        blame = seen.blame if seen else self._latest() if is_symptom else None
        if blame is None and exceptions.names_nonfinite(error):
            seen = self._skipped or self._last
        elif blame is None and has_failed and exceptions.is_deliberate(error):
            seen = self._skipped
        blame = blame or (seen and seen.blame)
        return blame and replace(blame, reached=exceptions.reached_by(error))

    def suspect(self, failed: bool) -> Blame | None:
        """For a run that has no blame, return a NaN or Inf that still casts doubt on it."""
        if self._skipped is not None:
            reached = "a step that the program skipped or repaired"
            return replace(self._skipped.blame, reached=reached)
        seen = self.open_check
        if seen is None or not (seen.is_scalar or seen.is_loss or seen.origin.in_gradient):
            seen = self._tested
        if seen is None and failed:
            if blame := self._latest():
                return replace(blame, reached="no loss before the script ended")
            if self._last is not None and self._last.is_scalar:  # such as in a sum over an epoch
                seen = self._last
        return seen and replace(seen.blame, reached="a value that the program looked at")

    def _latest(self) -> Blame | None:
        origin = self._attributor.latest
        if origin is None or origin.birth is None or origin.serial < self._continued_at:
            return None
        return self._sinks.blame(origin, None, "", "forward")


def _is_harmless(origin: Origin, tensor: Tensor, how: str) -> bool:
    """A mask is harmless, unless it was summed into a loss, or is doubtful and tested for."""
    if origin.kind is not Cause.MASK:
        return False
    if tensor.numel() == 1:
        return not (origin.summed and (origin.unless or scan(tensor) == POSITIVE_INF))
    return origin.unless is None or how not in _INFINITY_TESTS
