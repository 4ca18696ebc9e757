"""Trains a model's forest: the search for settings, the folds, and the refit on all rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from gradwood import loop
from gradwood.auto.model.derived.features import Derived, DerivedFeature
from gradwood.auto.model.derived.formula import Formula
from gradwood.auto.model.members.trees import Trees
from gradwood.auto.options.settings import MAX_ROUNDS
from gradwood.auto.prepare.folds import Fold, Validation
from gradwood.auto.train.cv_booster import CVBooster, make_boosting
from gradwood.auto.train.features.target_encoding import Encoded, choose_encoded, encode_folds
from gradwood.auto.train.features.trend_fit import TrendForm, fit_trend, with_trend
from gradwood.auto.train.features.value_search import describe_recurring, find_recurring
from gradwood.auto.train.job import TrainedMember, TrainingJob
from gradwood.auto.train.tuning.search import SearchResult, search_settings
from gradwood.auto.train.tuning.space import SearchSpace
from gradwood.auto.train.tuning.time_search import TimeChoice, choose_time_features
from gradwood.auto.train.tuning.trials import TreeConfig
from gradwood.boost.learner import Learner, model_of
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.objectives.table import get_objective
from gradwood.boost.predictor import Predictor
from gradwood.matrix.forms import Matrix, to_dense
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


class _Features(NamedTuple):
    """The derived features that are fitted to each fold's training rows."""

    encoded: list[Encoded]
    trend: TrendForm | None
    hides_time: bool

    def fitted(
        self, job: TrainingJob, validation: Validation
    ) -> tuple[list[DerivedFeature], list[Fold]]:
        """Return the features to save, and the folds with their columns."""
        return self.with_time(job, *encode_folds(job, validation, self.encoded))

    def with_time(
        self, job: TrainingJob, tables: Sequence[DerivedFeature], folds: list[Fold]
    ) -> tuple[list[DerivedFeature], list[Fold]]:
        if self.hides_time:
            assert job.timeline is not None
            time = job.timeline.feature

            def blanked(x: Matrix, _: object) -> Array:
                return np.where(np.arange(x.shape[1]) == time, np.float32(np.nan), to_dense(x))

            width = folds[0].training.x.shape[1]
            folds = [replace(it, training=it.training.map_features(blanked, width)) for it in folds]
        if self.trend is None:
            return list(tables), folds
        trends = [fit_trend(job, fold.training, self.trend) for fold in folds]
        return [*tables, trends[0]], list(map(with_trend, folds, trends))


def train_trees(job: TrainingJob) -> TrainedMember:
    scoring, settings, history = job.before_refit(), job.settings, loop.MetricsTracker()
    encoded = choose_encoded(job)
    recurring = find_recurring(job, encoded)
    tables, folds = encode_folds(job, job.validation, encoded + recurring)
    trend, hides_time, time_trials = _cached_time_features(scoring, folds)
    features = _Features(encoded + recurring, trend, hides_time)
    derived, folds = features.with_time(job, tables, folds)
    configs, trials = _cached_search(scoring, folds, bool(recurring))
    parameters = _as_settings(job, configs)
    if trend is not None:  # the trend takes the base score's place
        configs = [it.with_parameters({"base_score": float(job.has_log_link)}) for it in configs]
    forest, outputs = _boost(scoring, configs, folds, history)
    del folds  # their matrices make way for the refit's
    was_improving = history.epoch - forest.n_rounds < settings.patience
    was_stopped = was_improving and history.epoch < settings.rounds
    notes = describe_recurring(job, recurring) + [job.stopped_note] * was_stopped
    if forest.n_rounds == settings.rounds == MAX_ROUNDS:
        notes.append("The score was still improving at the last round. --set rounds=N allows more.")
    if job.refit is not None:
        rates = history.learning_rates
        derived, forest = _refit(job, features, configs[0], forest, rates, was_stopped)
    if trend is not None:
        notes.append(_trend_note(job, trend))
    trees = Trees(
        Predictor(forest),
        [*time_trials, *trials],
        threads=settings.threads,
        derived=Derived(*derived, *_formulas_in(configs[: len(job.validation.folds)])),
        parameters=parameters,
        curves={name: [float(f"{y:.6g}") for y in ys] for name, ys in history.metrics.items()},
    )
    return TrainedMember(trees, outputs, notes)


def _formulas_in(configs: Sequence[TreeConfig]) -> Sequence[Formula]:
    """Each has all of them or none."""
    return max((config.pairs for config in configs), key=len)


def _trend_note(job: TrainingJob, form: TrendForm) -> str:
    assert job.timeline is not None
    name, each = "a linear" if form == "linear" else "an exponential", bool(job.timeline.series)
    return (
        f"The model follows {name} trend in {job.timeline.column!r}{' for each series' * each}, "
        "which goes on past the training rows. --set trend=false leaves it out."
    )


def _cached_time_features(job: TrainingJob, folds: list[Fold]) -> TimeChoice:
    def choice() -> tuple[Any, ...]:
        form, hides_time, trials = choose_time_features(job, folds)
        return form and (form == "exponential",), hides_time, list(trials)

    # A checkpoint has a trend as a tuple, whose first item says whether it is exponential.
    trend, *others = job.checkpoints.cached("time", choice)
    return TimeChoice(trend and ("exponential" if trend[0] else "linear"), *others)


def _cached_search(job: TrainingJob, folds: list[Fold], has_recurring: bool) -> SearchResult:
    """A resumed run takes the search's choices from its checkpoint."""

    def plain(config: TreeConfig) -> tuple[Any, ...]:
        changes = {k: new for k, new in config.parameters.items() if job.parameters.get(k) != new}
        return changes, list(map(tuple, config.pairs)), list(config.hidden)

    def choices() -> tuple[Any, ...]:
        if earlier := job.checkpoints.state("race"):  # before version 3
            changes, pairs, hidden = earlier
            return [(changes, [tuple(Formula.of_pair(*pair)) for pair in pairs], hidden)], []
        configs, trials = search_settings(job, folds, has_recurring)
        return list(map(plain, configs)), trials

    stored, trials = job.checkpoints.cached("search", choices)
    configs = [
        TreeConfig({**job.parameters, **changes}, [Formula(*each) for each in formulas], hidden)
        for changes, formulas, hidden in stored
    ]
    return SearchResult(configs, trials)


def _boost(
    job: TrainingJob, configs: list[TreeConfig], folds: list[Fold], history: loop.MetricsTracker
) -> tuple[BoostedModel, Array]:
    """Return the folds' forest at their best round, and their held-out predictions."""
    settings, configs = job.settings, list(islice(cycle(configs), len(folds)))
    folds = list(map(TreeConfig.applied_to, configs, folds))
    shared = {}
    if job.validation.is_averaged and not {*job.parameters, *job.loss.parameters} & {"base_score"}:
        shared["base_score"] = _base_score(job)
    seeds = [settings.seed, *(int(key_for(settings.seed, k)) >> 33 for k in range(1, len(folds)))]
    pairs = zip(configs, seeds, strict=True)
    parameters = [{**shared, **config.parameters, "seed": seed} for config, seed in pairs]
    boosting = CVBooster(job, folds, parameters, job.threads, training_curve=True)
    stopping = loop.EarlyStopping(settings.patience, job.min_delta, restore_best=True)
    callbacks = [stopping, *job.time_limit(), *job.callbacks("trees")]
    resume = job.checkpoints.state("trees")
    loop.run(boosting, settings.rounds, callbacks, history=history, resume=resume)
    return boosting.forest(), boosting.predictions()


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
    features: _Features,
    config: TreeConfig,
    scored: BoostedModel,
    rates: list[float],
    stopped: bool,
) -> tuple[list[DerivedFeature], BoostedModel]:
    """Train on all the rows, with the scored model's settings, and some of its first rounds."""
    assert job.refit is not None
    rounds, kept, total = scored.n_rounds, 0, job.refit.training.total
    converged = min(math.ceil(_CONVERGED / (rates[0] or 1)), job.settings.rounds)
    if job.split_at_random is None and scored.tree_body.scales is None:
        new = 1 - job.validation.training.total / total
        regrown = max(_REGROWN_PER_NEW_ROW * new, _QUICKLY_REGROWN_ROWS / total)
        kept = max(0, rounds - max(converged, math.ceil(regrown * rounds)))
    elif job.split_at_random is not None and rounds < converged and not stopped:
        probe = partial(_probe_rounds, job, features, config, converged)
        rounds = max(rounds, job.checkpoints.cached("probe", probe))
    tables, (fold,) = features.fitted(job, job.refit)
    rows, start = config.applied_to(fold).training, scored.slice(0, kept) if kept else None
    boosting = make_boosting(job, rows, config.parameters, job.threads, start)
    # The user's callbacks may have scheduled the rate.
    schedule = loop.Schedule(lambda index: rates[min(kept + index, len(rates) - 1)])
    callbacks = [schedule, *job.callbacks("refit")]
    loop.run(boosting, rounds - kept, callbacks, resume=job.checkpoints.state("refit"))
    return tables, model_of(boosting.learner)


def _probe_rounds(
    by_time: TrainingJob, features: _Features, config: TreeConfig, max_rounds: int
) -> int:
    """Return the rounds that a random split would keep.

    Latest rows that differ from the rest stop training early, though the refit learns from them.
    """
    if current().from_first(by_time.out_of_time()) or (job := by_time.on_random_split()) is None:
        return 0
    _, folds = features.fitted(job, job.validation)
    boosting = CVBooster(job, [config.applied_to(folds[0])], [config.parameters], job.threads)
    stopping = loop.EarlyStopping(job.settings.patience, job.min_delta)
    loop.run(boosting, max_rounds, [stopping, *job.share_of_time(0.4).time_limit()])
    return (stopping.best_epoch or 0) + 1


def _as_settings(job: TrainingJob, configs: list[TreeConfig]) -> dict[str, Any]:
    """Return what was chosen, as the `set` that trains the same model without a search."""
    first, formulas = configs[0], _formulas_in(configs)
    chosen = {name: value for name, value in first.parameters.items() if name != "num_class"}
    if "base_score" in job.settings.parameters:  # without the target's offset
        chosen["base_score"] = job.settings.parameters["base_score"]
    chosen |= job.settings.non_defaults()
    choices = SearchSpace.of(job, formulas)
    if list(first.hidden) != choices.hidden:  # which are hidden by default
        chosen["hide_categories"] = True
    mix = [choices.difference(first._replace(pairs=formulas), config) for config in configs]
    chosen |= {"mix": mix} if any(mix) else {}
    return chosen | {"pairs": len(formulas), "race": False, "folds": len(job.validation.folds)}
