"""Changing the learning rate during a run."""

import math
from collections.abc import Callable
from typing import Any, Literal

from gradwood.loop.callback import Callback, CallbackContext
from gradwood.loop.watch import watched
from gradwood.runtime.errors import GradwoodError


class Schedule(Callback):
    """Set the rate from `schedule(index)`, or step a PyTorch scheduler.

    With per="epoch" the index is the epoch. With per="step" it counts the model's real updates,
    so it waits while gradients accumulate and when an update is skipped. `monitor` names the
    score for a scheduler that takes one, such as ReduceLROnPlateau.
    """

    def __init__(
        self,
        schedule: Callable[[int], float] | Any,
        per: Literal["epoch", "step"] = "epoch",
        *,
        monitor: str | None = None,
    ) -> None:
        if per not in ("epoch", "step"):
            raise GradwoodError(f"per must be 'epoch' or 'step', not {per!r}.")
        self._is_function = not hasattr(schedule, "step")
        if self._is_function and not callable(schedule):
            raise GradwoodError(f"Schedule takes a function or a scheduler, not {schedule!r}.")
        self._takes_score = hasattr(schedule, "patience")
        if self._takes_score and per == "step":
            raise GradwoodError("A scheduler that watches a score needs per='epoch'.")
        if monitor is not None and not self._takes_score:
            raise GradwoodError("monitor is for a scheduler that watches a score. Leave it out.")
        self.schedule: Any = schedule
        self.per = per
        self.monitor = monitor
        self._index = 0

    def on_train_begin(self, context: CallbackContext) -> None:
        self._index = context.epoch if self.per == "epoch" else _updates(context)
        if self._is_function and not context.step and context.epoch < context.max_epochs:
            self._set_rate(context)

    def on_epoch_begin(self, context: CallbackContext) -> None:
        if self._is_function:
            self._advance(context.epoch if self.per == "epoch" else _updates(context), context)

    def on_step_begin(self, context: CallbackContext) -> None:
        # A function is asked only for rates that will be used: it may be a list's __getitem__.
        if self._is_function and self.per == "step":
            self._advance(_updates(context), context)

    def on_step_end(self, context: CallbackContext) -> None:
        if not self._is_function and self.per == "step":
            self._advance(_updates(context), context)

    def on_epoch_end(self, context: CallbackContext) -> None:
        if self._takes_score:
            self.schedule.step(watched(self.monitor, context)[1])
        elif not self._is_function:
            self._advance(context.epoch + 1 if self.per == "epoch" else _updates(context), context)

    def _advance(self, index: int, context: CallbackContext) -> None:
        passed, self._index = index - self._index, index
        if not self._is_function:
            for _ in range(passed):
                self.schedule.step()
        elif passed:
            self._set_rate(context)

    def _set_rate(self, context: CallbackContext) -> None:
        rate = float(self.schedule(self._index))
        if not 0 <= rate < math.inf:
            raise GradwoodError(
                f"The schedule gave the rate {rate} for {self.per} {self._index}. "
                "Make it return finite numbers, 0 or more."
            )
        context.run.model.set_lr(rate)
        context.lr = rate

    def state_dict(self) -> dict[str, Any]:
        scheduler = None if self._is_function else self.schedule.state_dict()
        return {"index": self._index, "scheduler": scheduler}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._index = state["index"]
        if state["scheduler"] is not None and not self._is_function:
            self.schedule.load_state_dict(state["scheduler"])


def _updates(context: CallbackContext) -> int:
    return context.run.model.updates(context.run.history.steps)
