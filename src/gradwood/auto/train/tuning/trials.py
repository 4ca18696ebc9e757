"""A choice of tree settings, and the quick runs that compare such choices."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradwood import loop
from gradwood.auto.data.dataset import Rows
from gradwood.auto.model.derived.features import Derived
from gradwood.auto.model.derived.formula import Formula
from gradwood.auto.prepare.folds import Fold
from gradwood.auto.train.cv_booster import CVBooster
from gradwood.auto.train.job import TrainingJob
from gradwood.matrix.forms import Matrix, to_dense
from gradwood.runtime.arrays import Array
from gradwood.runtime.threads import run_queue
from gradwood.runtime.workers import alone, current

_MAX_ROUNDS, _PATIENCE = 400, 10
_MAX_BIN = 64  # on few rows, most of the time goes to bins


class TreeConfig(NamedTuple):
    """`hidden` are categorical features that trees see only through their target encoding."""

    parameters: Mapping[str, Any]
    pairs: Sequence[Formula]
    hidden: Sequence[int]

    def with_parameters(self, changes: Mapping[str, Any]) -> "TreeConfig":
        return self._replace(parameters={**self.parameters, **changes})

    def applied_to(self, fold: Fold) -> Fold:
        """With hidden features this blanks them in `fold`, whose matrices `encode_folds` made."""
        if not (self.pairs or self.hidden):
            return fold
        pairs, width = Derived(*self.pairs), fold.training.x.shape[1] + len(self.pairs)

        def change(x: Matrix, _: object) -> Matrix:
            wide = to_dense(pairs.widen(x))
            wide[:, self.hidden] = np.nan  # a blank feature keeps its index, and is unused
            return wide

        held_out = fold.held_out.map_features(lambda x, _: pairs.widen(x), width)
        return Fold(fold.training.map_features(change, width), held_out, fold.positions)


class Trial(NamedTuple):
    config: TreeConfig
    loss: float
    rounds: int
    round_seconds: float  # of one fold
    outputs: Array  # for the folds' held-out rows

    @property
    def shares_trees(self) -> bool:
        return bool(self.config.parameters.get("split_projections"))


def sampled(folds: Sequence[Fold], size: int) -> list[Fold]:
    """Return the folds with about `size` training rows each, in memory on every worker."""
    samples, start = [], 0
    for fold in folds:
        held_out = fold.held_out.sample(size // 2)
        positions = np.arange(start, start := start + len(held_out))
        samples.append(Fold(fold.training.sample(size), held_out, positions))
    return samples


def loss_of(job: TrainingJob, held_out: Rows, outputs: Array) -> float:
    """Return the stopping metric, signed so that lower is better."""
    score = job.evaluator.score(job.metric, held_out, outputs)
    if math.isnan(score.model):
        return math.inf
    return -score.model if score.higher_is_better else score.model


def run_trials(
    job: TrainingJob, folds: Sequence[Fold], configs: list[TreeConfig], rounds: int = _MAX_ROUNDS
) -> list[Trial]:
    """Share out the trials among the workers, which all have the folds, and their threads."""
    threads, workers, trials = job.threads, current(), {}
    local = range(workers.rank, len(configs), workers.size)
    job = replace(job, settings=replace(job.settings, rounds=min(job.settings.rounds, rounds)))

    def run(index: int) -> None:
        trials[index] = _run(job, folds, configs[index], max(1, threads // len(local)))

    with alone():
        run_queue([run] * min(threads, len(local)), deque(local))
    by_worker = workers.gather(trials)
    return [by_worker[index % workers.size][index] for index in range(len(configs))]


def _run(job: TrainingJob, folds: Sequence[Fold], config: TreeConfig, threads: int) -> Trial:
    if config.hidden:  # they are blanked in place, so copy
        folds = [replace(f, training=f.training.take(np.arange(len(f.training)))) for f in folds]
    folds = [config.applied_to(fold) for fold in folds]
    max_bin = min(_MAX_BIN, config.parameters.get("max_bin", _MAX_BIN))
    parameters = {**config.parameters, "max_bin": max_bin}
    boosting = CVBooster(job, folds, [parameters] * len(folds), threads)
    stopping = loop.EarlyStopping(_PATIENCE, job.min_delta, restore_best=True)
    ran = loop.run(boosting, job.settings.rounds, [stopping, *job.time_limit()])
    loss = math.inf
    if stopping.best_score is not None:
        loss = -stopping.best_score if boosting.maximizes("val_loss") else stopping.best_score
    seconds = ran.elapsed_secs / max(1, ran.final_epoch) / len(folds)
    return Trial(config, loss, (stopping.best_epoch or 0) + 1, seconds, boosting.predictions())
