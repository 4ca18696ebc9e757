"""A model's forest."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypedDict

import msgspec
import numpy as np
import safetensors.numpy

from gradwood.auto.data.encoder import Encoding
from gradwood.auto.model.derived.features import Derived
from gradwood.auto.model.members.base import Member, StoredMember
from gradwood.auto.model.scores.evaluation import curves_from_json, curves_to_json
from gradwood.boost.formats.table import decode_model, encode_model
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.predictor import Predictor
from gradwood.matrix.forms import Matrix, to_dense
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.threads import thread_count
from gradwood.tables import Feature
from gradwood.tables.values.wording import counted

_FILE, _DERIVED_FILE = "trees.ubj", "derived.safetensors"


class TrialRecord(TypedDict):
    settings: dict[str, Any]
    score: float
    share: float


@dataclass(frozen=True)
class Trees(Member):
    kind, curve_unit = "trees", "round"
    importance_caption = "Each column's share of the gain from the trees' splits."

    predictor: Predictor
    #: What the search tried: each has its `settings`, its `score`, and its `share` of the model.
    trials: Sequence[TrialRecord] = ()

    @property
    def model(self) -> BoostedModel:
        return self.predictor.model

    @property
    def n_outputs(self) -> int:
        return self.model.n_outputs

    @property
    def quantiles(self) -> Sequence[float]:
        return self.predictor.objective.quantiles

    @property
    def rounds(self) -> int:
        return self.model.n_rounds

    def predict(self, x: Matrix) -> Array:
        wide, threads = self.derived.widen(x), thread_count(self.threads)
        if self.derived.trend is None:
            return self.predictor.outputs(wide, threads)
        start = to_dense(wide)[:, [self.derived.trend_column] * self.n_outputs]
        margins = self.predictor.margins(wide, threads, start)
        return self.predictor.objective.transform(margins, threads)

    def contributions(self, x: Matrix) -> Array:
        """Return SHAP values as (rows, outputs, features + baseline)."""
        values = self.predictor.contributions(self.derived.widen(x), thread_count(self.threads))
        if not self.derived.width:
            return values
        values = np.dstack([self.derived.attribute(values, x.shape[1]), values[:, :, -1:]])
        if trend := self.derived.trend:
            values[:, :, trend.features] += trend.contributions(to_dense(x))[:, None]
            values[:, :, -1] += trend.shape.centre
        return values

    def importance(self, features: Sequence[Feature]) -> dict[int, float]:
        return self._gains

    @cached_property
    def _gains(self) -> dict[int, float]:
        used = self.model.feature_scores("total_gain") if self.model.trees else {}
        totals = np.array([used.get(index, 0.0) for index in range(self.model.n_features)])
        gains = self.derived.attribute(totals, len(totals) - self.derived.width).tolist()
        return {index: gain for index, gain in enumerate(gains) if gain or index in used}

    def describe(self, weight: float) -> tuple[str, dict[str, Any]]:
        count = len(self.model.trees)
        facts = {"objective": self.model.objective, "rounds": self.rounds, "trees": count}
        facts |= {"trend": self.derived.trend is not None, "trials": list(self.trials)}
        return counted(count, "tree") + " and a trend" * (self.derived.trend is not None), facts

    def to_stored(self, weight: float) -> StoredMember:
        files, derived = {_FILE: encode_model(self.model, "ubj")}, None
        if self.derived.width:
            files[derived := _DERIVED_FILE] = safetensors.numpy.save(self.derived.to_arrays())
        entry = {"kind": self.kind, "file": _FILE, "derived": derived, "weight": weight}
        record = {"parameters": self.parameters, "curves": curves_to_json(self.curves)}
        return {**entry, **record, "trials": self.trials}, files

    @classmethod
    def from_stored(cls, stored: StoredMember, encoding: Encoding, threads: int | None) -> Self:
        (entry, files), n_features = stored, len(encoding.schema.features)
        name, derived = msgspec.convert(entry["file"], str), Derived()
        if entry["derived"] is not None:
            arrays = safetensors.numpy.load(files[msgspec.convert(entry["derived"], str)])
            derived = Derived.from_arrays(arrays, n_features)
        forest = Predictor(decode_forest(files[name], name))
        if forest.model.n_features != n_features + derived.width:
            raise GradwoodError("its manifest and its trees disagree.")
        parameters = msgspec.convert(entry["parameters"], dict)
        curves = curves_from_json(entry["curves"])
        trials = msgspec.convert(entry.get("trials", []), list[TrialRecord])
        return cls(
            forest, trials, threads=threads, derived=derived, parameters=parameters, curves=curves
        )


def decode_forest(content: bytes, name: str) -> BoostedModel:
    model = decode_model(content, name)
    if model.objective == "multi:softmax":  # the same trees, asked for probabilities
        model.objective = "multi:softprob"
    return model
