"""A trained net: its predictions, and the arrays that a file keeps of it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from gradwood.nets.table.inputs import InputMap, Inputs
from gradwood.nets.table.network import Network, Shape
from gradwood.nets.table.targets import NET_TASKS, Target
from gradwood.runtime.arrays import Array
from gradwood.runtime.threads import thread_count

ROWS_AT_ONCE = 512  # so that a layer's outputs stay in the cache


@dataclass(frozen=True)
class Predictor:
    inputs: InputMap
    network: Network
    target: Target

    def predict(self, x: Array, threads: int | None = None) -> Array:
        """Return (rows, outputs) float32: the mean over every fold and member."""
        outputs = np.empty((len(x), self.network.shape.outputs), np.float32)
        inputs = self.inputs.apply(x)
        with using_threads(threads), torch.no_grad():
            for start in range(0, len(x), ROWS_AT_ONCE):
                rows = slice(start, start + ROWS_AT_ONCE)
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
    ) -> "Predictor":
        """Rebuild a net from a file's contents. Raises ValueError, KeyError or TypeError."""
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise ValueError("the net holds numbers that are not finite")
        inputs = InputMap(**_under("inputs.", arrays))
        inputs.check(n_features)
        shape, entry = Shape(**record["shape"]), record["target"]
        center, spread = float(entry["center"]), float(entry["spread"])
        least, most = map(float, entry["bounds"])
        quantiles = tuple(map(float, entry["quantiles"]))
        target = Target(entry["task"], (least, most), center, spread, quantiles)
        if target.task not in NET_TASKS or not np.isfinite([center, spread, least, most]).all():
            raise ValueError("the net's target is not one that it can learn")
        if not all(isinstance(size, int) and 0 < size < 2**20 for size in vars(shape).values()):
            raise ValueError("the net's shape is impossible")
        weights = {name: torch.tensor(it) for name, it in _under("network.", arrays).items()}
        if any(tensor.dtype is not torch.float32 for tensor in weights.values()):
            raise ValueError("the net's weights are not float32")
        try:
            with torch.device("meta"):  # nothing is allocated on the word of the shape alone
                network = Network(inputs, shape)
            network.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            raise ValueError("the net's weights do not fit its shape") from error
        return cls(inputs, network, target)


def _under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(prefix): it for name, it in arrays.items() if name.startswith(prefix)}


@contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    """PyTorch's count belongs to the caller's program, so it is put back."""
    before = torch.get_num_threads()
    torch.set_num_threads(thread_count(threads))
    try:
        yield
    finally:
        torch.set_num_threads(before)
