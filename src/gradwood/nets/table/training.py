"""Trains the nets of all folds side by side, in one run of the Trainer."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from gradwood.loop import Callback, CallbackContext, Schedule
from gradwood.nets.config import TrainConfig
from gradwood.nets.table.batches import Epoch, FoldRows, Folds, FoldShard, LargeFolds
from gradwood.nets.table.inputs import InputMap, Inputs
from gradwood.nets.table.network import Network, Shape
from gradwood.nets.table.optimizer import Optimizer
from gradwood.nets.table.predictor import NetPredictor, using_threads
from gradwood.nets.table.targets import NetTarget
from gradwood.nets.trainer import Trainer
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for
from gradwood.runtime.files import StrPath
from gradwood.runtime.workers import current

SCORE = "held_out"  # the metric's name, for callbacks to monitor

_WARM_STEPS = 30
_AVERAGED_SHARE = 0.1  # of the steps so far


@dataclass(frozen=True)
class NetParams:
    members: int
    width: int
    depth: int
    embedding: int
    pieces: int
    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float


class TrainedNet(NamedTuple):
    """`held_out` has the predictions for each fold's held-out rows in turn, by that fold's net."""

    predictor: NetPredictor
    held_out: Array
    scores: list[float]


def train(
    training: Sequence[FoldRows] | Sequence[FoldShard],
    held_out: Sequence[FoldRows],
    categorical: Sequence[bool],
    target: NetTarget,
    constant: Sequence[float],
    recipe: NetParams,
    score: Callable[[Array], float],
    *,
    maximize: bool = False,
    callbacks: Sequence[Callback] = (),
    seed: int = 0,
    threads: int | None = None,
    resume: StrPath | dict[str, Any] | None = None,
) -> TrainedNet:
    """Train a net on each part of `training`, starting from the prediction `constant`.

    After each epoch, `score` judges predictions in the form of `TrainedNet.held_out`. The global
    random streams are not used. Workers each bring their `FoldShard`s, and all of `held_out`.
    """
    train_folds: Folds | LargeFolds
    if isinstance(first := training[0], FoldShard):
        inputs = InputMap.learn(first.sample, categorical, recipe.pieces)
        train_folds = LargeFolds(cast(Sequence[FoldShard], training), inputs, target)
    else:
        inputs = InputMap.learn(first.x, categorical, recipe.pieces)
        train_folds = Folds(cast(Sequence[FoldRows], training), inputs, target)
    val_folds = Folds(held_out, inputs, target)
    sizes = recipe.members, recipe.width, recipe.depth, recipe.embedding
    network = Network(inputs, Shape(len(training), *sizes, len(constant)))
    generator = torch.Generator().manual_seed(int(key_for(seed, "net")))
    network.randomize(generator, target.margin_of(constant))

    def predictions(margins: Tensor) -> Array:
        by_fold = target.predictions(margins.permute(1, 2, 3, 0)).float().numpy()
        return np.concatenate([rows[:n] for rows, n in zip(by_fold, val_folds.sizes, strict=True)])

    def loss(margins: Tensor, truth: tuple[Tensor, Tensor]) -> Tensor:
        labels, weights = truth
        return (target.losses(margins.permute(1, 2, 3, 0), labels.T) * weights.T).mean()

    model = _Averaged(network)
    optimizer = Optimizer(network, recipe.learning_rate, recipe.weight_decay)
    # Clipping by a common norm would let one fold's rows sway the others' nets. An explicit None
    # also turns it off for a checkpoint that does not record its clipping.
    trainer = Trainer(model, optimizer, TrainConfig(max_grad_norm=None, save_failed_step=False))
    trainer.set_loss(loss)
    trainer.add_metric(SCORE, lambda margins, _: score(predictions(margins)), maximize=maximize)
    steps = train_folds.steps(recipe.batch_size) * recipe.epochs
    rate = _trapezoid_schedule(recipe.learning_rate, steps)
    for callback in (Schedule(rate, per="step"), _Averaging(model), *callbacks):
        trainer.add_callback(callback)

    def batches() -> Epoch:
        return train_folds.shuffled(recipe.batch_size, key_for(seed, "order", history.epoch))

    val_fn, history = partial(val_folds.in_order, current().rank, current().size), trainer.metrics
    with using_threads(threads), torch.enable_grad():
        trainer.train(recipe.epochs, batches, model, val_fn=val_fn, resume=resume)
        outputs = predictions(trainer.predict(val_folds.in_order))
    scores = history.metrics.get(SCORE, [])
    return TrainedNet(NetPredictor(inputs, model.average, target), outputs, scores)


def _trapezoid_schedule(peak: float, steps: int) -> Callable[[int], float]:
    """A short warm-up, the peak until half way, then a linear decay."""
    warm = min(_WARM_STEPS, steps / 10)
    return lambda step: peak * min((step + 1) / warm, 1, 2 * (1 - step / steps))


class _Averaged(Module):
    """The net that learns, and a running average of its weights, which is what predicts.

    The average is smooth even at a high rate, so that a run may be stopped at any moment.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.learner = network
        self.average = copy.deepcopy(network).requires_grad_(False)

    def forward(self, inputs: Inputs) -> Tensor:
        """Return margins with the rows first, as the Trainer joins them."""
        return (self.learner if self.training else self.average)(inputs).permute(3, 0, 1, 2)


class _Averaging(Callback):
    def __init__(self, model: _Averaged) -> None:
        self._pairs = list(zip(model.average.parameters(), model.learner.parameters(), strict=True))

    def on_step_end(self, context: CallbackContext) -> None:
        share = min(1.0, 1 / (_AVERAGED_SHARE * (context.global_step + 1)))
        for average, latest in self._pairs:
            average.lerp_(latest.detach(), share)
