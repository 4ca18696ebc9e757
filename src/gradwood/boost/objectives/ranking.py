"""Learning to rank within query groups."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from gradwood.boost.objectives import lambdamart
from gradwood.boost.objectives.base import Objective, file_number
from gradwood.boost.objectives.lambdamart import MAP, NDCG, PAIRWISE, Bias, Pairing, Queries
from gradwood.metrics import Labels
from gradwood.metrics.labels import one_target
from gradwood.metrics.order import ideal_keys, longest_query, over_sorted_queries
from gradwood.metrics.ranking import (
    ALL_ROWS,
    TOP_ROWS,
    binary_gains,
    discounts,
    graded_gains,
    ideal_gains,
    total_query_weight,
)
from gradwood.metrics.settings import Parameters, choice, flag, number, positive
from gradwood.metrics.sums import sums_by
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.counter_rng import skipping
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.templates import specialise

_MEASURES = {"rank:ndcg": NDCG, "rank:map": MAP, "rank:pairwise": PAIRWISE}
_NO_BIAS = Bias(np.empty((2, 0), np.float32), np.empty((2, 0)))


def _queries(labels: Labels, name: str, pairing: Pairing, exponential: bool) -> Queries:
    bounds, weights = labels.query_bounds, labels.query_weights
    if pairing.measure == NDCG:
        gains = labels.derive(graded_gains, exponential, name)
        best = ideal_gains(
            labels, exponential, ALL_ROWS if pairing.sampled else pairing.quota, name
        )
    elif pairing.measure == MAP:
        gains = binary_gains(labels, name)
        best = np.diff(np.append(0, np.cumsum(gains, dtype=np.float64))[bounds])
    else:  # only the order of labels counts, so each becomes its place among the distinct ones
        labels.require(np.isfinite(labels.columns), name, "finite")
        gains = read_only(np.unique(one_target(labels, name), return_inverse=True)[1], np.float32)
        best = np.ones(len(weights))
    _, all_queries = labels.workers.place(len(weights))
    return Queries(
        bounds,
        gains,
        np.divide(1, best, out=np.zeros_like(best), where=best > 0),
        weights * (all_queries / (labels.derive(total_query_weight) or 1)),
        labels.derive(discounts),
        labels.derive(ideal_keys) if pairing.sampled else np.empty(0, np.int64),
    )


def _positions(labels: Labels) -> Array:
    bounds = labels.query_bounds
    return np.arange(labels.n_rows) - np.repeat(bounds[:-1], np.diff(bounds))


def _longest_anywhere(labels: Labels) -> int:
    return max(labels.workers.gather(labels.derive(longest_query)))


class LambdaRank(Objective):
    """LambdaMART: a logistic loss on pairs, weighted by what swapping them does to a measure."""

    task = "ranking"

    def __init__(self, name: str, parameters: Parameters) -> None:
        self.name = name
        self._method = choice(parameters, "lambdarank_pair_method", ("topk", "mean"))
        sampled = self._method == "mean"
        # Model files say "not set" with the largest count.
        self._given_count = int(positive(parameters, "lambdarank_num_pair_per_sample", ALL_ROWS))
        default_count = 1 if sampled else TOP_ROWS
        self._pairing = Pairing(
            _MEASURES[name],
            sampled,
            max(self._given_count, 1) if self._given_count < ALL_ROWS else default_count,
            flag(parameters, "lambdarank_normalization", True),
            flag(parameters, "lambdarank_score_normalization", True),
        )
        self._exponential = flag(parameters, "ndcg_exp_gain", True)
        self._unbiased = flag(parameters, "lambdarank_unbiased", False)
        self._bias_norm = number(parameters, "lambdarank_bias_norm", 1)
        if self._bias_norm < 0:
            raise GradwoodError(f"lambdarank_bias_norm must be 0 or more, not {self._bias_norm:g}.")
        self._chances = _NO_BIAS.chances
        metric = "map" if name == "rank:map" else "ndcg"
        self.default_metric = metric if sampled else f"{metric}@{self._pairing.quota}"

    def _queries(self, labels: Labels) -> Queries:
        return labels.derive(_queries, self.name, self._pairing, self._exponential)

    def check(self, labels: Labels) -> None:
        self._queries(labels)

    def _couples_all_rows(self, labels: Labels) -> bool:
        return labels.groups is None

    def _base_score(self, labels: Labels) -> npt.ArrayLike:
        return [0]  # the gradients of a query add up to nothing

    def _fill(
        self, margin: Array, labels: Labels, out: Array, key: np.uint64, threads: int
    ) -> None:
        queries, longest = self._queries(labels), labels.derive(longest_query)
        bias = self._bias(labels) if self._unbiased else _NO_BIAS
        top = lambdamart.debiased_top_pairs if self._unbiased else lambdamart.top_pairs
        fill = specialise(
            lambdamart.fill_queries, lambdamart.sampled_pairs if self._pairing.sampled else top
        )
        inputs = (queries, self._pairing, bias, skipping(key, labels.first_row))

        def job(keys: Array, first: int, last: int) -> None:
            work = np.zeros((lambdamart.WORK_ROWS, longest + lambdamart.SPARE_COLUMNS), np.float32)
            fill(margin[0], keys, *inputs, work, np.empty(longest, np.int64), out[0], first, last)

        over_sorted_queries(job, margin[0], labels, threads)
        if self._unbiased:
            self._learn_bias(bias, labels)

    def _bias(self, labels: Labels) -> Bias:
        tracked = TOP_ROWS if self._pairing.sampled else self._pairing.quota
        chances = np.ones((2, min(tracked, labels.derive(_longest_anywhere))), np.float32)
        known = self._chances[:, : chances.shape[1]]
        chances[:, : known.shape[1]] = known
        return Bias(chances, np.zeros((2, labels.n_rows)))

    def _learn_bias(self, bias: Bias, labels: Labels) -> None:
        """Set each position's chance from its loss against the first's (Unbiased LambdaMART)."""
        power = 1 / (1 + self._bias_norm)
        positions, longest = labels.derive(_positions), labels.derive(_longest_anywhere)
        for chances, costs in zip(bias.chances, bias.costs, strict=True):
            totals = sums_by(positions, costs, longest, labels.workers)[: chances.size]
            if totals[0] >= 1e-16 and np.isfinite(totals).all():
                chances[:] = (totals / totals[0]) ** power
        self._chances = bias.chances

    def saved_state(self) -> dict[str, Any]:
        block = {
            "lambdarank_bias_norm": file_number(self._bias_norm),
            "lambdarank_normalization": str(int(self._pairing.normalize)),
            "lambdarank_num_pair_per_sample": str(self._given_count),
            "lambdarank_pair_method": self._method,
            "lambdarank_score_normalization": str(int(self._pairing.by_score_gap)),
            "lambdarank_unbiased": str(int(self._unbiased)),
            "ndcg_exp_gain": str(int(self._exponential)),
        }
        learned = dict(zip(("ti+", "tj-"), self._chances.tolist(), strict=True))
        return {"lambdarank_param": block, **(learned if self._unbiased else {})}

    def restore(self, saved: Mapping[str, Any]) -> None:
        try:
            chances = np.array([saved.get("ti+", []), saved.get("tj-", [])], np.float32)
        except (TypeError, ValueError):
            chances = np.empty(0, np.float32)
        if chances.ndim != 2 or not np.isfinite(chances).all():
            raise GradwoodError("The model's ti+ and tj- must be equally long lists of numbers.")
        self._chances = chances
