"""Changing the learning rate during a run."""

import logging
import math
from collections.abc import Callable
from typing import Any, Literal

from gradwood.loop.callback import Callback, CallbackContext
from gradwood.loop.callbacks.monitor import maximizes, monitored_score
from gradwood.loop.callbacks.schedule_unit import RunLength, counts_updates
from gradwood.runtime.errors import GradwoodError


class Schedule(Callback):
    """Set the rate from `schedule(index)`, or step a PyTorch scheduler.

    With per="epoch" the index is the epoch. With per="step" it counts the model's real updates,
    so it waits while gradients accumulate and when an update is skipped. Without `per`, a function
    counts epochs, and a scheduler what it was built to count. `monitor` names the score for a
    scheduler that takes one, such as ReduceLROnPlateau. `optimizer` confines a function to one of
    a Trainer's several optimizers.
    """

    # Older pickles lack these.
    _infers_unit = _follows_run = False
    optimizer: Any = None

    def __init__(
        self,
        schedule: Callable[[int], float] | Any,
        per: Literal["epoch", "step"] | None = None,
        *,
        monitor: str | None = None,
        optimizer: Any = None,
    ) -> None:
        if per not in ("epoch", "step", None):
            raise GradwoodError(f"per must be 'epoch' or 'step', not {per!r}.")
        self._is_function = not hasattr(schedule, "step")
        if self._is_function and not callable(schedule):
            raise GradwoodError(f"Schedule takes a function or a scheduler, not {schedule!r}.")
        self._takes_score = hasattr(schedule, "patience")
        if self._takes_score and per == "step":
            raise GradwoodError("A scheduler that watches a score needs per='epoch'.")
        if monitor is not None and not self._takes_score:
            raise GradwoodError("monitor is for a scheduler that watches a score. Leave it out.")
        if optimizer is not None and not self._is_function:
            raise GradwoodError("A scheduler has its own optimizer. Leave optimizer out.")
        if optimizer is not None and not hasattr(optimizer, "param_groups"):
            raise GradwoodError(f"optimizer must be an optimizer itself, not {optimizer!r}.")
        self.schedule: Any = schedule
        self.optimizer = optimizer
        self._follows_run = per is None and self._is_function
        self.per = per or ("epoch" if self._is_function or self._takes_score else None)
        self._infers_unit = self.per is None
        self.monitor = monitor
        self._index = self._first_epoch = 0

    def on_train_begin(self, context: CallbackContext) -> None:
        self._first_epoch = context.epoch
        if self._follows_run:
            self.per = "epoch" if context.max_steps is None else "step"
        self._index = _updates(context) if self.per == "step" else self._first_epoch
        if self.monitor is not None:
            self._needs_reversing(self.monitor, context)  # refuses an unknown direction now
        if self._is_function and not context.step and context.epoch < context.max_epochs:
            self._set_rate(context)

    def on_epoch_begin(self, context: CallbackContext) -> None:
        if self._is_function:
            self._advance(context.epoch if self.per == "epoch" else _updates(context), context)

    def on_step_begin(self, context: CallbackContext) -> None:
        if self.per is None:  # only now is the epoch's length known
            self._infer_unit(context.steps_per_epoch or 0, context)
            context.lr = context.run.model.lr
        # A function is asked only for rates that will be used: it may be a list's __getitem__.
        elif self._is_function and self.per == "step":
            self._advance(_updates(context), context)

    def on_step_end(self, context: CallbackContext) -> None:
        if not self._is_function and self.per == "step":
            self._advance(_updates(context), context)

    def on_interval_end(self, context: CallbackContext) -> None:
        if self._takes_score and context.scored:
            name, score = monitored_score(self.monitor, context)
            if self._needs_reversing(name, context):
                reversal = {"mode": "max", "best": -math.inf}
                self.schedule.load_state_dict(self.schedule.state_dict() | reversal)
            self.schedule.step(score)

    def on_epoch_end(self, context: CallbackContext) -> None:
        if self._takes_score:
            self.on_interval_end(context)
        elif not self._is_function and self.per is not None:
            is_first = context.epoch == 0 and context.steps_per_epoch is None
            if self._infers_unit and self.per == "epoch" and is_first:
                self._infer_unit(context.step, context)  # a stream's length shows only now
            self._advance(context.epoch + 1 if self.per == "epoch" else _updates(context), context)

    def _needs_reversing(self, name: str, context: CallbackContext) -> bool:
        """A scheduler's mode of "min" is only its default, so the score's own direction wins."""
        return getattr(self.schedule, "mode", None) == "min" and maximizes(name, context)

    def _infer_unit(self, batches: int, context: CallbackContext) -> None:
        model = context.run.model
        epochs = math.ceil(min(context.max_epochs, 10**9))
        length = RunLength(epochs, batches, math.ceil(batches / model.steps_per_update))
        if context.max_steps is not None or counts_updates(self.schedule, length):
            behind = length.updates - self._index if self.per else 0  # after a stream's first epoch
            self.per, self._index = "step", _updates(context) - behind
            logging.getLogger("gradwood").info(
                f"{type(self.schedule).__name__} counts updates, so it is stepped at each. "
                "Schedule's per='epoch' says otherwise."
            )
        elif self.per is None:
            self.per = "epoch"
            groups = getattr(getattr(self.schedule, "optimizer", None), "param_groups", ())
            idle = bool(groups) and not any(group["lr"] for group in groups)
            self._advance(context.epoch + idle, context)  # a warm-up from 0 would waste an epoch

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
        if self.optimizer is None:
            context.run.model.set_lr(rate)
        else:
            set_rate(self.optimizer, rate)
        context.lr = rate if self.optimizer is None else context.run.model.lr

    def state_dict(self) -> dict[str, Any]:
        scheduler = None if self._is_function else self.schedule.state_dict()
        return {"index": self._index, "per": self.per, "scheduler": scheduler}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._index = state["index"]
        if self._infers_unit:  # version 1 has only the index to tell it by
            self.per = state.get("per", "step" if self._index > self._first_epoch else "epoch")
        if state["scheduler"] is not None and not self._is_function:
            self.schedule.load_state_dict(state["scheduler"])


def set_rate(optimizer: Any, rate: float) -> None:
    """Set the rate of each of a PyTorch optimizer's groups."""
    for group in optimizer.param_groups:
        if hasattr(group["lr"], "fill_"):  # a tensor, which a compiled step has captured
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate


def _updates(context: CallbackContext) -> int:
    return context.run.model.updates(context.run.history.steps)
