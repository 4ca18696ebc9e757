"""Sorting each query's rows by score, and sharing queries among threads."""

from collections.abc import Callable

import numpy as np

from gradwood.metrics.labels import Labels
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.kernels.jit import inline, kernel
from gradwood.runtime.threads import run_over_range

# Up to here, counting the keys below each key is quicker than a call to NumPy's sort.
_MAX_COUNTING_SORT = 128
_GRAIN = 4096


@inline
def row_of(key: int) -> np.uint64:
    """Return the row, counted from its query's first, that a key of `sort_queries` stands for."""
    return np.uint64(key & 0xFFFFFFFF)


@kernel
def _fill_keys(scores: Array, bounds: Array, spare: Array, keys: Array) -> None:
    """Write keys that ascend as scores descend, and sort those of the short queries."""
    for query in range(len(bounds) - 1):
        values = scores[bounds[query] : bounds[query + 1]]
        result = keys[bounds[query] : bounds[query + 1]]
        short = values.size <= _MAX_COUNTING_SORT
        unsorted = spare if short else result
        for i in range(values.size):
            bits = np.int64(np.float32(values[i] + np.float32(0)).view(np.int32))  # -0 becomes 0
            unsorted[i] = (~(bits ^ ((bits >> 31) & 0x7FFFFFFF)) << 32) | i
        if short:
            padded = (values.size + 15) & ~15  # full SIMD vectors only
            for i in range(values.size, padded):
                spare[i] = 0x7FFFFFFFFFFFFFFF
            for i in range(values.size):
                key, rank = spare[i], 0
                for j in range(padded):
                    rank += spare[j] < key
                result[rank] = key


def sort_queries(scores: Array, bounds: Array, keys: Array) -> None:
    """Fill int64 `keys` so that each query's part lists its rows, best first, by `row_of`.

    Ties stay in row order. `bounds` may be any run of consecutive queries.
    """
    _fill_keys(scores, bounds, np.empty(_MAX_COUNTING_SORT, np.int64), keys)
    for query in np.flatnonzero(bounds[1:] - bounds[:-1] > _MAX_COUNTING_SORT).tolist():
        keys[bounds[query] : bounds[query + 1]].sort()


def sorted_keys(scores: Array, bounds: Array | None = None) -> Array:
    """Return the keys of `sort_queries`; without bounds, of all rows as one query."""
    keys = scratch.zeros(len(scores), np.int64, rewritten=True)
    queries = read_only([0, len(scores)] if bounds is None else bounds, np.int64)
    sort_queries(read_only(scores, np.float32), queries, keys)
    return keys


def ideal_keys(labels: Labels) -> Array:
    """Return each query's rows in the order of their labels."""
    return sorted_keys(labels.columns[0], labels.query_bounds)


def longest_query(labels: Labels) -> int:
    return int(np.diff(labels.query_bounds).max(initial=0))


def over_sorted_queries(
    job: Callable[[Array, int, int], None], scores: Array, labels: Labels, threads: int
) -> None:
    """Run job(keys, first, last) on runs of queries, in parallel, once each run is sorted."""
    bounds, keys = labels.query_bounds, scratch.zeros(len(scores), np.int64, rewritten=True)

    def run(start: int, stop: int) -> None:
        first, last = bounds.searchsorted((start, stop)).tolist()
        if stop == len(scores):
            last = len(bounds) - 1  # with any empty queries at the end
        sort_queries(scores, bounds[first : last + 1], keys)
        job(keys, first, last)

    run_over_range(run, len(scores), threads, _GRAIN)
