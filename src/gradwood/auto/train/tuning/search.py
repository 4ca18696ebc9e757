"""Searches for tree settings, by quick runs on the first folds or on samples of them.

Small folds can't tell close rivals apart, and an average of unlike models is usually better than
the best of them. So where folds are averaged, each may get different settings.
"""

from collections.abc import Sequence
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from gradwood.auto.data.dataset import join
from gradwood.auto.model.members.trees import TrialRecord
from gradwood.auto.options.settings import MAX_ROUNDS
from gradwood.auto.prepare.folds import Fold
from gradwood.auto.train.job import TrainingJob
from gradwood.auto.train.params import SAMPLING, SUBSAMPLE, may_refit_leaves
from gradwood.auto.train.tuning import pace, space
from gradwood.auto.train.tuning.formula_search import find_formulas
from gradwood.auto.train.tuning.space import Change, SearchSpace
from gradwood.auto.train.tuning.trials import TreeConfig, Trial, loss_of, run_trials, sampled
from gradwood.runtime.workers import alone, current

_MIN_HELD_OUT = 200  # in a fold; with fewer, luck would decide a full search
_MAX_ROWS, _MAX_GRADIENTS, _MAX_CELLS = 24_000, 80_000, 2_000_000  # of the sample
_RATE = 0.2
_MIN_IMPROVEMENT = 0.002  # the share of the loss that a change must save
_CLEAR_LEAD = 0.02  # of the loss. With less, the folds' mix gains more than refining the best.
_FORWARD_LEAD = 0.05
_MAX_PAIR_CELLS = 50_000_000
_MAX_LISTED = 30

# One deep tree for all classes learns what they share. It loses where each has features of its own.
_SHARED = {"split_projections": 1, "max_depth": 9, "max_bin": 128, "min_child_weight": 0.3}
_SHARED_CLASSES = range(4, 41)  # with more, a value for each in every node takes too much memory
_MIN_SHARED_ROWS = 12_000  # on fewer there is little time to save, and rare classes suffer
_MAX_SHARED_GRADIENTS, _SHARED_ROUNDS = 160_000, 120  # of the sample, and of a trial
# Trees for each class are searched in full only if brief rivals come close.
_RIVALS = ({"max_depth": space.SHALLOWEST}, {"max_depth": 4, **space.RANDOM_CUTS})
_RIVAL_ROUNDS, _RIVAL_MARGIN = 60, 0.05
_UNSHARED_BY = {"split_projections", "multi_strategy", "refit_leaves", "monotone_constraints"}
_UNSHARED_BY |= {"booster", "rate_drop", "one_drop"}


class _Effort(NamedTuple):
    folds: int  # the most that a trial runs on
    held_out: int  # rows that are enough to score it
    formulas: int
    random_trials: int  # or, with a time limit, as many as fit
    share_of_time: float


_EFFORTS = {"high": _Effort(5, 8000, 48, 20, 0.6)}
_NORMAL = _Effort(2, 1500, 24, 0, 0.3)


class SearchResult(NamedTuple):
    """The folds take `configs` in turn. `trials` say what was tried, and how each scored."""

    configs: list[TreeConfig]
    trials: list[TrialRecord]


def search_settings(job: TrainingJob, folds: Sequence[Fold], has_recurring: bool) -> SearchResult:
    """Return the configurations to train with. Whatever the user has set is kept.

    `has_recurring` says that the exact values of some numbers were worth encoding.
    """
    first, settings, workers = folds[0], job.settings, current()
    effort = _EFFORTS.get(settings.effort, _NORMAL)
    n_rows, width = first.training.total, first.training.x.shape[1]
    is_tiny = len(first.held_out) < _MIN_HELD_OUT
    searches = settings.searches and not (is_tiny and (len(folds) == 1 or first.training.large))
    if (n_pairs := settings.pairs) is None:
        n_pairs = min(effort.formulas, effort.formulas * width // 12, _MAX_PAIR_CELLS // n_rows)
        n_pairs *= searches and not (is_tiny and effort is _NORMAL)
    if not (searches or n_pairs):
        return _as_given(job, SearchSpace.of(job))

    gradients = _MAX_SHARED_GRADIENTS if _may_share_trees(job) else _MAX_GRADIENTS
    size = max(1000, min(_MAX_ROWS, gradients // job.n_outputs, _MAX_CELLS // width))
    n_folds = (
        len(folds) if is_tiny else min(effort.folds, -(-effort.held_out // len(first.held_out)))
    )
    samples, timed = sampled(folds[:n_folds], size), job.share_of_time(effort.share_of_time)
    quick = {**job.parameters, "eta": _RATE * pace.rate_factor(job)}
    # The share of the rows that suits a large table would leave its sample too few.
    is_sampled = job.parameters.get("refit_leaves") and n_rows > size
    sampling = {name: quick.pop(name) for name in SAMPLING if is_sampled and name in quick}
    quick.setdefault("subsample", SUBSAMPLE)
    with alone():
        formulas = find_formulas(timed, samples[0].training, quick, n_pairs) if n_pairs else []
    # Here and below, the result may depend on a worker's clock.
    choices = SearchSpace.of(job, workers.from_first(formulas))
    if not searches:
        return _as_given(job, choices)

    search = _Search(timed, samples, choices, choices.base(quick))
    mixes = job.validation.is_averaged and settings.mix is None and "eta" not in settings.parameters
    if is_tiny:
        search.run(choices.base(quick), space.SMALL_PORTFOLIO)
    else:
        search.explore(mixes)
    search.draw(effort.random_trials)
    chosen = search.best_mix(len(folds) if mixes else 1)

    hurries = pace.must_hurry(job, chosen[0], has_recurring)
    rates = pace.learning_rates(job, chosen, n_rows / len(samples[0].training), hurries)
    given = {name: job.parameters[name] for name in settings.parameters}
    if hurries:  # a sample favours random cuts, which only slow the learning of so much detail
        given.setdefault("max_thresholds", 0)
    configs = []
    for trial, rate in zip(chosen, workers.from_first(rates), strict=True):
        depth = pace.depth_for_all_rows(job, trial, n_rows / _MAX_ROWS, hurries)
        changes = {"eta": rate, "max_depth": depth, **sampling, **given}
        configs.append(trial.config.with_parameters(changes))
    return SearchResult(configs, search.listed(chosen))


def _as_given(job: TrainingJob, choices: SearchSpace) -> SearchResult:
    base = choices.base(job.parameters)
    return SearchResult([choices.changed(base, it) for it in job.settings.mix or [{}]], [])


def _may_share_trees(job: TrainingJob) -> bool:
    if job.encoding.label.task != "multiclass" or job.n_outputs not in _SHARED_CLASSES:
        return False
    if job.validation.training.total < _MIN_SHARED_ROWS:
        return False
    if job.settings.rounds < MAX_ROUNDS:  # they need several times as many
        return False
    return may_refit_leaves(job.settings) and not job.settings.parameters.keys() & _UNSHARED_BY


class _Search:
    """The trials so far, from best to worst."""

    def __init__(
        self, job: TrainingJob, folds: list[Fold], choices: SearchSpace, base: TreeConfig
    ) -> None:
        self._job, self._folds, self._choices, self._base = job, folds, choices, base
        self._trials: list[Trial] = []

    def explore(self, mixes: bool) -> None:
        """Try the portfolio, and then small changes to the best if it is to stand alone."""
        if _may_share_trees(self._job) and self._shared_trees_win():
            return
        self.run(self._base, space.PORTFOLIO)
        best, *others = self._trials
        if not (mixes and others) or best.loss < others[0].loss - _CLEAR_LEAD * abs(best.loss):
            self._refine(best, self._choices.toggles(best.config))

    def draw(self, n_trials: int) -> None:
        """Try random settings. With a time limit, go on until the search's share is used."""
        changes = map(self._choices.drawn, count())
        while n_trials and not self._is_out_of_time():
            batch = list(islice(changes, n_trials if self._job.deadline is None else 4))
            if not self.run(self._trials[0].config, batch) or self._job.deadline is None:
                return

    def best_mix(self, size: int) -> list[Trial]:
        """Add whichever trial most improves the average, `size` times. One may come again."""
        best = self._trials[0]
        if self._job.timeline is not None:  # later periods differ more by chance than by settings
            plain = next((trial for trial in self._trials if trial.config == self._base), best)
            return [best if best.loss < plain.loss - _FORWARD_LEAD * abs(plain.loss) else plain]
        if best.shares_trees:  # their trials stop too early to show what a mix would gain
            return [best]
        rivals = [trial for trial in self._trials if not trial.shares_trees]  # one kind of leaf
        rivals = [best, *(trial for trial in rivals[1:_MAX_LISTED] if trial.loss < np.inf)]
        held_out = join([fold.held_out.without_features() for fold in self._folds])
        chosen, total = [best], best.outputs.astype(np.float64)
        with alone():
            while len(chosen) < size and len(rivals) > 1:
                means = ((total + trial.outputs) / (len(chosen) + 1) for trial in rivals)
                losses = [loss_of(self._job, held_out, mean.astype(np.float32)) for mean in means]
                chosen.append(rivals[int(np.argmin(losses))])
                total += chosen[-1].outputs
        return chosen

    def listed(self, chosen: Sequence[Trial]) -> list[TrialRecord]:
        """Return the best trials as plain data: how each differs from the base, and its score."""
        sign = -1 if self._job.constant_score.higher_is_better else 1
        return [
            {
                "settings": self._choices.difference(self._base, trial.config),
                "score": float(f"{sign * trial.loss:.6g}"),
                "share": round(sum(each is trial for each in chosen) / len(chosen), 3),
            }
            for trial in self._trials[:_MAX_LISTED]
            if abs(trial.loss) < np.inf
        ]

    def _shared_trees_win(self) -> bool:
        start = self._base.with_parameters({"eta": pace.SHARED_RATE})
        (first,) = self.run(start, [_SHARED], _SHARED_ROUNDS)
        changes = [*self._choices.toggles(first.config), {"max_depth": 6}]
        self._refine(first, changes, _SHARED_ROUNDS)
        shared = self._trials[0]
        unshared = shared.config._replace(parameters=self._base.parameters)
        rivals = self._choices.candidates(unshared, _RIVALS)
        trials = run_trials(self._job, self._folds, rivals, _RIVAL_ROUNDS)
        return all(shared.loss < trial.loss - _RIVAL_MARGIN * abs(trial.loss) for trial in trials)

    def _refine(self, best: Trial, changes: Sequence[Change], *rounds: int) -> None:
        """Try each change alone, and then all that helped together."""
        to_beat, combined = best.loss - _MIN_IMPROVEMENT * abs(best.loss), dict[str, Any]()
        for trial in self.run(best.config, changes, *rounds):
            if trial.loss < to_beat:
                combined |= self._choices.difference(best.config, trial.config)
        self.run(best.config, [combined], *rounds)

    def run(self, base: TreeConfig, changes: Sequence[Change], *rounds: int) -> list[Trial]:
        if self._trials and self._is_out_of_time():
            return []
        configs = self._choices.candidates(base, changes, (t.config for t in self._trials))
        trials = run_trials(self._job, self._folds, configs, *rounds)
        self._trials = sorted([*self._trials, *trials], key=lambda trial: trial.loss)
        return trials

    def _is_out_of_time(self) -> bool:
        return current().from_first(self._job.out_of_time())
