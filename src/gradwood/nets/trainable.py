"""One call of `Trainer.train`, as the loop sees it."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gradwood import loop
from gradwood.loop.callbacks.monitor import not_measured
from gradwood.loop.trainable import LOSSES
from gradwood.nets.data.batch import Batch, as_batch, tensors_in
from gradwood.nets.data.batch_source import BatchSource
from gradwood.nets.distributed.replicas import sum_over_workers
from gradwood.nets.scoring import NetMetric
from gradwood.nets.state.weights import Weights
from gradwood.nets.step.accumulation import BatchLoss
from gradwood.nets.step.updater import Updater
from gradwood.runtime.workers import current

_EMPTY_BATCH = Batch(None, None, 0)  # for a worker whose batches have run out


@dataclass
class NetTrainable(loop.Trainable):
    """A step is one batch on every worker that has one left, with the size of all together."""

    kind = "net"

    updater: Updater
    weights: Weights
    history: loop.MetricsTracker
    metrics: dict[str, NetMetric]
    batch_device: torch.device | None
    source: BatchSource
    prepare: Callable[[], None]
    loss_of: BatchLoss
    validate: Callable[[], loop.Evaluation | None] | None

    def __post_init__(self) -> None:
        self._steps_left: float = math.inf
        self._compared = False
        self._epoch_began_at = 0  # a count of steps
        self.steps_per_update = self.updater.window_length

    @property
    def lr(self) -> float:
        return self.updater.lr

    def set_lr(self, lr: float) -> None:
        self.updater.set_lr(lr)

    def batches(self, epoch: int, done: int) -> tuple[Iterable[Any], int | None]:
        self.prepare()  # a callback may have changed the model
        self._epoch_began_at = self.history.steps - done
        items, left = self.source.open(self.history.epoch, done)
        self._steps_left = max(current().gather(math.inf if left is None else left))
        length = None if self._steps_left == math.inf else done + int(self._steps_left)
        batches = (as_batch(item, self.batch_device) for item in items)
        if self.updater.replicas:
            return self._synchronized(batches), length
        return ((batch, batch.size) for batch in batches), length

    def _synchronized(self, batches: Iterator[Batch]) -> Iterator[tuple[Batch, float]]:
        while True:
            batch = next(batches, _EMPTY_BATCH)
            n_busy, size = sum_over_workers(batch is not _EMPTY_BATCH, batch.size)
            if not n_busy:
                return
            if not self._compared:
                self._compared = True
                _warn_if_not_sharded(batch)
            yield batch, size

    def step(self, batch: tuple[Batch, float]) -> tuple[float, float]:
        outcome = self.updater.add(self.loss_of, *batch, self.history.steps)
        self._steps_left -= 1
        if not self._steps_left:
            self.updater.close_window()
        return outcome

    def end_epoch(self) -> loop.Evaluation | None:
        # Looking ahead for a stream's last batch would reorder random draws, so it closes here.
        self.updater.close_window()
        self.source.release(self.history.steps > self._epoch_began_at)
        return self.validate() if self.validate else None

    def updates(self, steps: int) -> int:
        return self.updater.updates

    def maximizes(self, metric: str) -> bool | None:
        measured = [*LOSSES, *self.metrics] if self.validate else ["loss"]
        if metric not in measured:
            raise not_measured(metric, measured)
        return self.metrics[metric].maximize if metric in self.metrics else False

    def snapshot(self) -> tuple[Any, Any]:
        return self.weights.copy(), self.updater.buffers()

    def restore(self, snapshot: tuple[Any, Any]) -> None:
        weights, buffers = snapshot
        self.weights.assign(weights, "The best epoch's model")
        self.updater.load_buffers(buffers)

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self.weights.named(),
            "updater": self.updater.state_dict(),
            "feeds": self.source.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updater.require_same_optimizer(state["updater"])
        self.weights.assign(state["weights"], "It")
        self.updater.load_state_dict(state["updater"], self.loss_of)
        self.source.load_state_dict(state["feeds"])


def _warn_if_not_sharded(batch: Batch) -> None:
    tensors = (t.detach() for t in tensors_in(tuple(batch)) if not t.is_nested)
    first, *others = current().gather([([*t.shape], t.sum().item()) for t in tensors])
    if first and all(other == first for other in others) and not current().rank:
        warnings.warn(
            "Every worker's first batch is the same, so they may all be doing the same work. "
            "The Trainer does not divide the data: give the DataLoader a DistributedSampler, or "
            "make batch_fn return only this worker's share.",
            stacklevel=2,
        )
