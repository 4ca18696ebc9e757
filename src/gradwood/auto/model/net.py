"""A model's net. PyTorch is imported only once there is a net."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from gradwood.auto.model.derived import Derived
from gradwood.auto.model.evaluation import finite, number
from gradwood.matrix.forms import Matrix, take_rows, to_dense
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import import_extra

if TYPE_CHECKING:
    from gradwood.nets.table.predictor import NetPredictor

_MAX_CELLS = 2**22  # of the dense rows that are encoded at once


@dataclass(frozen=True)
class Net:
    """A trained net over the encoded matrix, with the settings and the curve of its training.

    importance  for each of the user's columns, how far shuffling it moves the predictions
    """

    predictor: "NetPredictor"
    derived: Derived
    threads: int | None
    parameters: Mapping[str, Any]
    curve: Sequence[float]
    epochs: int
    importance: Mapping[str, float]

    @property
    def task(self) -> str:
        return self.predictor.target.task

    @property
    def curves(self) -> dict[str, list[float]]:
        return {"held-out": list(self.curve)} if self.curve else {}

    @property
    def n_outputs(self) -> int:
        return self.predictor.network.shape.outputs

    @property
    def quantiles(self) -> tuple[float, ...]:
        return tuple(float(str(np.float32(level))) for level in self.predictor.target.quantiles)

    def predict(self, x: Matrix) -> Array:
        """Return (rows, outputs) predictions; for two classes, the positive one's probability."""
        n_rows, n_features = x.shape
        outputs = np.empty((n_rows, self.n_outputs), np.float32)
        step = max(1, _MAX_CELLS // (n_features + len(self.derived.sources)))
        for start in range(0, n_rows, step):
            rows = np.arange(start, min(start + step, n_rows))
            wide = to_dense(self.derived.widen(take_rows(x, rows)))
            outputs[rows] = self.predictor.predict(wide, self.threads)
        return outputs

    def to_json(self) -> dict[str, Any]:
        return {
            **self.predictor.describe(),
            "parameters": dict(self.parameters),
            "curves": {"held-out": [finite(score) for score in self.curve]},
            "epochs": self.epochs,
            "importance": dict(self.importance),
        }

    def to_bytes(self) -> bytes:
        derived = {f"derived.{name}": array for name, array in self.derived.to_arrays().items()}
        return safetensors.numpy.save({**self.predictor.arrays(), **derived})

    @classmethod
    def restore(
        cls, member: Mapping[str, Any], content: bytes, n_features: int, threads: int | None
    ) -> "Net":
        """Rebuild and check what `to_json` and `to_bytes` gave, over a schema of `n_features`."""
        import_extra("torch", "torch", "A model that holds a net")
        from gradwood.nets.table.predictor import NetPredictor

        arrays, prefix = safetensors.numpy.load(content), "derived."
        tables = {name[len(prefix) :]: it for name, it in arrays.items() if name.startswith(prefix)}
        derived = Derived.from_arrays(tables, n_features)
        return cls(
            NetPredictor.restore(member, arrays, n_features + len(derived.sources)),
            derived,
            threads,
            dict(member["parameters"]),
            [number(score) for score in member["curves"]["held-out"]],
            int(member["epochs"]),
            {name: float(size) for name, size in member["importance"].items()},
        )
