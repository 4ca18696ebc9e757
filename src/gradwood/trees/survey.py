"""What one pass over the rows learns for choosing bin edges: a sample, and what it may miss.

Rows are chosen by their overall index, and summaries merge in any order, so the outcome is the
same however the rows are divided among blocks and workers.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array
from gradwood.runtime.keyed import key_for, uniforms
from gradwood.runtime.threads import run_over_range
from gradwood.runtime.workers import current
from gradwood.trees.matrix import Batches, Matrix, as_sparse, blocks

_EXCHANGED_CELLS = 1 << 23  # of the sample, at once
_SPARSE_ENTRIES = 1 << 24  # beyond this many, a wide matrix's columns get smaller samples
_LEAST_SHARE = 8  # the fewest sampled entries for each bin even then
_UNTHINNED_ENTRIES = 1 << 20


def entry_keys(columns: Array, values: Array) -> Array:
    """Return int64s that sort by column, and then as the float32 values do, with NaN last."""
    return (columns.astype(np.int64) << 32) + (sortable(values).astype(np.int64) + 2**31)


def split_keys(keys: Array, n_columns: int) -> tuple[Array, Array]:
    """Return the values in sorted keys, and where each column's start and the last one's end."""
    values = _flip_negatives(keys.astype(np.int32) ^ np.int32(-(2**31))).view(np.float32)
    return values, np.searchsorted(keys, np.arange(n_columns + 1) << 32)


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

        def find(start: int, stop: int) -> list[Array]:
            found = (
                self._values[j] if isinstance(x, Batches) else np.unique(x[:, j])
                for j in columns[start:stop]
            )
            return [own[: n + 1].copy() for own, n in zip(found, most[start:stop], strict=True)]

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
    # Each part has keys, their rows' draws, and any weights, in the order of the rows.
    parts = [[np.empty(0, np.int64), *[np.empty(0, np.float32)] * (1 + weighted)]]

    def thin() -> Array:
        """Drop what the counts so far rule out. They only grow, so it would never come back."""
        nonlocal outline
        most = size
        if counts.sum() > _SPARSE_ENTRIES:
            most = min(size, max(_SPARSE_ENTRIES // n_columns, _LEAST_SHARE * bins))
        held = _joined(parts)
        if (counts > most).any():
            kept = held[1] * counts[held[0] >> 32] <= most
            outline = _outlined(np.sort(np.concatenate([outline, held[0][~kept]])), limits)
            held = [array[kept] for array in held]
        parts[:] = [held]
        return counts > most

    for span, block in blocks(x):
        if sum(len(part[0]) for part in parts) > 2 * len(parts[0][0]) + _UNTHINNED_ENTRIES:
            thin()
        starts, columns, values, _ = as_sparse(block)
        of_rows = [uniforms(key_for("cuts"), np.arange(first + span.start, first + span.stop))]
        if weighted:
            of_rows.append(np.ones(len(of_rows[0])) if weights is None else weights[span])
        part = [np.repeat(each.astype(np.float32), np.diff(starts)) for each in of_rows]
        part.insert(0, entry_keys(columns, values))
        if (missing := np.isnan(values)).any():
            columns, part = columns[~missing], [array[~missing] for array in part]
        counts += np.bincount(columns, minlength=n_columns)
        parts.append(part)
    workers.add_up(counts)
    thinned = thin()
    keys, *rest = _joined(workers.gather([parts[0][0], *parts.pop()[2:]]))
    if weighted:
        order = np.argsort(keys, kind="stable")
        keys, weights = keys[order], rest[0][order]
    else:
        keys.sort()
    if thinned.any():
        sampled = _outlined(keys[thinned[keys >> 32]], limits)
        outline = _outlined(np.sort(np.concatenate([sampled, *workers.gather(outline)])), limits)
    return SparseSurvey(keys, weights, outline)


def _joined(parts: list[list[Array]]) -> list[Array]:
    filled = [part for part in parts if len(part[0])] or parts[:1]
    if len(filled) == 1:
        return filled[0]
    return [np.concatenate(arrays) for arrays in zip(*filled, strict=True)]


def _outlined(keys: Array, limits: Array) -> Array:
    keys = keys[np.diff(keys, prepend=-1) > 0]
    columns, index = keys >> 32, np.arange(len(keys))
    bounds = np.searchsorted(keys, np.arange(len(limits) + 1) << 32)
    return keys[(index - bounds[columns] <= limits[columns]) | (index + 1 == bounds[columns + 1])]
