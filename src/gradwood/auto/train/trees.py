"""Trains a model's forest: the search for settings, the folds, and the refit on all rows."""

import math
from functools import partial
from typing import Any

import numpy as np

from gradwood import loop
from gradwood.auto.model.derived.features import Derived
from gradwood.auto.model.derived.number_pair import NumberPair
from gradwood.auto.model.derived.target_encoding import TargetEncoding
from gradwood.auto.model.members.trees import Trees
from gradwood.auto.options.settings import MAX_ROUNDS
from gradwood.auto.prepare.folds import Fold
from gradwood.auto.train.cv_booster import CVBooster, make_boosting
from gradwood.auto.train.job import TrainedMember, TrainingJob
from gradwood.auto.train.search import high_cardinality, search_settings
from gradwood.auto.train.target_encoding import Encoded, choose_encoded, encode_folds
from gradwood.auto.train.trials import TreeConfig
from gradwood.auto.train.value_search import describe_recurring, find_recurring
from gradwood.boost.learner import Learner, model_of
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.objectives.table import get_objective
from gradwood.boost.predictor import Predictor
from gradwood.metrics import Labels
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for
from gradwood.runtime.workers import current

# The sum of the learning rates after which a simple signal is 98% learnt.
_CONVERGED = 4.0
# A refit grows this share of the rounds again for each share of the rows that is new to it. That
# gives half of what starting again would gain, for under a third of the cost.
_REGROWN_PER_NEW_ROW = 3
_QUICKLY_REGROWN_ROWS = 100_000  # with no more, it does start again


def train_trees(job: TrainingJob) -> TrainedMember:
    scoring, settings, history = job.before_refit(), job.settings, loop.MetricsTracker()
    encoded = choose_encoded(job)
    recurring = find_recurring(job, encoded)
    encoded += recurring
    tables, folds = encode_folds(job, job.validation, encoded)
    config = _cached_search(scoring, folds, bool(recurring))
    forest, outputs = _boost(scoring, config, folds, history)
    del folds  # their matrices make way for the refit's
    was_improving = history.epoch - forest.n_rounds < settings.patience
    was_stopped = was_improving and history.epoch < settings.rounds
    notes = describe_recurring(job, recurring) + [job.stopped_note] * was_stopped
    if forest.n_rounds == settings.rounds == MAX_ROUNDS:
        notes.append("The score was still improving at the last round. --set rounds=N allows more.")
    if job.refit is not None:
        tables, forest = _refit(job, encoded, config, forest, history.learning_rates, was_stopped)
    trees = Trees(
        Predictor(forest),
        threads=settings.threads,
        derived=Derived(*tables, *config.pairs),
        parameters=_as_settings(job, config),
        curves={name: [float(f"{y:.6g}") for y in ys] for name, ys in history.metrics.items()},
    )
    return TrainedMember(trees, outputs, notes)


def _cached_search(job: TrainingJob, folds: list[Fold], has_recurring: bool) -> TreeConfig:
    """A resumed run takes the search's choices from its checkpoint."""

    def choices() -> tuple[Any, ...]:
        parameters, pairs, hidden = search_settings(job, folds, has_recurring)
        changes = {name: new for name, new in parameters.items() if job.parameters.get(name) != new}
        return changes, list(pairs), list(hidden)

    changes, pairs, hidden = job.checkpoints.cached("race", choices)
    return TreeConfig({**job.parameters, **changes}, [NumberPair(*pair) for pair in pairs], hidden)


def _boost(
    job: TrainingJob, config: TreeConfig, folds: list[Fold], history: loop.MetricsTracker
) -> tuple[BoostedModel, Array]:
    """Return the folds' average at their best round, and their held-out predictions."""
    settings, shared = job.settings, config.parameters
    folds = [config.applied_to(fold) for fold in folds]
    if len(folds) > 1 and job.loss.start is None:
        shared = {"base_score": _base_score(job), **shared}
    seeds = [settings.seed, *(int(key_for(settings.seed, k)) >> 33 for k in range(1, len(folds)))]
    parameters = [{**shared, "seed": seed} for seed in seeds]
    boosting = CVBooster(job, folds, parameters, job.threads, training_curve=True)
    stopping = loop.EarlyStopping(settings.patience, job.min_delta, restore_best=True)
    callbacks = [stopping, *job.time_limit(), *job.callbacks("trees")]
    resume = job.checkpoints.state("trees")
    loop.run(boosting, settings.rounds, callbacks, history=history, resume=resume)
    return boosting.average(), boosting.predictions()


def _base_score(job: TrainingJob) -> Array:
    """Folds start from one score, so that their average is a plain sum of trees."""
    rows, learner = job.validation.training, Learner(job.parameters)
    if not learner.parameters["boost_from_average"]:
        return np.full(1, 0.5, np.float32)
    objective = get_objective(job.parameters["objective"], learner.parameters)
    labels = Labels(rows.labels, rows.unit_weights(), rows.query_bounds())
    return objective.estimate_base_score(labels.among(rows.workers))


def _refit(
    job: TrainingJob,
    encoded: list[Encoded],
    config: TreeConfig,
    scored: BoostedModel,
    rates: list[float],
    stopped: bool,
) -> tuple[list[TargetEncoding], BoostedModel]:
    """Train on all the rows, with the scored model's settings, and some of its first rounds."""
    assert job.refit is not None
    rounds, kept, total = scored.n_rounds, 0, job.refit.training.total
    converged = min(math.ceil(_CONVERGED / (rates[0] or 1)), job.settings.rounds)
    if job.split_at_random is None and scored.tree_body.scales is None:
        new = 1 - job.validation.training.total / total
        regrown = max(_REGROWN_PER_NEW_ROW * new, _QUICKLY_REGROWN_ROWS / total)
        kept = max(0, rounds - max(converged, math.ceil(regrown * rounds)))
    elif job.split_at_random is not None and rounds < converged and not stopped:
        probe = partial(_probe_rounds, job, encoded, config, converged)
        rounds = max(rounds, job.checkpoints.cached("probe", probe))
    tables, (fold,) = encode_folds(job, job.refit, encoded)
    rows, start = config.applied_to(fold).training, scored.slice(0, kept) if kept else None
    boosting = make_boosting(job, rows, config.parameters, job.threads, start)
    # The user's callbacks may have scheduled the rate.
    schedule = loop.Schedule(lambda index: rates[min(kept + index, len(rates) - 1)])
    callbacks = [schedule, *job.callbacks("refit")]
    loop.run(boosting, rounds - kept, callbacks, resume=job.checkpoints.state("refit"))
    return tables, model_of(boosting.learner)


def _probe_rounds(
    by_time: TrainingJob, encoded: list[Encoded], config: TreeConfig, max_rounds: int
) -> int:
    """Return the rounds that a random split would keep.

    Latest rows that differ from the rest stop training early, though the refit learns from them.
    """
    if current().from_first(by_time.out_of_time()) or (job := by_time.on_random_split()) is None:
        return 0
    _, folds = encode_folds(job, job.validation, encoded)
    boosting = CVBooster(job, [config.applied_to(folds[0])], [config.parameters], job.threads)
    stopping = loop.EarlyStopping(job.settings.patience, job.min_delta)
    loop.run(boosting, max_rounds, [stopping, *job.share_of_time(0.4).time_limit()])
    return (stopping.best_epoch or 0) + 1


def _as_settings(job: TrainingJob, config: TreeConfig) -> dict[str, Any]:
    """Return what was chosen, as the `set` that trains the same model without a search."""
    chosen = {name: value for name, value in config.parameters.items() if name != "num_class"}
    if "base_score" in job.settings.parameters:  # without the target's offset
        chosen["base_score"] = job.settings.parameters["base_score"]
    chosen |= job.settings.non_defaults()
    if list(config.hidden) != high_cardinality(job)[1]:  # which are hidden by default
        chosen["hide_categories"] = True
    return chosen | {"pairs": len(config.pairs), "race": False, "folds": len(job.validation.folds)}
