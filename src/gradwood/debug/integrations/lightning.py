"""The guard for Lightning."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from inspect import signature
from typing import Any

from gradwood.debug.steps.guarding import Guard
from gradwood.runtime.errors import import_extra
from gradwood.runtime.files import StrPath

Callback: Any = import_extra("lightning", "lightning", "LightningGuard").Callback


class LightningGuard(Callback):
    """Guards each `fit`. `guard` is the latest one's, and has its `health`."""

    def __init__(self, directory: StrPath | None = ".") -> None:
        self.directory = directory
        self.guard: Guard | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.guard = Guard(module, trainer.optimizers, self.directory)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        assert self.guard is not None
        self.guard.iteration = trainer.fit_loop.epoch_loop.total_batch_idx - 1
        # A step of manual optimization may fail while toggle_optimizer has frozen some of these.
        manual = () if module.automatic_optimization else module.parameters()
        trained = [parameter for parameter in manual if parameter.requires_grad]
        with trainer.precision_plugin.train_step_context():  # so that its autocast is saved
            self.guard.begin(partial(_training_step, trainer, module, trained, index), batch)

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if self.guard is not None and scaler is None:  # Lightning has divided the loss
            self.guard.log_loss(loss.detach().float().mean() * trainer.accumulate_grad_batches)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        assert self.guard is not None
        self.guard.close()

    def on_exception(self, trainer: Any, module: Any, error: BaseException) -> None:
        if self.guard is not None:
            self.guard.__exit__(type(error), error, None)


def _training_step(trainer: Any, module: Any, trained: list[Any], index: int, batch: Any) -> Any:
    for parameter in trained:
        parameter.requires_grad_()
    takes_index = len(signature(module.training_step).parameters) > 1
    with trainer.precision_plugin.train_step_context(), _silenced(module):
        return module.training_step(batch, *[index] * takes_index)


@contextmanager
def _silenced(module: Any) -> Iterator[None]:
    """A replay must not log, and Lightning would refuse it outside its own call of the step."""
    module.log = lambda *_, **__: None
    try:
        yield
    finally:
        del module.log
