"""Decides on the forward folds whether to follow a trend, and whether trees see the time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradwood.auto.data import exact_sums
from gradwood.auto.data.dataset import join
from gradwood.auto.data.times import is_plausible
from gradwood.auto.model.members.trees import TrialRecord
from gradwood.auto.prepare.folds import Fold
from gradwood.auto.train.features.trend_fit import TrendFit, TrendForm, with_trend
from gradwood.auto.train.job import TrainingJob
from gradwood.auto.train.tuning.space import SearchSpace
from gradwood.auto.train.tuning.trials import TreeConfig, run_trials, sampled
from gradwood.matrix.forms import feature_values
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
_MIN_STRENGTH = 0.5
# A few short periods hold few of a series' turns, so they need a clear lead to rule out a trend.
# These are differences of log losses.
_MIN_IMPROVEMENT, _CLEAR_LEAD, _ENDED, _DECISIVE = 0.01, 0.1, 0.7, 0.7
_WANDERING = 1 / 3  # see TrendFit.wander
_HIDING_LEAD, _UNUSUAL = 0.03, 0.1
_CONSTRAINTS = {"base_score", "monotone_constraints", "interaction_constraints"}


class TimeChoice(NamedTuple):
    """With `hides_time`, trees see a date's seasons, but not the elapsed time."""

    trend: TrendForm | None = None
    hides_time: bool = False
    trials: Sequence[TrialRecord] = ()


def choose_time_features(job: TrainingJob, folds: Sequence[Fold]) -> TimeChoice:
    """Train quick trees on what each form of trend leaves over, and with the time hidden.

    Trees that see the time carry the last rows' level forward, and their luck with it.
    """
    forms, timeline = _forms(job), job.timeline
    if timeline is None or timeline.feature is None or job.settings.version < 3:
        return TimeChoice()
    size = max(1000, min(_MAX_ROWS, _MAX_CELLS // folds[0].training.x.shape[1]))
    latest = folds[0].held_out  # where a mistyped year would be, and would swamp the loss
    times = [
        feature_values(it.x, timeline.feature) for it in (latest, folds[0].training.sample(size))
    ]
    if (
        len(kept := np.flatnonzero(is_plausible(np.concatenate(times))[: len(latest)]))
        > len(latest) / 2
    ):
        folds = [replace(folds[0], held_out=latest.take(kept)), *folds[1:]]
    samples, timed = sampled(folds, size), job.share_of_time(0.2)
    shown = TreeConfig({**job.parameters, **_QUICK}, [], SearchSpace.of(job).hidden)
    hidden = shown._replace(hidden=[*shown.hidden, timeline.feature])
    plain, timeless = run_trials(timed, samples, [shown, hidden], _ROUNDS)
    outputs = {TimeChoice(): plain.outputs, TimeChoice(hides_time=True): timeless.outputs}
    fits = {form: [TrendFit(job, fold.training, form) for fold in folds] for form in forms}
    # A sudden change of level is no trend, so the rows before each period must all show one.
    strengths = (min(fit.strength for fit in by_fold) for by_fold in fits.values())
    strength = current().from_first(max(strengths, default=0))
    if strength >= _MIN_STRENGTH or job.settings.trend:
        for form, by_fold in fits.items():
            followed = list(map(with_trend, samples, (fit.trend for fit in by_fold)))
            (trial,) = run_trials(timed, followed, [shown], _ROUNDS)
            outputs[TimeChoice(form)] = trial.outputs
    with alone():
        by_period = {it: _log_losses(job, samples, outputs[it]) for it in outputs}
        losses = {it: float(np.mean(each)) for it, each in by_period.items()}
        rivals = list(losses)[:2]
        best = rivals[_should_hide(*map(by_period.__getitem__, rivals))]
        if trends := [choice for choice in losses if choice.trend]:
            leads = dict(zip(trends, _leads([fits[form][0] for form in forms]), strict=True))
            trend = min(trends, key=lambda it: losses[it] + leads[it])
            # A trend that the latest period belies has ended, however well it did before.
            is_ongoing = by_period[trend][0] < by_period[best][0] + _ENDED
            # If the trees do as well without the time, other columns explain the drift.
            need = (losses[rivals[1]] - losses[rivals[0]]) / 4 - _MIN_IMPROVEMENT
            is_close = losses[trend] < losses[best] + min(_CLEAR_LEAD, need)
            best = trend if job.settings.trend or (is_ongoing and is_close) else best
        held_out = join([fold.held_out.without_features() for fold in samples])
        scores = {it: job.evaluator.score(job.metric, held_out, outputs[it]).model for it in losses}
    trials = [
        TrialRecord(settings=_described(it), score=float(f"{score:.6g}"), share=float(it == best))
        for it, score in scores.items()
        if np.isfinite(score)
    ]
    return current().from_first(best._replace(trials=trials))


def _leads(fits: list[TrendFit]) -> list[float]:
    """Return the lead that each form needs. A bolder one often wins by luck if the rows wander."""
    gentlest = min(fit.reach for fit in fits)
    return [_DECISIVE * min(fit.wander / _WANDERING, 1) * (fit.reach > gentlest) for fit in fits]


def _log_losses(job: TrainingJob, folds: list[Fold], outputs: Array) -> Array:
    """In their mean, each period has an equal say, however hard it is."""
    losses = []
    for fold in folds:
        score = job.evaluator.score(job.metric, fold.held_out, outputs[fold.positions])
        losses += [
            1 - score.model if score.higher_is_better else job.excess(score.model, fold.held_out)
        ]
    return np.log(np.fmax(losses, 1e-30))


def _should_hide(used: Array, hidden: Array) -> bool:
    """If the latest period is unlike the others, the refit needs the time to learn that."""
    is_usual = hidden[0] < np.median(hidden) + _UNUSUAL or hidden[0] < used[0] - _HIDING_LEAD
    return bool(is_usual and hidden.mean() < used.mean() - _HIDING_LEAD)


def _described(choice: TimeChoice) -> dict[str, object]:
    if choice.trend is None:
        return {"trend": False, "elapsed time": "hidden" if choice.hides_time else "used"}
    return {"trend": choice.trend}


def _forms(job: TrainingJob) -> list[TrendForm]:
    """Return the forms of trend that suit the job."""
    settings, timeline = job.settings, job.timeline
    if timeline is None or settings.trend is False or settings.version < 3:
        return []
    if timeline.feature is None or job.link not in ("identity", "exp") or not job.has_quantities:
        obstacle = "a target of numbers, and a time that is also a feature"
    elif given := sorted(settings.parameters.keys() & _CONSTRAINTS):
        obstacle = f"{given[0]} to be left out"
    elif job.has_log_link:
        return ["exponential"]
    else:
        rows = (job.refit or job.validation).training
        is_positive = not exact_sums.count(rows, lambda span: rows.labels[span] <= 0)
        return ["linear", "exponential"] if is_positive and not job.encoding.offset else ["linear"]
    if settings.trend:
        raise GradwoodError(f"A trend needs {obstacle}. Don't set trend.")
    return []
