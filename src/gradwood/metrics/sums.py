"""Sums over rows, with the same bits however threads and workers divide the rows.

Rows are added up in blocks that their overall index fixes, and the blocks' sums are added exactly.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.workers import Workers

BLOCK = 1024
ALONE = Workers()
UNWEIGHTED = read_only([], np.float32)
_CHUNK = 64 * BLOCK  # rows whose temporaries stay in the cache

#: Takes arrays of rows, a start below BLOCK and a stop. Returns the sum of each block from there.
BlockSums = Callable[[Sequence[Array], int, int], list[float]]


def sum_of_blocks(add: BlockSums, per_row: Sequence[Array], workers: Workers, first: int) -> float:
    """Return the total over all workers. `first` is the overall index of the first row here.

    The arrays have the rows on their last axis; any but the first may be empty.
    """
    n_rows = per_row[0].shape[-1]
    if workers.size == 1:
        return _exact_sum(add(per_row, 0, n_rows))
    start = min(-first % BLOCK, n_rows)
    stop = n_rows - (n_rows - start) % BLOCK
    # Rows outside full blocks are gathered. Concatenated, they form the missing blocks.
    ends = [np.concatenate([a[..., :start], a[..., stop:]], axis=-1) for a in per_row]
    gathered = workers.gather((_compress(add(per_row, start, stop)), ends))
    terms, all_ends = zip(*gathered, strict=True)
    rest = [np.concatenate(parts, axis=-1) for parts in zip(*all_ends, strict=True)]
    rest = [read_only(a, a.dtype) for a in rest]
    return _exact_sum([x for worker in terms for x in worker] + add(rest, 0, rest[0].shape[-1]))


def _exact_sum(terms: list[float]) -> float:
    try:
        return math.fsum(terms)
    except ValueError:  # infinities of both signs
        return math.nan


def _compress(terms: list[float]) -> list[float]:
    """Return two or three numbers with exactly the same sum."""
    parts: list[float] = []
    while part := _exact_sum(terms + [-x for x in parts]):
        parts.append(part)
        if not math.isfinite(part):
            break
    return parts


def block_sum(values: Array, workers: Workers = ALONE, weights: Array = UNWEIGHTED) -> float:
    """Return the float64 sum of every worker's vector, times its weights if there are any."""
    return sum_of_blocks(_add_products, (values, weights), workers, workers.place(len(values))[0])


def _add_products(per_row: Sequence[Array], start: int, stop: int) -> list[float]:
    (values, weights), sums = per_row, []
    for begin in range(start, stop, _CHUNK):
        rows = slice(begin, min(begin + _CHUNK, stop))
        terms = values[rows].astype(np.float64)
        if weights.size:
            terms *= weights[rows]
        full = len(terms) // BLOCK * BLOCK
        sums += [*terms[:full].reshape(-1, BLOCK).sum(axis=1).tolist(), float(terms[full:].sum())]
    return sums


def sums_by(groups: Array, values: Array | None, size: int, workers: Workers = ALONE) -> Array:
    """As `np.bincount` over every worker's rows, for groups below `size`.

    Each value is split into two integers, which together keep about 60 bits of the largest.
    """
    extent = 1 if values is None else np.abs([values.min(initial=0), values.max(initial=0)]).max()
    extents, counts = zip(*workers.gather((extent, len(groups))), strict=True)
    if not np.isfinite(extents).all():
        return np.full(size, np.nan)
    bits = min(36, 62 - sum(counts).bit_length())  # exact in a chunk's float64s, and then in int64
    shift = 0 if values is None else bits - math.frexp(max(extents))[1]
    sums = np.zeros((2, size), np.int64)
    for begin in range(0, len(groups), _CHUNK):
        rows = slice(begin, begin + _CHUNK)
        if values is None:
            sums[0] += np.bincount(groups[rows], minlength=size)
            continue
        scaled = np.ldexp(values[rows].astype(np.float64), shift)
        high = np.rint(scaled)
        for total, part in zip(sums, (high, np.rint((scaled - high) * 2.0**bits)), strict=True):
            total += np.bincount(groups[rows], part, size).astype(np.int64)
    workers.add_up(sums)
    return np.ldexp(sums[0] + sums[1] * 2.0**-bits, -shift)


def ratio(top: float, bottom: float) -> float:
    """Return top / bottom, or NaN for the mean of nothing."""
    return float(top) / float(bottom) if bottom else float("nan")
