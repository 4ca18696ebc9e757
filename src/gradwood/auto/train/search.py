"""Searches for tree settings, by a few quick runs on the first fold or on a sample of it."""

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
from gradwood.auto.train.pair_search import find_pairs
from gradwood.auto.train.target_encoding import FEW_LEVELS, MAX_MEANS
from gradwood.matrix.forms import Matrix, to_dense
from gradwood.runtime.threads import run_queue
from gradwood.runtime.workers import alone, current

_MIN_HELD_OUT = 200  # with fewer, luck decides the search
_MAX_ROWS, _MAX_GRADIENTS, _MAX_CELLS = 24_000, 80_000, 2_000_000  # of the sample
_RATE, _MAX_ROUNDS, _PATIENCE = 0.2, 400, 12
_SHARE_OF_TIME = 0.3
_MIN_IMPROVEMENT = 0.002  # the share of the loss that a change must save

_MAX_PAIRS, _MAX_PAIR_CELLS = 24, 50_000_000
_ROWS_PER_LEVEL = 30  # with fewer on average, splits on sets of levels only fit noise
_RANDOM_CUTS = {"max_thresholds": 2}
# A deep tree spends its time on its many nodes' bins, so it gets fewer.
_SHAPES = ({"max_depth": 9, "max_bin": 128}, {"max_depth": 3})
_SHAPE_PARAMETERS = {"max_depth", "max_leaves", "grow_policy"}
_SHALLOW = {"max_depth": 4, **_RANDOM_CUTS}
_LOW_NOISE = 0.1  # a loss under this share of the constant guess's leaves little to smooth away
_ROWS_PER_DEPTH = 4  # so many times the rows support one more level

_TARGET_ROUNDS = 160
_MIN_RATE, _MAX_RATE, _MAX_HURRIED_RATE = 0.05, 0.15, 0.3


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


class _Trial(NamedTuple):
    config: TreeConfig
    loss: float
    rounds: int
    round_seconds: float


def search_settings(job: TrainingJob, folds: Sequence[Fold]) -> TreeConfig:
    """Return the configuration to train with. Whatever the user has set is kept."""
    fold, settings, workers = folds[0], job.settings, current()
    n_rows, width = fold.training.total, fold.training.x.shape[1]
    hideable, hidden = high_cardinality(job)
    if settings.hide_categories is not None:
        hideable = hidden = hideable if settings.hide_categories else hidden
    searches = settings.searches and len(fold.held_out) >= _MIN_HELD_OUT
    if not searches and not settings.pairs:
        return _compare_shallow(job, folds, TreeConfig(job.parameters, [], hidden))

    size = max(1000, min(_MAX_ROWS, _MAX_GRADIENTS // job.n_outputs, _MAX_CELLS // width))
    held_out = fold.held_out.sample(size // 2)
    sample = Fold(fold.training.sample(size), held_out, np.arange(len(held_out)))
    timed = job.share_of_time(_SHARE_OF_TIME)
    quick = {**job.parameters, "eta": _RATE * _rate_factor(job)}
    if (n_pairs := settings.pairs) is None:
        n_pairs = min(_MAX_PAIRS, 2 * width, _MAX_PAIR_CELLS // n_rows)
    with alone():
        pairs = find_pairs(timed, sample.training, quick, n_pairs) if n_pairs else []
    pairs = workers.from_first(pairs)  # here and below, the result may depend on a worker's clock
    if not searches:
        return _compare_shallow(job, folds, TreeConfig(job.parameters, pairs, hidden))

    changes: list[dict[str, Any]] = [{"pairs": pairs}] if pairs and not settings.pairs else []
    if not settings.parameters.keys() & _RANDOM_CUTS:
        changes.append({"parameters": {**quick, **_RANDOM_CUTS}})
    if hideable != hidden:
        changes.append({"hidden": hideable})
    base = TreeConfig(quick, pairs if settings.pairs else [], hidden)
    best = _best_of(timed, sample, base, changes)
    rate = workers.from_first(_learning_rate(job, best, n_rows / len(sample.training)))
    given = {name: job.parameters[name] for name in settings.parameters}
    depth = best.config.parameters["max_depth"]
    if not given.keys() & _SHAPE_PARAMETERS:  # a sample favours shallower trees than all rows would
        depth += int(math.log(max(1, n_rows / _MAX_ROWS), _ROWS_PER_DEPTH))
    return best.config.with_parameters({"eta": rate, "max_depth": depth, **given})


def _compare_shallow(job: TrainingJob, folds: Sequence[Fold], base: TreeConfig) -> TreeConfig:
    """One small fold can't decide a search, but all of them can tell if shallow trees do better."""
    given = job.settings.parameters
    if len(folds) == 1 or not job.settings.searches or given.keys() & _SHAPE_PARAMETERS:
        return base
    if folds[0].training.large:  # a large table, whose first fold happens to be tiny
        return base
    timed, quick = job.share_of_time(_SHARE_OF_TIME), {"eta": _RATE * _rate_factor(job)}

    def loss(config: TreeConfig) -> float:
        return _run_trials(timed, folds, [config.with_parameters(quick)])[0].loss

    shallow = base.with_parameters({name: _SHALLOW[name] for name in _SHALLOW if name not in given})
    to_beat = loss(base)
    is_low_noise = 0 <= to_beat < _LOW_NOISE * job.constant_score.constant
    return base if is_low_noise or loss(shallow) >= to_beat else shallow


def high_cardinality(job: TrainingJob) -> tuple[list[int], list[int]]:
    """Return the features that means can stand in for, and those of them with few rows a level."""
    if not job.settings.target_means:
        return [], []
    sizes = [len(feature.categories) for feature in job.encoding.schema.features]
    encoded = [index for index, size in enumerate(sizes) if size > FEW_LEVELS]
    if len(job.encoding.label.classes) > MAX_MEANS:  # some classes have no mean
        return encoded, []
    n_rows = job.validation.folds[0].training.total
    return encoded, [index for index in encoded if n_rows < _ROWS_PER_LEVEL * sizes[index]]


def _best_of(
    job: TrainingJob, fold: Fold, base: TreeConfig, changes: list[dict[str, Any]]
) -> _Trial:
    """Try each change alone, then all that helped together, in trees of each depth."""
    *trials, best = _run_trials(job, [fold], [*(base._replace(**new) for new in changes), base])
    to_beat = best.loss - _MIN_IMPROVEMENT * abs(best.loss)
    helpful = [index for index, trial in enumerate(trials) if trial.loss < to_beat]
    best = min((trials[index] for index in helpful), key=lambda trial: trial.loss, default=best)
    if current().from_first(job.out_of_time()):
        return best
    combined = base._replace(**dict(item for index in helpful for item in changes[index].items()))
    has_shape = job.settings.parameters.keys() & _SHAPE_PARAMETERS
    finalists = [] if has_shape else [combined.with_parameters(shape) for shape in _SHAPES]
    finalists += [combined] if len(helpful) > 1 else []
    return min([best, *_run_trials(job, [fold], finalists)], key=lambda trial: trial.loss)


def _run_trials(job: TrainingJob, folds: Sequence[Fold], configs: list[TreeConfig]) -> list[_Trial]:
    """Share out the trials among the workers, which all have the folds, and their threads."""
    threads, workers, trials = job.threads, current(), {}
    local = range(workers.rank, len(configs), workers.size)

    def run(index: int) -> None:
        trials[index] = _run(job, folds, configs[index], max(1, threads // len(local)))

    with alone():
        run_queue([run] * min(threads, len(local)), deque(local))
    by_worker = workers.gather(trials)
    return [by_worker[index % workers.size][index] for index in range(len(configs))]


def _run(job: TrainingJob, folds: Sequence[Fold], config: TreeConfig, threads: int) -> _Trial:
    if config.hidden:  # they are blanked in place, so copy
        folds = [replace(f, training=f.training.take(np.arange(len(f.training)))) for f in folds]
    folds = [config.applied_to(fold) for fold in folds]
    boosting = CVBooster(job, folds, [config.parameters] * len(folds), threads)
    stopping = loop.EarlyStopping(_PATIENCE, job.min_delta)
    ran = loop.run(boosting, min(_MAX_ROUNDS, job.settings.rounds), [stopping, *job.time_limit()])
    loss = math.inf
    if stopping.best_score is not None:
        loss = -stopping.best_score if boosting.maximizes("val_loss") else stopping.best_score
    return _Trial(config, loss, (stopping.best_epoch or 0) + 1, ran.elapsed_secs / boosting.rounds)


def _learning_rate(job: TrainingJob, best: _Trial, scale: float) -> float:
    """Return the rate at which a fold, `scale` times the sample, takes about the target rounds."""
    distance = best.config.parameters["eta"] * best.rounds * math.sqrt(scale)
    n_folds, factor = len(job.validation.folds), _rate_factor(job)
    rounds = min(_TARGET_ROUNDS / math.sqrt(job.n_outputs), 0.7 * job.settings.rounds)
    rate = float(np.clip(distance / rounds, _MIN_RATE, _MAX_RATE * factor))
    if job.validation.training.total > _MAX_ROWS and n_folds == 1:
        rate = max(rate, job.parameters["eta"])
    if (left := job.seconds_left()) is not None:
        affordable = left / (best.round_seconds * scale * n_folds)
        rate = max(rate, min(distance / max(affordable, 1), _MAX_HURRIED_RATE * factor))
    return float(f"{rate:.2g}")


def _rate_factor(job: TrainingJob) -> float:
    """Softmax's hessians are doubled, which halves its steps."""
    return 2.0 if job.encoding.label.task == "multiclass" else 1.0
