"""The stages of a boosting round, fed to the open traces."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradwood.debug.record.blame import Blame, NonFiniteError, Phase, Step
from gradwood.debug.record.entries import IntermediateValue
from gradwood.debug.record.frames import FRAMEWORK, owner_of, user_line
from gradwood.debug.record.recorder import Hit
from gradwood.debug.tracing import Trace, open_traces
from gradwood.runtime.arrays import Array

# A built-in objective's name, the user's function, or None for gradients that were handed in.
ObjectiveSource = str | Callable[..., Any] | None

_FIRST_ROWS = 5
_PHASES: dict[str, Phase] = {
    "gradients": "backward",
    "hessians": "backward",
    "leaf_values": "optimizer",
    "margins": "forward",
}
_OBJECTIVE_HINT = (
    "Look at these rows' labels, weights and margins, and in the objective for a logarithm of "
    "zero, a division by zero or an exp() that overflows float32."
)
_HINTS = {
    "gradients": _OBJECTIVE_HINT,
    "hessians": _OBJECTIVE_HINT,
    "leaf_values": "A leaf's step overflowed. Raise lambda or min_child_weight, or set "
    "max_delta_step.",
    "margins": "The sum of the leaves overflowed float32. Lower eta, or set max_delta_step.",
}


class RoundWatcher:
    """Takes one round's arrays, in the engine's layout, which has the outputs first."""

    def __init__(self, traces: tuple[Trace, ...], round_: int, objective: ObjectiveSource) -> None:
        self._traces = traces
        self._round = round_
        self._objective = _unwrapped(objective)

    def gradients(self, pairs: Array, margin: Array | None = None) -> None:
        """`pairs` is (outputs, rows, 2), computed from `margin`, which is (outputs, rows)."""
        inputs = () if margin is None else (_by_row(margin),)
        self._feed("gradients", _by_row(pairs[..., 0]), inputs)
        self._feed("hessians", _by_row(pairs[..., 1]), inputs)

    def leaf_values(self, values: Array) -> None:
        """One new tree's leaves, or a linear model's weights."""
        self._feed("leaf_values", values, ())

    def margins(self, margin: Array) -> None:
        """The training rows' margins after the round, (outputs, rows)."""
        self._feed("margins", _by_row(margin), ())

    def _feed(self, stage: str, values: Array, inputs: tuple[Array, ...]) -> None:
        finite = bool(np.isfinite(values).all())
        filename, lineno = _line_of(stage, self._objective)
        for trace in self._traces:
            step = trace._next_step()
            trace._recent.append((step, stage, values.shape, filename, lineno))
            if not finite:
                trace._report(self._blame(stage, values, inputs, trace._recent_steps()))
            if trace._should_record(step, stage, finite):
                where = {"phase": _PHASES[stage], "filename": filename, "lineno": lineno}
                entry = IntermediateValue.from_tensor(
                    step, stage, values, round=self._round, **where
                )
                # Copies, because the engine reuses its buffers and a breakpoint may keep these.
                trace._record_hits([Hit(entry, tuple(map(np.copy, inputs)), values.copy())])

    def _blame(
        self, stage: str, values: Array, inputs: tuple[Array, ...], steps: tuple[Step, ...]
    ) -> Blame:
        objective, step = self._objective, steps[-1].step if steps else None
        summarise = partial(IntermediateValue.from_tensor, step or 0, round=self._round)
        bad_rows = np.flatnonzero(~np.isfinite(values).reshape(len(values), -1).all(axis=1))
        operation = stage
        if _PHASES[stage] == "backward" and objective is not None:
            name = objective if isinstance(objective, str) else getattr(objective, "__name__", None)
            operation = f"{stage} of {name or type(objective).__name__}"
        filename, lineno = _line_of(stage, objective)
        return Blame(
            phase=_PHASES[stage],
            operation=operation,
            filename=filename,
            lineno=lineno,
            reached="the booster",
            step=step,
            inputs=tuple(summarise("margins", margin) for margin in inputs),
            output=summarise(stage, values),
            hint=_HINTS[stage],
            steps=steps,
            round=self._round,
            rows=() if stage == "leaf_values" else tuple(bad_rows[:_FIRST_ROWS].tolist()),
        )


def watch_round(round_: int, objective: ObjectiveSource = None) -> RoundWatcher | None:
    """Return what takes this round's stages, or None if no trace is open."""
    traces = open_traces()
    return RoundWatcher(traces, round_, objective) if traces else None


def refuse_nonfinite(
    round_: int, pairs: Array, objective: ObjectiveSource = None, margin: Array | None = None
) -> None:
    """Raise NonFiniteError, with its blame, if a gradient or hessian is not finite."""
    inputs = () if margin is None else (_by_row(margin),)
    for column, stage in enumerate(("gradients", "hessians")):
        values = _by_row(pairs[..., column])
        if count := values.size - np.count_nonzero(np.isfinite(values)):
            raise NonFiniteError(
                f"{count} of the {values.size} {stage} of round {round_} are not finite "
                "(NaN or Inf), so the round was not added to the model.",
                RoundWatcher((), round_, objective)._blame(stage, values, inputs, ()),
            )


def _by_row(values: Array) -> Array:
    return values[0] if len(values) == 1 else values.T


def _line_of(stage: str, objective: ObjectiveSource) -> tuple[str | None, int | None]:
    """Where the user's objective is defined, or else the user's line that asked for the round."""
    if _PHASES[stage] == "backward" and callable(objective):
        function = objective if inspect.isroutine(objective) else type(objective).__call__
        code = getattr(function, "__code__", None)
        if code is not None and owner_of(code.co_filename) != FRAMEWORK:
            return code.co_filename, code.co_firstlineno
    return user_line()


def _unwrapped(objective: ObjectiveSource) -> ObjectiveSource:
    """The user's own function, from inside partials, decorators and gradwood's adapters."""
    if not callable(objective):
        return objective
    objective = inspect.unwrap(objective)
    if isinstance(objective, partial):
        return _unwrapped(objective.func)
    if inspect.isfunction(objective) and owner_of(objective.__code__.co_filename) == FRAMEWORK:
        for captured in inspect.getclosurevars(objective).nonlocals.values():
            if callable(captured):
                return _unwrapped(captured)
    return objective
