"""All the state of a growing tree. Kernels cannot allocate, so it is made here, once."""

from typing import Any, NamedTuple

import numpy as np

from gradwood.runtime import scratch as spill
from gradwood.runtime.arrays import Array, aligned_zeros
from gradwood.runtime.workers import Workers
from gradwood.trees.binning.binned_matrix import STRIPE_WORDS, Cells
from gradwood.trees.grow.settings import GrowthSettings
from gradwood.trees.tree import NODE

#: The phases of growth, which tasks share, and then the ways in which growth can end.
START, SURVEY, FILL, SEARCH, PARTITION, ADD_LEAVES, DONE, OUT_OF_NODES, NOT_FINITE = range(9)

BLOCK_ROWS = 7680  # rows counted at once; as many packed gradients cannot overflow their halves
BATCH_ROWS = 256  # rows whose bins are copied near at once
PACKED_STRIDE = 264  # between features' packed sums; at 256 their bins would share cache sets
NONE: Any = np.int64(-1)  # Numba would compile a callee again for each plain constant
ROOT: Any = np.int64(0)

_SHARD_ROWS = 65_536  # a shard's margins and a few of its columns fit the second-level cache
_MAX_SHARD_ROWS = 1 << 22  # `survey_gradients` adds up their exponents in 32 bits
_HISTOGRAM_BYTES = 256 << 20
_MAX_BATCH = 256


def _record(integers: str, floats: str = "") -> np.dtype[np.void]:
    fields: list[tuple[str, type]] = [(name, np.int64) for name in integers.split()]
    return np.dtype(fields + [(name, np.float64) for name in floats.split()], align=True)


#: GrowthSettings' numbers, where kernels can read them.
RULES = _record(
    "max_depth max_leaves leafwise max_cat_to_onehot max_cat_threshold max_thresholds",
    "eta gamma reg_lambda reg_alpha min_child_weight max_delta_step subsample "
    "colsample_bytree colsample_bylevel colsample_bynode least_gain",
)

#: The first four fields are the request: the output to fit, the random key, whether to add the
#: tree to the margin, and whether to return to Python after every phase. `first_row` is the overall
#: index of this worker's first row, and `all_rows` counts those of all workers.
STATE = _record(
    "output key add_to_margin stepwise phase tasks packed n_workers first_row all_rows "
    "n_nodes n_codes n_open n_free n_jobs n_batch fill_cost first_new"
)

#: Per node. `rows` counts its sampled rows here, and `all_rows` on all workers. `divided` is set
#: once its rows have been handed to its children, and `slot` is its histogram, if it has one.
NOTE = _record("parent depth rows all_rows splittable divided slot", "score")

#: A split sends bins up to `bin` left, or else its set of categories right.
SPLIT = _record("feature bin default_left set_size", "score gain")

#: One histogram to fill, for node `built`. If `derived` is a node, its slot holds the parent's
#: histogram, to subtract from. Each has a place in the batch if it is to be searched.
#: Jobs lie end to end on a scale of cost, on which this one's rows begin at `offset`.
JOB = _record("built derived built_place derived_place begin offset")


class Splits(NamedTuple):
    """Some splits, each with its left side's sums (width, 2) and its set of bins."""

    records: Array
    left_sums: Array
    sets: Array


class Rows(NamedTuple):
    """The rows, in shards. Shard s has two segments: 2s is sampled for this tree, 2s + 1 is not.

    gradients  (n_outputs, n_rows) uint64: a float32 gradient in the low half, its hessian above
    margin     (n_outputs, n_rows) float32
    shards     (n_shards + 1,) int64: the first row of each
    order      (n_rows,) uint32: each segment's rows, grouped by node and ascending within one
    spans      (n_segments, capacity, 2) uint32: where each node's rows lie in `order`
    survey     (n_shards, width, 2, 3) int64: see `survey_gradients`
    scales     (width, 2) float64: a gradient times its scale, rounded, is what gets summed
    """

    gradients: Array
    margin: Array
    shards: Array
    order: Array
    spans: Array
    survey: Array
    scales: Array


class Nodes(NamedTuple):
    """The tree so far. The first four arrays become a Tree.

    sums    (capacity, width, 2) int64
    bounds  (capacity, width, 2) float64: the least and greatest weight that monotony allows
    open    (capacity,) int64: a heap of the leaves that have a split worth making
    """

    tree: Array
    values: Array
    weights: Array
    categories: Array
    notes: Array
    sums: Array
    bounds: Array
    open: Array
    splits: Splits


class Batch(NamedTuple):
    """The nodes being worked on, and their histograms.

    histograms  (n_slots + n_tasks, width, n_bins + 1, 2) int64. The last bin is the total. A task
                that starts inside a job counts into its own spare slot, after the n_slots.
    spare_jobs  (n_tasks,) int64: the job in each spare slot, or NONE
    nodes       (n_places,) int64: the nodes to search
    allowed     (n_places + 1, n_features) uint8: what each may split on; last, what the tree may
    candidates  each task's best split for each place, task after task
    """

    histograms: Array
    free_slots: Array
    spare_jobs: Array
    jobs: Array
    nodes: Array
    allowed: Array
    candidates: Splits


class Constraints(NamedTuple):
    """Per feature: its monotone sign, its weight (or empty), and the groups it may interact in."""

    monotone: Array
    feature_weights: Array
    groups: Array


class Scratch(NamedTuple):
    """Working memory, with a row for each task."""

    rows: Array
    flags: Array
    gradients: Array
    words: Array
    pairs: Array
    packed_pairs: Array
    packed_sums: Array
    sides: Array
    order: Array
    keys: Array
    scores: Array


class Workspace(NamedTuple):
    state: Array
    rules: Array
    cells: Cells
    rows: Rows
    nodes: Nodes
    batch: Batch
    constraints: Constraints
    scratch: Scratch


def make_workspace(
    cells: Cells,
    gradients: Array,
    margin: Array,
    width: int,
    settings: GrowthSettings,
    capacity: int,
    tasks: int,
    workers: Workers,
) -> Workspace:
    """Make room for trees of up to `capacity` nodes, with `width` values in each leaf."""
    n_rows, n_features = margin.shape[1], len(cells.features)
    # Every shard keeps a span for every node, so a huge tree takes fewer and longer shards.
    longest = min(max(_SHARD_ROWS, capacity), _MAX_SHARD_ROWS)
    n_shards = tasks * max(1, -(-n_rows // (tasks * longest)))
    rows = Rows(
        gradients.view(np.uint64).reshape(margin.shape),
        margin,
        np.arange(n_shards + 1) * n_rows // n_shards,
        spill.zeros(n_rows, np.uint32, rewritten=True),
        np.zeros((2 * n_shards, capacity, 2), np.uint32),
        np.zeros((n_shards, width, 2, 3), np.int64),
        np.ones((width, 2)),
    )
    sizes = cells.features["size"]
    most_categories = sizes[cells.features["categorical"] > 0].max(initial=0)
    set_size = int(min(most_categories, settings.max_cat_threshold))
    nodes = Nodes(
        np.zeros(capacity, NODE),
        np.zeros((capacity, width), np.float32),
        np.zeros((capacity, width), np.float32),
        np.zeros(capacity // 2 * set_size, np.int32),
        np.zeros(capacity, NOTE),
        np.zeros((capacity, width, 2), np.int64),
        np.zeros((capacity, width, 2)),
        np.zeros(capacity, np.int64),
        _make_splits(capacity, width, set_size),
    )
    n_bins = (
        int((cells.bundles.starts[:-8] + cells.bundles.sizes).max(initial=len(cells.edges))) + 1
    )
    room = min(_HISTOGRAM_BYTES, spill.limit() // 8)  # too busy to go to disk
    n_slots = max(4, min(capacity // 2 + 2, room // (16 * width * n_bins)))
    n_slots = min(workers.gather(n_slots))  # the plan depends on it, and all must follow one plan
    places = min(n_slots, _MAX_BATCH)
    batch = Batch(
        aligned_zeros((n_slots + tasks, width, n_bins, 2), np.int64),
        np.zeros(n_slots, np.int64),
        np.zeros(tasks, np.int64),
        np.zeros(places, JOB),
        np.zeros(places, np.int64),
        np.ones((places + 1, n_features), np.uint8),
        _make_splits(tasks * places, width, set_size),
    )
    candidates = 2 * int(sizes.max(initial=0)) + 16
    shard_rows = max(n_rows // n_shards + 1, BLOCK_ROWS) + 3 * BATCH_ROWS
    scratch = Scratch(
        np.zeros((tasks, shard_rows), np.uint32),
        np.zeros((tasks, 2, max(shard_rows, candidates)), np.uint8),
        aligned_zeros((tasks, BATCH_ROWS), np.uint64),
        aligned_zeros((tasks, STRIPE_WORDS * (BATCH_ROWS + 1)), np.uint64),
        aligned_zeros((tasks, BLOCK_ROWS, 2), np.int64),
        aligned_zeros((tasks, BLOCK_ROWS), np.int64),
        aligned_zeros((tasks, 8 * STRIPE_WORDS * PACKED_STRIDE), np.int64),
        np.zeros((tasks, width, 2, candidates), np.int64),
        np.zeros((tasks, candidates), np.int64),
        np.zeros((tasks, max(candidates, n_features)), np.int64),
        np.zeros((tasks, candidates)),
    )
    constraints = _make_constraints(settings, n_features)
    state, rules = np.zeros(1, STATE), np.zeros(1, RULES)
    state["n_workers"] = workers.size
    state["first_row"], state["all_rows"] = workers.place(n_rows)
    return Workspace(state, rules, cells, rows, nodes, batch, constraints, scratch)


def _make_splits(count: int, width: int, set_size: int) -> Splits:
    return Splits(
        np.zeros(count, SPLIT),
        np.zeros((count, width, 2), np.int64),
        np.zeros((count, set_size), np.int64),
    )


def _make_constraints(settings: GrowthSettings, n_features: int) -> Constraints:
    monotone = np.zeros(n_features, np.int64)
    monotone[: len(settings.monotone)] = settings.monotone
    groups = np.zeros((len(settings.interactions), n_features), np.uint8)
    for group, members in zip(groups, settings.interactions, strict=True):
        group[list(members)] = 1
    return Constraints(monotone, np.array(settings.feature_weights, np.float64), groups)
