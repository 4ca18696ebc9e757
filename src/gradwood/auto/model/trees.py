"""A model's forest."""

from functools import cached_property
from typing import Any

import numpy as np

from gradwood.auto.model.derived import Derived
from gradwood.boost.data.dmatrix import BorrowedMatrix
from gradwood.boost.engine.predict import PredictionType
from gradwood.boost.formats.table import decode_model, encode_model
from gradwood.boost.learner import learner_of
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.objectives.table import get_objective
from gradwood.matrix.forms import Matrix
from gradwood.runtime.arrays import Array

_LINKS = {
    "sigmoid": ("binary:logistic", "reg:logistic"),
    "softmax": ("multi:softprob", "multi:softmax"),
    "exp": ("count:poisson", "reg:gamma", "reg:tweedie", "survival:aft", "survival:cox"),
    None: ("binary:hinge", "reg:expectileerror"),
}


class Trees:
    """A trained forest with the settings and curves of its training.

    Its methods take the schema's matrix, add the derived features, and answer in its terms.
    """

    def __init__(self, data: BoostedModel, threads: int | None) -> None:
        self.data = data
        self.threads = threads
        self.derived = Derived()
        self.parameters: dict[str, Any] = {}
        self.curves: dict[str, list[float]] = {}
        self._learner = learner_of(data, {"nthread": threads})

    @classmethod
    def from_bytes(cls, content: bytes, name: str, threads: int | None) -> "Trees":
        data = decode_model(content, name)
        if data.objective == "multi:softmax":  # the same trees, asked for probabilities
            data.objective = "multi:softprob"
        return cls(data, threads)

    def to_bytes(self) -> bytes:
        return encode_model(self.data, "ubj")

    @property
    def n_features(self) -> int:
        """The width of the schema's matrix."""
        return self.data.n_features - len(self.derived.sources)

    @property
    def n_outputs(self) -> int:
        return self.data.n_outputs

    def predict(self, x: Matrix) -> Array:
        """Return (rows, outputs) predictions; for two classes, the positive one's probability."""
        wide = self.derived.widen(x)
        return self._learner.inplace_predict(wide, validate_features=False, strict_shape=True)

    def contributions(self, x: Matrix) -> Array:
        """Return SHAP values as (rows, outputs, features + baseline)."""
        wide = BorrowedMatrix(self.derived.widen(x), nthread=self.threads)
        values = self._learner.predict(
            wide, PredictionType.CONTRIBUTION, validate_features=False, strict_shape=True
        )
        if not self.derived.sources:
            return values
        return np.dstack([self.derived.credit(values, self.n_features), values[:, :, -1:]])

    @cached_property
    def gains(self) -> dict[int, float]:
        """The total gain of each feature that is used."""
        used = self._learner.calc_feature_score("total_gain") if self.data.trees else {}
        totals = np.array([used.get(index, 0.0) for index in range(self.data.n_features)])
        credited = self.derived.credit(totals, self.n_features).tolist()
        return {index: gain for index, gain in enumerate(credited) if gain or index in used}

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
