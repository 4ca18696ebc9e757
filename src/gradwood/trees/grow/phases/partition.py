"""Send each shard's rows down the tree, and add the leaves that they reach to their margins."""

from typing import NamedTuple

from numpy import float32, uint8, uint64

from gradwood.runtime.arrays import Array, S, U
from gradwood.runtime.kernels.intrinsics import flat, prefetch, random_bits, stack_array
from gradwood.runtime.kernels.jit import inline, subroutine
from gradwood.runtime.kernels.vectors import load, store, where
from gradwood.trees.binning.binned_matrix import BinnedCells, csr_bin
from gradwood.trees.grow.phases.quantize import scan_exponents
from gradwood.trees.grow.phases.state import (
    BATCH_ROWS,
    BLOCK_ROWS,
    GrowthState,
    Nodes,
    RowPartition,
    Splits,
)
from gradwood.trees.grow.settings import GrowthSettings
from gradwood.trees.tree import LEAF

_SCATTERED = 8  # rows this far apart outrun the processor's own prefetching
_AHEAD = 48
_LANES = 64
_SCANNED_NODES = 200  # beyond this, rows that are already partitioned get their leaves sooner
_BYTE_LEAVES = 256
_BYTE_NODES = 2 * _BYTE_LEAVES - 1


class _Router(NamedTuple):
    """A row goes right if goes_right[column[row - first]]."""

    goes_right: Array
    column: Array
    first: int


class _Listed(NamedTuple):
    """A segment's `spans`, and the shard's part of the order, which starts at `first`."""

    spans: Array
    order: Array
    first: int


@subroutine
def start_shard(
    state: GrowthState,
    params: GrowthSettings,
    rows: RowPartition,
    shard: int,
    flags: Array,
    spare: Array,
) -> None:
    """Put a shard's rows in the root, the sampled ones first, and summarise their gradients."""
    begin, end = rows.shards[shard], rows.shards[shard + 1]
    order, middle, left_out = rows.order[begin:end], end, flags[1, : end - begin]
    if params.gradient_sampling:
        for i in range(len(order)):
            left_out[i] = order[i] == 0
    elif params.subsample < 1:
        key, limit, first = U(state.key), U(params.subsample * 2.0**53), state.first_row + begin
        for i in range(len(order)):
            left_out[i] = random_bits(key, U(first + i)) >> U(11) >= limit
    for i in range(len(order)):
        order[i] = begin + i
    if params.gradient_sampling or params.subsample < 1:
        flags[0, 0], flags[0, 1] = 0, 1
        middle = begin + _stable_partition(order, _Router(flags[0], left_out, U(begin)), spare)
    for k in range(len(rows.scales)):
        gradients, summary = rows.gradients[state.output + k], rows.exponents[shard, k]
        flat(summary)[:] = 0
        if params.gradient_sampling:
            _scan_listed(gradients, order[: middle - begin], summary)
        else:
            scan_exponents(gradients[begin:end], summary)
    rows.spans[2 * shard, 0, 0], rows.spans[2 * shard, 0, 1] = begin, middle
    rows.spans[2 * shard + 1, 0, 0], rows.spans[2 * shard + 1, 0, 1] = middle, end


@inline
def _scan_listed(gradients: Array, listed: Array, summary: Array) -> None:
    pairs = stack_array(BATCH_ROWS, uint64)
    for first in range(0, len(listed), BATCH_ROWS):
        batch = listed[first : first + BATCH_ROWS]
        for i in range(len(batch)):
            pairs[i] = gradients[batch[i]]
        scan_exponents(pairs[: len(batch)], summary)


@subroutine
def partition_segment(
    state: GrowthState,
    cells: BinnedCells,
    rows: RowPartition,
    nodes: Nodes,
    segment: int,
    flags: Array,
    spare: Array,
) -> None:
    """Hand the rows of the nodes that were just split to their children.

    Rows that the sample left out wait until the tree is finished, and then go all the way down.

    Invariant: the children's spans make up the parent's, and rows ascend within each.
    """
    spans = rows.spans[segment]
    for left in range(1 if segment % 2 else state.first_new, state.n_nodes, 2):
        node = nodes.states[left].parent
        if nodes.states[node].partitioned:
            begin, end = S(spans[node, 0]), S(spans[node, 1])
            order, middle = rows.order[begin:end], begin
            if begin < end:
                router = _route(cells, nodes.splits, node, order, flags)
                middle += _stable_partition(order, router, spare)
            spans[left, 0], spans[left, 1] = begin, middle
            spans[left + 1, 0], spans[left + 1, 1] = middle, end


@subroutine
def add_leaves(
    state: GrowthState,
    params: GrowthSettings,
    cells: BinnedCells,
    rows: RowPartition,
    nodes: Nodes,
    shard: int,
    flags: Array,
    spare: Array,
) -> None:
    """Add the finished tree to a shard's margins."""
    begin, end = rows.shards[shard], rows.shards[shard + 1]
    share = (S(rows.spans[2 * shard, 0, 1]) - begin) / (end - begin) if begin < end else 0.0
    is_scanned = end - begin >= _LANES and _suits_scanning(state, share, cells, nodes)
    order, first_output = rows.order[begin:end], 0 if params.number_leaves else state.output
    margins = rows.margin[first_output : first_output + len(rows.scales)]
    if not is_scanned:
        partition_segment(state, cells, rows, nodes, 2 * shard + 1, flags, spare)
    if params.number_leaves:  # the margins are about to overwrite the order
        for i in range(0 if is_scanned else len(order)):
            spare[i] = order[i]
        order[:] = 0
        order = spare
    if is_scanned:
        n_blocks = (end - begin) // BLOCK_ROWS + 1
        for block in range(n_blocks):
            first = begin + (end - begin) * block // n_blocks
            size = begin + (end - begin) * (block + 1) // n_blocks - first
            _add_by_scanning(state, cells, margins, nodes, first, flags[1, :size])
    else:
        for segment in range(2 * shard, 2 * shard + 2):
            listed = _Listed(rows.spans[segment], order, begin)
            _add_by_partition(state, cells, margins, nodes, listed, flags)


@inline
def _suits_scanning(state: GrowthState, subsample: float, cells: BinnedCells, nodes: Nodes) -> bool:
    """Scanning costs by the node, and saves most where rows were left out of the partition."""
    if state.n_nodes > _BYTE_NODES or state.n_nodes > _SCANNED_NODES * (4 - 3 * subsample):
        return False
    for left in range(1, state.n_nodes, 2):
        split = nodes.splits.records[nodes.states[left].parent]
        if split.set_size or cells.features[split.feature].in_csr:
            return False
    return True


@subroutine
def _add_by_scanning(
    state: GrowthState, cells: BinnedCells, margins: Array, nodes: Nodes, first: int, leaves: Array
) -> None:
    """Replay each split on a whole block of rows from `first`, with SIMD and no partition.

    `leaves` (at least _LANES,) uint8 is scratch for the number of each row's leaf so far. A left
    child keeps its parent's number, so only the rows that go right change.
    """
    numbers, values = stack_array(_BYTE_NODES, uint8), stack_array(_BYTE_LEAVES, float32)
    numbers[0], leaves[:] = 0, 0
    for left in range(1, state.n_nodes, 2):
        node = nodes.states[left].parent
        split, old, new = nodes.splits.records[node], numbers[node], uint8(left // 2 + 1)
        numbers[left], numbers[left + 1] = old, new
        column = cells.by_column[cells.features[split.feature].position, first:]
        shift = uint8(not split.default_left)  # wraps the missing values' bin round to the top
        top = uint8(split.bin - shift)
        for start in range(0, len(leaves), _LANES):  # the last step may overlap, which is harmless
            at = start if start + _LANES < len(leaves) else len(leaves) - _LANES
            prefetch(column, U(at + BLOCK_ROWS))
            here, right = load(leaves, at, _LANES), load(column, at, _LANES) - shift > top
            store(leaves, at, where((here == old) & right, new, here))
    for k in range(len(margins)):
        for node in range(state.n_nodes):  # a leaf is the last node to have its number
            values[numbers[node]] = nodes.values[node, k]
        margin = margins[k, first:]
        for i in range(len(leaves)):
            margin[i] += values[leaves[i]]


@subroutine
def _add_by_partition(
    state: GrowthState,
    cells: BinnedCells,
    margins: Array,
    nodes: Nodes,
    listed: _Listed,
    flags: Array,
) -> None:
    """Add each leaf's value to the rows that it was handed.

    A split whose children could only be leaves was never partitioned: its rows just take one of
    two values.
    """
    spans, values, width = listed.spans, flat(nodes.values), nodes.values.shape[1]
    for node in range(state.n_nodes):
        info, left = nodes.states[node], nodes.tree[node].left
        if info.partitioned or (node > 0 and not nodes.states[info.parent].partitioned):
            continue
        order = listed.order[S(spans[node, 0]) - listed.first : S(spans[node, 1]) - listed.first]
        if left == LEAF:
            for k in range(len(margins)):
                margin, value = margins[k], values[node * width + k]
                for i in range(len(order)):
                    margin[order[i]] += value
        elif len(order):
            router = _route(cells, nodes.splits, node, order, flags)
            for k in range(len(margins)):
                margin, both = margins[k], values[left * width + k :]
                for i in range(len(order)):
                    row = U(order[i])
                    side = router.goes_right[router.column[row - router.first]]
                    margin[row] += both[U(side) * U(width)]


@subroutine
def _route(cells: BinnedCells, splits: Splits, node: int, order: Array, flags: Array) -> _Router:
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
    if not feature.in_csr:
        return _Router(goes_right, cells.by_column[feature.position], U(0))

    sides, first, position = flags[1], U(order[0]), feature.position
    for row in order:
        sides[U(row) - first] = goes_right[U(csr_bin(cells, start, size, position, S(row)))]
    goes_right[0], goes_right[1] = 0, 1
    return _Router(goes_right, sides, first)


@subroutine
def _stable_partition(order: Array, router: _Router, spare: Array) -> int:
    """Move the rows that go right to the end, in order. Return how many go left."""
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
