"""The operation to blame for a NaN or Inf, and the error that carries it."""

import linecache
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from gradwood.debug.record.entries import IntermediateValue
from gradwood.runtime.errors import GradwoodError, Option

Phase = Literal["input", "forward", "backward", "optimizer"]

_SHOWN_EXAMPLES = 8


class Step(NamedTuple):
    """An operation that ran shortly before the one to blame."""

    step: int
    operation: str
    shape: tuple[int, ...]
    filename: str | None
    lineno: int | None


@dataclass(frozen=True, kw_only=True)
class Blame:
    """The operation whose NaN or Inf reached a loss, a gradient or a parameter."""

    phase: Phase
    operation: str
    filename: str | None
    lineno: int | None
    reached: str
    module: str | None = None
    step: int | None = None
    inputs: tuple[IntermediateValue, ...] = ()
    output: IntermediateValue | None = None
    hint: str | None = None
    steps: tuple[Step, ...] = ()
    round: int | None = None
    rows: tuple[int, ...] = ()
    iteration: int | None = None
    examples: tuple[int, ...] = ()
    library_filename: str | None = None
    library_lineno: int | None = None

    @property
    def source(self) -> str:
        """The text of the line at fault, or "" if its file can't be read."""
        return linecache.getline(self.filename or "", self.lineno or 0).strip()

    def __str__(self) -> str:
        value = "NaN or Inf" if self.output is None else "NaN" if self.output.has_nan else "Inf"
        verb = "came in with the data at" if self.phase == "input" else "was born in"
        when = f"phase: {self.phase}" if self.round is None else f"round {self.round}"
        when += "" if self.iteration is None else f", iteration {self.iteration}"
        lines = [f"{value} {verb} {self.operation} ({when}) and reached {self.reached}."]
        if self.filename is not None:
            module = f", in module {self.module}" if self.module else ""
            lines.append(f'  File "{self.filename}", line {self.lineno}{module}')
        if self.source:
            lines.append(f"    {self.source}")
        if self.library_filename is not None:
            lines.append(f'  within File "{self.library_filename}", line {self.library_lineno}')
            if text := linecache.getline(self.library_filename, self.library_lineno or 0).strip():
                lines.append(f"    {text}")
        if self.examples:
            shown = ", ".join(map(str, self.examples[:_SHOWN_EXAMPLES]))
            more = f", ... ({len(self.examples)} in all)" * (len(self.examples) > _SHOWN_EXAMPLES)
            lines.append(f"  examples of the batch: {shown}{more}")
        if self.rows:
            lines.append(f"  first rows: {', '.join(map(str, self.rows))}")
        lines += [f"  {entry.operation}: {entry.statistics()}" for entry in self.inputs]
        if self.output is not None:
            lines.append(f"  result: {self.output.statistics()}")
        if self.hint:
            lines.append(f"  Hint: {self.hint}")
        return "\n".join(lines)

    def report(self) -> str:
        """The blame, and the steps that led to it."""
        if not self.steps:
            return str(self)
        width = max(len(step.operation) for step in self.steps)
        lines = [str(self), "", "Steps leading to it:"]
        for step in self.steps:
            place = f"{os.path.basename(step.filename)}:{step.lineno}" if step.filename else ""
            shape = str(list(step.shape))
            lines.append(f"  {step.step:>6}  {step.operation:<{width}}  {shape:<16}  {place}")
        return "\n".join(lines)


class NonFiniteError(GradwoodError):
    """Training met NaN or Inf. `blame` says where it was born, or is None if that is unknown.

    `path` is the file that holds the failing step, if it was saved.
    """

    path: Path | None = None

    def __init__(self, message: str, blame: Blame | None = None) -> None:
        super().__init__(message, blame)
        self.blame = blame

    def spelled(self, spell: Callable[[Option], str]) -> str:
        return "\n".join(str(part) for part in self.args if part is not None)
