"""Decides on the forward folds whether to follow a trend past the training rows, and how."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from gradwood.auto.data import exact_sums
from gradwood.auto.data.dataset import join
from gradwood.auto.model.members.trees import TrialRecord
from gradwood.auto.prepare.folds import Fold
from gradwood.auto.train.features.trend_fit import TrendFit, TrendRecipe, with_trend
from gradwood.auto.train.job import TrainingJob
from gradwood.auto.train.tuning.space import SearchSpace
from gradwood.auto.train.tuning.trials import TreeConfig, loss_of, run_trials, sampled
from gradwood.matrix.forms import to_dense
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import alone, current

_MAX_ROWS, _MAX_CELLS, _ROUNDS = 12_000, 1_000_000, 100
_QUICK: dict[str, object] = {
    "eta": 0.25,
    "max_depth": 6,
    "max_bin": 256,
    "max_thresholds": 0,
    "subsample": 0.8,
}
_QUICK |= {"colsample_bynode": 0.7, "lambda": 3.0, "min_child_weight": 0.1}
_QUICK |= {"sampling_method": "uniform", "refit_leaves": False}
_POOLINGS, _DAMPINGS = (0.0, 0.5, 1.0), (0.5, 0.75, 1.0)
_MIN_STRENGTH = 0.5
# A few folds hold few turns of a series, so they can only overrule a trend that is this strong
# by a clear margin of the loss.
_CLEAR_STRENGTH, _CLEAR_MARGIN = 2.0, 0.1
_MIN_IMPROVEMENT = 0.01  # for a weaker one
_CONSTRAINTS = {"base_score", "monotone_constraints", "interaction_constraints"}


class TrendChoice(NamedTuple):
    recipe: TrendRecipe | None
    trials: list[TrialRecord]


def choose_trend(job: TrainingJob, folds: Sequence[Fold]) -> TrendChoice:
    """Train quick trees with no trend, and on what each form of line leaves over."""
    if not (forms := _forms(job)):
        return TrendChoice(None, [])
    fits = {form: [TrendFit(job, fold.training, form) for fold in folds] for form in forms}
    strength = current().from_first(max(by_fold[0].strength for by_fold in fits.values()))
    if strength < _MIN_STRENGTH and not job.settings.trend:
        return TrendChoice(None, [])
    size = max(1000, min(_MAX_ROWS, _MAX_CELLS // folds[0].training.x.shape[1]))
    samples, timed = sampled(folds, size), job.share_of_time(0.2)
    held_out = join([fold.held_out.without_features() for fold in samples])
    config = TreeConfig({**job.parameters, **_QUICK}, [], SearchSpace.of(job).hidden)

    def margins(recipe: TrendRecipe) -> Array:
        pairs = zip(fits[recipe.is_relative], samples, strict=True)
        return np.concatenate([a.trend(recipe).compute(to_dense(b.held_out.x)) for a, b in pairs])

    (plain,) = run_trials(timed, samples, [config], _ROUNDS)
    losses: dict[TrendRecipe | None, float] = {}
    for form in forms:
        usual = TrendRecipe(form)
        followed = [with_trend(b, a.trend(usual)) for a, b in zip(fits[form], samples, strict=True)]
        (trial,), start = run_trials(timed, followed, [config], _ROUNDS), margins(usual)
        # The recipes differ only after the training rows, so they share their trees.
        for future in product(
            _POOLINGS if job.timeline and job.timeline.series else [0.0], _DAMPINGS
        ):
            moves = margins(recipe := TrendRecipe(form, *future)) - start
            outputs = trial.outputs * np.exp(moves) if job.has_log_link else trial.outputs + moves
            with alone():
                losses[recipe] = loss_of(job, held_out, outputs)
    best = min(losses, key=losses.__getitem__)
    shown = [
        min((it for it in losses if it and it.is_relative == f), key=losses.__getitem__)
        for f in forms
    ]
    with alone():
        losses[None] = loss_of(job, held_out, plain.outputs)
    margin = _CLEAR_MARGIN if strength >= _CLEAR_STRENGTH else -_MIN_IMPROVEMENT
    if not (job.settings.trend or losses[best] < losses[None] + margin * job.excess(losses[None])):
        best = None
    trials: list[TrialRecord] = [
        {
            "settings": _described(it),
            "score": float(f"{losses[it]:.6g}"),
            "share": float(it == best),
        }
        for it in (None, *shown)
        if np.isfinite(losses[it])
    ]
    return current().from_first(TrendChoice(best, trials))


def _described(recipe: TrendRecipe | None) -> dict[str, object]:
    if recipe is None:
        return {"trend": False}
    form = "exponential" if recipe.is_relative else "linear"
    return {"trend": form, "pooling": recipe.pooling, "damping": recipe.damping}


def _forms(job: TrainingJob) -> list[bool]:
    """Return the values of `is_relative` that suit the job."""
    settings, timeline = job.settings, job.timeline
    if timeline is None or settings.trend is False or settings.version < 3:
        return []
    if timeline.feature is None or job.link not in ("identity", "exp") or not job.has_quantities:
        obstacle = "a target of numbers, and a time that is also a feature"
    elif given := sorted(settings.parameters.keys() & _CONSTRAINTS):
        obstacle = f"{given[0]} to be left out"
    elif job.has_log_link:
        return [True]
    else:
        rows = (job.refit or job.validation).training
        is_positive = not exact_sums.count(rows, lambda span: rows.labels[span] <= 0)
        return [False, True] if is_positive and not job.encoding.offset else [False]
    if settings.trend:
        raise GradwoodError(f"A trend needs {obstacle}. Don't set trend.")
    return []
