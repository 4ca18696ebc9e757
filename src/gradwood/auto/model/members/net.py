"""A model's net. PyTorch is imported only once there is a net."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np
import safetensors.numpy

from gradwood.auto.data.encoder import Encoding
from gradwood.auto.model.derived.features import Derived
from gradwood.auto.model.members.base import Member, StoredMember
from gradwood.auto.model.scores.evaluation import curves_from_json, curves_to_json
from gradwood.matrix.forms import Matrix, take_rows, to_dense
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, import_extra
from gradwood.tables import Feature

if TYPE_CHECKING:
    from gradwood.nets.table.predictor import NetPredictor

_FILE, _DERIVED = "net.safetensors", "derived."
_MAX_CELLS = 2**22  # of the dense rows that are encoded at once


@dataclass(frozen=True)
class Net(Member):
    """`column_importance` is how far shuffling each of the user's columns moves the predictions."""

    kind, curve_unit = "net", "epoch"
    importance_caption = "Each column's share of how far the predictions move when one is shuffled."

    predictor: "NetPredictor"
    epochs: int = 0
    column_importance: Mapping[str, float] = field(default_factory=dict)

    @property
    def n_outputs(self) -> int:
        return self.predictor.network.shape.outputs

    @property
    def quantiles(self) -> Sequence[float]:
        return [float(str(np.float32(level))) for level in self.predictor.target.quantiles]

    @property
    def rounds(self) -> int:
        return self.epochs

    def predict(self, x: Matrix) -> Array:
        n_rows, n_features = x.shape
        outputs = np.empty((n_rows, self.n_outputs), np.float32)
        step = max(1, _MAX_CELLS // (n_features + self.derived.width))
        for start in range(0, n_rows, step):
            rows = np.arange(start, min(start + step, n_rows))
            wide = to_dense(self.derived.widen(take_rows(x, rows)))
            outputs[rows] = self.predictor.predict(wide, self.threads)
        return outputs

    def importance(self, features: Sequence[Feature]) -> dict[int, float]:
        columns, sizes = [feature.column for feature in features], self.column_importance
        widths = Counter(columns)
        return {i: sizes[name] / widths[name] for i, name in enumerate(columns) if name in sizes}

    def describe(self, weight: float) -> tuple[str, dict[str, Any]]:
        return "a net", {"epochs": self.epochs, "net_weight": weight}

    def to_stored(self, weight: float) -> StoredMember:
        entry = {"kind": self.kind, "file": _FILE, "weight": weight, **self.predictor.describe()}
        entry |= {"parameters": dict(self.parameters), "curves": curves_to_json(self.curves)}
        entry |= {"epochs": self.epochs, "importance": dict(self.column_importance)}
        derived = {_DERIVED + name: array for name, array in self.derived.to_arrays().items()}
        return entry, {_FILE: safetensors.numpy.save({**self.predictor.arrays(), **derived})}

    @classmethod
    def from_stored(cls, stored: StoredMember, encoding: Encoding, threads: int | None) -> Self:
        import_extra("torch", "torch", "A model that holds a net")
        from gradwood.nets.table.predictor import NetPredictor

        (entry, files), n_features = stored, len(encoding.schema.features)
        arrays = safetensors.numpy.load(files[msgspec.convert(entry["file"], str)])
        tables = {key[len(_DERIVED) :]: arrays[key] for key in arrays if key.startswith(_DERIVED)}
        derived = Derived.from_arrays(tables, n_features)
        predictor = NetPredictor.restore(entry, arrays, n_features + derived.width)
        if predictor.target.task != encoding.label.task:
            raise GradwoodError("its manifest and its net disagree.")
        return cls(
            predictor,
            msgspec.convert(entry["epochs"], int),
            msgspec.convert(entry["importance"], dict[str, float]),
            threads=threads,
            derived=derived,
            parameters=msgspec.convert(entry["parameters"], dict),
            curves=curves_from_json(entry["curves"]),
        )
