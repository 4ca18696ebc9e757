"""The callback interface: hooks, their context, and their return values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from gradwood.loop.run_state import Run
from gradwood.runtime.errors import GradwoodError, suggest


class CallbackAction(Enum):
    """What a hook may return. None means CONTINUE."""

    CONTINUE = "continue"
    STOP = "stop"
    SKIP_EPOCH = "skip_epoch"


@dataclass(slots=True)
class CallbackContext:
    """A run at one event. Counts start at 0, and each event has a new context.

    `loss` is the latest batch's during an epoch and the epoch's mean at its end; `best_loss` is
    the lowest such mean in this call. `val_loss` and `metrics` are the latest evaluation's.
    `loss` is None for a model that does not measure it. `parts` are its named parts.
    """

    epoch: int = 0
    max_epochs: int = 0
    step: int = 0
    steps_per_epoch: int | None = None
    global_step: int = 0
    loss: float | None = 0.0
    lr: float = 0.0
    best_loss: float | None = None
    val_loss: float | None = None
    elapsed_secs: float = 0.0
    metrics: Mapping[str, float] = field(default_factory=dict)
    _run: Run | None = field(default=None, repr=False, compare=False)
    updates: int = 0
    max_steps: int | None = None
    scored: bool = True  # False at the end of an epoch that `validate_every` passes over
    parts: Mapping[str, float] = field(default_factory=dict)
    batch: Any = field(default=None, repr=False, compare=False)
    grad_norm: float | None = None
    loss_scale: float | None = None

    @property
    def run(self) -> Run:
        """The run itself, for callbacks that act on it: `run.model` is its `Trainable`."""
        if self._run is None:
            raise GradwoodError("This context belongs to no run. Add the callback to a trainer.")
        return self._run

    def scores(self) -> dict[str, float]:
        """Return the losses that are known, and the named metrics."""
        losses = {"loss": self.loss, "val_loss": self.val_loss}
        known = {name: value for name, value in losses.items() if value is not None}
        return {**known, **self.parts, **self.metrics}


class Callback:
    """Override any hook. Callbacks run in the order added, and every one sees every event.

    Among several workers, what one worker's hook returns holds for all.
    """

    every_worker = True  # False for one that only prints or writes: then it runs on rank 0 alone

    def on_train_begin(self, context: CallbackContext) -> CallbackAction | None:
        """Before the first epoch of a call."""

    def on_epoch_begin(self, context: CallbackContext) -> CallbackAction | None:
        """Before the epoch's batches are asked for."""

    def on_step_begin(self, context: CallbackContext) -> CallbackAction | None:
        """Before a batch is trained on."""

    def on_update_begin(self, context: CallbackContext) -> CallbackAction | None:
        """Before a net's update. The gradients are complete and unscaled, and not yet clipped."""

    def on_update_end(self, context: CallbackContext) -> CallbackAction | None:
        """After a net's update."""

    def on_step_end(self, context: CallbackContext) -> CallbackAction | None:
        """After a batch was trained on."""

    def on_validation_begin(self, context: CallbackContext) -> CallbackAction | None:
        """Before a net is evaluated."""

    def on_validation(self, context: CallbackContext) -> CallbackAction | None:
        """After an evaluation."""

    def on_interval_end(self, context: CallbackContext) -> CallbackAction | None:
        """After scores were recorded in mid-epoch, for `validate_every` or `max_steps`."""

    def on_epoch_end(self, context: CallbackContext) -> CallbackAction | None:
        """After a completed epoch was recorded."""

    def on_train_end(self, context: CallbackContext) -> CallbackAction | None:
        """After the last epoch, or an early stop."""

    def close(self) -> None:
        """Release files and the terminal. Called however the run ends."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint must hold for this callback to resume."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore that state. A resumed run calls this just after `on_train_begin`."""


EVENTS = [name for name in vars(Callback) if name.startswith("on_")]


def require_known_hooks(callback: object) -> None:
    """Refuse a method that is named like a hook and would never be called."""
    kind = type(callback)
    for name in dir(kind):
        if name.startswith("on_") and name not in EVENTS and callable(getattr(kind, name)):
            raise GradwoodError(
                f"{kind.__name__}.{name} is not a hook.{suggest(name, EVENTS)} The hooks are "
                f"{', '.join(EVENTS)}. Give a helper a name that doesn't begin with 'on_'."
            )


def require_at_least(minimum: float, **values: float | None) -> None:
    """Refuse settings that are given and below `minimum`, or NaN."""
    for name, value in values.items():
        if value is not None and not value >= minimum:
            raise GradwoodError(f"{name} must be at least {minimum}, not {value!r}.")
