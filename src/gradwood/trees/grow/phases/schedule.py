"""The grower's decisions: after each phase, what the next one is and how tasks will share it.

    START -> INIT_ROOT -> HISTOGRAM -> SEARCH -> ADD_LEAVES -> DONE
                              ^          |
                              +-PARTITION+

The tree never depends on the number of tasks, or on how many histograms fit in memory. Only the
sharing of a phase depends on a worker's local data, so all workers take the same steps.
"""

import numpy as np

from gradwood.runtime.arrays import Array, S
from gradwood.runtime.kernels.jit import inline, subroutine
from gradwood.trees.grow.phases.column_sampling import allow_features
from gradwood.trees.grow.phases.nodes import pop_open, push_open, split_leaf, start_leaf
from gradwood.trees.grow.phases.quantize import choose_scales
from gradwood.trees.grow.phases.split import copy_best
from gradwood.trees.grow.phases.state import (
    NONE,
    ROOT,
    GrowthState,
    NodeBatch,
    Nodes,
    NodeState,
    SplitCriteria,
    Workspace,
)

#: The phases of growth, which tasks share, and then the ways in which growth can end.
START, INIT_ROOT, HISTOGRAM, SEARCH, PARTITION, ADD_LEAVES = range(6)
DONE, OUT_OF_NODES, NOT_FINITE = range(6, 9)

_MIN_TASK = 2000  # roughly in nanoseconds; less is not worth handing to another thread


@subroutine
def advance(w: Workspace) -> None:
    """Take in the phase that just ended, and set the next one and its number of tasks."""
    state, criteria, nodes, batch = w.state[0], w.criteria, w.nodes, w.batch
    width, n_rows, n_bins = len(criteria.scales), len(w.rows.order), len(criteria.edges)
    work, channels = n_rows, nodes.sums.shape[1]
    if state.phase == START:
        _start_tree(state, batch.free_slots)
    elif state.phase == INIT_ROOT and not choose_scales(w.rows, state):
        state.phase = NOT_FINITE
    elif state.phase in (INIT_ROOT, PARTITION):
        n_bytes, n_entries = len(w.cells.bundles.sizes), len(w.cells.entries)
        row_cost = (n_bytes + 2 * n_entries // (n_rows + 1)) // 2 + 2
        _plan_histograms(state, w.rows.spans, nodes.states, batch, n_bins // (2 * row_cost) + 1)
        work = state.fill_cost * row_cost * channels
    elif state.phase == HISTOGRAM:
        _plan_search(state, criteria, nodes, batch, w.split_buffers.keys[0])
        work = 2 * state.n_batch * n_bins * channels
    elif state.phase == SEARCH:
        _record_splits(state, criteria, nodes, batch)
        work = _split_leaves(state, criteria, nodes, batch)
        work = work if state.phase == PARTITION else n_rows * width
    else:
        state.phase = DONE
    max_tasks = len(batch.spare_jobs)
    state.tasks = max_tasks if work >= max_tasks * _MIN_TASK else 1 + work // (2 * _MIN_TASK)


@inline
def _start_tree(state: GrowthState, free_slots: Array) -> None:
    state.phase, state.n_free = INIT_ROOT, len(free_slots)
    state.n_nodes, state.first_new, state.n_codes, state.n_open = 1, 0, 0, 0
    for slot in range(len(free_slots)):
        free_slots[slot] = len(free_slots) - 1 - slot


@inline
def _release(state: GrowthState, batch: NodeBatch, info: NodeState) -> None:
    if info.slot != NONE:
        batch.free_slots[state.n_free], info.slot = info.slot, NONE
        state.n_free += 1


@subroutine
def _plan_histograms(
    state: GrowthState, spans: Array, states: Array, batch: NodeBatch, job_cost: int
) -> None:
    """List the histograms to build: of two siblings the smaller, if their parent's was kept."""
    state.phase, state.n_jobs, state.n_batch, state.fill_cost = HISTOGRAM, 0, 0, 0
    for task in range(len(batch.spare_jobs)):
        batch.spare_jobs[task] = NONE
    for node in range(state.first_new, state.n_nodes):
        info = states[node]
        info.rows = 0
        for segment in range(0, len(spans), 2):
            info.rows += S(spans[segment, node, 1]) - S(spans[segment, node, 0])
        if state.n_workers == 1:  # or else the all-reduce has counted them
            info.all_rows = info.rows
    if state.n_nodes == 1:
        states[0].splittable = True
        _add_job(state, states, batch, ROOT, NONE, job_cost)
        return
    for left in range(state.first_new, state.n_nodes, 2):
        parent = states[states[left].parent]
        if not parent.partitioned:
            continue
        smaller = left + (states[left].all_rows > states[left + 1].all_rows)
        larger = 2 * left + 1 - smaller
        if parent.slot != NONE and states[larger].splittable:
            states[larger].slot, parent.slot = parent.slot, NONE
            _add_job(state, states, batch, smaller, larger, job_cost)
            continue
        _release(state, batch, parent)
        for child in range(left, left + 2):
            if states[child].splittable:
                _add_job(state, states, batch, child, NONE, job_cost)


@subroutine
def _add_job(
    state: GrowthState, states: Array, batch: NodeBatch, built: int, derived: int, cost: int
) -> None:
    state.n_free -= 1
    states[built].slot = batch.free_slots[state.n_free]
    job = batch.jobs[state.n_jobs]
    job.built, job.derived, job.built_position, job.derived_position = built, derived, NONE, NONE
    job.begin, job.offset = state.fill_cost, state.fill_cost + cost
    state.n_jobs, state.fill_cost = state.n_jobs + 1, job.offset + states[built].rows
    if states[built].splittable:
        job.built_position, batch.nodes[state.n_batch] = state.n_batch, built
        state.n_batch += 1
    if derived != NONE:
        job.derived_position, batch.nodes[state.n_batch] = state.n_batch, derived
        state.n_batch += 1


@subroutine
def _plan_search(
    state: GrowthState, criteria: SplitCriteria, nodes: Nodes, batch: NodeBatch, keys: Array
) -> None:
    """Choose each node's features. The root gets its sums only now, from its histogram."""
    if state.n_nodes == 1:
        for k in range(len(criteria.scales)):
            nodes.bounds[0, k, 0], nodes.bounds[0, k, 1] = -np.inf, np.inf
        for k in range(nodes.sums.shape[1]):
            for part in range(2):
                total = batch.histograms[nodes.states[0].slot, k, -1, part]
                for task in range(len(batch.spare_jobs)):
                    if batch.spare_jobs[task] != NONE:
                        total += batch.histograms[len(batch.free_slots) + task, k, -1, part]
                nodes.sums[0, k, part] = total
        start_leaf(nodes, ROOT, NONE, criteria.scales, criteria.params[0])
    for position in range(state.n_batch):
        allow_features(state.key, criteria, nodes, batch, position, keys)
    state.phase = SEARCH


@subroutine
def _record_splits(
    state: GrowthState, criteria: SplitCriteria, nodes: Nodes, batch: NodeBatch
) -> None:
    """Open each searched node that has a split worth making, and free the other histograms."""
    params, size = criteria.params[0], len(batch.nodes)
    for index in range(state.n_jobs):
        if batch.jobs[index].built_position == NONE:
            _release(state, batch, nodes.states[batch.jobs[index].built])
    for position in range(state.n_batch):
        node = batch.nodes[position]
        copy_best(batch.candidates, position, state.tasks * size, size, nodes.splits, node)
        best, info = nodes.splits.records[node], nodes.states[node]
        best.gain = best.score - info.score
        is_open = best.feature != NONE and np.float32(best.gain) >= np.float32(params.gamma)
        if is_open:
            push_open(state, params.leafwise, nodes.open, nodes.splits.records, node)
        is_needed = is_open and info.depth + 1 != params.max_depth
        # When slots run short, children do without their parent's histogram.
        if not is_needed or state.n_free < 2 + len(batch.free_slots) // 8:
            _release(state, batch, info)


@subroutine
def _split_leaves(
    state: GrowthState, criteria: SplitCriteria, nodes: Nodes, batch: NodeBatch
) -> int:
    """Split a level as far as slots allow, or leaf-wise one leaf. Return the partition's cost."""
    params, state.first_new, work, slots, children = criteria.params[0], state.n_nodes, 0, 0, 0
    max_nodes = 2 * params.max_leaves - 1 if params.max_leaves else 2**62
    while state.n_open and state.n_nodes < max_nodes and not (params.leafwise and children):
        new_slots = 2 if nodes.states[nodes.open[0]].slot == NONE else 1
        if slots + new_slots > state.n_free or children + 2 > len(batch.nodes):
            break
        left = state.n_nodes
        if left + 2 > len(nodes.tree):
            state.phase = OUT_OF_NODES
            return 0
        node = pop_open(state, params.leafwise, nodes.open, nodes.splits.records)
        split_leaf(state, criteria, nodes, node)
        info = nodes.states[node]
        growing = nodes.states[left].splittable or nodes.states[left + 1].splittable
        if growing and state.n_nodes < max_nodes:
            info.partitioned, slots, children = True, slots + new_slots, children + 2
            work += 2 * info.rows
        else:
            _release(state, batch, info)
    state.phase = PARTITION if children else ADD_LEAVES if state.add_to_margin else DONE
    return work
