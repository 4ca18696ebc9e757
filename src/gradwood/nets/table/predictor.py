"""A trained net: its predictions, and the arrays that a file keeps of it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from typing import Any

import msgspec
import numpy as np
import torch

from gradwood.nets.table.inputs import InputMap, Inputs
from gradwood.nets.table.network import Network, Shape
from gradwood.nets.table.targets import NET_TASKS, NetTarget
from gradwood.runtime.arrays import Array
from gradwood.runtime.threads import thread_count

PREDICT_BATCH_ROWS = 512  # so that a layer's outputs stay in the cache


@dataclass(frozen=True)
class NetPredictor:
    inputs: InputMap
    network: Network
    target: NetTarget

    def predict(self, x: Array, threads: int | None = None) -> Array:
        """Return (rows, outputs) float32: the mean over every fold and member."""
        outputs = np.empty((len(x), self.network.shape.outputs), np.float32)
        inputs = self.inputs.apply(x)
        with using_threads(threads), torch.no_grad():
            for start in range(0, len(x), PREDICT_BATCH_ROWS):
                rows = slice(start, start + PREDICT_BATCH_ROWS)
                margins = self.network(Inputs(*(part[None, rows] for part in inputs)))
                outputs[rows] = self.target.predictions(margins).mean(0).numpy()
        return outputs

    def describe(self) -> dict[str, Any]:
        """Return what `restore` needs besides the arrays, ready for JSON."""
        return {"shape": asdict(self.network.shape), "target": asdict(self.target)}

    def arrays(self) -> dict[str, Array]:
        weights = self.network.state_dict()
        return {
            **{f"inputs.{name}": array for name, array in vars(self.inputs).items()},
            **{f"network.{name}": tensor.numpy() for name, tensor in weights.items()},
        }

    @classmethod
    def restore(
        cls, record: Mapping[str, Any], arrays: Mapping[str, Array], n_features: int
    ) -> "NetPredictor":
        """Rebuild a net from a file's contents. Damage raises ValueError or KeyError."""
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise ValueError("the net holds numbers that are not finite")
        inputs = InputMap(*(arrays[f"inputs.{field.name}"] for field in fields(InputMap)))
        inputs.check(n_features)
        shape = msgspec.convert(record["shape"], Shape)
        target = msgspec.convert(record["target"], NetTarget)
        scale = [target.center, target.spread, *target.bounds]
        is_complete = record["target"].keys() >= {"center", "spread", "bounds", "quantiles"}
        if not (is_complete and target.task in NET_TASKS and np.isfinite(scale).all()):
            raise ValueError("the net's target is not one that it can learn")
        if not all(0 < size < 2**20 for size in vars(shape).values()):
            raise ValueError("the net's shape is impossible")
        names = [name.removeprefix("network.") for name in arrays if name.startswith("network.")]
        weights = {name: torch.tensor(arrays[f"network.{name}"]) for name in names}
        if any(tensor.dtype is not torch.float32 for tensor in weights.values()):
            raise ValueError("the net's weights are not float32")
        try:
            with torch.device("meta"):  # nothing is allocated before the shape is checked
                network = Network(inputs, shape)
            network.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            raise ValueError("the net's weights do not fit its shape") from error
        return cls(inputs, network, target)


@contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    """PyTorch's count belongs to the caller's program, so it is put back."""
    before = torch.get_num_threads()
    torch.set_num_threads(thread_count(threads))
    try:
        yield
    finally:
        torch.set_num_threads(before)
