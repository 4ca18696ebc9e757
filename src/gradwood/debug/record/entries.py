"""What the log keeps of one operation's result."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

# A block stays in the cache while its statistics are taken, so memory is read once.
_BLOCK = 1 << 16


@dataclass(frozen=True, slots=True)
class IntermediateValue:
    """Statistics of one result. `min` and `max` ignore NaN, and `mean` does not."""

    step: int
    operation: str
    shape: tuple[int, ...]
    min: float
    max: float
    mean: float
    has_nan: bool
    has_inf: bool
    element_count: int
    phase: str | None = None
    module: str | None = None
    filename: str | None = None
    lineno: int | None = None
    round: int | None = None

    @classmethod
    def from_tensor(cls, step: int, operation: str, tensor: Any, **where: Any) -> Self:
        """Summarise a tensor, an array or a list. An empty one gives zeros."""
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(tensor, torch.Tensor):
            from gradwood.debug.record.scan import blocks_of, shape_of

            shape, blocks = shape_of(tensor), blocks_of(tensor, _BLOCK)
        else:
            array = np.asarray(tensor)
            shape, blocks = array.shape, _blocks_of(array)
        low, high, total, count, has_nan = math.inf, -math.inf, 0.0, 0, False
        with np.errstate(all="ignore"):
            for block in blocks:
                count += len(block)
                block_total = float(block.sum())
                total += block_total
                if math.isnan(block_total):
                    numbers = block[block == block]
                    has_nan |= len(numbers) < len(block)
                    block = numbers
                if len(block):
                    low, high = min(low, float(block.min())), max(high, float(block.max()))
        if low > high:
            low = high = math.nan if has_nan else 0.0
        has_inf = math.isinf(low) or math.isinf(high)
        mean = total / count if count else 0.0
        return cls(step, operation, shape, low, high, mean, has_nan, has_inf, count, **where)

    def statistics(self) -> str:
        """The shape and the statistics, on one line."""
        flags = [name for name, on in (("NaN", self.has_nan), ("Inf", self.has_inf)) if on]
        holds = f", holds {' and '.join(flags)}" if flags else ""
        return (
            f"shape {list(self.shape)}, min {self.min:.4g}, max {self.max:.4g}, "
            f"mean {self.mean:.4g}{holds}"
        )


def _blocks_of(array: Any) -> Iterator[Any]:
    flat = array.ravel("K")
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK]
        yield (np.abs(block) if block.dtype.kind == "c" else block).astype(np.float64, copy=False)
