"""The global random streams of PyTorch, NumPy and Python, taken together."""

import ctypes
import random
from functools import lru_cache
from typing import Any

import numpy as np
import torch

RandomState = tuple[Any, ...]

_TWISTER_BYTES = 625 * 4  # its words and its position


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def get_state(device: torch.device, *, quick: bool = False) -> RandomState:
    """`quick` may miss the spare normal draw that NumPy keeps: good for a replay, not a resume."""
    on_device = None
    if device.type != "cpu":
        on_device = torch.get_device_module(device).get_rng_state(device)
    source = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if quick and type(source) is np.random.MT19937:
        of_numpy = _numpy_state(ctypes.string_at(source.ctypes.state_address, _TWISTER_BYTES))
    else:
        of_numpy = np.random.get_state(legacy=False)
    return torch.get_rng_state(), of_numpy, random.getstate(), on_device


@lru_cache(maxsize=1)
def _numpy_state(raw_state: bytes) -> Any:
    """NumPy takes a fifth of a small net's step to report a state that has seldom changed."""
    return np.random.get_state(legacy=False)


def set_state(state: RandomState, device: torch.device) -> None:
    on_cpu, of_numpy, of_python, on_device = state
    torch.set_rng_state(on_cpu)
    np.random.set_state(of_numpy)
    random.setstate(of_python)
    if on_device is not None and device.type != "cpu":
        torch.get_device_module(device).set_rng_state(on_device, device)
