"""One call of `Trainer.train`, as the loop sees it."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch.nn import Module

from gradwood import loop
from gradwood.loop.callbacks.monitor import not_measured
from gradwood.loop.pytorch.buffers import unwrapped
from gradwood.loop.pytorch.nests import tensors_in
from gradwood.loop.trainable import LOSSES, StepDetails
from gradwood.nets.data.batch import Batch
from gradwood.nets.data.batch_source import BatchSource
from gradwood.nets.distributed.replicas import sum_over_workers
from gradwood.nets.evaluation import Metrics
from gradwood.nets.scoring import NetMetric
from gradwood.nets.state.weights import Weights
from gradwood.nets.step.accumulation import BatchLoss
from gradwood.nets.step.updater import Updater
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import current

_EMPTY_BATCH = Batch(None, None, 0)  # for a worker whose batches have run out


@dataclass
class NetTrainable(loop.Trainable):
    """A step is one batch on every worker that has one left, with the size of all together."""

    kind = "net"

    updater: Updater
    weights: Weights
    history: loop.MetricsTracker
    metrics: Metrics
    as_batch: Callable[[Any], Batch]
    source: BatchSource
    prepare: Callable[[], None]
    loss_of: BatchLoss
    validate: Callable[[], loop.Evaluation | None] | None

    def __post_init__(self) -> None:
        self._steps_left: float = math.inf
        self._compared = False
        self._epoch_began_at = 0  # a count of steps
        self.steps_per_update = self.updater.window_length
        self.validates = self.validate is not None
        self._batch: Batch | None = None  # the latest that was drawn
        self._average: loop.EMA | None = None
        self._scores = self._directions()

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
        batches = map(self._drawn, items)
        if self.updater.replicas:
            return self._synchronized(batches), length
        return ((batch, batch.size) for batch in batches), length

    def _drawn(self, item: Any) -> Batch:
        self._batch = self.as_batch(item)
        return self._batch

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
        for name in self.updater.parts:
            if name in self._scores or f"val_{name}" in self._scores:
                raise GradwoodError(
                    f"{name!r} names both a part of the loss and a metric, so their scores would "
                    "be mixed up. Rename one."
                )
        self._steps_left -= 1
        if not self._steps_left:
            self.updater.close_window()
        return outcome

    def end_epoch(self) -> loop.Evaluation | None:
        # Looking ahead for a stream's last batch would reorder random draws, so it closes here.
        self.updater.parts = {}  # the last batch's have been counted
        self.updater.close_window()
        self.source.release(self.history.steps > self._epoch_began_at)
        self._batch = None
        return None

    def evaluate(self) -> loop.Evaluation | None:
        with self._averaged():
            return self.validate() if self.validate else None

    def details(self) -> StepDetails:
        updater = self.updater
        return StepDetails(self._batch, updater.grad_norm, updater.loss_scale, updater.parts)

    def notify_of_updates(
        self, before: Callable[[], None] | None, after: Callable[[], None] | None
    ) -> None:
        self.updater.before_update, self.updater.after_update = before, after

    def use_average(self, average: loop.EMA) -> Module:
        """Score and keep averaged weights from now on. Return the module to average."""
        if self.weights.module is None or self._average is not None:
            raise GradwoodError("A Trainer takes one EMA, and must hold a module, not tensors.")
        self._average = average
        return unwrapped(self.weights.module)

    def _averaged(self) -> AbstractContextManager[None]:
        return nullcontext() if self._average is None else self._average.applied()

    def updates(self, steps: int) -> int:
        return self.updater.updates

    def skips_in_a_row(self) -> int:
        return self.updater.skips_in_a_row

    def _directions(self) -> dict[str, bool | None]:
        known: dict[str, bool | None] = {}
        for name, each in self.metrics.items():
            known |= {name: each.maximize} if isinstance(each, NetMetric) else each.directions()
        return known

    def maximizes(self, metric: str) -> bool | None:
        known = dict.fromkeys(LOSSES if self.validate else ["loss"], False) | self._scores
        for each in self.metrics.values():  # an object's result may have several scores
            for stem, direction in () if isinstance(each, NetMetric) else each.directions().items():
                if metric.startswith(f"{stem}_"):
                    known.setdefault(metric, direction)
        if metric not in known:
            raise not_measured(metric, known)
        return known[metric]

    def snapshot(self) -> tuple[Any, Any]:
        with self._averaged():
            return self.weights.copy(), self.updater.buffers()

    def restore(self, snapshot: tuple[Any, Any]) -> None:
        weights, buffers = snapshot
        self.weights.assign(weights, "The best epoch's model")
        if self._average is not None:
            self._average.settle()
        self.updater.load_buffers(buffers)

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self.weights.named(),
            "average": None if self._average is None else self._average.weights(),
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
