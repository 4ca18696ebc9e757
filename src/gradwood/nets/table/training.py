"""Trains the nets of all folds side by side, in one run of the Trainer."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from gradwood.loop import Callback, CallbackContext, Schedule
from gradwood.nets.batch import Batch
from gradwood.nets.config import TrainConfig
from gradwood.nets.table.inputs import InputMap, Inputs
from gradwood.nets.table.network import Network, Shape
from gradwood.nets.table.optimizer import Optimizer
from gradwood.nets.table.predictor import ROWS_AT_ONCE, Predictor, using_threads
from gradwood.nets.table.targets import Target
from gradwood.nets.trainer import Trainer
from gradwood.runtime.arrays import Array
from gradwood.runtime.files import StrPath
from gradwood.runtime.keyed import key_for, uniforms

SCORE = "held_out"  # the metric's name, for callbacks to monitor

_WARM_STEPS = 30
_AVERAGED_SHARE = 0.1  # of the steps so far


@dataclass(frozen=True)
class Recipe:
    members: int
    width: int
    depth: int
    embedding: int
    pieces: int
    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float


class Part(NamedTuple):
    """Labelled rows: a float32 matrix, numbers or class positions, and weights or None."""

    x: Array
    labels: Array
    weights: Array | None = None


class Outcome(NamedTuple):
    """`held_out` has the predictions for each fold's held-out rows in turn, by that fold's net."""

    predictor: Predictor
    held_out: Array
    scores: list[float]


def train(
    training: Sequence[Part],
    held_out: Sequence[Part],
    categorical: Sequence[bool],
    target: Target,
    constant: Sequence[float],
    recipe: Recipe,
    score: Callable[[Array], float],
    *,
    maximize: bool = False,
    callbacks: Sequence[Callback] = (),
    seed: int = 0,
    threads: int | None = None,
    resume: StrPath | None = None,
) -> Outcome:
    """Train a net on each part of `training`, starting from the prediction `constant`.

    After each epoch, `score` judges predictions in the form of `Outcome.held_out`. The global
    random streams are neither used nor moved.
    """
    inputs = InputMap.learn(training[0].x, categorical, recipe.pieces)
    taught, tested = _Folds(training, inputs, target), _Folds(held_out, inputs, target)
    sizes = recipe.members, recipe.width, recipe.depth, recipe.embedding
    network = Network(inputs, Shape(len(training), *sizes, len(constant)))
    generator = torch.Generator().manual_seed(int(key_for(seed, "net")))
    network.randomize(generator, target.margin_of(constant))

    def predictions(margins: Tensor) -> Array:
        by_fold = target.predictions(margins.permute(1, 2, 3, 0)).float().numpy()
        return np.concatenate([it[:size] for it, size in zip(by_fold, tested.sizes, strict=True)])

    def loss(margins: Tensor, truth: tuple[Tensor, Tensor]) -> Tensor:
        labels, weights = truth
        return (target.losses(margins.permute(1, 2, 3, 0), labels.T) * weights.T).mean()

    model = _Averaged(network)
    optimizer = Optimizer(network, recipe.learning_rate, recipe.weight_decay)
    # Clipping by a common norm would let one fold's rows sway the others' nets.
    trainer = Trainer(model, optimizer, TrainConfig(max_grad_norm=None))
    trainer.set_loss(loss)
    trainer.add_metric(SCORE, lambda margins, _: score(predictions(margins)), maximize=maximize)
    steps = math.ceil(max(taught.sizes) / recipe.batch_size)
    rate = _rates(recipe.learning_rate, steps * recipe.epochs)
    for callback in (Schedule(rate, per="step"), _Averaging(model), *callbacks):
        trainer.add_callback(callback)
    with using_threads(threads), torch.enable_grad():
        trainer.train(
            recipe.epochs,
            lambda: taught.shuffled(steps, key_for(seed, "order", trainer.metrics.epoch)),
            model,
            val_fn=tested.in_order,
            resume=resume,
        )
        outputs = predictions(trainer.predict(tested.in_order))
    scores = trainer.metrics.metrics.get(SCORE, [])
    return Outcome(Predictor(inputs, model.average, target), outputs, scores)


def _rates(peak: float, steps: int) -> Callable[[int], float]:
    """A short warm-up, the peak until half way, then a straight fall."""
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


class _Folds:
    """The rows of all folds, one after another. A batch takes equally many from each."""

    def __init__(self, parts: Sequence[Part], inputs: InputMap, target: Target) -> None:
        self.sizes = [len(part.labels) for part in parts]
        self._starts = np.cumsum([0, *self.sizes[:-1]])
        pieces = zip(*(inputs.apply(part.x) for part in parts), strict=True)
        self._inputs = [torch.cat(piece).contiguous() for piece in pieces]
        self._labels = torch.cat([target.scaled(part.labels) for part in parts])
        self._weights = torch.cat([_relative_weights(part) for part in parts])

    def shuffled(self, steps: int, key: np.uint64) -> "_Batches":
        order = self._side_by_side(
            [
                start + np.argsort(uniforms(key, start + np.arange(size)))
                for start, size in zip(self._starts, self.sizes, strict=True)
            ]
        )
        return _Batches(self._batch, order.tensor_split(steps, dim=1))

    def in_order(self) -> "_Batches":
        rows = np.split(np.arange(sum(self.sizes)), self._starts[1:])
        return _Batches(self._batch, self._side_by_side(rows).split(ROWS_AT_ONCE, dim=1))

    def _side_by_side(self, rows: Sequence[Array]) -> Tensor:
        """A fold with fewer rows starts over, to keep up."""
        return torch.from_numpy(np.stack([np.resize(own, max(self.sizes)) for own in rows]))

    def _batch(self, rows: Tensor) -> Batch:
        flat = rows.flatten()
        parts = (part.index_select(0, flat).unflatten(0, rows.shape) for part in self._inputs)
        return Batch(Inputs(*parts), (self._labels[rows].T, self._weights[rows].T))


@dataclass(frozen=True)
class _Batches:
    """Made one at a time, yet with a length for the progress bar."""

    make: Callable[[Tensor], Batch]
    rows: Sequence[Tensor]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.make, self.rows)


def _relative_weights(part: Part) -> Tensor:
    if part.weights is None:
        return torch.ones(len(part.labels), dtype=torch.float32)
    return torch.from_numpy((part.weights / (part.weights.mean() or 1)).astype(np.float32))
