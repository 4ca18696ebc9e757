"""Hashes of values, and distinct counts in fixed memory."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for, mix
from gradwood.tables.values.arrow import Arrow

MAX_COUNTED = 2**16  # distinct values; past it, a count is good to about 1%

_KEY = key_for("values")
_MASKS = np.array([2 ** (8 * size) - 1 for size in range(9)], np.uint64)


def of_numbers(values: Array) -> Array:
    return mix(_KEY, (values + 0.0).view(np.uint64))  # adding 0.0 turns -0.0 into 0.0


def of_text(text: Arrow) -> Array:
    """Return a uint64 for each text, which is the same on every machine."""
    text = text.cast(pa.large_string()).fill_null("")
    if not len(text):
        return np.zeros(0, np.uint64)
    _, offsets, data = text.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)
    padded = np.append(np.frombuffer(data or b"", np.uint8), np.zeros(8, np.uint8))
    words = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))  # one at every byte
    at, left = bounds[:-1], np.diff(bounds)
    hashes, rows = mix(_KEY, left.astype(np.uint64)), np.arange(len(text))
    while len(rows):
        hashes[rows] = mix(hashes[rows], words[at] & _MASKS[np.minimum(left, 8)])
        longer = left > 8
        rows, at, left = rows[longer], at[longer] + 8, left[longer] - 8
    return hashes


class DistinctSketch(NamedTuple):
    """A k-minimum-values sketch, which is the same however the column's rows are divided.

    hashes    (n,) uint64, ascending
    repeated  (n,) bool
    """

    hashes: Array
    repeated: Array

    @classmethod
    def of(cls, hashes: Array) -> "DistinctSketch":
        unique, counts = np.unique(hashes, return_counts=True)
        return cls(unique[: MAX_COUNTED + 1].copy(), counts[: MAX_COUNTED + 1] > 1)

    def merge(self, other: "DistinctSketch") -> "DistinctSketch":
        parts = [part for hashes, repeated in (self, other) for part in (hashes, hashes[repeated])]
        return DistinctSketch.of(np.concatenate(parts))

    @property
    def n_distinct(self) -> float:
        """The number of distinct values: exact, or estimated from the density of the hashes."""
        if len(self.hashes) <= MAX_COUNTED:
            return len(self.hashes)
        return max(len(self.hashes), MAX_COUNTED * 2.0**64 / float(self.hashes[-1]))
