"""Finds the sums, differences and ratios of two numbers that trees would like to split on.

A tree cuts along one column at a time, so a slanted boundary costs it a staircase of splits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from gradwood.auto.data.dataset import Rows
from gradwood.auto.model.derived.features import Derived
from gradwood.auto.model.derived.number_pair import NumberPair
from gradwood.auto.train.cv_booster import to_dmatrix
from gradwood.auto.train.job import TrainingJob
from gradwood.auto.train.params import BY_CLASS
from gradwood.boost.learner import Learner, model_of
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.tree import LEAF

_TOP_FEATURES = 12  # the features whose pairs are tried
_MIN_VALUES = 5
_SCREEN_ROWS, _SCREEN_TREES = 8000, 60
_SCREEN = {"eta": 0.25, "max_bin": 32, "max_depth": 5, "colsample_bynode": 0.5}
# So that setting what a search chose gives the same pairs.
_SCREEN |= {"max_thresholds": 0, "split_projections": 0}


def find_pairs(job: TrainingJob, rows: Rows, params: Mapping[str, Any], n: int) -> list[NumberPair]:
    """Grow a few coarse trees on every pair of the top numbers, and return those most used."""
    features, rows = job.encoding.schema.features, rows.sample(_SCREEN_ROWS)
    if not isinstance(x := rows.x, np.ndarray):
        if job.settings.pairs:
            raise GradwoodError("A sparse table gets no pairs of numbers. Don't set pairs.")
        return []
    present = {i: x[:, i][~np.isnan(x[:, i])] for i, f in enumerate(features) if not f.categorical}
    numbers = [i for i, values in present.items() if len(np.unique(values)) >= _MIN_VALUES]
    if len(numbers) > _TOP_FEATURES:
        gains = _gain_shares(job, rows, params)
        numbers = sorted(sorted(numbers, key=lambda index: -gains[index])[:_TOP_FEATURES])
    candidates = [pair for both in combinations(numbers, 2) for pair in _pairs_of(both, present)]
    if not candidates:
        return []
    wide = replace(rows, x=Derived(*candidates).widen(x))
    gains = _gain_shares(job, wide, params)[x.shape[1] :]
    return [candidates[index] for index in np.argsort(-gains, kind="stable")[:n] if gains[index]]


def _pairs_of(both: Sequence[int], present: Mapping[int, Array]) -> list[NumberPair]:
    first, second = both
    spread = present[first].std(dtype=np.float64) / present[second].std(dtype=np.float64)
    # Columns with like spreads may well share a unit, and then their plain sum means something.
    factor = 1.0 if 0.5 < spread < 2 else float(f"{spread:.2g}")
    pairs = [NumberPair(first, second, factor), NumberPair(first, second, -factor)]
    if min(present[first].min(), present[second].min()) >= 0:
        if np.mean(present[first] == 0) < np.mean(present[second] == 0):
            first, second = second, first  # a ratio is missing where it divides by 0
        pairs.append(NumberPair(first, second, None))
    return pairs


def _gain_shares(job: TrainingJob, rows: Rows, parameters: Mapping[str, Any]) -> Array:
    """Return each feature's share of a tree's gain, summed, so that late trees count as much."""
    data = to_dmatrix(job, rows, job.threads)
    if job.encoding.label.task == "multiclass" and job.settings.version > 1:
        parameters = {**parameters, **BY_CLASS}
    learner = Learner({**parameters, **_SCREEN, "nthread": job.threads})
    for number in range(max(4, _SCREEN_TREES // job.n_outputs)):
        if not job.out_of_time():
            learner.update_one_iter(number, data)
    gains = np.zeros(rows.x.shape[1])
    for tree in model_of(learner).trees:
        splits = tree.nodes[tree.nodes["left"] != LEAF]
        if 0 < (total := splits["gain"].sum(dtype=np.float64)) < np.inf:
            gains += np.bincount(splits["feature"], splits["gain"], len(gains)) / total
    return gains
