"""Sum the gradients of a node's rows by bin: most of the time of training is spent here."""

from typing import Any, NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.jit import inline, subroutine
from gradwood.trees.bins import Cells
from gradwood.trees.intrinsics import add_pair, load_pair, low_float, prefetch, round_to_integer
from gradwood.trees.workspace import (
    BATCH_ROWS,
    BLOCK_ROWS,
    NONE,
    PACKED_STRIDE,
    Batch,
    Rows,
    Scratch,
)

U = np.uint64
_PACKED_STARTS = tuple(range(0, 8 * PACKED_STRIDE, PACKED_STRIDE))


class _Near(NamedTuple):
    """One task's copies of the rows that it is counting."""

    rows: Array
    gradients: Array
    words: Array
    pairs: Array
    packed_pairs: Array
    packed_sums: Array


class _Ahead(NamedTuple):
    """A tile's share of the next batch: one of `rows` is fetched every 2 ** pace steps."""

    rows: Array
    pace: Any
    words: Array
    row_words: Any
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
    batch.spare_jobs[task] = NONE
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
            histogram = histograms[k]
            for b in range(len(histogram)):
                histogram[b, 0] = histogram[b, 1] = 0
        for start in range(first, last, BLOCK_ROWS):
            size = BLOCK_ROWS if start + BLOCK_ROWS < last else last - start
            _collect_rows(rows, job.built, start, size + BATCH_ROWS, own.rows)
            # Packed sums must be unpacked afterwards, which only pays with enough rows.
            packed = state.packed and size * len(cells.by_column) > 3 * len(cells.edges)
            for k in range(len(histograms)):
                gradients = rows.gradients[state.output + k]
                _add_block(cells, gradients, rows.scales[k], packed, size, own, histograms[k])


@inline
def _collect_rows(rows: Rows, node: int, skip: int, size: int, out: Array) -> None:
    """Copy up to `size` of a node's sampled rows, after the first `skip`, from wherever they lie."""
    done = 0
    for segment in range(0, len(rows.spans), 2):
        begin, end = np.int64(rows.spans[segment, node, 0]), np.int64(rows.spans[segment, node, 1])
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
    n_bytes, row_words = len(cells.by_column), cells.by_row.shape[1] // len(gradients)
    any_listed = len(cells.row_starts) > 0
    for stripe in range(len(cells.by_row)):
        first = stripe * row_words * 8
        width = row_words * 8 if first + row_words * 8 < n_bytes else n_bytes - first
        words, pace = cells.by_row[stripe], 2 if width > 24 else 1 if width > 8 else 0
        for start in range(0, size, BATCH_ROWS):
            count = BATCH_ROWS if start + BATCH_ROWS < size else size - start
            _copy_words(words, U(row_words), near.rows[start:], count, near.words)
            if stripe == 0:
                _quantize(
                    gradients, scales, start, count, any_listed or not packed, near, histogram
                )
            for tile in range((width + 7) // 8):
                features, tile_words = width - 8 * tile, near.words[tile]
                share = start + BATCH_ROWS + (tile * BATCH_ROWS >> pace) % BATCH_ROWS
                ahead = _Ahead(near.rows[share:], U(pace), words, U(row_words), gradients)
                if packed:
                    sums, pairs = near.packed_sums[8 * tile * PACKED_STRIDE :], near.packed_pairs
                    _add_tile(
                        sums, _PACKED_STARTS, tile_words, pairs[start:], count, features, ahead
                    )
                else:
                    starts, wide = cells.byte_starts[first + 8 * tile :], near.pairs[start:]
                    _add_tile(histogram, starts, tile_words, wide, count, features, ahead)
        for place in range(width if packed else 0):
            begin, bins = cells.byte_starts[first + place], cells.byte_sizes[first + place]
            _unpack(near.packed_sums[place * PACKED_STRIDE :], histogram[begin:], bins)

    for i in range(U(size if any_listed else 0)):
        pair, row = load_pair(near.pairs, i), U(near.rows[i])
        for entry in range(U(cells.row_starts[row]), U(cells.row_starts[row + U(1)])):
            add_pair(histogram, U(0), U(cells.entries[entry]), pair)


@inline
def _copy_words(stripe: Array, row_words: Any, rows: Array, count: int, out: Array) -> None:
    for i in range(U(count)):
        at = U(rows[i]) * row_words
        for word in range(8):
            if word < np.int64(row_words):
                out[word, i] = stripe[at + U(word)]


@inline
def _quantize(
    gradients: Array, scales: Array, start: int, count: int, wide: bool, near: _Near, out: Array
) -> None:
    """Round a batch of gradients to integer pairs, and add them to the histogram's total."""
    for i in range(U(count)):
        near.gradients[i] = gradients[near.rows[U(start) + i]]
    g_scale, h_scale, g_total, h_total = scales[0], scales[1], 0, 0
    for i in range(U(count)):
        g = round_to_integer(low_float(near.gradients[i]) * g_scale)
        h = round_to_integer(low_float(near.gradients[i] >> U(32)) * h_scale)
        near.packed_pairs[U(start) + i] = (g << 32) + h
        g_total, h_total = g_total + g, h_total + h
    out[-1, 0] += g_total
    out[-1, 1] += h_total
    for i in range(U(count if wide else 0)):
        near.pairs[U(start) + i, 0] = round_to_integer(low_float(near.gradients[i]) * g_scale)
        near.pairs[U(start) + i, 1] = round_to_integer(
            low_float(near.gradients[i] >> U(32)) * h_scale
        )


@inline
def _add_tile(
    sums: Array, starts: Any, words: Array, pairs: Array, size: int, features: int, ahead: _Ahead
) -> None:
    if features >= 8:  # a constant count leaves no branch in the loop
        _count(sums, starts, words, pairs, size, np.int64(8), ahead)
    else:
        _count(sums, starts, words, pairs, size, features, ahead)


@inline
def _count(
    sums: Array, starts: Any, words: Array, pairs: Array, size: int, features: int, ahead: _Ahead
) -> None:
    """The innermost loop. Fetching the next batch from inside it hides the wait for memory."""
    s0, s1, s2, s3 = U(starts[0]), U(starts[1]), U(starts[2]), U(starts[3])
    s4, s5, s6, s7 = U(starts[4]), U(starts[5]), U(starts[6]), U(starts[7])
    byte = U(255)
    for i in range(U(size)):
        row = U(ahead.rows[i >> ahead.pace])
        prefetch(ahead.words, row * ahead.row_words)
        prefetch(ahead.gradients, row)
        word, pair = words[i], load_pair(pairs, i)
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
        h = np.int64(np.int32(pair))
        histogram[b, 0] += np.int32(U(pair - h) >> U(32))
        histogram[b, 1] += h
        packed_sums[b] = 0
