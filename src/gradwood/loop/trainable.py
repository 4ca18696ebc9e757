"""The interface of a model that the loop can train."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

LOSSES = ("loss", "val_loss")


class Evaluation(NamedTuple):
    """The scores after an epoch. `loss` is for a model whose steps report no training loss."""

    val_loss: float | None
    metrics: Mapping[str, float]
    loss: float | None = None


class StepDetails(NamedTuple):
    """What callbacks see of the latest step. `parts` has each named loss with its weight."""

    batch: Any = None
    grad_norm: float | None = None
    loss_scale: float | None = None
    parts: Mapping[str, tuple[float, float]] = {}


NO_DETAILS = StepDetails()


class Trainable(ABC):
    """A model with its data. The defaults suit boosting, where an epoch is a single step.

    States and snapshots are nested dicts, lists and tuples that hold numbers, text, bytes,
    arrays and tensors.
    """

    kind = "custom"  # checkpoints carry it, and resume only the same kind
    steps_per_update = 1  # more while gradients accumulate
    step_is_atomic = False  # True if Ctrl-C within a step leaves the model valid
    validates = False  # True if `evaluate` has something to evaluate on

    @property
    @abstractmethod
    def lr(self) -> float:
        """The learning rate."""

    @abstractmethod
    def set_lr(self, lr: float) -> None:
        """Use this rate from the next update on."""

    def batches(self, epoch: int, done: int) -> tuple[Iterable[Any], int | None]:
        """Return the epoch's batches after the first `done`, and the full epoch's length."""
        return (() if done else (epoch,)), 1

    @abstractmethod
    def step(self, batch: Any) -> tuple[float, float] | None:
        """Train on a batch. Return its mean loss and its weight in the epoch, if they are known."""

    @abstractmethod
    def end_epoch(self) -> Evaluation | None:
        """Apply whatever is pending, then evaluate, if there is anything to evaluate on."""

    def evaluate(self) -> Evaluation | None:
        """Evaluate at any moment. A model that `validates` does so here, and not in `end_epoch`."""
        return None

    def details(self) -> StepDetails:
        return NO_DETAILS

    def notify_of_updates(  # noqa: B027
        self, before: Callable[[], None] | None, after: Callable[[], None] | None
    ) -> None:
        """Take the functions to call around each update. Each is None if no callback listens."""

    def updates(self, steps: int) -> int:
        """Return how many times the model has really changed in `steps` steps."""
        return steps

    def skips_in_a_row(self) -> int:
        """Return how many updates have been dropped since the last one that was made."""
        return 0

    def maximizes(self, metric: str) -> bool | None:
        """Say whether higher is better for a named metric, "val_loss" or "loss". None: unknown."""
        return False if metric in LOSSES else None

    @abstractmethod
    def snapshot(self) -> Any:
        """Return what `restore` needs to bring back the model as it is now. Called often."""

    @abstractmethod
    def restore(self, snapshot: Any) -> None:
        """Bring back an earlier model."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return all that an exact resume needs."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a state, or refuse one that belongs to another model."""
