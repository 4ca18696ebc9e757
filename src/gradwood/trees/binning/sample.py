"""What one pass over the rows learns for choosing bin edges: a sample, and what it may miss.

Rows are chosen by their overall index, and summaries merge in any order, so the outcome is the
same however the rows are divided among blocks and workers.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gradwood.matrix.batches import Batches
from gradwood.matrix.forms import Matrix, blocks, cells_of, to_sparse
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array, U
from gradwood.runtime.counter_rng import key_for, mix
from gradwood.runtime.kernels.jit import inline, kernel
from gradwood.runtime.threads import run_over_range, stop_if_abandoned
from gradwood.runtime.workers import current

_EXCHANGED_CELLS = 1 << 23  # of the sample, at once
_SPARSE_ENTRIES = 1 << 24  # beyond this many, a wide matrix's columns get smaller samples
_MIN_SHARE = 8  # the fewest sampled entries for each bin even then
_UNTHINNED_ENTRIES = 1 << 20
_mix = inline(mix)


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


class DenseSurvey:
    """The `picked` rows of all the workers, where this one's `x` starts at overall row `first`."""

    def __init__(
        self, x: Array | Batches, picked: Array, first: int, total: int, limits: Array, threads: int
    ) -> None:
        self._x, self._limits, self._threads, self.size = x, limits, threads, len(picked)
        self._own = slice(*np.searchsorted(picked, [first, first + x.shape[0]]))
        self._rows = rows = picked[self._own] - first
        self.partial = len(picked) < total
        self._ranges = np.full((2, x.shape[1]), np.nan, np.float32)
        # Batches pass only once, so each column's values are collected until it has too many.
        self._values = [np.empty(0, np.float32)] * x.shape[1]
        self._open = list(range(x.shape[1]))
        if isinstance(x, Batches):
            self._sample = scratch.zeros((len(rows), x.shape[1]), np.float32), np.arange(len(rows))
        else:
            self._sample = x, rows
        for span, block in blocks(x):
            assert isinstance(block, np.ndarray)
            if self.partial and block.size:
                self._ranges = _ends(np.concatenate([self._ranges, _ranges(block, threads)]))
            if isinstance(x, Batches):
                start, stop = np.searchsorted(rows, [span.start, span.stop])
                self._sample[0][start:stop] = taken = block[rows[start:stop] - span.start]
                if self.partial:
                    self._collect(block, taken)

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

    def weights(self, own: Array | None) -> Array | None:
        """Return the sample's weights, given those of this worker's rows."""
        workers = current()
        if not any(workers.gather(own is not None)):
            return None
        weights = np.zeros(self.size, np.float32)
        weights[self._own] = 1 if own is None else own[self._rows]
        workers.add_up(weights.view(np.int32))
        return weights

    def samples(self) -> Iterator[tuple[Array, Array]]:
        """Yield (x, rows), where x[rows] is the whole sample of the next columns."""
        workers, (x, rows) = current(), self._sample
        if workers.size == 1:
            yield x, rows
            return
        width = max(1, _EXCHANGED_CELLS // max(self.size, 1))
        for first in range(0, x.shape[1], width):
            own = x[rows, first : first + width]
            joined = np.zeros((self.size, own.shape[1]), np.float32)
            joined[self._own] = own
            workers.add_up(joined.view(np.int32))  # the others have zeros there, so bits are kept
            yield joined, np.arange(self.size)

    def ranges(self) -> Array:
        """Return each column's least and greatest value, as (2, n_features)."""
        return _ends(np.concatenate(current().gather(self._ranges)))

    def distinct(self, columns: list[int], most: list[int]) -> list[Array]:
        """Return each column's values: all of them, or else more than `most` different ones."""
        x = self._x

        def lowest(j: int, limit: int) -> Array:
            stop_if_abandoned()
            values = self._values[j] if isinstance(x, Batches) else np.unique(x[:, j])
            return values[: limit + 1].copy()

        def find(start: int, stop: int) -> list[Array]:
            return list(map(lowest, columns[start:stop], most[start:stop]))

        own = [one for span in run_over_range(find, len(columns), self._threads, 1) for one in span]
        return [np.concatenate(parts) for parts in zip(*current().gather(own), strict=True)]


def _ends(x: Array) -> Array:
    return np.array([np.fmin.reduce(x, initial=np.nan), np.fmax.reduce(x, initial=np.nan)])


def _ranges(x: Array, threads: int) -> Array:
    if x.flags.f_contiguous:
        return _ends(x)
    fold = max(1, 16_384 // x.shape[1])

    def scan(start: int, stop: int) -> Array:
        # NumPy is slow over short rows, so many at a time are read as one long row.
        whole = start + (stop - start) // fold * fold
        folded = _ends(x[start:whole].reshape(-1, fold * x.shape[1])).reshape(-1, x.shape[1])
        return _ends(np.concatenate([folded, x[whole:stop]]))

    return np.concatenate(run_over_range(scan, len(x), threads, 16_384))


class SparseSurvey(NamedTuple):
    """Entries as sorted `entry_keys`.

    sample   all of a column's entries, or a share of them if it has many
    weights  those of the sample, or None
    outline  for each column that is not whole in the sample: its lowest distinct values, one more
             than its limit, and its greatest
    """

    sample: Array
    weights: Array | None
    outline: Array


def survey_sparse(
    x: Matrix | Batches, weights: Array | None, first: int, size: int, bins: int, limits: Array
) -> SparseSurvey:
    """Sample about `size` entries of each column. This worker's first row is `first` overall."""
    workers, n_columns = current(), x.shape[1]
    weighted = any(workers.gather(weights is not None))
    counts, outline = np.zeros(n_columns, np.int64), np.empty(0, np.int64)
    parts = [(outline, np.empty(0, np.uint32))]  # keys and their rows, in the order of the rows

    def thin() -> Array:
        """Drop what the counts so far rule out. They only grow, so it would never come back."""
        nonlocal outline
        most = size
        if counts.sum() > _SPARSE_ENTRIES:
            most = min(size, max(_SPARSE_ENTRIES // n_columns, _MIN_SHARE * bins))
        keys, rows = (_joined(each) for each in zip(*parts, strict=True))
        if (counts > most).any():
            shares, dropped = most / np.maximum(counts, 1), np.empty_like(keys)
            kept = _thin(keys, rows, key_for("cuts"), first, shares, dropped)
            dropped = dropped[: len(keys) - kept]
            dropped.sort()
            outline = _outlined(np.union1d(outline, _outlined(dropped, limits)), limits)
            keys, rows = keys[:kept], rows[:kept]
        parts[:] = [(keys, rows)]
        return counts > most

    for span, block in blocks(x):
        if sum(len(keys) for keys, _ in parts) > 2 * len(parts[0][0]) + _UNTHINNED_ENTRIES:
            thin()
        values, starts, columns = cells_of(to_sparse(block))[:3]
        keys, rows = np.empty(len(values), np.int64), np.empty(len(values), np.uint32)
        present = _list(starts, columns, values.view(np.int32), span.start, keys, rows, counts)
        parts.append((keys[:present], rows[:present]))
    workers.add_up(counts)
    thinned = thin()
    keys, rows = parts.pop()
    keys = _joined(workers.gather(keys))
    if weighted:
        own = np.ones(len(rows), np.float32) if weights is None else weights[rows]
        order = np.argsort(keys, kind="stable")
        keys, weights = keys[order], _joined(workers.gather(own))[order]
    else:
        keys.sort()
    if thinned.any():
        sampled = _outlined(keys, limits)
        sampled = sampled[thinned[(sampled + 2**31) >> 32]]
        outline = _outlined(np.sort(np.concatenate([sampled, *workers.gather(outline)])), limits)
    return SparseSurvey(keys, weights, outline)


def _joined(parts: Sequence[Array]) -> Array:
    filled = [part for part in parts if len(part)] or parts[:1]
    return filled[0] if len(filled) == 1 else np.concatenate(filled)


def _outlined(keys: Array, limits: Array) -> Array:
    """Return each column's lowest `limit` + 1 distinct keys and its greatest, from sorted ones."""
    keys = keys[np.concatenate([[True], keys[1:] != keys[:-1]])[: len(keys)]]
    bounds = _bounds(keys, len(limits))
    sizes = np.minimum(np.diff(bounds), limits + 2)
    ends = np.cumsum(sizes)
    taken = np.arange(sizes.sum()) + np.repeat(bounds[:-1] - (ends - sizes), sizes)
    taken[ends[sizes > 0] - 1] = bounds[1:][sizes > 0] - 1
    return keys[taken]


@kernel
def _list(
    starts: Array, columns: Array, bits: Array, first: int, keys: Array, rows: Array, counts: Array
) -> int:
    """Write the `entry_keys` and rows of the values that are present, and count them."""
    size = 0
    for row in range(len(starts) - 1):
        for at in range(starts[row], starts[row + 1]):
            column, magnitude = np.int64(columns[at]), bits[at] & (2**31 - 1)
            if magnitude <= 0x7F800000:
                keys[size] = (column << 32) + (
                    ~magnitude if bits[at] < 0 < magnitude else magnitude
                )
                rows[size] = first + row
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
        draw = (_mix(key, U(first + row)) >> U(11)) * 2.0**-53
        keys[kept], rows[kept], dropped[at - kept] = entry, row, entry
        kept += draw < shares[(entry + 2**31) >> 32]
    return kept
