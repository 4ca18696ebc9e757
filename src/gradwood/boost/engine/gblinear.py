"""Training a linear model: coordinate descent on an elastic net."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy import uint64

from gradwood.boost.model.linear import GRAIN, zero_for_missing
from gradwood.matrix.forms import Matrix
from gradwood.matrix.sparse import SparseRows
from gradwood.metrics.sums import block_sum
from gradwood.runtime import counter_rng
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.jit import inline, kernel
from gradwood.runtime.threads import run_over_range

_LANES = 64  # running sums kept side by side, so that adding up a column vectorises


def check_parameters(values: Mapping[str, Any]) -> None:
    """Both updaters change one weight at a time, so they differ only in what they accept."""
    updater, selector = ",".join(values["updater"]) or "shotgun", values["feature_selector"]
    if updater not in ("shotgun", "coord_descent") or values["process_type"] != "default":
        raise GradwoodError(
            "gblinear takes updater='shotgun' or 'coord_descent', and no process_type."
        )
    if updater == "shotgun" and selector not in ("cyclic", "shuffle"):
        raise GradwoodError(
            f"The updater shotgun takes the feature selectors cyclic, shuffle, not {selector!r}. "
            "coord_descent takes them all."
        )


@inline
def _column_sums(values: Array, rows: Array, pairs: Array, lanes: Array) -> tuple[float, float]:
    """Return Σ gradient·x and Σ hessian·x² over a column. `rows` is empty if it is dense."""
    gradients, hessians = pairs[0], pairs[1]
    slope = curvature = 0.0
    for entry in range(rows.size):
        value, row = np.float64(values[entry]), np.uint64(rows[entry])
        slope += gradients[row] * value
        curvature += hessians[row] * value * value
    if rows.size < values.size:
        slopes, curvatures = lanes[0], lanes[1]
        for lane in range(_LANES):
            slopes[lane] = curvatures[lane] = 0.0
        for begin in range(0, values.size, _LANES):
            x, g, h = values[begin : begin + _LANES], gradients[begin:], hessians[begin:]
            for lane in range(x.size):
                slopes[lane] += g[lane] * np.float64(x[lane])
                curvatures[lane] += h[lane] * np.float64(x[lane]) * x[lane]
        for lane in range(_LANES):
            slope += slopes[lane]
            curvature += curvatures[lane]
    return slope, curvature


@kernel
def _descend(
    starts: Array,
    rows: Array,
    values: Array,
    features: Array,
    pairs: Array,
    weights: Array,
    rates: tuple[float, float, float],
    lanes: Array,
    steps: Array,
) -> None:
    """Write each listed feature's best step, and move its weight by eta times that.

    starts, rows, values  compressed columns; `rows` is empty if they are dense
    pairs                 (2, n_rows) gradients and hessians; the gradients follow the weights
    rates                 eta, and the L2 and L1 penalties
    """
    eta, l2, l1 = rates
    gradients, hessians = pairs[0], pairs[1]
    for position in range(features.size):
        feature = features[position]
        x = values[starts[feature] : starts[feature + 1]]
        where = rows[starts[feature] : starts[feature + 1]]
        slope, curvature = _column_sums(x, where, pairs, lanes)
        weight, step = np.float64(weights[feature]), 0.0
        if curvature >= 1e-5:
            target = weight * curvature - slope
            step = np.copysign(max(abs(target) - l1, 0.0), target) / (curvature + l2) - weight
        steps[position] = step
        change = np.float32(eta * step)
        if change != 0:
            weights[feature] += change
            for entry in range(where.size):
                row = np.uint64(where[entry])
                gradients[row] += hessians[row] * x[entry] * change
            for i in range(x.size - where.size):
                gradients[i] += hessians[i] * x[i] * change


class LinearTrainer:
    """Holds a training matrix by columns, and takes rounds of coordinate descent on it."""

    def __init__(self, x: Matrix) -> None:
        self._n_rows, self._n_features = x.shape
        if isinstance(x, SparseRows):
            order = np.argsort(x.columns, kind="stable")
            starts = np.searchsorted(x.columns[order], np.arange(self._n_features + 1))
            rows = x.rows_of_entries(np.int32)[order]
            self._columns = starts, rows, zero_for_missing(x.values[order])
        else:
            starts = np.arange(self._n_features + 1) * self._n_rows
            self._columns = (starts, np.empty(0, np.int32), zero_for_missing(x.T).reshape(-1))

    def update(
        self,
        weights: Array,
        gradients: Array,
        total_weight: float,
        values: Mapping[str, Any],
        key: uint64,
        threads: int = 1,
    ) -> float:
        """Move `weights` in place by one round, and return the largest change.

        gradients  (n_outputs, n_rows, 2), left as they are. A row with a negative hessian is
                   left out. Outputs are independent, so they are what threads share.
        """
        assert len(weights) > self._n_features
        assert gradients.shape == (weights.shape[1], self._n_rows, 2)
        if not np.isfinite(gradients).all():
            raise GradwoodError(
                "The gradients are not finite. Lower eta, or check the labels and the objective."
            )
        updated = weights.T.astype(np.float32, order="C")

        def job(start: int, stop: int) -> None:
            for k in range(start, stop):
                self._update_output(updated[k], gradients[k], total_weight, values, key)

        run_over_range(job, len(updated), threads, GRAIN // (self._columns[2].size + 1) + 1)
        change = float(np.abs(updated.T - weights).max())
        weights[:] = updated.T
        return change

    def _update_output(
        self, weights: Array, gradients: Array, total: float, values: Mapping[str, Any], key: uint64
    ) -> None:
        eta, l2, l1 = values["eta"], values["lambda"] * float(total), values["alpha"] * float(total)
        pairs = gradients.T.astype(np.float32, order="C")
        pairs[:, pairs[1] < 0] = 0
        if curvature := block_sum(pairs[1]):
            change = np.float32(-eta * block_sum(pairs[0]) / curvature)
            weights[-1] += change
            pairs[0] += pairs[1] * change
        lanes, all_features = np.empty((2, _LANES)), np.arange(self._n_features)

        def descend(features: Array, eta: float) -> Array:
            steps = np.empty(features.size)
            _descend(*self._columns, features, pairs, weights, (eta, l2, l1), lanes, steps)
            return steps

        selector, count = values["feature_selector"], self._n_features
        if selector in ("greedy", "thrifty"):
            # Both take the features with the largest steps; greedy looks again after each one.
            count = min(values["top_k"] or count, count)
            for batch in [1] * count if selector == "greedy" else [count]:
                best = np.argsort(-np.abs(descend(all_features, 0.0)), kind="stable")
                descend(best[:batch], eta)
        elif selector == "shuffle":
            descend(np.argsort(counter_rng.uniforms(key, all_features), kind="stable"), eta)
        elif selector == "random":
            descend((counter_rng.uniforms(key, all_features) * count).astype(np.int64), eta)
        else:
            descend(all_features, eta)
