"""What Numba's CUDA simulator lacks for running the CPU's functions as plain Python."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

SIMULATED = bool(cuda.config.ENABLE_CUDASIM)

#: Stand-ins for the helpers that are written in LLVM's terms.
INTRINSICS: dict[str, Callable[..., Any]] = {
    "choose": lambda condition, chosen, otherwise: chosen if condition else otherwise,
    "round_to_integer": lambda value: np.int64(np.rint(value)),
    "to_float": np.float64,
    "bits_of": lambda value: np.float64(value).view(np.int64),
    "low_float": lambda word: np.uint32(word & np.uint64(2**32 - 1)).view(np.float32),
    "flat": lambda array: array.reshape(-1),
}


class Records:
    """Records whose fields are attributes. The simulator's own let NumPy's `size` hide a field."""

    def __init__(self, records: Any) -> None:
        vars(self)["_records"] = records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> "Records":
        return Records(self._records[index])

    def __setitem__(self, index: Any, record: "Records") -> None:
        self._records[index] = record._records

    def __getattr__(self, field: str) -> Any:
        return self._records[field]

    def __setattr__(self, field: str, value: Any) -> None:
        self._records[field] = value


def with_fields(argument: Any) -> Any:
    """Return a kernel's argument, as `Records` if it holds any."""
    has_fields = hasattr(argument, "dtype") and argument.dtype.names
    return Records(argument._ary) if has_fields else argument
