"""Random numbers as a hash of (key, index), so that they never depend on who drew before."""

import hashlib
from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array


def key_for(*parts: int | str) -> np.uint64:
    """Return the key of one family of draws, such as key_for(seed, "rows", round)."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def mix(key: Any, index: Any) -> Any:
    """SplitMix64's output for uint64 arrays; `inline(mix)` is the same for a kernel's scalars."""
    x = key + (index + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def skipping(key: np.uint64, count: int) -> np.uint64:
    """Return the key whose draw at index i is this key's at count + i."""
    return np.uint64((int(key) + count * 0x9E3779B97F4A7C15) % 2**64)


def uniforms(key: np.uint64, indices: Array) -> Array:
    """Return a float64 in [0, 1) for each index."""
    return (mix(key, indices.astype(np.uint64)) >> np.uint64(11)) * 2.0**-53
