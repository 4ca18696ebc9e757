"""Searches for tree settings, by a few quick runs on the first fold or on a sample of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from gradwood.auto.options.settings import MAX_ROUNDS
from gradwood.auto.prepare.folds import Fold
from gradwood.auto.train.job import TrainingJob
from gradwood.auto.train.pair_search import find_pairs
from gradwood.auto.train.params import SAMPLING, SUBSAMPLE, may_refit_leaves
from gradwood.auto.train.target_encoding import FEW_LEVELS, MAX_MEANS
from gradwood.auto.train.trials import TreeConfig, Trial, run_trials
from gradwood.runtime.workers import alone, current

_MIN_HELD_OUT = 200  # with fewer, luck decides the search
_MAX_ROWS, _MAX_GRADIENTS, _MAX_CELLS = 24_000, 80_000, 2_000_000  # of the sample
_RATE = 0.2
_SHARE_OF_TIME = 0.3
_MIN_IMPROVEMENT = 0.002  # the share of the loss that a change must save

_MAX_PAIRS, _MAX_PAIR_CELLS = 24, 50_000_000
_ROWS_PER_LEVEL = 30  # with fewer on average, splits on sets of levels only fit noise
_RANDOM_CUTS = {"max_thresholds": 2}
_SHALLOWEST, _DEEPEST = 3, 9
# A deep tree spends its time on its many nodes' bins, so it gets fewer.
_SHAPES = ({"max_depth": _DEEPEST, "max_bin": 128}, {"max_depth": _SHALLOWEST})
_SHAPE_PARAMETERS = {"max_depth", "max_leaves", "grow_policy"}
_SHALLOW = {"max_depth": 4, **_RANDOM_CUTS}
_LOW_NOISE = 0.1  # a loss under this share of the constant guess's leaves little to smooth away
_ROWS_PER_DEPTH = 4  # so many times the rows support one more level
_LARGE_TABLE_DEPTH = 6  # even where a sample favours the shallowest

# One deep tree for all classes learns what they share. It loses where each has features of its own.
_SHARED = {"split_projections": 1, "max_depth": 9, "max_bin": 128, "min_child_weight": 0.3}
_SHARED_SHAPES = ({"max_depth": 6},)
_SHARED_RATE, _MAX_SHARED_DEPTH = 0.25, 10
_SHARED_CLASSES = range(4, 41)  # with more, a value for each in every node takes too much memory
_MIN_SHARED_ROWS = 12_000  # on fewer there is little time to save, and rare classes suffer
_MAX_SHARED_GRADIENTS, _SHARED_ROUNDS = 160_000, 120  # of the sample, and of a trial
# Trees for each class are searched in full only if brief rivals come close.
_RIVALS = ({"max_depth": _SHALLOWEST}, _SHALLOW)
_RIVAL_ROUNDS, _RIVAL_MARGIN = 60, 0.05
_UNSHARED_BY = {"split_projections", "multi_strategy", "refit_leaves", "monotone_constraints"}
_UNSHARED_BY |= {"booster", "rate_drop", "one_drop"}

_TARGET_ROUNDS = 160
_MIN_RATE, _MAX_RATE, _MAX_HURRIED_RATE = 0.05, 0.15, 0.3
_LARGE_ROWS, _CLEAN = 500_000, 0.25  # the latter is a share of the constant guess's loss


_Change = Callable[[TreeConfig], TreeConfig]


def search_settings(job: TrainingJob, folds: Sequence[Fold], has_recurring: bool) -> TreeConfig:
    """Return the configuration to train with. Whatever the user has set is kept.

    `has_recurring` says that the exact values of some numbers were worth encoding.
    """
    fold, settings, workers = folds[0], job.settings, current()
    n_rows, width = fold.training.total, fold.training.x.shape[1]
    hideable, hidden = high_cardinality(job)
    if settings.hide_categories is not None:
        hideable = hidden = hideable if settings.hide_categories else hidden
    searches = settings.searches and len(fold.held_out) >= _MIN_HELD_OUT
    if not searches and not settings.pairs:
        return _compare_shallow(job, folds, TreeConfig(job.parameters, [], hidden))

    gradients = _MAX_SHARED_GRADIENTS if _may_share_trees(job) else _MAX_GRADIENTS
    size = max(1000, min(_MAX_ROWS, gradients // job.n_outputs, _MAX_CELLS // width))
    held_out = fold.held_out.sample(size // 2)
    sample = Fold(fold.training.sample(size), held_out, np.arange(len(held_out)))
    timed = job.share_of_time(_SHARE_OF_TIME)
    quick = {**job.parameters, "eta": _RATE * _rate_factor(job)}
    # The share of the rows that suits a large table would leave its sample too few.
    is_sampled = job.parameters.get("refit_leaves") and n_rows > size
    sampling = {name: quick.pop(name) for name in SAMPLING if is_sampled and name in quick}
    quick.setdefault("subsample", SUBSAMPLE)
    if (n_pairs := settings.pairs) is None:
        n_pairs = min(_MAX_PAIRS, 2 * width, _MAX_PAIR_CELLS // n_rows)
    with alone():
        pairs = find_pairs(timed, sample.training, quick, n_pairs) if n_pairs else []
    pairs = workers.from_first(pairs)  # here and below, the result may depend on a worker's clock
    if not searches:
        return _compare_shallow(job, folds, TreeConfig(job.parameters, pairs, hidden))

    changes: list[_Change] = []
    if pairs and not settings.pairs:
        changes.append(lambda config: config._replace(pairs=pairs))
    if not settings.parameters.keys() & _RANDOM_CUTS:
        changes.append(lambda config: config.with_parameters(_RANDOM_CUTS))
    if hideable != hidden:
        changes.append(lambda config: config._replace(hidden=hideable))
    base = TreeConfig(quick, pairs if settings.pairs else [], hidden)
    if _may_share_trees(job):
        best = _shared_or_by_class(timed, sample, base, changes)
    else:
        best = _best_of(timed, sample, base, changes, _SHAPES)
    hurries = has_recurring and _is_large_and_clean(job, best)
    rate = workers.from_first(_learning_rate(job, best, n_rows / len(sample.training), hurries))
    given = {name: job.parameters[name] for name in settings.parameters}
    depth = _depth_for_all_rows(job, best, n_rows, hurries)
    return best.config.with_parameters({"eta": rate, "max_depth": depth, **sampling, **given})


def _depth_for_all_rows(job: TrainingJob, best: Trial, n_rows: int, hurries: bool) -> int:
    """A sample favours shallower trees than all the rows would."""
    depth = best.config.parameters["max_depth"]
    if job.settings.parameters.keys() & _SHAPE_PARAMETERS:
        return depth
    more = int(math.log(max(1, n_rows / _MAX_ROWS), _ROWS_PER_DEPTH))
    if job.settings.version < 2:
        return depth + more
    if best.config.parameters.get("split_projections"):  # each node holds a value for every class
        return min(depth + more, _MAX_SHARED_DEPTH)
    if hurries:
        return _DEEPEST + more
    return max(depth + more, min(_SHALLOWEST + 2 * more, _LARGE_TABLE_DEPTH))


def _is_large_and_clean(job: TrainingJob, best: Trial) -> bool:
    """If it also has detail for each ID, which no sample shows, it would take thousands of rounds.

    Deep trees and a high rate then cost far less than the encodings gain. On a smooth table they
    would cost nearly a tenth of the loss.
    """
    is_large = job.validation.training.total >= _LARGE_ROWS
    return is_large and 0 <= best.loss < _CLEAN * job.constant_score.constant


def _may_share_trees(job: TrainingJob) -> bool:
    if job.encoding.label.task != "multiclass" or job.n_outputs not in _SHARED_CLASSES:
        return False
    if job.validation.training.total < _MIN_SHARED_ROWS:
        return False
    if job.settings.rounds < MAX_ROUNDS:  # they need several times as many
        return False
    return may_refit_leaves(job.settings) and not job.settings.parameters.keys() & _UNSHARED_BY


def _shared_or_by_class(
    job: TrainingJob, fold: Fold, base: TreeConfig, changes: list[_Change]
) -> Trial:
    """Search among trees that all classes share, and among trees for each if they show promise."""
    start = base.with_parameters({**_not_given(job, _SHARED), "eta": _SHARED_RATE})
    shared = _best_of(_within(job, _SHARED_ROUNDS), fold, start, changes, _SHARED_SHAPES)
    shapes = [_not_given(job, shape) for shape in _RIVALS]
    rivals = [shared.config._replace(parameters={**base.parameters, **shape}) for shape in shapes]
    trials = run_trials(_within(job, _RIVAL_ROUNDS), [fold], rivals)
    if all(shared.loss < trial.loss - _RIVAL_MARGIN * abs(trial.loss) for trial in trials):
        return shared
    return min(shared, _best_of(job, fold, base, changes, _SHAPES), key=lambda trial: trial.loss)


def _not_given(job: TrainingJob, parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {name: parameters[name] for name in parameters if name not in job.settings.parameters}


def _within(job: TrainingJob, rounds: int) -> TrainingJob:
    return replace(job, settings=replace(job.settings, rounds=min(job.settings.rounds, rounds)))


def _compare_shallow(job: TrainingJob, folds: Sequence[Fold], base: TreeConfig) -> TreeConfig:
    """One small fold can't decide a search, but all of them can tell if shallow trees do better."""
    given = job.settings.parameters
    if len(folds) == 1 or not job.settings.searches or given.keys() & _SHAPE_PARAMETERS:
        return base
    if folds[0].training.large:  # a large table, whose first fold happens to be tiny
        return base
    timed, quick = job.share_of_time(_SHARE_OF_TIME), {"eta": _RATE * _rate_factor(job)}

    def loss(config: TreeConfig) -> float:
        return run_trials(timed, folds, [config.with_parameters(quick)])[0].loss

    shallow = base.with_parameters(_not_given(job, _SHALLOW))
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
    job: TrainingJob,
    fold: Fold,
    base: TreeConfig,
    changes: list[_Change],
    shapes: Sequence[Mapping[str, Any]],
) -> Trial:
    """Try each change alone, then all that helped together, in trees of each depth."""
    *trials, best = run_trials(job, [fold], [*(change(base) for change in changes), base])
    to_beat = best.loss - _MIN_IMPROVEMENT * abs(best.loss)
    helpful = [index for index, trial in enumerate(trials) if trial.loss < to_beat]
    best = min((trials[index] for index in helpful), key=lambda trial: trial.loss, default=best)
    if current().from_first(job.out_of_time()):
        return best
    combined = reduce(lambda config, index: changes[index](config), helpful, base)
    has_shape = job.settings.parameters.keys() & _SHAPE_PARAMETERS
    finalists = [] if has_shape else [combined.with_parameters(shape) for shape in shapes]
    finalists += [combined] if len(helpful) > 1 else []
    return min([best, *run_trials(job, [fold], finalists)], key=lambda trial: trial.loss)


def _learning_rate(job: TrainingJob, best: Trial, scale: float, hurries: bool) -> float:
    """Return the rate at which a fold, `scale` times the sample, takes about the target rounds."""
    distance = best.config.parameters["eta"] * best.rounds * math.sqrt(scale)
    n_folds, factor = len(job.validation.folds), _rate_factor(job)
    rounds = min(_TARGET_ROUNDS / math.sqrt(job.n_outputs), 0.7 * job.settings.rounds)
    highest = _MAX_RATE * factor
    if best.config.parameters.get("split_projections"):
        highest = _SHARED_RATE
    elif hurries:
        highest = _MAX_HURRIED_RATE
    rate = float(np.clip(distance / rounds, _MIN_RATE, highest))
    if job.validation.training.total > _MAX_ROWS and n_folds == 1:
        rate = max(rate, job.parameters["eta"])
    if (left := job.seconds_left()) is not None:
        affordable = left / (best.round_seconds * scale * n_folds)
        rate = max(rate, min(distance / max(affordable, 1), _MAX_HURRIED_RATE * factor))
    return float(f"{rate:.2g}")


def _rate_factor(job: TrainingJob) -> float:
    """Softmax's hessians are doubled, which halves its steps."""
    return 2.0 if job.encoding.label.task == "multiclass" else 1.0
