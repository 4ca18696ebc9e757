"""Trains a model's forest: the race, the folds, and the refit on all rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradwood import loop
from gradwood.auto.data.folds import Fold, Validation
from gradwood.auto.model.derived import Derived, LevelTable, NumberPair
from gradwood.auto.model.trees import Trees
from gradwood.auto.options.request import MAX_ROUNDS, own_changes
from gradwood.auto.train.cv_booster import CVBooster, boosting_on
from gradwood.auto.train.job import Job, Refit
from gradwood.auto.train.search import Recipe, hides_more, race
from gradwood.auto.train.target_encoding import encode_folds
from gradwood.boost.learner import Learner, model_of
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.objectives.table import get_objective
from gradwood.metrics import Labels
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for
from gradwood.runtime.threads import thread_count
from gradwood.runtime.workers import current

# The sum of the learning rates after which a plain signal is 98% learnt.
_SETTLED = 4.0
# A refit grows this share of the rounds again for each share of the rows that is new to it. That
# gives half of what starting again would gain, for under a third of the cost.
_REGROWN_PER_NEW_ROW = 3
_QUICKLY_REGROWN_ROWS = 100_000  # with no more, it does start again


def train_trees(job: Job) -> tuple[Trees, Array, list[str]]:
    """Return the forest to save, the held-out rows' out-of-fold predictions, and any notes."""
    scoring = job.share_of_time(job.scoring_share)
    tables, folds = _with_means(job, job.validation)
    recipe = _raced(scoring, folds)
    history = loop.MetricsTracker()
    forest, outputs = _boost(scoring, recipe, folds, history)
    notes = _endings(job, forest.n_rounds, history.epoch)
    n_folds = len(folds)
    del folds  # their matrices make way for the refit's
    if job.refit is not None:
        rates, was_stopped = history.learning_rates, job.cut_short in notes
        tables, forest = _refit(job, job.refit, recipe, tables, forest, rates, was_stopped)

    trees = Trees(forest, job.request.threads)
    trees.derived = Derived(tables, recipe.pairs)
    trees.parameters = _as_settings(job, recipe) | {"folds": n_folds}
    trees.curves = {
        name: [float(f"{value:.6g}") for value in curve] for name, curve in history.metrics.items()
    }
    return trees, outputs, notes


def _with_means(
    job: Job, validation: Validation, like: Sequence[LevelTable] | None = None
) -> tuple[list[LevelTable], list[Fold]]:
    """Add target means to the folds: if `like` is given, for the features of its tables."""
    if not job.request.target_means:
        return [], validation.folds
    features, n_classes = job.encoding.schema.features, len(job.encoding.label.classes)
    chosen = None if like is None else [table.features for table in like]
    return encode_folds(validation, features, n_classes, job.request, chosen)


def _raced(job: Job, folds: list[Fold]) -> Recipe:
    """Race once: a resumed run takes the choices from its checkpoint."""

    def choices() -> tuple[Any, ...]:
        parameters, pairs, hidden = race(job, folds)
        changes = {name: it for name, it in parameters.items() if job.parameters.get(name) != it}
        return changes, list(pairs), list(hidden)

    changes, pairs, hidden = job.checkpoints.remembered("race", choices)
    return Recipe({**job.parameters, **changes}, [NumberPair(*pair) for pair in pairs], hidden)


def _boost(
    job: Job, recipe: Recipe, folds: list[Fold], history: loop.MetricsTracker
) -> tuple[BoostedModel, Array]:
    """Return the folds' average at their best round, and their held-out predictions."""
    request, shared = job.request, recipe.parameters
    folds = [recipe.applied_to(fold) for fold in folds]
    if len(folds) > 1 and job.loss.start is None:
        shared = {"base_score": _base_score(job), **shared}
    seeds = [request.seed, *(int(key_for(request.seed, k)) >> 33 for k in range(1, len(folds)))]
    boosting = CVBooster(
        job,
        folds,
        [{**shared, "seed": seed} for seed in seeds],
        thread_count(request.threads),
        training_curve=True,
    )
    stopping = loop.EarlyStopping(request.patience, job.least_gain, restore_best=True)
    callbacks = [stopping, *job.time_limit(), *job.callbacks("trees")]
    loop.run(boosting, request.rounds, callbacks, history=history, resume=job.resume("trees"))
    return boosting.average(), boosting.predictions()


def _base_score(job: Job) -> Array:
    """Folds start from one score, so that their average is a plain sum of trees."""
    rows, learner = job.validation.training, Learner(job.parameters)
    if not learner.parameters["boost_from_average"]:
        return np.full(1, 0.5, np.float32)
    objective = get_objective(job.parameters["objective"], learner.parameters)
    labels = Labels(rows.labels, rows.unit_weights(), rows.query_bounds())
    return objective.estimate_base_score(labels.among(rows.workers))


def _endings(job: Job, best: int, rounds: int) -> list[str]:
    """Say so if training ended before the score had stopped improving."""
    if rounds - best >= job.request.patience:
        return []
    if rounds < job.request.rounds:
        return [job.cut_short]
    if best == job.request.rounds == MAX_ROUNDS:
        return ["The score was still improving at the last round. --set rounds=N allows more."]
    return []


def _refit(
    job: Job,
    refit: Refit,
    recipe: Recipe,
    tables: Sequence[LevelTable],
    scored: BoostedModel,
    rates: Sequence[float],
    was_stopped: bool,
) -> tuple[list[LevelTable], BoostedModel]:
    """Train on all the rows, with the scored model's settings, and some of its first rounds."""
    rounds, kept = scored.n_rounds, 0
    settled = min(math.ceil(_SETTLED / (rates[0] or 1)), job.request.rounds)
    if refit.at_random is None and scored.tree_body.scales is None:
        total = refit.everything.training.total
        new = 1 - job.validation.training.total / total
        regrown = max(_REGROWN_PER_NEW_ROW * new, _QUICKLY_REGROWN_ROWS / total)
        kept = max(0, rounds - max(settled, math.ceil(regrown * rounds)))
    elif refit.at_random is not None and rounds < settled and not was_stopped:
        probed = job.checkpoints.remembered("probe", lambda: _probe(job, recipe, tables, settled))
        rounds = max(rounds, probed)
    tables, (fold,) = _with_means(job, refit.everything, tables)
    start = scored.slice(0, kept) if kept else None
    rows, threads = recipe.applied_to(fold).training, thread_count(job.request.threads)
    boosting = boosting_on(job, rows, recipe.parameters, threads, start)
    # The user's callbacks may have scheduled the rate.
    schedule = loop.Schedule(lambda index: rates[min(kept + index, len(rates) - 1)])
    callbacks = [schedule, *job.callbacks("refit")]
    loop.run(boosting, rounds - kept, callbacks, resume=job.resume("refit"))
    return tables, model_of(boosting.learner)


def _probe(by_time: Job, recipe: Recipe, tables: Sequence[LevelTable], most_rounds: int) -> int:
    """Return the rounds that a random split would keep.

    When the latest rows differ from the rest, they stop training early, though the refit learns
    from them.
    """
    if current().from_first(by_time.out_of_time()) or (job := by_time.at_random()) is None:
        return 0
    _, folds = _with_means(job, job.validation, tables)
    threads = thread_count(job.request.threads)
    boosting = CVBooster(job, [recipe.applied_to(folds[0])], [recipe.parameters], threads)
    stopping = loop.EarlyStopping(job.request.patience, job.least_gain)
    loop.run(boosting, most_rounds, [stopping, *job.share_of_time(0.4).time_limit()])
    return (stopping.best_epoch or 0) + 1


def _as_settings(job: Job, recipe: Recipe) -> dict[str, Any]:
    """Return what was chosen, as the `--set` that trains the same model without a race."""
    found: Mapping[str, Any] = recipe.parameters
    if "base_score" in job.request.parameters:  # without the target's offset
        found = {**found, "base_score": job.request.parameters["base_score"]}
    return {
        **{name: value for name, value in found.items() if name != "num_class"},
        **own_changes(job.request),
        **({"hide_categories": True} if hides_more(job, recipe) else {}),
        "pairs": len(recipe.pairs),
        "race": False,
    }
