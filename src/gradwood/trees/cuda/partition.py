"""The phases that go through the rows: SURVEY, PARTITION and ADD_LEAVES.

Only sampled rows are listed, and in no particular order. A node's rows lie in one of two lists,
by the parity of its depth, and its children take the same stretch of the other.
"""

from typing import Any

import numpy as np
from numba import cuda

from gradwood.runtime.arrays import Array, S, U
from gradwood.runtime.counter_rng import mix
from gradwood.trees.cuda.bins import Columns
from gradwood.trees.cuda.compiling import THREADS, Kernel, device_function, from_cpu
from gradwood.trees.cuda.memory import DeviceArray, Parcel, empty
from gradwood.trees.cuda.spans import SPAN, deal, share_of
from gradwood.trees.grow.quantize import survey_gradients
from gradwood.trees.grow.state import NONE, SPLIT, Workspace
from gradwood.trees.tree import LEAF

_mix, _survey_gradients = from_cpu(mix), from_cpu(survey_gradients)

_BLOCK_ROWS = 16 * THREADS


class RowLists:
    """Which rows each node of a workspace's tree has. The host knows only where they lie."""

    def __init__(
        self, w: Workspace, columns: Columns, gradients: DeviceArray, margin: DeviceArray
    ) -> None:
        self._w, self._columns, self._gradients, self._margin = w, columns, gradients, margin
        self.order = empty((2, len(w.rows.order)), np.uint32)
        places, (capacity, set_size) = len(w.batch.nodes), w.nodes.splits.sets.shape
        self._survey = Parcel(totals=(w.rows.survey.shape[1:], np.int64))
        self._parents = Parcel(
            spans=((places,), SPAN),
            splits=((places,), SPLIT),
            sets=((places, set_size), np.int64),
            handed=((places, 2), np.int64),
        )
        self._tree = Parcel(
            lefts=((capacity,), np.int32),
            splits=((capacity,), SPLIT),
            sets=((capacity, set_size), np.int64),
            values=(w.nodes.values.shape, np.float32),
        )

    def start(self, output: int, key: int) -> None:
        """Survey the gradients, and put the sampled rows in the root."""
        rows, subsample = self._w.rows, float(self._w.rules["subsample"][0])
        n_rows, sampling = len(rows.order), subsample < 1
        self._survey.host.totals[:] = 0
        self._survey.send()
        arguments = self._gradients, output, self._survey.device.totals, self.order, int(sampling)
        _start.over(n_rows, *arguments)
        self._survey.fetch()
        rows.survey[0], rows.spans[0, 0] = self._survey.host.totals, (0, n_rows)
        if sampling:
            self._parents.host.splits["feature"][0] = NONE
            limit = int(subsample * 2.0**53)
            rows.spans[0, 0, 1] = self._divide(np.ones(1), rows.spans[0, :1], key, limit)[0]

    def partition(self, first_new: int, n_nodes: int) -> None:
        """Hand the rows of the nodes that were just split to their children."""
        nodes, spans, here = self._w.nodes, self._w.rows.spans[0], self._parents.host
        lefts = np.arange(first_new, n_nodes, 2)
        lefts = lefts[nodes.notes["divided"][nodes.notes["parent"][lefts]] != 0]
        parents = nodes.notes["parent"][lefts]
        here.splits[: len(parents)] = nodes.splits.records[parents]
        here.sets[: len(parents)] = nodes.splits.sets[parents]
        ends = spans[lefts] = spans[lefts + 1] = spans[parents]
        n_left = self._divide(nodes.notes["depth"][parents] & 1, ends, 0, 0)
        spans[lefts, 1] = spans[lefts + 1, 0] = ends[:, 0] + n_left

    def _divide(self, sides: Array, ends: Array, key: int, limit: int) -> Array:
        here, there = self._parents.host, vars(self._parents.device).values()
        blocks = deal(here.spans, sides, ends, _BLOCK_ROWS)
        here.handed[:] = 0
        self._parents.send()
        _divide.launch(blocks, THREADS, *there, len(ends), key, limit, self.order, *self._columns)
        self._parents.fetch()
        return here.handed[: len(ends), 0]

    def add_leaves(self, output: int, n_nodes: int) -> None:
        """Add the finished tree to every row's margin."""
        nodes, here = self._w.nodes, self._tree.host
        sources = nodes.tree["left"], nodes.splits.records, nodes.splits.sets, nodes.values
        for ours, theirs in zip(vars(here).values(), sources, strict=True):
            ours[:n_nodes] = theirs[:n_nodes]
        self._tree.send()
        tree = vars(self._tree.device).values()
        _add_leaves.over(self.order.shape[1], *tree, self._margin, output, *self._columns)


@Kernel
def _start(gradients: Array, output: int, totals: Array, order: Array, side: int) -> None:
    """Even of 2**32 rows, a block has few enough for 32-bit sums of exponents."""
    own = cuda.local.array((2, 3), np.int32)
    near = cuda.shared.array((2, 3), np.int32)
    first, step, leads = cuda.grid(1), cuda.gridsize(1), cuda.threadIdx.x == 0
    for row in range(first, order.shape[1], step):
        order[side, row] = row
    for k in range(len(totals)):
        if leads:
            for half in range(2):
                near[half, 0] = near[half, 1] = near[half, 2] = 0
        cuda.syncthreads()
        _survey_gradients(gradients[output + k][first::step], own)
        for half in range(2):
            cuda.atomic.max(near, (half, 0), own[half, 0])
            cuda.atomic.add(near, (half, 1), own[half, 1])
            cuda.atomic.add(near, (half, 2), own[half, 2])
        cuda.syncthreads()
        if leads:
            for half in range(2):
                cuda.atomic.max(totals, (k, half, 0), S(near[half, 0]))
                cuda.atomic.add(totals, (k, half, 1), S(near[half, 1]))
                cuda.atomic.add(totals, (k, half, 2), S(near[half, 2]))


@Kernel
def _divide(
    spans: Array,
    splits: Array,
    sets: Array,
    handed: Array,
    n_parents: int,
    key: int,
    limit: int,
    order: Array,
    features: Array,
    by_column: Array,
    row_starts: Array,
    entries: Array,
) -> None:
    """Sort a block's rows in shared memory, then claim room for them from both ends of the span.

    A split with no feature is the sampling of rows, which sends right those that it leaves out.
    """
    staged = cuda.shared.array(_BLOCK_ROWS, np.uint32)
    counts = cuda.shared.array(2, np.int32)
    claimed = cuda.shared.array(2, np.int64)
    thread, threads = S(cuda.threadIdx.x), S(cuda.blockDim.x)
    parent, begin, end = share_of(spans, n_parents, S(cuda.blockIdx.x), _BLOCK_ROWS)
    span, split, size = spans[parent], splits[parent], end - begin
    source, target = order[span.side], order[1 - span.side]
    if thread < 2:
        counts[thread] = 0
    cuda.syncthreads()

    for i in range(begin + thread, end, threads):
        row = S(source[i])
        if split.feature == NONE:
            right = _mix(U(key), U(row)) >> U(11) >= U(limit)
        else:
            number = _bin_of(features[split.feature], row, by_column, row_starts, entries)
            right = _goes_right(split, sets[parent], number)
        if right:
            staged[size - 1 - cuda.atomic.add(counts, 1, 1)] = row
        else:
            staged[cuda.atomic.add(counts, 0, 1)] = row
    cuda.syncthreads()

    if thread < 2:
        claimed[thread] = cuda.atomic.add(handed, (parent, thread), S(counts[thread]))
    cuda.syncthreads()

    for i in range(thread, size, threads):
        at = span.begin + claimed[0] + i if i < counts[0] else span.end - claimed[1] - size + i
        target[at] = staged[i]


@Kernel
def _add_leaves(
    lefts: Array,
    splits: Array,
    sets: Array,
    values: Array,
    margin: Array,
    output: int,
    features: Array,
    by_column: Array,
    row_starts: Array,
    entries: Array,
) -> None:
    """Each row walks from the root, so that neighbouring threads write neighbouring margins."""
    for row in range(cuda.grid(1), margin.shape[1], cuda.gridsize(1)):
        node = S(0)
        while lefts[node] != LEAF:
            number = _bin_of(features[splits[node].feature], row, by_column, row_starts, entries)
            node = S(lefts[node]) + S(_goes_right(splits[node], sets[node], number))
        for k in range(values.shape[1]):
            margin[output + k, row] += values[node, k]


@device_function
def _bin_of(feature: Any, row: int, by_column: Array, row_starts: Array, entries: Array) -> int:
    if not feature.listed:
        return S(by_column[feature.place, row])
    at, count = row_starts[row], row_starts[row + 1] - row_starts[row]
    while count > 1:  # find the last entry before the next feature's
        half = count >> 1
        count -= half
        at += half if S(entries[at + half]) < feature.start + feature.size else 0
    number = S(entries[at]) - feature.start if count else 0
    return number if 0 <= number < feature.size else 0


@device_function
def _goes_right(split: Any, members: Array, number: int) -> bool:
    if number == 0:
        return split.default_left == 0
    found = split.set_size == 0 and number > split.bin
    for i in range(split.set_size):
        found |= members[i] == number
    return found
