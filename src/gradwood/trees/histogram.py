"""Sum the gradients of a node's rows by bin: most of the time of training is spent here."""

from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.jit import inline, subroutine
from gradwood.trees.bins import Cells
from gradwood.trees.intrinsics import add_pair, load_pair, prefetch, round_to_integer
from gradwood.trees.workspace import BATCH_ROWS, BLOCK_ROWS, NONE, Batch, Rows, Scratch

U = np.uint64
_AHEAD = 32  # rows between a prefetch and its use


@subroutine
def fill_histograms(
    state: Any, cells: Cells, rows: Rows, notes: Array, batch: Batch, scratch: Scratch, task: int
) -> None:
    """Count this task's equal share of the jobs' rows.

    The task in whose share a job begins writes to the node's slot. Later tasks write to their
    spare slots, so there are never more partial histograms than tasks.
    """
    low, high = state.fill_cost * task // state.tasks, state.fill_cost * (task + 1) // state.tasks
    near = scratch.rows[task]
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
            _collect_rows(rows, job.built, start, size, near)
            for k in range(len(histograms)):
                gradients, scales = rows.gradients[state.output + k], rows.scales[k]
                _add_block(
                    cells, gradients, scales, state.packed, size, scratch, task, histograms[k]
                )


@inline
def _collect_rows(rows: Rows, node: int, skip: int, size: int, out: Array) -> None:
    """Copy `size` of a node's sampled rows, after the first `skip`, from wherever they lie."""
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


@subroutine
def _add_block(
    cells: Cells,
    gradients: Array,
    scales: Array,
    packed: int,
    size: int,
    scratch: Scratch,
    task: int,
    histogram: Array,
) -> None:
    """Add the first `size` of the task's near rows to a histogram (n_bins + 1, 2)."""
    near, words, packed_sums = scratch.rows[task], scratch.words[task], scratch.packed_sums[task]
    pairs, packed_pairs = scratch.pairs[task], scratch.packed_pairs[task]
    g_scale, h_scale, g_total, h_total = scales[0], scales[1], 0, 0
    for i in range(U(size)):
        row = near[i]
        g = round_to_integer(gradients[row, 0] * g_scale)
        h = round_to_integer(gradients[row, 1] * h_scale)
        pairs[i, 0], pairs[i, 1], packed_pairs[i] = g, h, (g << 32) + h
        g_total, h_total = g_total + g, h_total + h
    histogram[-1, 0] += g_total
    histogram[-1, 1] += h_total

    n_bytes, row_words = len(cells.by_column), cells.by_row.shape[1] // len(gradients)
    for stripe in range(len(cells.by_row)):
        first = stripe * row_words * 8
        last = first + row_words * 8 if first + row_words * 8 < n_bytes else n_bytes
        for start in range(0, size, BATCH_ROWS):
            count = BATCH_ROWS if start + BATCH_ROWS < size else size - start
            _copy_words(cells.by_row[stripe], row_words, near[start:], count, words)
            for place in range(first, last, 8):
                starts, tile = cells.byte_starts[place:], words[(place - first) // 8]
                if packed:
                    _add_tile(packed_sums, starts, tile, packed_pairs[start:], count, last - place)
                else:
                    _add_tile(histogram, starts, tile, pairs[start:], count, last - place)
    if packed:
        for feature in cells.features:
            if not feature.listed:
                _unpack(packed_sums, U(feature.start), U(feature.start + feature.size), histogram)

    if len(cells.row_starts):
        for i in range(U(size)):
            pair, row = load_pair(pairs, i), U(near[i])
            for entry in range(U(cells.row_starts[row]), U(cells.row_starts[row + U(1)])):
                add_pair(histogram, U(cells.entries[entry]), pair)


@inline
def _copy_words(stripe: Array, row_words: int, near: Array, count: int, out: Array) -> None:
    """Copy scattered rows in a loop of their own, which keeps many loads in flight."""
    for i in range(U(count)):
        prefetch(stripe, U(near[i + U(_AHEAD)]) * U(row_words))
        at = U(near[i]) * U(row_words)
        for word in range(8):
            if word < row_words:
                out[word, i] = stripe[at + U(word)]


@subroutine
def _add_tile(
    sums: Array, starts: Array, words: Array, pairs: Array, size: int, features: int
) -> None:
    """Count up to eight features, whose histograms together fit the first-level cache.

    Shifting bytes out of one word is a quarter faster than loading each.
    """
    s0, s1, s2, s3 = sums[starts[0] :], sums[starts[1] :], sums[starts[2] :], sums[starts[3] :]
    s4, s5, s6, s7 = sums[starts[4] :], sums[starts[5] :], sums[starts[6] :], sums[starts[7] :]
    byte = U(255)
    for i in range(U(size)):
        word, pair = words[i], load_pair(pairs, i)
        add_pair(s0, word & byte, pair)
        if features > 1:
            add_pair(s1, word >> U(8) & byte, pair)
        if features > 2:
            add_pair(s2, word >> U(16) & byte, pair)
        if features > 3:
            add_pair(s3, word >> U(24) & byte, pair)
        if features > 4:
            add_pair(s4, word >> U(32) & byte, pair)
            if features > 5:
                add_pair(s5, word >> U(40) & byte, pair)
            if features > 6:
                add_pair(s6, word >> U(48) & byte, pair)
            if features > 7:
                add_pair(s7, word >> U(56), pair)


@inline
def _unpack(packed_sums: Array, first: int, last: int, histogram: Array) -> None:
    """Move packed sums to the histogram, and leave zeros behind."""
    for b in range(first, last):
        pair = packed_sums[b]
        h = np.int64(np.int32(pair))
        histogram[b, 0] += np.int32(U(pair - h) >> U(32))
        histogram[b, 1] += h
        packed_sums[b] = 0
