"""Send each shard's rows down the tree, and add the leaves that they reach to their margins."""

from typing import Any, NamedTuple

from gradwood.runtime.arrays import Array, S, U
from gradwood.runtime.counter_rng import mix
from gradwood.runtime.kernels.jit import inline, subroutine
from gradwood.trees.binning.binned_matrix import Cells
from gradwood.trees.grow.quantize import survey_gradients
from gradwood.trees.grow.state import Nodes, Rows, Splits
from gradwood.trees.intrinsics import flat, prefetch
from gradwood.trees.tree import LEAF

_mix = inline(mix)
_SCATTERED = 8  # rows this far apart outrun the processor's own prefetching
_AHEAD = 48


class _Router(NamedTuple):
    """A row goes right if goes_right[column[row - first]]."""

    goes_right: Array
    column: Array
    first: Any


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
        key, limit, left_out = U(state.key), U(subsample * 2.0**53), flags[1]
        first = state.first_row + begin
        for i in range(len(order)):
            left_out[i] = _mix(key, U(first + i)) >> U(11) >= limit
        flags[0, 0], flags[0, 1] = 0, 1
        middle = begin + _divide(order, _Router(flags[0], left_out, U(begin)), spare)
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
            begin, end = S(spans[node, 0]), S(spans[node, 1])
            order, middle = rows.order[begin:end], begin
            if begin < end:
                middle += _divide(order, _route(cells, nodes.splits, node, order, flags), spare)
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
    spans, values, width = rows.spans[segment], flat(nodes.values), len(rows.scales)
    for node in range(state.n_nodes):
        note, left = nodes.notes[node], nodes.tree[node].left
        if note.divided or (node > 0 and not nodes.notes[note.parent].divided):
            continue
        order = rows.order[spans[node, 0] : spans[node, 1]]
        if left == LEAF:
            for k in range(width):
                margin, value = rows.margin[state.output + k], values[node * width + k]
                for i in range(len(order)):
                    margin[order[i]] += value
        elif len(order):
            router = _route(cells, nodes.splits, node, order, flags)
            for k in range(width):
                margin, both = rows.margin[state.output + k], values[left * width + k :]
                for i in range(len(order)):
                    row = U(order[i])
                    side = router.goes_right[router.column[row - router.first]]
                    margin[row] += both[U(side) * U(width)]


@subroutine
def _route(cells: Cells, splits: Splits, node: int, order: Array, flags: Array) -> _Router:
    """Return a node's split as a router for its rows in one shard, which `order` lists."""
    split, goes_right = splits.records[node], flags[0]
    feature = cells.features[split.feature]
    start, size = feature.start, feature.size
    for b in range(U(size)):
        goes_right[b] = 0
    for b in range(U(size if split.set_size else split.bin + 1), U(size)):
        goes_right[b] = 1
    for i in range(split.set_size):
        goes_right[splits.sets[node, i]] = 1
    goes_right[0] = not split.default_left
    if not feature.listed:
        return _Router(goes_right, cells.by_column[feature.place], U(0))

    n_listed, sides, first = len(cells.features) - len(cells.by_column), flags[1], U(order[0])
    for i in range(len(order)):
        row = U(order[i])
        at = cells.row_starts[row]
        count = cells.row_starts[row + U(1)] - at
        if count == n_listed:
            at, count = at + feature.place, 1
        while count > 1:  # find the last entry before the next feature's
            half = count >> 1
            count -= half
            at += half * (cells.entries[U(at + half)] < start + size)
        number = U(cells.entries[U(at)] - start if count else 0)
        sides[row - first] = goes_right[number if number < U(size) else U(0)]
    goes_right[0], goes_right[1] = 0, 1
    return _Router(goes_right, sides, first)


@subroutine
def _divide(order: Array, router: _Router, spare: Array) -> int:
    """Move the rows that go right to the end, keeping both sides in order. Count the others."""
    right, last = U(0), U(len(order) - 1)
    scattered = len(order) * _SCATTERED < order[-1] - order[0] if len(order) else False
    for i in range(U(len(order))):
        if scattered:
            ahead = i + U(_AHEAD) if i + U(_AHEAD) < last else last
            prefetch(router.column, U(order[ahead]) - router.first)
        row = order[i]
        order[i - right] = spare[right] = row  # writing to both sides saves a branch
        right += U(router.goes_right[router.column[U(row) - router.first]])
    left = U(len(order)) - right
    for i in range(right):
        order[left + i] = spare[i]
    return S(left)
