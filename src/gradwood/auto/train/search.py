"""Chooses how to grow the trees, by a few quick runs on the first fold or on a sample of it."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradwood import loop
from gradwood.auto.data.folds import Fold
from gradwood.auto.model.derived import Derived, NumberPair
from gradwood.auto.train.cv_booster import CVBooster
from gradwood.auto.train.job import Job
from gradwood.auto.train.pair_search import find_pairs
from gradwood.auto.train.target_encoding import FEW_LEVELS, MAX_MEANS
from gradwood.matrix.forms import Matrix, to_dense
from gradwood.runtime.threads import run_queue, thread_count
from gradwood.runtime.workers import alone, current

_MIN_HELD_OUT = 200  # with fewer, a race is decided by luck
_MAX_ROWS, _MAX_GRADIENTS, _MAX_CELLS = 24_000, 80_000, 2_000_000  # of the sample
_RATE, _MAX_ROUNDS, _PATIENCE = 0.2, 400, 12
_SHARE_OF_TIME = 0.3
_MARGIN = 0.002  # the share of the loss that a change must save

_MAX_PAIRS, _MAX_PAIR_CELLS = 24, 50_000_000
_ROWS_FOR_A_LEVEL = 30  # with fewer on average, splits on sets of levels only fit noise
_RANDOM_CUTS = {"max_thresholds": 2}
# A deep tree spends its time on its many nodes' bins, so it gets fewer.
_SHAPES = ({"max_depth": 9, "max_bin": 128}, {"max_depth": 3})
_SHAPING = {"max_depth", "max_leaves", "grow_policy"}
_MODEST = {"max_depth": 4, **_RANDOM_CUTS}
_CLEAN = 0.1  # a loss under this share of the constant guess's leaves little noise to smooth away
_ROWS_FOR_A_DEPTH = 4  # so many times the rows support one more level

_ROUNDS_WANTED = 160
_LOWEST_RATE, _HIGHEST_RATE, _HURRIED_RATE = 0.05, 0.15, 0.3


class Recipe(NamedTuple):
    """`hidden` are categorical features that trees see only through their means and counts."""

    parameters: Mapping[str, Any]
    pairs: Sequence[NumberPair]
    hidden: Sequence[int]

    def with_parameters(self, changes: Mapping[str, Any]) -> "Recipe":
        return self._replace(parameters={**self.parameters, **changes})

    def applied_to(self, fold: Fold) -> Fold:
        """With hidden features this blanks them in `fold`, whose matrices `encode_folds` made."""
        if not (self.pairs or self.hidden):
            return fold

        def change(x: Matrix, _: object) -> Matrix:
            wide = to_dense(Derived(pairs=self.pairs).widen(x))
            wide[:, self.hidden] = np.nan  # a blank feature keeps its place, and is unused
            return wide

        width = fold.training.x.shape[1] + len(self.pairs)
        held_out = fold.held_out.changed(lambda x, _: Derived(pairs=self.pairs).widen(x), width)
        return Fold(fold.training.changed(change, width), held_out, fold.places)


class _Result(NamedTuple):
    recipe: Recipe
    loss: float
    rounds: int
    round_seconds: float

    def beats(self, other: "_Result") -> bool:
        return self.loss < other.loss - _MARGIN * abs(other.loss)


def race(job: Job, folds: Sequence[Fold]) -> Recipe:
    """Return the recipe to train with. Whatever the user has set stands."""
    fold = folds[0]
    request, n_outputs, width = job.request, job.n_outputs, fold.training.x.shape[1]
    n_rows, workers = fold.training.total, current()
    many, thin = _many_levelled(job, n_rows)
    if request.hide_categories is not None:
        many = thin = many if request.hide_categories else thin
    racing = request.races and len(fold.held_out) >= _MIN_HELD_OUT
    if not racing and not request.pairs:
        return _duel(job, folds, Recipe(job.parameters, [], thin))

    size = max(1000, min(_MAX_ROWS, _MAX_GRADIENTS // n_outputs, _MAX_CELLS // width))
    held_out = fold.held_out.sample(size // 2)
    sample = Fold(fold.training.sample(size), held_out, np.arange(len(held_out)))
    trial = job.share_of_time(_SHARE_OF_TIME)
    quick = {**job.parameters, "eta": _RATE * _pace(job)}
    most = min(_MAX_PAIRS, 2 * width, _MAX_PAIR_CELLS // n_rows)
    most = most if request.pairs is None else request.pairs
    with alone():
        pairs = find_pairs(trial, sample.training, quick, most) if most else []
    pairs = workers.from_first(pairs)  # here and below, a clock may have had a say
    if not racing:
        return _duel(job, folds, Recipe(job.parameters, pairs, thin))

    plain = Recipe(quick, pairs if request.pairs else [], thin)
    changes: list[dict[str, Any]] = []
    if pairs and not request.pairs:
        changes.append({"pairs": pairs})
    if not request.parameters.keys() & _RANDOM_CUTS:
        changes.append({"parameters": {**quick, **_RANDOM_CUTS}})
    if many != thin:
        changes.append({"hidden": many})
    best = _best_of(trial, sample, plain, changes)
    rate = workers.from_first(_rate(job, best, n_rows / len(sample.training)))
    given = {name: job.parameters[name] for name in request.parameters}
    depth = best.recipe.parameters["max_depth"]
    if not given.keys() & _SHAPING:  # a sample favours shallower trees than all the rows would
        depth += int(math.log(max(1, n_rows / _MAX_ROWS), _ROWS_FOR_A_DEPTH))
    return best.recipe.with_parameters({"eta": rate, "max_depth": depth, **given})


def _duel(job: Job, folds: Sequence[Fold], plain: Recipe) -> Recipe:
    """One small fold can't judge a race, but all of them can tell if modest trees do better."""
    request = job.request
    if len(folds) == 1 or not request.races or request.parameters.keys() & _SHAPING:
        return plain
    if folds[0].training.large:  # a large table, whose first fold happens to be tiny
        return plain
    trial = job.share_of_time(_SHARE_OF_TIME)

    def loss(recipe: Recipe) -> float:
        quick = recipe.with_parameters({"eta": _RATE * _pace(job)})
        return _run_all(trial, folds, [quick])[0].loss

    modest = plain.with_parameters({k: _MODEST[k] for k in _MODEST if k not in request.parameters})
    to_beat = loss(plain)
    is_clean = 0 <= to_beat < _CLEAN * job.constant_score.constant
    return plain if is_clean or loss(modest) >= to_beat else modest


def hides_more(job: Job, recipe: Recipe) -> bool:
    """Say whether the recipe hides columns that would be shown without a race."""
    return list(recipe.hidden) != _many_levelled(job, job.validation.folds[0].training.total)[1]


def _many_levelled(job: Job, n_rows: int) -> tuple[list[int], list[int]]:
    """Return the features that means can stand in for, and those of them with few rows a level."""
    if not job.request.target_means:
        return [], []
    sizes = [len(feature.categories) for feature in job.encoding.schema.features]
    many = [index for index, size in enumerate(sizes) if size > FEW_LEVELS]
    if len(job.encoding.label.classes) > MAX_MEANS:  # some classes have no mean
        return many, []
    return many, [index for index in many if n_rows < _ROWS_FOR_A_LEVEL * sizes[index]]


def _best_of(job: Job, fold: Fold, plain: Recipe, changes: list[dict[str, Any]]) -> _Result:
    """Try each change alone, then all that helped together, in trees of each depth."""
    *changed, best = _run_all(job, [fold], [*(plain._replace(**it) for it in changes), plain])
    helpful = [
        (it, result) for it, result in zip(changes, changed, strict=True) if result.beats(best)
    ]
    best = min((result for _, result in helpful), key=lambda result: result.loss, default=best)
    if current().from_first(job.out_of_time()):
        return best
    joined = plain._replace(**{name: it[name] for it, _ in helpful for name in it})
    shaped = job.request.parameters.keys() & _SHAPING
    finalists = [] if shaped else [joined.with_parameters(shape) for shape in _SHAPES]
    finalists += [joined] if len(helpful) > 1 else []
    return min([best, *_run_all(job, [fold], finalists)], key=lambda result: result.loss)


def _run_all(job: Job, folds: Sequence[Fold], recipes: Sequence[Recipe]) -> list[_Result]:
    """Share out the recipes among the workers, which all have the folds, and their threads."""
    threads, workers, results = thread_count(job.request.threads), current(), {}
    own = range(workers.rank, len(recipes), workers.size)

    def run(index: int) -> None:
        results[index] = _run(job, folds, recipes[index], max(1, threads // len(own)))

    with alone():
        run_queue([run] * min(threads, len(own)), deque(own))
    shares = workers.gather(results)
    return [shares[index % workers.size][index] for index in range(len(recipes))]


def _run(job: Job, folds: Sequence[Fold], recipe: Recipe, threads: int) -> _Result:
    if recipe.hidden:
        folds = [
            replace(it, training=it.training.take(np.arange(len(it.training)))) for it in folds
        ]
    folds = [recipe.applied_to(fold) for fold in folds]
    boosting = CVBooster(job, folds, [recipe.parameters] * len(folds), threads)
    stopping = loop.EarlyStopping(_PATIENCE, job.least_gain)
    ran = loop.run(boosting, min(_MAX_ROUNDS, job.request.rounds), [stopping, *job.time_limit()])
    loss = math.inf
    if stopping.best_score is not None:
        loss = -stopping.best_score if boosting.maximizes("val_loss") else stopping.best_score
    rounds = (stopping.best_epoch or 0) + 1
    return _Result(recipe, loss, rounds, ran.elapsed_secs / boosting.rounds)


def _rate(job: Job, best: _Result, scale: float) -> float:
    """Return the rate at which a fold, `scale` times the sample, takes about the rounds wanted."""
    distance = best.recipe.parameters["eta"] * best.rounds * math.sqrt(scale)
    n_folds, n_outputs = len(job.validation.folds), job.n_outputs
    wanted = min(_ROUNDS_WANTED / math.sqrt(n_outputs), 0.7 * job.request.rounds)
    rate = float(np.clip(distance / wanted, _LOWEST_RATE, _HIGHEST_RATE * _pace(job)))
    if job.validation.training.total > _MAX_ROWS and n_folds == 1:
        rate = max(rate, job.parameters["eta"])
    if (left := job.seconds_left()) is not None:
        affordable = left / (best.round_seconds * scale * n_folds)
        rate = max(rate, min(distance / max(affordable, 1), _HURRIED_RATE * _pace(job)))
    return float(f"{rate:.2g}")


def _pace(job: Job) -> float:
    """Softmax's hessians are doubled, which halves its steps."""
    return 2.0 if job.encoding.label.task == "multiclass" else 1.0
