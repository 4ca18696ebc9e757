"""Sample the rows for choosing bin edges, and summarise what the sample may miss.

Rows are chosen by their global index, and summaries merge in any order, so the outcome is the
same however the rows are divided among blocks and workers.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradwood.matrix.forms import AnyMatrix, blocks, cells_of, to_sparse
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array, U
from gradwood.runtime.counter_rng import key_for
from gradwood.runtime.kernels.intrinsics import random_bits
from gradwood.runtime.kernels.jit import kernel
from gradwood.runtime.threads import run_over_range, stop_if_abandoned
from gradwood.runtime.workers import current
from gradwood.trees import topology

_EXCHANGED_CELLS = 1 << 23  # of the sample, at once
_SPARSE_ENTRIES = 1 << 24  # beyond this many, a wide matrix's columns get smaller samples
_MIN_SHARE = 8  # the fewest sampled entries for each bin even then
_UNTHINNED_ENTRIES = 1 << 20


def entry_keys(columns: Array, values: Array) -> Array:
    """Return int64s that sort by column, and then as the float32 values do, with NaN last."""
    return (columns.astype(np.int64) << 32) + sortable(values)


def split_keys(keys: Array, n_columns: int) -> tuple[Array, Array]:
    """Return the values in sorted keys, and where each column's start and the last one's end."""
    return _flip_negatives(keys.astype(np.int32)).view(np.float32), _bounds(keys, n_columns)


def _bounds(keys: Array, n_columns: int) -> Array:
    return np.searchsorted(keys, (np.arange(n_columns + 1) << 32) - 2**31)


def sortable(values: Array) -> Array:
    """Return int32s that sort as these float32s do, with NaN last and one zero."""
    bits = (values + np.float32(0)).view(np.int32)
    return _flip_negatives(np.where(np.isnan(values), 2**31 - 1, bits))


def _flip_negatives(bits: Array) -> Array:
    return bits ^ ((bits >> 31) & (2**31 - 1))


class DenseSample:
    """The `picked` rows of all the workers, where this one's `x` starts at global row `first`.

    This class samples an array. A subclass for another form overrides the `_local` methods.
    """

    def __init__(
        self, x: Any, picked: Array, first: int, total: int, limits: Array, threads: int
    ) -> None:
        self._x, self._limits, self._threads, self.size = x, limits, threads, len(picked)
        self._span = slice(*np.searchsorted(picked, [first, first + x.shape[0]]))
        self._rows, self.partial = picked[self._span] - first, len(picked) < total
        self._sample = self._local_sample()

    def _local_sample(self) -> tuple[Array, Array]:
        return self._x, self._rows

    def _local_ranges(self) -> Array:
        return _ranges(self._x, self._threads)

    def _local_distinct(self, column: int) -> Array:
        return np.unique(self._x[:, column])

    def weights(self, local: Array | None) -> Array | None:
        """Return the sample's weights, given those of this worker's rows."""
        workers = current()
        if not any(workers.gather(local is not None)):
            return None
        weights = np.zeros(self.size, np.float32)
        weights[self._span] = 1 if local is None else local[self._rows]
        workers.add_up(weights.view(np.int32))
        return weights

    def by_columns(self) -> Iterator[tuple[Array, Array]]:
        """Yield (x, rows), where x[rows] is the full sample of the next columns."""
        workers, (x, rows) = current(), self._sample
        if workers.size == 1:
            yield x, rows
            return
        width = max(1, _EXCHANGED_CELLS // max(self.size, 1))
        for first in range(0, x.shape[1], width):
            local = x[rows, first : first + width]
            joined = np.zeros((self.size, local.shape[1]), np.float32)
            joined[self._span] = local
            workers.add_up(joined.view(np.int32))  # the others have zeros there, so bits are kept
            yield joined, np.arange(self.size)

    def ranges(self) -> Array:
        """Return each column's least and greatest value, as (2, n_features)."""
        return _min_max(np.concatenate(current().gather(self._local_ranges())))

    def distinct(self, columns: list[int], limits: list[int]) -> list[Array]:
        """Return each column's values: all of them, or else more different ones than its limit."""

        def lowest(j: int, limit: int) -> Array:
            stop_if_abandoned()
            return self._local_distinct(j)[: limit + 1].copy()

        def find(start: int, stop: int) -> list[Array]:
            return list(map(lowest, columns[start:stop], limits[start:stop]))

        spans = run_over_range(find, len(columns), self._threads, 1)
        gathered = current().gather([values for span in spans for values in span])
        return [np.concatenate(parts) for parts in zip(*gathered, strict=True)]


class BatchedSample(DenseSample):
    """Batches pass only once, so each column's values are collected until it has too many."""

    def _local_sample(self) -> tuple[Array, Array]:
        rows, width = self._rows, self._x.shape[1]
        self._ranges = np.full((2, width), np.nan, np.float32)
        self._values, self._open = [np.empty(0, np.float32)] * width, list(range(width))
        sample = scratch.zeros((len(rows), width), np.float32)
        for span, block in self._x.blocks():
            start, stop = np.searchsorted(rows, [span.start, span.stop])
            sample[start:stop] = taken = block[rows[start:stop] - span.start]
            if self.partial and block.size:
                ranges = _ranges(block, self._threads)
                self._ranges = _min_max(np.concatenate([self._ranges, ranges]))
                self._collect(block, taken)
        return sample, np.arange(len(rows))

    def _local_ranges(self) -> Array:
        return self._ranges

    def _local_distinct(self, column: int) -> Array:
        return self._values[column]

    def _collect(self, block: Array, taken: Array) -> None:
        def collect(start: int, stop: int) -> list[int]:
            still_open = []
            for j in self._open[start:stop]:
                # A column that the sample misses altogether is cut from all its values instead.
                sampled = not np.isnan(taken[:, j]).all()
                for part in block[: 4 * min(self._limits[j], len(block)), j], block[:, j]:
                    known = np.unique(np.concatenate([self._values[j], part]))
                    self._values[j] = known = known[~np.isnan(known)]
                    if sampled and len(known) > self._limits[j]:
                        self._values[j] = known[: self._limits[j] + 1].copy()
                        break
                else:
                    still_open.append(j)
            return still_open

        grain = max(1, 50_000 // len(block))
        spans = run_over_range(collect, len(self._open), self._threads, grain)
        self._open = [j for span in spans for j in span]


def _min_max(x: Array) -> Array:
    return np.array([np.fmin.reduce(x, initial=np.nan), np.fmax.reduce(x, initial=np.nan)])


def _ranges(x: Array, threads: int) -> Array:
    if x.flags.f_contiguous:
        return _min_max(x)
    fold = max(1, 16_384 // x.shape[1])

    def scan(start: int, stop: int) -> Array:
        # NumPy is slow over short rows, so many at a time are read as one long row.
        folded_end = start + (stop - start) // fold * fold
        folded = _min_max(x[start:folded_end].reshape(-1, fold * x.shape[1]))
        return _min_max(np.concatenate([folded.reshape(-1, x.shape[1]), x[folded_end:stop]]))

    return np.concatenate(run_over_range(scan, len(x), threads, 16_384))


class SparseSample(NamedTuple):
    entries: Array  # sorted `entry_keys`: all of a column's, or a share of them if it has many
    weights: Array | None
    extremes: Array  # the same, of each thinned column's lowest limit + 1 values and its greatest


def sample_sparse(
    x: AnyMatrix, weights: Array | None, first: int, size: int, bins: int, limits: Array
) -> SparseSample:
    """Sample about `size` entries of each column. `x` starts at global row `first`."""
    workers, n_columns = current(), x.shape[1]
    weighted = any(workers.gather(weights is not None))
    counts, extremes = np.zeros(n_columns, np.int64), np.empty(0, np.int64)
    parts = [(extremes, np.empty(0, np.uint32))]  # keys and their rows, in the order of the rows

    def thin() -> Array:
        """Drop what the counts so far rule out. They only grow, so it would never come back."""
        nonlocal extremes
        max_entries = size
        if counts.sum() > _SPARSE_ENTRIES:
            max_entries = min(size, max(_SPARSE_ENTRIES // n_columns, _MIN_SHARE * bins))
        keys, rows = (_joined(each) for each in zip(*parts, strict=True))
        if (counts > max_entries).any():
            shares, dropped = max_entries / np.maximum(counts, 1), np.empty_like(keys)
            kept = _thin(keys, rows, key_for("cuts"), first, shares, dropped)
            dropped = dropped[: len(keys) - kept]
            dropped.sort()
            extremes = _extremes_of(np.union1d(extremes, _extremes_of(dropped, limits)), limits)
            keys, rows = keys[:kept], rows[:kept]
        parts[:] = [(keys, rows)]
        return counts > max_entries

    for span, block in blocks(x):
        if sum(len(keys) for keys, _ in parts) > 2 * len(parts[0][0]) + _UNTHINNED_ENTRIES:
            thin()
        values, starts, columns = cells_of(to_sparse(block))[:3]
        keys, rows = np.empty(len(values), np.int64), np.empty(len(values), np.uint32)
        bits = values.view(np.int32)
        present = _list_entries(starts, columns, bits, span.start, keys, rows, counts)
        parts.append((keys[:present], rows[:present]))
    workers.add_up(counts)
    thinned = thin()
    keys, rows = parts.pop()
    keys = _joined(workers.gather(keys))
    if weighted:
        local = np.ones(len(rows), np.float32) if weights is None else weights[rows]
        order = np.argsort(keys, kind="stable")
        keys, weights = keys[order], _joined(workers.gather(local))[order]
    else:
        keys.sort()
    if thinned.any():
        sampled = _extremes_of(keys, limits)
        sampled = sampled[thinned[(sampled + 2**31) >> 32]]
        merged = np.sort(np.concatenate([sampled, *workers.gather(extremes)]))
        extremes = _extremes_of(merged, limits)
    return SparseSample(keys, weights, extremes)


def _joined(parts: Sequence[Array]) -> Array:
    filled = [part for part in parts if len(part)] or parts[:1]
    return filled[0] if len(filled) == 1 else np.concatenate(filled)


def _extremes_of(keys: Array, limits: Array) -> Array:
    """Return each column's lowest `limit` + 1 distinct keys and its greatest, from sorted ones."""
    keys = keys[np.concatenate([[True], keys[1:] != keys[:-1]])[: len(keys)]]
    bounds = _bounds(keys, len(limits))
    sizes = np.minimum(np.diff(bounds), limits + 2)
    taken = topology.spans(bounds[:-1], sizes)
    taken[np.cumsum(sizes)[sizes > 0] - 1] = bounds[1:][sizes > 0] - 1
    return keys[taken]


@kernel
def _list_entries(
    starts: Array, columns: Array, bits: Array, first: int, keys: Array, rows: Array, counts: Array
) -> int:
    """Write the `entry_keys` and rows of the values that are present, and count them."""
    size = 0
    for row in range(len(starts) - 1):
        for at in range(starts[row], starts[row + 1]):
            column, magnitude = np.int64(columns[at]), bits[at] & (2**31 - 1)
            if magnitude <= 0x7F800000:
                ordered = ~magnitude if bits[at] < 0 < magnitude else magnitude
                keys[size], rows[size] = (column << 32) + ordered, first + row
                counts[column] += 1
                size += 1
    return size


@kernel
def _thin(
    keys: Array, rows: Array, key: np.uint64, first: int, shares: Array, dropped: Array
) -> int:
    """Move to the front the entries whose rows draw less than their columns' shares."""
    kept = 0
    for at in range(len(keys)):
        entry, row = keys[at], rows[at]
        draw = (random_bits(key, U(first + row)) >> U(11)) * 2.0**-53
        keys[kept], rows[kept], dropped[at - kept] = entry, row, entry
        kept += draw < shares[(entry + 2**31) >> 32]
    return kept
