"""A model's forest, and the training of one. Nothing else in this package drives the engine."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gradwood.auto.rows import Rows
from gradwood.boost import DMatrix, Learner, PredictionType
from gradwood.boost.model import ModelData
from gradwood.boost.model_file import decode_model, encode_model
from gradwood.boost.objectives import get_objective
from gradwood.boost.training import train
from gradwood.loop import Callback, MetricsTracker
from gradwood.runtime.arrays import Array
from gradwood.trees.matrix import Matrix

# The training curve is there to be looked at, so a sample will do.
_CURVE_ROWS = 5000

_LINKS = {
    "sigmoid": ("binary:logistic", "reg:logistic"),
    "softmax": ("multi:softprob", "multi:softmax"),
    "exp": ("count:poisson", "reg:gamma", "reg:tweedie", "survival:aft", "survival:cox"),
    None: ("binary:hinge", "reg:expectileerror"),
}


class Trees:
    """A trained forest over the encoded matrix, with the settings and curves of its training."""

    def __init__(self, data: ModelData, threads: int | None) -> None:
        self.data = data
        self.threads = threads
        self.parameters: dict[str, Any] = {}
        self.curves: dict[str, list[float]] = {}
        self._learner = Learner.from_model(data, {"nthread": threads})

    @classmethod
    def from_bytes(cls, content: bytes, name: str, threads: int | None) -> "Trees":
        data = decode_model(content, name)
        if data.objective == "multi:softmax":  # the same trees, asked for probabilities
            data.objective = "multi:softprob"
        return cls(data, threads)

    def to_bytes(self) -> bytes:
        return encode_model(self.data, "ubj")

    def predict(self, x: Matrix) -> Array:
        """Return (rows, outputs) predictions; for two classes, the second one's probability."""
        return self._learner.inplace_predict(x, validate_features=False, strict_shape=True)

    def contributions(self, x: Matrix) -> Array:
        """Return SHAP values as (rows, outputs, features + baseline)."""
        return self._learner.predict(
            DMatrix(x), PredictionType.CONTRIBUTION, validate_features=False, strict_shape=True
        )

    @cached_property
    def gains(self) -> dict[int, float]:
        """The total gain of each feature that is used."""
        return self._learner.calc_feature_score("total_gain") if self.data.trees else {}

    @cached_property
    def quantiles(self) -> tuple[float, ...]:
        levels = self._learner.parameters.get("quantile_alpha", ())
        return tuple(float(str(np.float32(level))) for level in levels)

    @property
    def link(self) -> str | None:
        """The function from margins to predictions, or None if it has no common name."""
        return next((link for link in _LINKS if self.data.objective in _LINKS[link]), "identity")

    def base_margin(self) -> Array:
        objective = get_objective(self.data.objective, self._learner.parameters)
        return np.broadcast_to(objective.to_margin(self.data.base_score), self.data.n_outputs)


def boost(
    training: Rows,
    held_out: Rows,
    categorical: Sequence[bool],
    parameters: Mapping[str, Any],
    metric: str,
    rounds: int,
    callbacks: Sequence[Callback],
    threads: int | None,
) -> Trees:
    """Train one forest. Its callbacks see `metric` on the held-out rows as the validation loss."""

    def matrix(rows: Rows) -> DMatrix:
        bounds = rows.query_bounds()
        return DMatrix(
            rows.x,
            rows.labels,
            weight=rows.unit_weights(),
            group=None if bounds is None else np.diff(bounds),
            feature_types=["c" if flag else "q" for flag in categorical],
            nthread=threads,
        )

    data, sample = matrix(training), training.sample(_CURVE_ROWS)
    evals = [
        (data if sample is training else matrix(sample), "training"),
        (matrix(held_out), "held_out"),
    ]
    learner = Learner({**parameters, "eval_metric": metric, "nthread": threads})
    history = MetricsTracker()
    train(learner, data, rounds, evals=evals, callbacks=callbacks, history=history)
    trees = Trees(learner.model, threads)
    trees.parameters = dict(parameters)
    trees.curves = {
        name: [float(f"{value:.6g}") for value in curve]
        for name, curve in zip(("training", "held-out"), history.metrics.values(), strict=True)
    }
    return trees
