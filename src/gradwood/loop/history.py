"""The record of a run, and its result."""

import math
from dataclasses import dataclass, field
from itertools import pairwise


@dataclass(frozen=True)
class TrainResult:
    """How a call ended. The losses are training losses, and 0.0 where none is known."""

    final_epoch: int
    final_loss: float
    best_loss: float
    stopped_early: bool
    elapsed_secs: float


@dataclass
class MetricsTracker:
    """Counts of steps and completed epochs, and a value for each epoch that measured one."""

    steps: int = 0
    epoch: int = 0
    losses: list[float] = field(default_factory=list)
    val_losses: list[float] = field(default_factory=list)
    learning_rates: list[float] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)

    @property
    def best_loss(self) -> float | None:
        """The lowest training loss so far."""
        return _lowest(self.losses)

    @property
    def best_val_loss(self) -> float | None:
        """The lowest validation loss so far."""
        return _lowest(self.val_losses)

    def avg_loss(self, last: int) -> float:
        """Return the mean training loss of the last epochs, or 0.0 if there are none."""
        recent = self.losses[-last:] if last > 0 else []
        return sum(recent) / len(recent) if recent else 0.0

    def is_improving(self, patience: int) -> bool:
        """Return False once the last `patience` training losses never fall."""
        return _falls(self.losses, patience)

    def is_val_improving(self, patience: int) -> bool:
        """Return False once the last `patience` validation losses never fall."""
        return _falls(self.val_losses, patience)


def _lowest(values: list[float]) -> float | None:
    return min((value for value in values if not math.isnan(value)), default=None)


def _falls(values: list[float], last: int) -> bool:
    return len(values) < last or any(b < a for a, b in pairwise(values[len(values) - last :]))
