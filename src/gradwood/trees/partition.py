"""Send each shard's rows down the tree, and add the leaves that they reach to their margins."""

from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.jit import inline, subroutine
from gradwood.runtime.keyed import mix
from gradwood.trees.bins import Cells
from gradwood.trees.quantize import survey_gradients
from gradwood.trees.tree import LEAF
from gradwood.trees.workspace import Nodes, Rows, Splits

U = np.uint64
_mix = inline(mix)


@subroutine
def start_shard(
    state: Any, subsample: float, rows: Rows, shard: int, flags: Array, spare: Array
) -> None:
    """Survey a shard's gradients, and put all of its rows in the root."""
    begin, end = rows.shards[shard], rows.shards[shard + 1]
    for k in range(len(rows.scales)):
        survey_gradients(rows.gradients[state.output + k, begin:end], rows.survey[shard, k])
    order, middle = rows.order[begin:end], end
    for i in range(len(order)):
        order[i] = begin + i
    if subsample < 1:
        limit = U(subsample * 2.0**53)
        for i in range(len(order)):
            flags[i] = _mix(U(state.key), U(begin + i)) >> U(11) >= limit
        middle = begin + _divide(order, flags, spare)
    rows.spans[2 * shard, 0, 0], rows.spans[2 * shard, 0, 1] = begin, middle
    rows.spans[2 * shard + 1, 0, 0], rows.spans[2 * shard + 1, 0, 1] = middle, end


@subroutine
def partition_segment(
    state: Any, cells: Cells, rows: Rows, nodes: Nodes, segment: int, flags: Array, spare: Array
) -> None:
    """Hand the rows of the nodes that were just split to their children."""
    spans = rows.spans[segment]
    for left in range(state.first_new, state.n_nodes, 2):
        node = nodes.notes[left].parent
        if nodes.notes[node].divided:
            begin, end = np.int64(spans[node, 0]), np.int64(spans[node, 1])
            order, middle = rows.order[begin:end], begin
            if begin < end:
                _route(cells, nodes.splits, node, order, flags[1], flags[0])
                middle += _divide(order, flags[0], spare)
            spans[left, 0], spans[left, 1] = begin, middle
            spans[left + 1, 0], spans[left + 1, 1] = middle, end


@subroutine
def add_leaves(
    state: Any, cells: Cells, rows: Rows, nodes: Nodes, segment: int, flags: Array
) -> None:
    """Add the finished tree to the margins.

    A split whose children could only be leaves was never partitioned: its rows just take one of
    two values.
    """
    spans, goes_right = rows.spans[segment], flags[0]
    for node in range(state.n_nodes):
        note, left = nodes.notes[node], nodes.tree[node].left
        if note.divided or (node > 0 and not nodes.notes[note.parent].divided):
            continue
        order = rows.order[spans[node, 0] : spans[node, 1]]
        if left != LEAF and len(order):
            _route(cells, nodes.splits, node, order, flags[1], goes_right)
        for k in range(len(rows.scales)):
            margin, values = rows.margin[state.output + k], nodes.values
            if left == LEAF:
                value = values[node, k]
                for i in range(len(order)):
                    margin[order[i]] += value
            else:
                for i in range(len(order)):
                    margin[order[i]] += values[U(left) + U(goes_right[i]), U(k)]


@subroutine
def _route(
    cells: Cells, splits: Splits, node: int, order: Array, by_bin: Array, goes_right: Array
) -> None:
    """Set goes_right[i] for the row order[i]. `by_bin` is scratch."""
    split = splits.records[node]
    feature = cells.features[split.feature]
    last_left = feature.size if split.set_size else split.bin
    for b in range(U(feature.size)):
        by_bin[b] = np.int64(b) > last_left
    for i in range(split.set_size):
        by_bin[splits.sets[node, i]] = 1
    by_bin[0] = not split.default_left

    if not feature.listed:
        column = cells.by_column[feature.place]
        for i in range(len(order)):
            goes_right[i] = by_bin[column[order[i]]]
        return
    n_listed = len(cells.features) - len(cells.by_column)
    for i in range(len(order)):
        at = cells.row_starts[order[i]]
        count = cells.row_starts[U(order[i]) + U(1)] - at
        if count == n_listed:
            at, count = at + feature.place, 1
        while count > 1:  # find the last entry before the next feature's
            half = count >> 1
            count -= half
            at += half * (cells.entries[U(at + half)] < feature.start + feature.size)
        number = cells.entries[U(at)] - feature.start if count else 0
        goes_right[i] = by_bin[U(number) if U(number) < U(feature.size) else U(0)]


@subroutine
def _divide(order: Array, goes_right: Array, spare: Array) -> int:
    """Move the rows that go right to the end, keeping both sides in order. Count the others."""
    left = right = U(0)
    for i in range(len(order)):
        order[left] = spare[right] = order[i]  # writing to both sides saves a branch
        right += U(goes_right[i])
        left = U(i + 1) - right
    for i in range(right):
        order[left + i] = spare[i]
    return np.int64(left)
