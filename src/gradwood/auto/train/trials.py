"""A choice of tree settings, and the quick runs that compare such choices."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradwood import loop
from gradwood.auto.model.derived.features import Derived
from gradwood.auto.model.derived.number_pair import NumberPair
from gradwood.auto.prepare.folds import Fold
from gradwood.auto.train.cv_booster import CVBooster
from gradwood.auto.train.job import TrainingJob
from gradwood.matrix.forms import Matrix, to_dense
from gradwood.runtime.threads import run_queue
from gradwood.runtime.workers import alone, current

_MAX_ROUNDS, _PATIENCE = 400, 12


class TreeConfig(NamedTuple):
    """`hidden` are categorical features that trees see only through their target encoding."""

    parameters: Mapping[str, Any]
    pairs: Sequence[NumberPair]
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
    round_seconds: float


def run_trials(job: TrainingJob, folds: Sequence[Fold], configs: list[TreeConfig]) -> list[Trial]:
    """Share out the trials among the workers, which all have the folds, and their threads."""
    threads, workers, trials = job.threads, current(), {}
    local = range(workers.rank, len(configs), workers.size)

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
    boosting = CVBooster(job, folds, [config.parameters] * len(folds), threads)
    stopping = loop.EarlyStopping(_PATIENCE, job.min_delta)
    ran = loop.run(boosting, min(_MAX_ROUNDS, job.settings.rounds), [stopping, *job.time_limit()])
    loss = math.inf
    if stopping.best_score is not None:
        loss = -stopping.best_score if boosting.maximizes("val_loss") else stopping.best_score
    return Trial(config, loss, (stopping.best_epoch or 0) + 1, ran.elapsed_secs / boosting.rounds)
