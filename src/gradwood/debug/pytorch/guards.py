"""The NaN and Inf that a program has tested or read out, and whether they are why it ended."""

from collections.abc import Iterable
from dataclasses import replace
from types import CodeType
from typing import NamedTuple

from torch import Tensor

from gradwood.debug.pytorch.explainer import Explainer
from gradwood.debug.pytorch.origins import Kind, Origin, next_serial
from gradwood.debug.pytorch.sinks import Sinks
from gradwood.debug.record import endings
from gradwood.debug.record.blame import Blame
from gradwood.debug.record.frames import user_frame
from gradwood.debug.record.scan import POSITIVE_INF, scan

_INFINITY_TESTS = frozenset({"isinf", "isneginf", "isposinf", "ne"})  # isfinite ends in ne


class _Sighting(NamedTuple):
    origin: Origin
    blame: Blame
    is_scalar: bool
    is_loss: bool  # it was on its way to a backward pass
    is_cast: bool  # to integers


class Guards:
    """A sighting stands until the program goes on from it: by a repair, or a backward pass."""

    def __init__(self, sinks: Sinks, explainer: Explainer) -> None:
        self._sinks, self._explainer = sinks, explainer
        self._went_on_at = -1  # as a serial of the origins
        self.standing: _Sighting | None = None
        self._skipped: _Sighting | None = None  # the first loss or gradient that it went on from
        self._tested: _Sighting | None = None  # since the last backward pass, repaired or not
        self._tested_in: CodeType | None = None
        self._last: _Sighting | None = None

    def look(self, tensors: Iterable[Tensor], how: str) -> None:
        """The program turns these tensors into truth values, integers or Python's numbers."""
        for tensor in tensors:
            origin = self._sinks.origin_of(tensor)
            if origin is None or origin.scaled or _is_harmless(origin, tensor, how):
                continue
            is_scalar = tensor.numel() == 1
            is_new = origin.serial > self._went_on_at
            in_graph = origin.in_graph or tensor.requires_grad
            is_loss = is_new and in_graph and (is_scalar or how != "read")
            if self.standing is None or is_loss >= self.standing.is_loss:
                blame = self._sinks.blame(origin, tensor, "", "forward")
                is_cast = how in ("_to_copy", "to")
                self.standing = self._last = _Sighting(origin, blame, is_scalar, is_loss, is_cast)
            return

    def branched(self) -> None:
        """Python reads a truth value or a count. What follows may be a report, not a repair."""
        if self.standing is not None and self.standing.origin.kind is Kind.FAULT:
            frame = user_frame()
            self._tested, self._tested_in = self.standing, frame.f_code if frame else None

    def repaired(self) -> None:
        """An operation has made finite values of ones that were not, as a mask or a fill does."""
        if self.standing is not None and not self.standing.is_scalar:
            self._go_on()

    def before_backward(self) -> None:
        self._go_on()
        self._went_on_at, self._tested = next_serial(), None

    def _go_on(self) -> None:
        seen, self.standing = self.standing, None
        if seen is not None and ((seen.is_loss and seen.is_scalar) or seen.origin.in_gradient):
            self._skipped = self._skipped or seen

    def cause_of(self, error: BaseException | None) -> Blame | None:
        """Return the blame for a run that ends with this error, or with none."""
        seen = self.standing
        if error is None:
            found = seen if seen and seen.is_loss and not seen.origin.in_gradient else None
            return found and replace(found.blame, reached=endings.reached_by(error))
        if not endings.may_be_guard(error):
            return None
        is_symptom = endings.is_symptom(error)
        if endings.is_bad_index(error) and not (is_symptom or (seen and seen.is_cast)):
            return None
        has_failed = not (isinstance(error, SystemExit) and error.code in (0, None))
        if seen is None and has_failed and endings.passes_through(error, self._tested_in):
            seen = self._tested
        blame = seen.blame if seen else self._latest() if is_symptom else None
        if blame is None and endings.names_nonfinite(error):
            seen = self._skipped or self._last
        elif blame is None and has_failed and endings.is_deliberate(error):
            seen = self._skipped
        blame = blame or (seen and seen.blame)
        return blame and replace(blame, reached=endings.reached_by(error))

    def suspect(self, failed: bool) -> Blame | None:
        """Return what stands in the way of an all-clear for a run that has no blame."""
        if self._skipped is not None:
            return replace(
                self._skipped.blame, reached="a step that the program skipped or repaired"
            )
        seen = self.standing
        if seen is None or not (seen.is_scalar or seen.is_loss or seen.origin.in_gradient):
            seen = self._tested
        if seen is None and failed:
            if blame := self._latest():
                return replace(blame, reached="no loss before the script ended")
            if self._last is not None and self._last.is_scalar:  # say in a sum over an epoch
                seen = self._last
        return seen and replace(seen.blame, reached="a value that the program looked at")

    def _latest(self) -> Blame | None:
        origin = self._explainer.latest
        if origin is None or origin.birth is None or origin.serial < self._went_on_at:
            return None
        return self._sinks.blame(origin, None, "", "forward")


def _is_harmless(origin: Origin, tensor: Tensor, how: str) -> bool:
    """A mask is, unless it has been summed into a loss, or may be none and is tested for."""
    if origin.kind is not Kind.MASK:
        return False
    if tensor.numel() == 1:
        return not (origin.summed and (origin.unless or scan(tensor) == POSITIVE_INF))
    return origin.unless is None or how not in _INFINITY_TESTS
