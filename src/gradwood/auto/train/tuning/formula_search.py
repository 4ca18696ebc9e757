"""Finds the sums, differences, products and ratios of numbers that trees would like to split on.

A tree cuts along one column at a time, so a slanted boundary costs it a staircase of splits.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from gradwood.auto.data.dataset import Rows
from gradwood.auto.model.derived.features import Derived
from gradwood.auto.model.derived.formula import Formula
from gradwood.auto.train.cv_booster import to_dmatrix
from gradwood.auto.train.job import TrainingJob
from gradwood.auto.train.params import BY_CLASS
from gradwood.boost.learner import Learner, model_of
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.tree import LEAF

_TOP_FEATURES = 12  # the features whose pairs are tried
_MIN_VALUES = 5
_MAX_TERMS, _EXTENDED = 4, 3  # so many of the best formulas are extended
_KEPT = 24  # rivals to the longer ones
_EXTENDED_GAIN = 1.0  # if they gain this many times as much as the best plain feature
_LONG_SUM_SPREAD = 20  # a sum may have a much smaller term in the same unit
_SCREEN_ROWS, _SCREEN_TREES = 8000, 60
_SCREEN = {"eta": 0.25, "max_bin": 32, "max_depth": 5, "colsample_bynode": 0.5}
# So that setting what a search chose gives the same pairs.
_SCREEN |= {"max_thresholds": 0, "split_projections": 0, "lambda": 3.0, "min_child_weight": 0.1}


def find_formulas(job: TrainingJob, rows: Rows, params: Mapping[str, Any], n: int) -> list[Formula]:
    """Grow a few coarse trees on every pair of the top numbers, and return those most used.

    While the trees rely on the longest formulas, the best of those are tried with one more term.
    """
    features, rows = job.encoding.schema.features, rows.sample(_SCREEN_ROWS)
    if not isinstance(x := rows.x, np.ndarray):
        if job.settings.pairs:
            raise GradwoodError("A sparse table gets no pairs of numbers. Don't set pairs.")
        return []
    plain = [
        i for i, feature in enumerate(features) if not (feature.categorical or feature.is_topic)
    ]
    numbers = [i for i in plain if len(np.unique(x[:, i][~np.isnan(x[:, i])])) >= _MIN_VALUES]
    if len(numbers) > _TOP_FEATURES:
        gains = _gain_shares(job, rows, params)
        numbers = sorted(sorted(numbers, key=lambda index: -gains[index])[:_TOP_FEATURES])
    terms = {index: _Term.of(Formula((index,), ()), x) for index in numbers}
    candidates = [
        formula
        for first, second in combinations(numbers, 2)
        for formula in _joined(terms[first], terms[second])
    ]
    for length in range(2, _MAX_TERMS + 1):
        if not candidates:
            return []
        gains = _gain_shares(job, replace(rows, x=Derived(*candidates).widen(x)), params)
        plain_gain, gains = gains[: x.shape[1]].max(), gains[x.shape[1] :]
        order = [index for index in np.argsort(-gains, kind="stable") if gains[index]]
        best, to_beat = [candidates[index] for index in order], _EXTENDED_GAIN * plain_gain
        longest = [candidates[i] for i in order[:_EXTENDED] if gains[i] > to_beat]
        longest = [formula for formula in longest if len(formula.features) == length]
        if not longest:
            break
        candidates = best[:_KEPT] + [
            longer
            for term in (_Term.of(formula, x) for formula in longest)
            for index in numbers
            if index not in term.formula.features
            for longer in _joined(term, terms[index])
        ]
    return best[:n]


class _Term(NamedTuple):
    """What decides how a formula's values may be combined."""

    formula: Formula
    spread: float
    is_signed: bool
    zeros: float  # their share

    @classmethod
    def of(cls, formula: Formula, x: Array) -> "_Term":
        values = formula.compute(x)
        values = values[~np.isnan(values)]
        spread, zeros = float(values.std(dtype=np.float64)), float(np.mean(values == 0))
        return cls(formula, spread, bool(values.min() < 0), zeros)


def _joined(first: _Term, second: _Term) -> list[Formula]:
    """Return the ways to extend the first formula by the second, which is a plain feature."""
    spread, (feature,) = first.spread / second.spread, second.formula.features
    # Columns with like spreads may well share a unit, and then their plain sum means something.
    is_sum = first.formula.steps[-1:] in ((1.0,), (-1.0,))
    factors = [1.0 if 0.5 < spread < 2 else float(f"{spread:.2g}")]
    factors += [1.0] * (is_sum and 2 <= spread < _LONG_SUM_SPREAD)
    formulas = [first.formula.then(sign * each, feature) for each in factors for sign in (1, -1)]
    if not (first.is_signed or second.is_signed):
        # A ratio is missing where it divides by 0.
        if first.zeros < second.zeros and not first.formula.steps:
            formulas.append(second.formula.then("/", first.formula.features[0]))
        else:
            formulas.append(first.formula.then("/", feature))
    return [*formulas, first.formula.then("*", feature)]


def _gain_shares(job: TrainingJob, rows: Rows, parameters: Mapping[str, Any]) -> Array:
    """Return each feature's share of a tree's gain, summed, so that late trees count as much."""
    data = to_dmatrix(job, rows, job.threads)
    by_class = BY_CLASS if job.encoding.label.task == "multiclass" else {}
    learner = Learner({**parameters, **_SCREEN, **by_class, "nthread": job.threads})
    for number in range(max(4, _SCREEN_TREES // job.n_outputs)):
        if not job.out_of_time():
            learner.update_one_iter(number, data)
    gains = np.zeros(rows.x.shape[1])
    for tree in model_of(learner).trees:
        splits = tree.nodes[tree.nodes["left"] != LEAF]
        if 0 < (total := splits["gain"].sum(dtype=np.float64)) < np.inf:
            gains += np.bincount(splits["feature"], splits["gain"], len(gains)) / total
    return gains
