"""The phases that go through the rows: INIT_ROOT, PARTITION and ADD_LEAVES.

Only sampled rows are listed, and in no particular order. A node's rows lie in one of two lists,
by the parity of its depth, and its children take the same range of the other.
"""

import numpy as np
from numba import cuda

from gradwood.runtime.arrays import Array, S, U
from gradwood.runtime.kernels.intrinsics import random_bits
from gradwood.trees.binning.binned_matrix import BinColumns, csr_bin
from gradwood.trees.cuda.compiling import THREADS, Kernel, device_function, from_cpu
from gradwood.trees.cuda.memory import DeviceArray, DeviceArrays, Transfer, empty
from gradwood.trees.cuda.spans import SPAN, assign_blocks, block_range
from gradwood.trees.grow.phases.quantize import scan_exponents
from gradwood.trees.grow.phases.state import NONE, SplitInfo, Workspace
from gradwood.trees.tree import LEAF

_random_bits, _csr_bin = from_cpu(random_bits), from_cpu(csr_bin)
_scan_exponents = from_cpu(scan_exponents)

_BLOCK_ROWS = 16 * THREADS


class DevicePartition:
    """Which rows each node of a workspace's tree has. The host knows only where they lie."""

    def __init__(
        self, w: Workspace, columns: BinColumns, gradients: DeviceArray, margin: DeviceArray
    ) -> None:
        self._w, self._columns, self._gradients, self._margin = w, columns, gradients, margin
        self.order = empty((2, len(w.rows.order)), np.uint32)
        size, (splits, _, sets) = len(w.batch.nodes), w.nodes.splits
        self._exponents = Transfer(totals=w.rows.exponents[0])
        spans, counts = np.empty(size, SPAN), np.empty((size, 2), np.int64)
        batch = w.batch.candidates
        self._parents = Transfer(spans=spans, splits=batch.records, sets=batch.sets, counts=counts)
        lefts = w.nodes.tree["left"]
        self._tree = Transfer(lefts=lefts, splits=splits, sets=sets, values=w.nodes.values)

    def start(self, output: int, key: int) -> None:
        """Summarise the gradients, and put the sampled rows in the root."""
        rows, params = self._w.rows, self._w.criteria.params[0]
        subsample = 1.0 if params["gradient_sampling"] else float(params["subsample"])
        n_rows, sampling = len(rows.order), subsample < 1
        self._exponents.host.totals[:] = 0
        self._exponents.send()
        totals = self._exponents.device.totals
        _start.over(n_rows, self._gradients, output, totals, self.order, int(sampling))
        self._exponents.fetch()
        rows.exponents[0], rows.spans[0, 0] = self._exponents.host.totals, (0, n_rows)
        if sampling:
            self._parents.host.splits["feature"][0] = NONE
            limit = int(subsample * 2.0**53)
            rows.spans[0, 0, 1] = self._partition(np.ones(1), rows.spans[0, :1], key, limit)[0]

    def partition(self, first_new: int, n_nodes: int) -> None:
        """Hand the rows of the nodes that were just split to their children."""
        nodes, spans, host = self._w.nodes, self._w.rows.spans[0], self._parents.host
        lefts = np.arange(first_new, n_nodes, 2)
        lefts = lefts[nodes.states["partitioned"][nodes.states["parent"][lefts]] != 0]
        parents = nodes.states["parent"][lefts]
        host.splits[: len(parents)] = nodes.splits.records[parents]
        host.sets[: len(parents)] = nodes.splits.sets[parents]
        ends = spans[lefts] = spans[lefts + 1] = spans[parents]
        n_left = self._partition(nodes.states["depth"][parents] & 1, ends, 0, 0)
        spans[lefts, 1] = spans[lefts + 1, 0] = ends[:, 0] + n_left

    def _partition(self, sides: Array, ends: Array, key: int, limit: int) -> Array:
        host, device = self._parents.host, self._parents.device
        blocks = assign_blocks(host.spans, sides, ends, _BLOCK_ROWS)
        host.counts[:] = 0
        self._parents.send()
        _partition.launch(blocks, THREADS, device, len(ends), key, limit, self.order, self._columns)
        self._parents.fetch()
        return host.counts[: len(ends), 0]

    def add_leaves(self, output: int, n_nodes: int) -> None:
        """Add the finished tree to every row's margin."""
        nodes, tree = self._w.nodes, self._tree
        sources = nodes.tree["left"], nodes.splits.records, nodes.splits.sets, nodes.values
        for copy, source in zip(tree.host, sources, strict=True):
            copy[:n_nodes] = source[:n_nodes]
        tree.send()
        _add_leaves.over(self.order.shape[1], tree.device, self._margin, output, self._columns)


@Kernel
def _start(gradients: Array, output: int, totals: Array, order: Array, side: int) -> None:
    """Even with 2**32 rows, a block has few enough for 32-bit sums of exponents."""
    local = cuda.local.array((2, 3), np.int32)
    shared = cuda.shared.array((2, 3), np.int32)
    first, step, leads = cuda.grid(1), cuda.gridsize(1), cuda.threadIdx.x == 0
    for row in range(first, order.shape[1], step):
        order[side, row] = row
    for k in range(len(totals)):
        for half in range(2):
            local[half, 0] = local[half, 1] = local[half, 2] = 0
            if leads:
                shared[half, 0] = shared[half, 1] = shared[half, 2] = 0
        cuda.syncthreads()
        _scan_exponents(gradients[output + k][first::step], local)
        for half in range(2):
            cuda.atomic.max(shared, (half, 0), local[half, 0])
            cuda.atomic.add(shared, (half, 1), local[half, 1])
            cuda.atomic.add(shared, (half, 2), local[half, 2])
        cuda.syncthreads()
        if leads:
            for half in range(2):
                cuda.atomic.max(totals, (k, half, 0), S(shared[half, 0]))
                cuda.atomic.add(totals, (k, half, 1), S(shared[half, 1]))
                cuda.atomic.add(totals, (k, half, 2), S(shared[half, 2]))


@Kernel
def _partition(
    parents: DeviceArrays, n_parents: int, key: int, limit: int, order: Array, columns: BinColumns
) -> None:
    """Sort a block's rows in shared memory, then reserve space for them from both ends of the span.

    A split with no feature is the sampling of rows, which sends right those that it leaves out.
    """
    spans, splits, sets, child_sizes = parents
    staged = cuda.shared.array(_BLOCK_ROWS, np.uint32)
    counts = cuda.shared.array(2, np.int32)
    claimed = cuda.shared.array(2, np.int64)
    thread, threads = S(cuda.threadIdx.x), S(cuda.blockDim.x)
    parent, begin, end = block_range(spans, n_parents, S(cuda.blockIdx.x), _BLOCK_ROWS)
    span, split, size = spans[parent], splits[parent], end - begin
    source, target = order[span.side], order[1 - span.side]
    if thread < 2:
        counts[thread] = 0
    cuda.syncthreads()

    for i in range(begin + thread, end, threads):
        row = S(source[i])
        if split.feature == NONE:
            right = _random_bits(U(key), U(row)) >> U(11) >= U(limit)
        else:
            right = _goes_right(columns, split, sets[parent], row)
        if right:
            staged[size - 1 - cuda.atomic.add(counts, 1, 1)] = row
        else:
            staged[cuda.atomic.add(counts, 0, 1)] = row
    cuda.syncthreads()

    if thread < 2:
        claimed[thread] = cuda.atomic.add(child_sizes, (parent, thread), S(counts[thread]))
    cuda.syncthreads()

    for i in range(thread, size, threads):
        at = span.begin + claimed[0] + i if i < counts[0] else span.end - claimed[1] - size + i
        target[at] = staged[i]


@Kernel
def _add_leaves(tree: DeviceArrays, margin: Array, output: int, columns: BinColumns) -> None:
    """Each row walks from the root, so that neighbouring threads write neighbouring margins."""
    lefts, splits, sets, values = tree
    for row in range(cuda.grid(1), margin.shape[1], cuda.gridsize(1)):
        node = S(0)
        while lefts[node] != LEAF:
            node = S(lefts[node]) + S(_goes_right(columns, splits[node], sets[node], row))
        for k in range(values.shape[1]):
            margin[output + k, row] += values[node, k]


@device_function
def _goes_right(columns: BinColumns, split: SplitInfo, members: Array, row: int) -> bool:
    feature = columns.features[split.feature]
    if feature.in_csr:
        number = _csr_bin(columns, feature.start, feature.size, feature.position, row)
    else:
        number = S(columns.by_column[feature.position, row])
    if number == 0:
        return split.default_left == 0
    right = split.set_size == 0 and number > split.bin
    for i in range(split.set_size):
        right |= members[i] == number
    return right
