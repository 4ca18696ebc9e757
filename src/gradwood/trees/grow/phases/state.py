"""All the state of a growing tree. Kernels cannot allocate, so it is made here, once.

Sums have a channel for each of a leaf's `width` values. With `min_data_in_leaf` they have one more,
the last, whose hessian is a count of rows. It is summed like the others, and is never scored.
"""

from typing import Any, NamedTuple

import numpy as np

from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array, aligned_zeros
from gradwood.runtime.kernels.jit import record_dtype
from gradwood.runtime.workers import Workers
from gradwood.trees.binning.binned_matrix import STRIPE_WORDS, BinnedCells
from gradwood.trees.grow.settings import GrowthSettings
from gradwood.trees.tree import NODE

BLOCK_ROWS = 7680  # rows counted at once; as many packed gradients cannot overflow their halves
BATCH_ROWS = 256  # rows whose bins are gathered at once
PACKED_STRIDE = 264  # between features' packed sums; at 256 their bins would share cache sets
NONE: Any = np.int64(-1)  # Numba would compile a callee again for each plain constant
ROOT: Any = np.int64(0)

_SHARD_ROWS = 65_536  # a shard's margins and a few of its columns fit the second-level cache
_MAX_SHARD_ROWS = 1 << 22  # `scan_exponents` adds up their exponents in 32 bits
_HISTOGRAM_BYTES = 160 << 20
_MAX_BATCH = 64  # nodes; it grows with the workers, since each batch costs them an all-reduce


class GrowthState:
    """The request for a tree, and how far it has got."""

    output: int
    key: int  # decides the rows, features and thresholds that are drawn
    add_to_margin: bool
    stepwise: bool  # return to Python after every phase
    phase: int
    tasks: int  # that share the phase
    packed: bool  # see `choose_scales`
    n_workers: int
    first_row: int  # the global index of this worker's first row
    all_rows: int  # on all workers
    n_nodes: int
    n_codes: int  # in the tree's sets of categories
    n_open: int
    n_free: int
    n_jobs: int
    n_batch: int
    fill_cost: int  # of all the jobs
    first_new: int  # the first child of the latest splits


class NodeState:
    parent: int
    depth: int
    rows: int  # sampled, on this worker
    all_rows: int  # sampled, on all workers
    splittable: bool
    partitioned: bool  # its rows have been handed to its children
    slot: int  # its histogram, or NONE
    score: float


class SplitInfo:
    """A split sends bins up to `bin` left, or else its set of categories right."""

    feature: int
    bin: int
    default_left: bool
    set_size: int
    score: float
    gain: float


class HistogramJob:
    """One histogram to build. Jobs lie end to end on a scale of cost, which tasks divide."""

    built: int  # the node whose rows are counted
    derived: int  # NONE, or its sibling, whose slot holds the parent's histogram to subtract from
    built_position: int  # in the batch, or NONE if the node is not searched
    derived_position: int
    begin: int  # on the scale of cost
    offset: int  # where its rows begin, after the job's fixed cost


GROWTH_PARAMS, SPLIT = record_dtype(GrowthSettings), record_dtype(SplitInfo)


class Splits(NamedTuple):
    """SplitInfo records, each with its left side's sums (channels, 2) and its set of bins."""

    records: Array
    left_sums: Array
    sets: Array


class RowPartition(NamedTuple):
    """The rows, in shards. Shard s has two segments: 2s is sampled for this tree, 2s + 1 is not.

    To save memory, `order` has two more uses. Before the root, it marks the rows of a sample by
    gradient. With `number_leaves` it is also `margin`, and ends up with each row's leaf.
    """

    gradients: Array  # (n_outputs, n_rows) uint64: a float32 gradient, then its hessian above it
    margin: Array  # (n_outputs, n_rows) float32, or (1, n_rows) with `number_leaves`
    shards: Array  # (n_shards + 1,) int64: the first row of each
    order: Array  # (n_rows,) uint32: each segment's rows, grouped by node and ascending within one
    spans: Array  # (n_segments, capacity, 2) uint32: where each node's rows lie in `order`
    exponents: Array  # (n_shards, width, 2, 3) int64: see `scan_exponents`
    scales: Array  # (width, 2) float64: a gradient times its scale, rounded, is what gets summed
    counts: Array  # (n_rows,) uint64, or empty: as a gradient, with hessian 1 if the row counts
    count_scales: Array  # (2,) float64: ones


class Nodes(NamedTuple):
    """The tree so far. The first four arrays become a Tree."""

    tree: Array
    values: Array
    weights: Array
    categories: Array
    states: Array  # (capacity,) NodeState
    sums: Array  # (capacity, channels, 2) int64
    bounds: Array  # (capacity, width, 2) float64: the range of weights that constraints allow
    open: Array  # (capacity,) int64: a heap of the leaves that have a split worth making
    splits: Splits


class NodeBatch(NamedTuple):
    """The nodes being worked on. After the histograms' n_slots, each task has a spare slot."""

    histograms: Array  # (n_slots + n_tasks, channels, n_bins + 1, 2) int64; last, the total
    free_slots: Array  # (n_slots,) int64: a stack
    spare_jobs: Array  # (n_tasks,) int64: the job in each spare slot, or NONE
    jobs: Array  # (batch_size,) HistogramJob
    nodes: Array  # (batch_size,) int64: the nodes to search
    allowed: Array  # (batch_size + 1, n_features) uint8: what each may split on; last, the tree
    candidates: Splits  # each task's best split for each node, task after task


class SplitCriteria(NamedTuple):
    """All that decides a split besides the histograms."""

    params: Array  # (1,) GROWTH_PARAMS
    features: Array  # shared with BinnedCells, as are the edges
    edges: Array
    scales: Array  # shared with RowPartition
    monotone: Array  # (n_features,) int64: -1, 0 or 1
    feature_weights: Array  # (n_features,) float64, or empty
    groups: Array  # (n_groups, n_features) uint8: the features that may interact


class RowBuffers(NamedTuple):
    """Copies of the rows that are being counted. The workspace has a row of each for each task."""

    rows: Array
    gradients: Array
    words: Array
    pairs: Array
    packed_pairs: Array
    packed_sums: Array


class SplitBuffers(NamedTuple):
    """One feature's candidate splits. The workspace has a row of each for each task."""

    left_sums: Array  # (channels, 2, n_candidates) int64
    order: Array  # the bin of each candidate
    keys: Array
    scores: Array


class Workspace(NamedTuple):
    state: Array  # (1,) GrowthState
    cells: BinnedCells
    rows: RowPartition
    nodes: Nodes
    batch: NodeBatch
    criteria: SplitCriteria
    row_buffers: RowBuffers
    split_buffers: SplitBuffers
    flags: Array  # (n_tasks, 2, n) uint8: which bins go right, and which rows


def make_workspace(
    cells: BinnedCells,
    gradients: Array,
    margin: Array,
    width: int,
    settings: GrowthSettings,
    capacity: int,
    tasks: int,
    workers: Workers,
) -> Workspace:
    """Allocate for trees of up to `capacity` nodes, with `width` values in each leaf."""
    features, bundles = cells.features, cells.bundles
    n_rows, n_features = margin.shape[1], len(features)
    counting = settings.min_data_in_leaf > 0
    channels = width + counting
    # Every shard keeps a span for every node, so a huge tree takes fewer and longer shards.
    longest = min(max(_SHARD_ROWS, capacity), _MAX_SHARD_ROWS)
    n_shards = tasks * max(1, -(-n_rows // (tasks * longest)))
    order = scratch.zeros(n_rows, np.uint32, rewritten=True)
    rows = RowPartition(
        gradients.view(np.uint64).reshape(len(gradients), n_rows),
        order.view(np.float32).reshape(1, n_rows) if settings.number_leaves else margin,
        np.arange(n_shards + 1) * n_rows // n_shards,
        order,
        np.zeros((2 * n_shards, capacity, 2), np.uint32),
        np.zeros((n_shards, width, 2, 3), np.int64),
        np.ones((width, 2)),
        scratch.zeros(n_rows, np.uint64, rewritten=True) if counting else np.zeros(0, np.uint64),
        np.ones(2),
    )
    sizes = features["size"]
    max_categories = sizes[features["categorical"] > 0].max(initial=0)
    set_size = int(min(max_categories, settings.max_cat_threshold))
    nodes = Nodes(
        np.zeros(capacity, NODE),
        np.zeros((capacity, width), np.float32),
        np.zeros((capacity, width), np.float32),
        np.zeros(capacity // 2 * set_size, np.int32),
        np.zeros(capacity, record_dtype(NodeState)),
        np.zeros((capacity, channels, 2), np.int64),
        np.zeros((capacity, width, 2)),
        np.zeros(capacity, np.int64),
        _make_splits(capacity, channels, set_size),
    )
    n_bins = int((bundles.starts[:-8] + bundles.sizes).max(initial=len(cells.edges))) + 1
    budget = min(_HISTOGRAM_BYTES, scratch.limit() // 8)  # too hot to spill to disk
    n_slots = max(4, min(capacity // 2 + 2, budget // (16 * channels * n_bins)))
    n_slots = min(workers.gather(n_slots))  # the plan depends on it, and all must follow one plan
    batch_size = min(n_slots, _MAX_BATCH * workers.size)
    batch = NodeBatch(
        aligned_zeros((n_slots + tasks, channels, n_bins, 2), np.int64),
        np.zeros(n_slots, np.int64),
        np.zeros(tasks, np.int64),
        np.zeros(batch_size, record_dtype(HistogramJob)),
        np.zeros(batch_size, np.int64),
        np.ones((batch_size + 1, n_features), np.uint8),
        _make_splits(tasks * batch_size, channels, set_size),
    )
    candidates = 2 * int(sizes.max(initial=0)) + 16
    shard_rows = max(n_rows // n_shards + 1, BLOCK_ROWS) + 3 * BATCH_ROWS
    row_buffers = RowBuffers(
        np.zeros((tasks, shard_rows), np.uint32),
        aligned_zeros((tasks, BATCH_ROWS), np.uint64),
        aligned_zeros((tasks, STRIPE_WORDS * BATCH_ROWS), np.uint64),
        aligned_zeros((tasks, BLOCK_ROWS, 2), np.int64),
        aligned_zeros((tasks, BLOCK_ROWS), np.int64),
        aligned_zeros((tasks, 8 * STRIPE_WORDS * PACKED_STRIDE), np.int64),
    )
    split_buffers = SplitBuffers(
        np.zeros((tasks, channels, 2, candidates), np.int64),
        np.zeros((tasks, candidates), np.int64),
        np.zeros((tasks, max(candidates, n_features)), np.int64),
        np.zeros((tasks, candidates)),
    )
    flags = np.zeros((tasks, 2, max(shard_rows, candidates)), np.uint8)
    state = np.zeros(1, record_dtype(GrowthState))
    state["n_workers"] = workers.size
    state["first_row"], state["all_rows"] = workers.place(n_rows)
    criteria = _make_criteria(settings, cells, rows.scales)
    return Workspace(state, cells, rows, nodes, batch, criteria, row_buffers, split_buffers, flags)


def _make_splits(count: int, channels: int, set_size: int) -> Splits:
    sums, sets = np.zeros((count, channels, 2), np.int64), np.zeros((count, set_size), np.int64)
    return Splits(np.zeros(count, SPLIT), sums, sets)


def _make_criteria(settings: GrowthSettings, cells: BinnedCells, scales: Array) -> SplitCriteria:
    monotone = np.zeros(len(cells.features), np.int64)
    monotone[: len(settings.monotone)] = settings.monotone
    groups = np.zeros((len(settings.interactions), len(monotone)), np.uint8)
    for group, members in zip(groups, settings.interactions, strict=True):
        group[list(members)] = 1
    params, weights = np.zeros(1, GROWTH_PARAMS), np.array(settings.feature_weights, np.float64)
    return SplitCriteria(params, cells.features, cells.edges, scales, monotone, weights, groups)
