"""Learning to rank within query groups."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
from numpy import uint64

from gradwood.boost.objectives import lambdamart
from gradwood.boost.objectives.base import Objective, in_block
from gradwood.boost.objectives.lambdamart import MAP, NDCG, PAIRWISE, Pairing, PositionBias, Queries
from gradwood.boost.param_types import FLAG, NON_NEGATIVE, Parameter, choice, integer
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
from gradwood.metrics.sums import sums_by
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.counter_rng import skipping
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.templates import specialise

_MEASURES = {"rank:ndcg": NDCG, "rank:map": MAP, "rank:pairwise": PAIRWISE}
_NO_BIAS = PositionBias(np.empty((2, 0), np.float32), np.empty((2, 0)))

# fmt: off
_PARAMETERS = in_block(
    "lambdarank_param",
    Parameter("lambdarank_pair_method", "topk", choice("topk", "mean"),
              "Pair the top rows with all others, or sample pairs for each row."),
    Parameter("lambdarank_num_pair_per_sample", None, integer(1, 2**32 - 1),
              "The top rows (32 if unset), or the pairs for each row (1 if unset)."),
    Parameter("lambdarank_normalization", True, FLAG, "Even out the queries' gradients."),
    Parameter("lambdarank_score_normalization", True, FLAG,
              "Divide a pair's gradient by the gap between its scores."),
    Parameter("lambdarank_unbiased", False, FLAG, "Correct clicks for their position."),
    Parameter("lambdarank_bias_norm", 1.0, NON_NEGATIVE, "Damps the estimate of position bias."),
    Parameter("ndcg_exp_gain", True, FLAG, "Gain is 2^label - 1 rather than the label."),
)
# fmt: on


def _queries(labels: Labels, name: str, pairing: Pairing, exponential: bool) -> Queries:
    bounds, weights = labels.query_bounds, labels.query_weights
    if pairing.measure == NDCG:
        gains = labels.derive(graded_gains, exponential, name)
        best = ideal_gains(
            labels, exponential, ALL_ROWS if pairing.sampled else pairing.pair_limit, name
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


def _longest_on_any_worker(labels: Labels) -> int:
    return max(labels.workers.gather(labels.derive(longest_query)))


class LambdaRank(Objective):
    """LambdaMART: a logistic loss on pairs, weighted by what swapping them does to a measure."""

    task = "ranking"
    parameters = _PARAMETERS

    def _prepare(self) -> None:
        values, measure = self.values, _MEASURES[self.name]
        sampled = self.is_random = values["lambdarank_pair_method"] == "mean"
        # Model files say "not set" with the largest count.
        count = values["lambdarank_num_pair_per_sample"] or ALL_ROWS
        values["lambdarank_num_pair_per_sample"] = count
        pair_limit = count if count < ALL_ROWS else 1 if sampled else TOP_ROWS
        normalize = values["lambdarank_normalization"], values["lambdarank_score_normalization"]
        self._pairing = Pairing(measure, sampled, pair_limit, *normalize)
        self._unbiased = values["lambdarank_unbiased"]
        self._propensities = _NO_BIAS.propensities
        metric = "map" if measure == MAP else "ndcg"
        self.default_metric = metric if sampled else f"{metric}@{pair_limit}"

    def _queries(self, labels: Labels) -> Queries:
        return labels.derive(_queries, self.name, self._pairing, self.values["ndcg_exp_gain"])

    def check(self, labels: Labels) -> None:
        self._queries(labels)

    def _couples_all_rows(self, labels: Labels) -> bool:
        return labels.groups is None

    def _base_score(self, labels: Labels) -> npt.ArrayLike:
        return [0]  # the gradients of a query add up to nothing

    def _fill(self, margin: Array, labels: Labels, out: Array, key: uint64, threads: int) -> None:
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

    def _bias(self, labels: Labels) -> PositionBias:
        tracked = TOP_ROWS if self._pairing.sampled else self._pairing.pair_limit
        propensities = np.ones((2, min(tracked, labels.derive(_longest_on_any_worker))), np.float32)
        known = self._propensities[:, : propensities.shape[1]]
        propensities[:, : known.shape[1]] = known
        return PositionBias(propensities, np.zeros((2, labels.n_rows)))

    def _learn_bias(self, bias: PositionBias, labels: Labels) -> None:
        """Set each position's propensity from its loss over the first's (Unbiased LambdaMART)."""
        power = 1 / (1 + self.values["lambdarank_bias_norm"])
        positions, longest = labels.derive(_positions), labels.derive(_longest_on_any_worker)
        for propensities, costs in zip(bias.propensities, bias.costs, strict=True):
            totals = sums_by(positions, costs, longest, labels.workers)[: propensities.size]
            if totals[0] >= 1e-16 and np.isfinite(totals).all():
                propensities[:] = (totals / totals[0]) ** power
        self._propensities = bias.propensities

    def saved_state(self) -> dict[str, Any]:
        learned = dict(zip(("ti+", "tj-"), self._propensities.tolist(), strict=True))
        return super().saved_state() | (learned if self._unbiased else {})

    def restore(self, saved: Mapping[str, Any]) -> None:
        rows = [saved.get("ti+", []), saved.get("tj-", [])]
        if len(rows[0]) != len(rows[1]) or not np.isfinite(rows).all():
            raise GradwoodError("The model's ti+ and tj- must be equally long lists of numbers.")
        self._propensities = np.array(rows, np.float32)
