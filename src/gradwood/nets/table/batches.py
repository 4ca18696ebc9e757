"""A table's rows as the Trainer's batches. Each batch has rows for every fold."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradwood.nets.data.batch import Batch
from gradwood.nets.table.inputs import InputMap, Inputs
from gradwood.nets.table.predictor import PREDICT_BATCH_ROWS
from gradwood.nets.table.targets import NetTarget
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for, uniforms

_CHUNK_CELLS = 2**21
_RUNS_IN_A_CHUNK, _MAX_RUNS = 2**11, 2**20


class FoldRows(NamedTuple):
    """Labelled rows: a float32 matrix, numbers or class positions, and weights or None."""

    x: Array
    labels: Array
    weights: Array | None = None


class FoldShard(NamedTuple):
    """This worker's rows of a fold that is too large for memory.

    rows    their overall indices, among the `total` of all workers
    take    reads those at these positions, counted from this worker's first
    sample  some of all the workers' rows, the same on each
    """

    rows: range
    total: int
    mean_weight: float
    take: Callable[[Array], FoldRows]
    sample: Array


@dataclass(frozen=True)
class Epoch:
    """Batches that are made one at a time, yet with a length for the progress bar."""

    length: int
    batches: Iterator[Batch]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        return self.batches


class Folds:
    """The rows of all folds in memory, one after another. A batch takes equally many from each."""

    def __init__(
        self,
        parts: Sequence[FoldRows],
        inputs: InputMap,
        target: NetTarget,
        mean_weights: Sequence[float | None] | None = None,
    ) -> None:
        self.sizes = [len(part.labels) for part in parts]
        self._rows = np.split(np.arange(sum(self.sizes)), np.cumsum(self.sizes[:-1], dtype=int))
        pieces = zip(*(inputs.apply(part.x) for part in parts), strict=True)
        self._inputs = [torch.cat(piece).contiguous() for piece in pieces]
        self._labels = torch.cat([target.scaled(part.labels) for part in parts])
        means: Sequence[float | None] = mean_weights or [None] * len(parts)
        self._weights = torch.cat(list(map(_relative_weights, parts, means)))

    def steps(self, batch_size: int) -> int:
        return math.ceil(max(self.sizes) / batch_size)

    def shuffled(self, batch_size: int, key: np.uint64) -> Epoch:
        order = self._stack([rows[np.argsort(uniforms(key, rows))] for rows in self._rows])
        steps = self.steps(batch_size)
        return Epoch(steps, map(self._batch, order.tensor_split(steps, dim=1)))

    def in_order(self, rank: int = 0, size: int = 1) -> Iterator[Batch]:
        """Return all the batches, or the part of them that falls to one of `size` workers."""
        parts = self._stack(self._rows).split(PREDICT_BATCH_ROWS, dim=1)
        return map(self._batch, parts[len(parts) * rank // size : len(parts) * (rank + 1) // size])

    def padded(self, rows: Sequence[Array]) -> Batch:
        """Return a batch of any number of rows from each fold. The padding has zero weight."""
        counts = np.array([len(fold) for fold in rows])
        if not (width := int(counts.max())):
            return Batch(None, None, 0)
        real = np.arange(width) < counts[:, None]
        positions = np.zeros(real.shape, np.int64)
        positions[real] = np.concatenate(rows)
        inputs, (labels, weights) = self._batch(torch.from_numpy(positions))
        size = float(counts.mean())
        return Batch(inputs, (labels, weights * torch.from_numpy(real.T) * (width / size)), size)

    def _stack(self, rows: Sequence[Array]) -> Tensor:
        """Stack the folds' rows. A shorter fold repeats its rows."""
        return torch.from_numpy(np.stack([np.resize(fold, max(self.sizes)) for fold in rows]))

    def _batch(self, rows: Tensor) -> Batch:
        flat = rows.flatten()
        parts = (part.index_select(0, flat).unflatten(0, rows.shape) for part in self._inputs)
        return Batch(Inputs(*parts), (self._labels[rows].T, self._weights[rows].T))


class LargeFolds:
    """Reads a chunk of rows at a time: short runs from all over the table, shuffled together.

    A step's rows are chosen by their overall index, and each worker takes those that it has. So
    the steps are the same however the rows are divided.
    """

    def __init__(self, shares: Sequence[FoldShard], inputs: InputMap, target: NetTarget) -> None:
        self._shares, self._inputs, self._target = shares, inputs, target
        self._total = max(share.total for share in shares)
        self._chunk_rows = max(1, _CHUNK_CELLS // (len(shares) * shares[0].sample.shape[1]))

    def steps(self, batch_size: int) -> int:
        return math.prod(self._plan(batch_size))

    def shuffled(self, batch_size: int, key: np.uint64) -> Epoch:
        return Epoch(self.steps(batch_size), self._batches(*self._plan(batch_size), key))

    def _plan(self, batch_size: int) -> tuple[int, int]:
        """Return the number of chunks, and of steps in each."""
        n_chunks = math.ceil(self._total / max(self._chunk_rows, batch_size))
        return n_chunks, math.ceil(self._total / n_chunks / batch_size)

    def _batches(self, n_chunks: int, steps: int, key: np.uint64) -> Iterator[Batch]:
        chunks = (
            _chunks(share.total, n_chunks, key_for(int(key), fold))
            for fold, share in enumerate(self._shares)
        )
        means = [share.mean_weight for share in self._shares]
        for chunk in zip(*chunks, strict=True):
            parts, by_step, start = [], [], 0
            for share, rows in zip(self._shares, chunk, strict=True):
                local = np.sort(rows[_is_local(share, rows)])  # a file is read forwards
                parts.append(share.take(local - share.rows.start))
                taken = (step[_is_local(share, step)] for step in np.array_split(rows, steps))
                by_step.append([start + np.searchsorted(local, step) for step in taken])
                start += len(local)
            folds = Folds(parts, self._inputs, self._target, means)
            yield from map(folds.padded, zip(*by_step, strict=True))


def _chunks(total: int, n_chunks: int, key: np.uint64) -> Iterator[Array]:
    """Give each overall index once, in random order. Neighbours are read together."""
    length = max(total // n_chunks // _RUNS_IN_A_CHUNK, math.ceil(total / _MAX_RUNS))
    runs = np.argsort(uniforms(key, np.arange(math.ceil(total / length))))
    for chunk in np.array_split(runs, n_chunks):
        rows = (chunk[:, None] * length + np.arange(length)).ravel()
        rows = rows[rows < total]
        yield rows[np.argsort(uniforms(key, total + rows))]


def _is_local(share: FoldShard, rows: Array) -> Array:
    return (rows >= share.rows.start) & (rows < share.rows.stop)


def _relative_weights(part: FoldRows, mean: float | None) -> Tensor:
    if part.weights is None:
        return torch.ones(len(part.labels), dtype=torch.float32)
    mean = part.weights.mean() if mean is None else mean
    return torch.from_numpy((part.weights / (mean or 1)).astype(np.float32))
