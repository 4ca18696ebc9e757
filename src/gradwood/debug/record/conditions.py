"""Breakpoint conditions."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from gradwood.debug.record.entries import IntermediateValue

Predicate = Callable[[IntermediateValue], object]


class BreakpointCondition(ABC):
    """A test of one entry. Any function of an entry serves as well."""

    @abstractmethod
    def __call__(self, entry: IntermediateValue) -> bool: ...

    def may_hold(self, step: int, operation: str, known_finite: bool) -> bool:
        """Return False to skip the statistics of a result that can't match."""
        return True


@dataclass(frozen=True)
class Always(BreakpointCondition):
    """Every operation."""

    def __call__(self, entry: IntermediateValue) -> bool:
        return True


@dataclass(frozen=True)
class NodeIndex(BreakpointCondition):
    """The operation with this index, counted from 0."""

    index: int

    def __call__(self, entry: IntermediateValue) -> bool:
        return entry.step == self.index

    def may_hold(self, step: int, operation: str, known_finite: bool) -> bool:
        return step == self.index


@dataclass(frozen=True)
class OnNaN(BreakpointCondition):
    """A result that holds NaN."""

    def __call__(self, entry: IntermediateValue) -> bool:
        return entry.has_nan

    def may_hold(self, step: int, operation: str, known_finite: bool) -> bool:
        return not known_finite


@dataclass(frozen=True)
class OnInf(BreakpointCondition):
    """A result that holds an infinity of either sign."""

    def __call__(self, entry: IntermediateValue) -> bool:
        return entry.has_inf

    def may_hold(self, step: int, operation: str, known_finite: bool) -> bool:
        return not known_finite


@dataclass(frozen=True)
class MagnitudeAbove(BreakpointCondition):
    """A result with an absolute value greater than the threshold."""

    threshold: float

    def __call__(self, entry: IntermediateValue) -> bool:
        return entry.element_count > 0 and max(-entry.min, entry.max) > self.threshold


@dataclass(frozen=True)
class OnOperation(BreakpointCondition):
    """An operation whose name contains this text or regular expression, or fits this wildcard."""

    pattern: str | re.Pattern[str]

    def __call__(self, entry: IntermediateValue) -> bool:
        return self.may_hold(entry.step, entry.operation, False)

    def may_hold(self, step: int, operation: str, known_finite: bool) -> bool:
        pattern = self.pattern
        if isinstance(pattern, str) and (pattern in operation or fnmatchcase(operation, pattern)):
            return True
        return self._expression is not None and self._expression.search(operation) is not None

    @cached_property
    def _expression(self) -> re.Pattern[str] | None:
        try:
            return re.compile(self.pattern)
        except re.error:  # such as "*softmax*"
            return None
