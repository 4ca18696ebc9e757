"""The breakpoints and the bounded log, which executors, PyTorch and boosting all feed."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gradwood.debug.record.blame import Blame, Step
from gradwood.debug.record.conditions import BreakpointCondition, Predicate
from gradwood.debug.record.entries import IntermediateValue
from gradwood.debug.record.log import Log
from gradwood.runtime.errors import GradwoodError

MAX_ENTRIES = 10_000
RECENT_STEPS = 8


@dataclass(frozen=True)
class Hit:
    """What a breakpoint's function is given: the entry, and the tensors themselves."""

    entry: IntermediateValue
    inputs: tuple[Any, ...]
    output: Any


class BreakpointError(RuntimeError):
    """Raised by a breakpoint whose action is "raise"."""

    def __init__(self, entry: IntermediateValue) -> None:
        super().__init__(entry)
        self.entry = entry

    def __str__(self) -> str:
        entry = self.entry
        return f"Breakpoint at step {entry.step}, {entry.operation}: {entry.statistics()}"


Action = Literal["log", "raise", "pdb"] | Callable[[Hit], object]


class Recorder:
    """Counts operations, and logs those that meet a condition."""

    def __init__(
        self, *conditions: Predicate, action: Action = "log", max_entries: int = MAX_ENTRIES
    ) -> None:
        if not isinstance(max_entries, int) or max_entries < 1:
            raise GradwoodError(f"max_entries must be an integer from 1 up, not {max_entries!r}.")
        if action != "log" and not conditions:
            raise GradwoodError(f"action={action!r} needs a condition to act on, such as OnNaN().")
        self.step_count = 0
        self._breakpoints: list[tuple[Predicate, Action]] = []
        self._stepping = False
        # A fault shows first in the oldest entries and last in the newest, so the middle goes.
        self._oldest: list[IntermediateValue] = []
        self._oldest_limit = max_entries // 2
        self._newest: deque[IntermediateValue] = deque(maxlen=max_entries - self._oldest_limit)
        self._dropped = 0
        for condition in conditions:
            self.add_condition(condition, action)

    def add_condition(self, condition: Predicate, action: Action = "log") -> None:
        """Log each operation for which `condition` holds, and then take `action`."""
        if hasattr(condition, "named_parameters"):
            raise GradwoodError("A trace takes no model. Run it inside `with gw.debug.trace():`.")
        if isinstance(condition, type) or not callable(condition):
            raise GradwoodError(
                f"{condition!r} is not a condition. Give one such as OnNaN(), with its "
                "parentheses, or a function of an entry."
            )
        if not callable(action) and action not in ("log", "raise", "pdb"):
            raise GradwoodError(
                f"action must be 'log', 'raise', 'pdb' or a function, not {action!r}."
            )
        self._breakpoints.append((condition, action))

    @property
    def log(self) -> Log:
        """A copy of the entries that are kept."""
        return Log([*self._oldest, *self._newest], self._dropped, len(self._oldest))

    def clear_log(self) -> None:
        """Forget the entries. The step count stays."""
        self._oldest.clear()
        self._newest.clear()
        self._dropped = 0

    def has_nan_in_log(self) -> bool:
        return any(entry.has_nan for entry in self.log)

    def has_inf_in_log(self) -> bool:
        return any(entry.has_inf for entry in self.log)

    def summary(self) -> str:
        log = self.log
        return (
            f"{type(self).__name__}: {self.step_count} steps executed, {len(log)} logged, "
            f"{sum(entry.has_nan for entry in log)} NaN entries, "
            f"{sum(entry.has_inf for entry in log)} Inf entries"
        ) + (f", {log.dropped} dropped" if log.dropped else "")

    def _next_step(self) -> int:
        self.step_count += 1
        return self.step_count - 1

    def _should_record(self, step: int, operation: str, known_finite: bool = False) -> bool:
        """Whether an operation's statistics are worth computing."""
        return self._stepping or any(
            not isinstance(condition, BreakpointCondition)
            or condition.may_hold(step, operation, known_finite)
            for condition, _ in self._breakpoints
        )

    def _record_hits(self, hits: Sequence[Hit]) -> None:
        """Log one operation at most once: the first of its results that meets a condition."""
        for hit in hits:
            actions = [action for condition, action in self._breakpoints if condition(hit.entry)]
            if actions:
                self._append(hit.entry)
                self._act(hit, actions)
                return
        if self._stepping and hits:
            self._act(hits[0], [])

    def _append(self, entry: IntermediateValue) -> None:
        if len(self._oldest) < self._oldest_limit:
            self._oldest.append(entry)
        else:
            self._dropped += len(self._newest) == self._newest.maxlen
            self._newest.append(entry)

    def _act(self, hit: Hit, actions: list[Action]) -> None:
        for index, action in enumerate(actions):
            if callable(action) and action not in actions[:index]:
                action(hit)
        if self._stepping or "pdb" in actions:
            from gradwood.debug.record.prompt import open_prompt

            self._stepping = False  # stays so if the user quits
            self._stepping = open_prompt(hit.entry, hit.inputs, hit.output)
        if "raise" in actions:
            raise BreakpointError(hit.entry)


class BlameRecorder(Recorder):
    """A recorder that also keeps the latest steps and the first blame. Tracers report to it."""

    def __init__(
        self,
        *conditions: Predicate,
        action: Action = "log",
        max_entries: int = MAX_ENTRIES,
        on_blame: Callable[[Blame], object] | None = None,
    ) -> None:
        super().__init__(*conditions, action=action, max_entries=max_entries)
        self._on_blame = on_blame
        self._blame: Blame | None = None
        self._recent: deque[tuple[Any, ...]] = deque(maxlen=RECENT_STEPS)
        self._backward_passes = 0
        self._batch: tuple[int, Any] | None = None  # an iteration and its batch, if a loop says

    @property
    def _iteration(self) -> int:
        return self._backward_passes if self._batch is None else self._batch[0]

    def _recent_steps(self) -> tuple[Step, ...]:
        return tuple(map(Step._make, self._recent))

    def _report(self, blame: Blame) -> None:
        if self._blame is None:
            self._blame = blame
            if self._on_blame is not None:
                self._on_blame(blame)
