"""Sum the gradients of a node's rows by bin: most of the time of training is spent here."""

from typing import Any, NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array, S, U
from gradwood.runtime.kernels.jit import inline, subroutine
from gradwood.runtime.kernels.vectors import load, store
from gradwood.trees.binning.binned_matrix import STRIPE_WORDS, Cells
from gradwood.trees.binning.bundles import separate
from gradwood.trees.grow.state import (
    BATCH_ROWS,
    BLOCK_ROWS,
    NONE,
    PACKED_STRIDE,
    Batch,
    Rows,
    Scratch,
)
from gradwood.trees.intrinsics import (
    add_pair,
    flat,
    load_pair,
    low_float,
    prefetch,
    round_to_integer,
)

_CACHED_WORDS = 65_536  # a table this small is never far away


class _Near(NamedTuple):
    """One task's copies of the rows that it is counting."""

    rows: Array
    gradients: Array
    words: Array
    pairs: Array
    packed_pairs: Array
    packed_sums: Array


class _Tile(NamedTuple):
    """Up to eight features of a batch, whose bins are words[0], words[stride], and so on."""

    words: Array
    stride: Any
    rows: Any
    features: int


class _Ahead(NamedTuple):
    """A tile's share of the next batch: one of `rows` is fetched every 2 ** pace steps."""

    rows: Array
    pace: Any
    words: Array
    gradients: Array


@subroutine
def fill_histograms(
    state: Any, cells: Cells, rows: Rows, notes: Array, batch: Batch, scratch: Scratch, task: int
) -> None:
    """Count this task's equal share of the jobs' rows.

    The task in whose share a job begins writes to the node's slot. Later tasks write to their
    spare slots, so there are never more partial histograms than tasks.
    """
    low, high = state.fill_cost * task // state.tasks, state.fill_cost * (task + 1) // state.tasks
    own = _Near(
        scratch.rows[task],
        scratch.gradients[task],
        scratch.words[task],
        scratch.pairs[task],
        scratch.packed_pairs[task],
        scratch.packed_sums[task],
    )
    batch.spare_jobs[task], byte_bins = NONE, 0
    for bins in cells.bundles.sizes:
        byte_bins += bins
    for index in range(state.n_jobs):
        job = batch.jobs[index]
        note = notes[job.built]
        first = low - job.offset if low > job.offset else 0
        last = high - job.offset if high - job.offset < note.rows else note.rows
        if low <= job.begin < high:
            histograms = batch.histograms[note.slot]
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
            _collect_rows(rows, job.built, start, size + BATCH_ROWS, own.rows)
            # Packed sums must be unpacked afterwards, which only pays with enough rows.
            packed = state.packed and size * len(cells.bundles.sizes) > 3 * byte_bins
            for k in range(len(histograms)):
                gradients = rows.gradients[state.output + k]
                _add_block(cells, gradients, rows.scales[k], packed, size, own, histograms[k])
        for k in range(len(histograms)):
            separate(cells.bundles.members, histograms[k])


@inline
def _collect_rows(rows: Rows, node: int, skip: int, size: int, out: Array) -> None:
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
    cells: Cells,
    gradients: Array,
    scales: Array,
    packed: bool,
    size: int,
    near: _Near,
    histogram: Array,
) -> None:
    """Add the first `size` near rows to a histogram (n_bins + 1, 2).

    Rows are copied near a batch at a time, and counted in tiles of eight features, whose sums
    together fit the first-level cache.
    """
    n_bytes, row_words = (
        len(cells.bundles.sizes),
        (cells.by_row.shape[1] - STRIPE_WORDS) // len(gradients),
    )
    any_listed, stride = len(cells.row_starts) > 0, U(row_words)
    for stripe in range(len(cells.by_row)):
        first = stripe * row_words * 8
        width = row_words * 8 if first + row_words * 8 < n_bytes else n_bytes - first
        words, pace = cells.by_row[stripe], 2 if width > 24 else 1 if width > 8 else 0
        for start in range(0, size, BATCH_ROWS):
            count = U(BATCH_ROWS if start + BATCH_ROWS < size else size - start)
            _copy_rows(
                words, stride, gradients, near.rows[start:], count, near.words, near.gradients
            )
            if stripe == 0:
                pairs, wide = near.packed_pairs[start:], flat(near.pairs)[2 * start :]
                if packed:
                    _pack(near.gradients, count, scales, pairs, histogram[-1])
                if any_listed or not packed:
                    _widen(near.gradients, count, scales, wide, histogram[-1], not packed)
            for word in range((width + 7) // 8):
                tile = _Tile(near.words[word:], stride, count, width - 8 * word)
                share = start + BATCH_ROWS + (word * BATCH_ROWS >> pace) % BATCH_ROWS
                ahead = _Ahead(near.rows[share:], U(pace), words, gradients)
                starts = cells.bundles.starts[first + 8 * word :]
                if packed:
                    sums = near.packed_sums[8 * word * PACKED_STRIDE :]
                    _add_tile(sums, starts, near.packed_pairs[start:], tile, ahead)
                else:
                    _add_tile(histogram, starts, near.pairs[start:], tile, ahead)
        for place in range(width if packed else 0):
            begin, bins = cells.bundles.starts[first + place], cells.bundles.sizes[first + place]
            _unpack(near.packed_sums[place * PACKED_STRIDE :], flat(histogram)[2 * begin :], bins)

    for i in range(U(size if any_listed else 0)):
        pair, row = load_pair(near.pairs, i), U(near.rows[i])
        for entry in range(U(cells.row_starts[row]), U(cells.row_starts[row + U(1)])):
            add_pair(histogram, U(0), U(cells.entries[entry]), pair)


@inline
def _copy_rows(
    stripe: Array,
    stride: Any,
    gradients: Array,
    rows: Array,
    count: Any,
    near_words: Array,
    near_gradients: Array,
) -> None:
    for i in range(count):
        row = U(rows[i])
        near_gradients[i] = gradients[row]
        store(near_words, i * stride, load(stripe, row * stride, 4))  # later rows overwrite excess
        if stride > 4:
            store(near_words, i * stride + U(4), load(stripe, row * stride + U(4), 4))


@inline
def _quantize(pair: Any, g_scale: float, h_scale: float) -> tuple[int, int]:
    """A row that pulls keeps some weight. Many that did not would make a leaf overshoot."""
    g, h = low_float(pair), low_float(pair >> U(32))
    whole_g, whole_h = round_to_integer(g * g_scale), round_to_integer(h * h_scale)
    return whole_g, whole_h + S((whole_h == 0) & (h > 0) & (whole_g != 0))


@inline
def _pack(gradients: Array, count: Any, scales: Array, out: Array, total: Array) -> None:
    g_scale, h_scale, g_total, h_total = scales[0], scales[1], total[0], total[1]
    for i in range(count):
        g, h = _quantize(gradients[i], g_scale, h_scale)
        out[i], g_total, h_total = (g << 32) + h, g_total + g, h_total + h
    total[0], total[1] = g_total, h_total


@inline
def _widen(
    gradients: Array, count: Any, scales: Array, out: Array, total: Array, add_up: bool
) -> None:
    g_scale, h_scale, g_total, h_total = scales[0], scales[1], total[0], total[1]
    for i in range(count):
        g, h = _quantize(gradients[i], g_scale, h_scale)
        out[U(2) * i], out[U(2) * i + U(1)], g_total, h_total = g, h, g_total + g, h_total + h
    if add_up:
        total[0], total[1] = g_total, h_total


@subroutine
def _add_tile(sums: Array, starts: Array, pairs: Array, tile: _Tile, ahead: _Ahead) -> None:
    far, eight = len(ahead.words) > _CACHED_WORDS, S(8)
    if tile.features < 8:
        _count(sums, starts, pairs, tile, tile.features, ahead, far)
    elif far:  # constants leave no branch in the loop
        _count(sums, starts, pairs, tile, eight, ahead, True)
    else:
        _count(sums, starts, pairs, tile, eight, ahead, False)


@inline
def _count(
    sums: Array, starts: Array, pairs: Array, tile: _Tile, features: int, ahead: _Ahead, far: bool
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
        if far:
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
