"""Optimizers that take turns, each with its own loss, as a GAN's do."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gradwood.nets.config import TrainConfig
from gradwood.nets.state.parameter_list import Replacements
from gradwood.nets.step.accumulation import BatchLoss, Window
from gradwood.nets.step.nonfinite_report import Failures
from gradwood.nets.step.updater import Updater
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import current


class AlternatingUpdater(Updater):
    """The first optimizer learns from each batch as it comes.

    Once it has stepped, each of the others runs the window's batches and steps in turn. So an
    accumulated window gives what one large batch would.
    """

    def __init__(
        self,
        optimizers: dict[str, Any],
        config: TrainConfig,
        device: torch.device,
        failures: Failures,
    ) -> None:
        (self._name, first), *rest = optimizers.items()
        super().__init__(first, config, device, failures)
        self._keeps_batches = True
        self._later = {name: Updater(each, config, device, failures) for name, each in rest}
        for updater in self._later.values():
            updater.reports_loss = False

    def set_lr(self, lr: float) -> None:
        super().set_lr(lr)
        for updater in self._later.values():
            updater.set_lr(lr)

    def track(self, parameters: list[Tensor], roots: list[Module]) -> None:
        """A turn clips and checks only its own optimizer's gradients."""
        if current().size > 1:
            raise GradwoodError(
                "Optimizers that take turns can't train on several workers. Use one."
            )
        super().track([], roots)
        for updater in self._later.values():
            updater.track([], roots)

    def replace(self, replacements: Replacements) -> None:
        super().replace(replacements)
        for updater in self._later.values():
            updater.replace(replacements)

    def add(self, loss_of: BatchLoss, *args: Any) -> tuple[float, float]:
        loss, size = super().add(loss_of, *args)
        if size:
            self.parts[f"{self._name}_loss"] = loss, size
        return loss, size

    def _apply(self, window: Window) -> None:
        super()._apply(window)
        if window.spoiled:
            return
        sums: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        first_step = self._step - len(window.replays) + 1
        for turn, (name, updater) in enumerate(self._later.items(), 1):
            updater.before_update, skipped = self._notifier(updater), updater.skipped
            try:
                for step, (loss_of, batch, _) in enumerate(window.replays, first_step):
                    outcome = updater.add(partial(loss_of, turn=turn), batch, batch.size, step)  # type: ignore[call-arg]
                    for part, (value, size) in {f"{name}_loss": outcome, **updater.parts}.items():
                        if size:
                            sums[part][0] += value * size
                            sums[part][1] += size
                updater.close_window()
            finally:
                updater.before_update = None
            self.skipped += updater.skipped - skipped
        self.parts |= {part: (total / size, size) for part, (total, size) in sums.items()}

    def _notifier(self, updater: Updater) -> Any:
        def notify() -> None:
            self.grad_norm = updater.grad_norm
            if self.before_update is not None:
                self.before_update()

        return self.before_update and notify

    def begin_run(self) -> None:
        super().begin_run()
        for updater in self._later.values():
            updater.begin_run()

    def require_finite_weights(self) -> None:
        super().require_finite_weights()
        for updater in self._later.values():
            updater.require_finite_weights()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"later": [it.state_dict() for it in self._later.values()]}

    def _kind(self) -> str:
        return ", then ".join([super()._kind(), *(it._kind() for it in self._later.values())])

    def load_state_dict(self, state: dict[str, Any], loss_of: BatchLoss) -> None:
        for updater, saved in zip(self._later.values(), state["later"], strict=True):
            updater.load_state_dict(saved, loss_of)
        super().load_state_dict(state, loss_of)
