"""Sum the gradients of a node's rows by bin: most of the time of training is spent here."""

from typing import NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array, S, U
from gradwood.runtime.kernels.intrinsics import flat, prefetch
from gradwood.runtime.kernels.jit import inline, subroutine
from gradwood.runtime.kernels.vectors import add_pair, load, load_pair, store
from gradwood.trees.binning.binned_matrix import BinnedCells
from gradwood.trees.binning.bundles import unbundle
from gradwood.trees.grow.phases.quantize import quantize
from gradwood.trees.grow.phases.state import (
    BATCH_ROWS,
    BLOCK_ROWS,
    NONE,
    PACKED_STRIDE,
    GrowthState,
    NodeBatch,
    RowBuffers,
    RowPartition,
)

_CACHED_WORDS = 65_536  # a table this small stays in the cache, and needs no prefetching


class _Tile(NamedTuple):
    """Up to eight features of a batch, whose bins are words[0], words[stride], and so on."""

    words: Array
    stride: int
    rows: int
    features: int


class _Prefetch(NamedTuple):
    """A tile's share of the next batch: one of `rows` is fetched every 2 ** pace steps."""

    rows: Array
    pace: int
    words: Array
    gradients: Array


@subroutine
def build_histograms(
    state: GrowthState,
    cells: BinnedCells,
    rows: RowPartition,
    states: Array,
    batch: NodeBatch,
    buffers: RowBuffers,
    task: int,
) -> None:
    """Count this task's equal share of the jobs' rows.

    The task in whose share a job begins writes to the node's slot. Later tasks write to their
    spare slots, so there are never more partial histograms than tasks.

    Invariant: a slot and its spares add up to the node's sums of quantized gradients, exactly.
    """
    low, high = state.fill_cost * task // state.tasks, state.fill_cost * (task + 1) // state.tasks
    batch.spare_jobs[task], byte_bins = NONE, 0
    for bins in cells.bundles.sizes:
        byte_bins += bins
    for index in range(state.n_jobs):
        job = batch.jobs[index]
        info = states[job.built]
        first = low - job.offset if low > job.offset else 0
        last = high - job.offset if high - job.offset < info.rows else info.rows
        if low <= job.begin < high:
            histograms = batch.histograms[info.slot]
        elif first < last:
            histograms = batch.histograms[len(batch.free_slots) + task]
            batch.spare_jobs[task] = index
        else:
            continue
        for k in range(len(histograms)):
            sums = flat(histograms[k])
            for b in range(len(sums)):
                sums[b] = 0
        for start in range(first, last, BLOCK_ROWS):
            size = BLOCK_ROWS if start + BLOCK_ROWS < last else last - start
            _collect_rows(rows, job.built, start, size + BATCH_ROWS, buffers.rows)
            # Packed sums must be unpacked afterwards, which only pays with enough rows.
            packed = state.packed and size * len(cells.bundles.sizes) > 3 * byte_bins
            for k in range(len(histograms)):
                gradients, scales = rows.counts, rows.count_scales
                if k < len(rows.scales):
                    gradients, scales = rows.gradients[state.output + k], rows.scales[k]
                _add_block(cells, gradients, scales, packed, size, buffers, histograms[k])
        for k in range(len(histograms)):
            unbundle(cells.bundles.members, histograms[k])


@inline
def _collect_rows(rows: RowPartition, node: int, skip: int, size: int, out: Array) -> None:
    """Copy up to `size` of a node's sampled rows, after the first `skip`, from all shards."""
    done = 0
    for segment in range(0, len(rows.spans), 2):
        begin, end = S(rows.spans[segment, node, 0]), S(rows.spans[segment, node, 1])
        count = end - begin - skip
        if count > 0:
            count = count if count < size - done else size - done
            for i in range(U(count)):
                out[U(done) + i] = rows.order[U(begin + skip) + i]
            done += count
        skip = skip - (end - begin) if skip > end - begin else 0


@inline
def _add_block(
    cells: BinnedCells,
    gradients: Array,
    scales: Array,
    packed: bool,
    size: int,
    buffers: RowBuffers,
    histogram: Array,
) -> None:
    """Add the first `size` buffered rows to a histogram (n_bins + 1, 2).

    Rows are gathered a batch at a time, and counted in tiles of eight features, whose sums
    together fit the first-level cache.
    """
    n_bytes, row_starts = len(cells.bundles.sizes), cells.row_starts
    row_words = cells.by_row.shape[1] // len(gradients)
    any_csr, stride = len(row_starts) > 0, U(row_words)
    for stripe in range(len(cells.by_row)):
        first = stripe * row_words * 8
        width = row_words * 8 if first + row_words * 8 < n_bytes else n_bytes - first
        words, pace = cells.by_row[stripe], 2 if width > 24 else 1 if width > 8 else 0
        for start in range(0, size, BATCH_ROWS):
            count = U(BATCH_ROWS if start + BATCH_ROWS < size else size - start)
            batch = buffers.rows[start:]
            if batch[count - U(1)] - batch[0] < count:  # consecutive, as in the root
                own_words, own_gradients = words[batch[0] * stride :], gradients[batch[0] :]
            else:
                _copy_rows(words, stride, gradients, batch, count, buffers)
                own_words, own_gradients = buffers.words[0:], buffers.gradients[0:]
            if stripe == 0:
                pairs, wide = buffers.packed_pairs[start:], flat(buffers.pairs)[2 * start :]
                if packed:
                    _pack(own_gradients, count, scales, pairs, histogram[-1])
                if any_csr or not packed:
                    _widen(own_gradients, count, scales, wide, histogram[-1], not packed)
            for word in range((width + 7) // 8):
                tile = _Tile(own_words[word:], stride, count, width - 8 * word)
                following = buffers.rows[start + BATCH_ROWS :]
                if word < 1 << pace:
                    share = following[word * BATCH_ROWS >> pace :]
                    ahead = _Prefetch(share, U(pace), words, gradients)
                else:  # rows of 3, 5, 6 or 7 words straddle cache lines, so fetch their ends too
                    ahead = _Prefetch(following, U(0), words[row_words - 1 :], gradients)
                starts = cells.bundles.starts[first + 8 * word :]
                if packed:
                    sums = buffers.packed_sums[8 * word * PACKED_STRIDE :]
                    _add_tile(sums, starts, buffers.packed_pairs[start:], tile, ahead)
                else:
                    _add_tile(histogram, starts, buffers.pairs[start:], tile, ahead)
        for byte in range(width if packed else 0):
            begin, bins = cells.bundles.starts[first + byte], cells.bundles.sizes[first + byte]
            _unpack(buffers.packed_sums[byte * PACKED_STRIDE :], flat(histogram)[2 * begin :], bins)

    for i in range(U(size if any_csr else 0)):
        pair, row = load_pair(buffers.pairs, i), U(buffers.rows[i])
        for entry in range(U(row_starts[row]), U(row_starts[row + U(1)])):
            add_pair(histogram, U(0), U(cells.entries[entry]), pair)


@inline
def _copy_rows(
    stripe: Array, stride: int, gradients: Array, rows: Array, count: int, out: RowBuffers
) -> None:
    """Constants leave no branch in the loop."""
    if stride == 1:
        _copy_words(stripe, U(1), gradients, rows, count, out)
    elif stride == 2:
        _copy_words(stripe, U(2), gradients, rows, count, out)
    elif stride == 3:
        _copy_words(stripe, U(3), gradients, rows, count, out)
    elif stride == 4:
        _copy_words(stripe, U(4), gradients, rows, count, out)
    else:
        _copy_words(stripe, stride, gradients, rows, count, out)


@inline
def _copy_words(
    stripe: Array, stride: int, gradients: Array, rows: Array, count: int, out: RowBuffers
) -> None:
    """Read nothing past a row's end, where the next cache line may not have been fetched."""
    for i in range(count):
        row = U(rows[i])
        out.gradients[i] = gradients[row]
        source, target = row * stride, i * stride
        if stride > 3:  # in two parts, which may overlap
            store(out.words, target, load(stripe, source, 4))
            if stride > 4:
                store(out.words, target + stride - U(4), load(stripe, source + stride - U(4), 4))
        else:
            for word in range(stride):
                out.words[target + word] = stripe[source + word]


@inline
def _pack(gradients: Array, count: int, scales: Array, out: Array, total: Array) -> None:
    g_scale, h_scale, g_total, h_total = scales[0], scales[1], total[0], total[1]
    for i in range(count):
        g, h = quantize(gradients[i], g_scale, h_scale)
        out[i], g_total, h_total = (g << 32) + h, g_total + g, h_total + h
    total[0], total[1] = g_total, h_total


@inline
def _widen(
    gradients: Array, count: int, scales: Array, out: Array, total: Array, add_up: bool
) -> None:
    g_scale, h_scale, g_total, h_total = scales[0], scales[1], total[0], total[1]
    for i in range(count):
        g, h = quantize(gradients[i], g_scale, h_scale)
        out[U(2) * i], out[U(2) * i + U(1)], g_total, h_total = g, h, g_total + g, h_total + h
    if add_up:
        total[0], total[1] = g_total, h_total


@subroutine
def _add_tile(sums: Array, starts: Array, pairs: Array, tile: _Tile, ahead: _Prefetch) -> None:
    prefetching, eight = len(ahead.words) > _CACHED_WORDS, S(8)
    if tile.features < 8:
        _count_tile(sums, starts, pairs, tile, tile.features, ahead, prefetching)
    elif prefetching:  # constants leave no branch in the loop
        _count_tile(sums, starts, pairs, tile, eight, ahead, True)
    else:
        _count_tile(sums, starts, pairs, tile, eight, ahead, False)


@inline
def _count_tile(
    sums: Array,
    starts: Array,
    pairs: Array,
    tile: _Tile,
    features: int,
    ahead: _Prefetch,
    prefetching: bool,
) -> None:
    """The innermost loop. Fetching the next batch from inside it hides the wait for memory."""
    step = U(PACKED_STRIDE)
    s0, s1, s2, s3 = U(0), step, U(2) * step, U(3) * step
    s4, s5, s6, s7 = U(4) * step, U(5) * step, U(6) * step, U(7) * step
    if pairs.ndim == 2:  # wide pairs go straight to the histogram
        s0, s1, s2, s3 = U(starts[0]), U(starts[1]), U(starts[2]), U(starts[3])
        s4, s5, s6, s7 = U(starts[4]), U(starts[5]), U(starts[6]), U(starts[7])
    byte = U(255)
    for i in range(tile.rows):
        if prefetching:
            row = U(ahead.rows[i >> ahead.pace])
            prefetch(ahead.words, row * tile.stride)
            prefetch(ahead.gradients, row)
        word, pair = tile.words[i * tile.stride], load_pair(pairs, i)
        add_pair(sums, s0, word & byte, pair)
        if features > 1:
            add_pair(sums, s1, word >> U(8) & byte, pair)
        if features > 2:
            add_pair(sums, s2, word >> U(16) & byte, pair)
        if features > 3:
            add_pair(sums, s3, word >> U(24) & byte, pair)
        if features > 4:
            add_pair(sums, s4, word >> U(32) & byte, pair)
            if features > 5:
                add_pair(sums, s5, word >> U(40) & byte, pair)
            if features > 6:
                add_pair(sums, s6, word >> U(48) & byte, pair)
            if features > 7:
                add_pair(sums, s7, word >> U(56), pair)


@inline
def _unpack(packed_sums: Array, histogram: Array, bins: int) -> None:
    """Move packed sums to the histogram, and leave zeros behind."""
    for b in range(U(bins)):
        pair = packed_sums[b]
        h = S(np.int32(pair))
        histogram[U(2) * b] += np.int32(U(pair - h) >> U(32))
        histogram[U(2) * b + U(1)] += h
        packed_sums[b] = 0
