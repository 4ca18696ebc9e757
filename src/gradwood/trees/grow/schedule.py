"""The grower's decisions: after each phase, what the next one is and how tasks will share it.

    SURVEY -> FILL -> SEARCH -> ADD_LEAVES -> DONE
                ^        |
                PARTITION

The tree never depends on the number of tasks, or on how many histograms fit in memory. The
plan depends on nothing that is a worker's own but how tasks share a phase, so all follow one plan.
"""

from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array, S
from gradwood.runtime.kernels.jit import inline, subroutine
from gradwood.trees.grow.column_sampling import TREE_DRAW, allow_features, sample_features
from gradwood.trees.grow.nodes import pop_open, push_open, split_leaf, start_leaf
from gradwood.trees.grow.quantize import choose_scales
from gradwood.trees.grow.state import (
    ADD_LEAVES,
    DONE,
    FILL,
    NONE,
    NOT_FINITE,
    OUT_OF_NODES,
    PARTITION,
    ROOT,
    SEARCH,
    START,
    SURVEY,
    Batch,
    Nodes,
    Workspace,
)

_MIN_TASK = 2000  # roughly in nanoseconds; less is not worth handing to another thread


@subroutine
def advance(w: Workspace) -> None:
    """Take in the phase that just ended, and set the next one and its number of tasks."""
    state, rules, nodes, batch = w.state[0], w.rules[0], w.nodes, w.batch
    n_rows, n_bins, n_slots = len(w.rows.order), len(w.cells.edges), len(batch.free_slots)
    width, work = len(w.rows.scales), n_rows

    if state.phase == START:
        state.phase = SURVEY
    elif state.phase == SURVEY and not choose_scales(w.rows, state):
        state.phase = NOT_FINITE
    elif state.phase in (SURVEY, PARTITION):
        for node in range(state.first_new if state.phase == PARTITION else 0, state.n_nodes):
            note = nodes.notes[node]
            note.rows = 0
            for segment in range(0, len(w.rows.spans), 2):
                span = w.rows.spans[segment, node]
                note.rows += S(span[1]) - S(span[0])
            if state.n_workers == 1:  # or else the exchange has counted them
                note.all_rows = note.rows
        row_cost = (len(w.cells.bundles.sizes) + 2 * len(w.cells.entries) // (n_rows + 1)) // 2 + 2
        _plan_jobs(state, nodes, batch, n_bins // (2 * row_cost) + 1)
        state.phase, work = FILL, state.fill_cost * row_cost * width
    elif state.phase == FILL:
        keys, by_tree = w.scratch.keys[0], batch.allowed[-1]
        if state.n_nodes == 1:
            _sum_root(nodes, batch)
            start_leaf(nodes, ROOT, NONE, w.rows.scales, rules)
            for j in range(len(by_tree)):
                by_tree[j] = 1
            weights = w.constraints.feature_weights
            sample_features(by_tree, rules.colsample_bytree, weights, state.key, TREE_DRAW, keys)
        for place in range(state.n_batch):
            node, allowed = batch.nodes[place], batch.allowed[place]
            allow_features(state.key, rules, w.constraints, nodes, node, by_tree, allowed, keys)
        state.phase, work = SEARCH, 2 * state.n_batch * n_bins * width
    elif state.phase == SEARCH:
        _record_splits(state, rules, nodes, batch)
        state.first_new, work, needed, places = state.n_nodes, 0, 0, 0
        most_nodes = 2 * rules.max_leaves - 1 if rules.max_leaves else 2**62
        # A level is split at once, as far as there is room; leaf-wise, one leaf that needs work.
        while state.n_open and state.n_nodes < most_nodes and not (rules.leafwise and places):
            slot = nodes.notes[nodes.open[0]].slot
            needed += 2 if slot == NONE else 1
            if needed > state.n_free or places + 2 > len(batch.nodes):
                break
            if state.n_nodes + 2 > len(nodes.tree):
                state.phase = OUT_OF_NODES
                return
            node, left = (
                pop_open(state, rules.leafwise, nodes.open, nodes.splits.records),
                state.n_nodes,
            )
            split_leaf(state, rules, w.cells, w.constraints.monotone, w.rows.scales, nodes, node)
            note = nodes.notes[node]
            if state.n_nodes < most_nodes and (
                nodes.notes[left].splittable or nodes.notes[left + 1].splittable
            ):
                note.divided, places, work = True, places + 2, work + 2 * note.rows
            else:
                needed -= 2 if slot == NONE else 1
                _release(state, batch, note)
        if places:
            state.phase = PARTITION
        else:
            state.phase, work = ADD_LEAVES if state.add_to_margin else DONE, n_rows * width
    else:
        state.phase = DONE

    if state.phase == SURVEY:
        state.n_nodes, state.n_codes, state.n_open, state.n_free = 1, 0, 0, n_slots
        for slot in range(n_slots):
            batch.free_slots[slot] = n_slots - 1 - slot
    most_tasks = len(batch.spare_jobs)
    state.tasks = most_tasks if work >= most_tasks * _MIN_TASK else 1 + work // (2 * _MIN_TASK)


@inline
def _release(state: Any, batch: Batch, note: Any) -> None:
    if note.slot != NONE:
        batch.free_slots[state.n_free], note.slot = note.slot, NONE
        state.n_free += 1


@subroutine
def _plan_jobs(state: Any, nodes: Nodes, batch: Batch, job_cost: int) -> None:
    """List the histograms to fill: of two siblings the smaller, if their parent's was kept."""
    state.n_jobs = state.n_batch = state.fill_cost = 0
    for task in range(len(batch.spare_jobs)):
        batch.spare_jobs[task] = NONE
    notes = nodes.notes
    if state.n_nodes == 1:
        notes[0].splittable = True
        _add_job(state, notes, batch, ROOT, NONE, job_cost)
        return
    for left in range(state.first_new, state.n_nodes, 2):
        parent = notes[notes[left].parent]
        if not parent.divided:
            continue
        smaller = left + (notes[left].all_rows > notes[left + 1].all_rows)
        larger = 2 * left + 1 - smaller
        if parent.slot != NONE and notes[larger].splittable:
            notes[larger].slot, parent.slot = parent.slot, NONE
            _add_job(state, notes, batch, smaller, larger, job_cost)
            continue
        _release(state, batch, parent)
        for child in range(left, left + 2):
            if notes[child].splittable:
                _add_job(state, notes, batch, child, NONE, job_cost)


@subroutine
def _add_job(state: Any, notes: Array, batch: Batch, built: int, derived: int, cost: int) -> None:
    state.n_free -= 1
    notes[built].slot = batch.free_slots[state.n_free]
    job = batch.jobs[state.n_jobs]
    job.built, job.derived, job.built_place, job.derived_place = built, derived, NONE, NONE
    job.begin, job.offset = state.fill_cost, state.fill_cost + cost
    state.n_jobs, state.fill_cost = state.n_jobs + 1, job.offset + notes[built].rows
    if notes[built].splittable:
        job.built_place, batch.nodes[state.n_batch] = state.n_batch, built
        state.n_batch += 1
    if derived != NONE:
        job.derived_place, batch.nodes[state.n_batch] = state.n_batch, derived
        state.n_batch += 1


@inline
def _sum_root(nodes: Nodes, batch: Batch) -> None:
    for k in range(nodes.sums.shape[1]):
        nodes.bounds[0, k, 0], nodes.bounds[0, k, 1] = -np.inf, np.inf
        for part in range(2):
            total = batch.histograms[nodes.notes[0].slot, k, -1, part]
            for task in range(len(batch.spare_jobs)):
                if batch.spare_jobs[task] != NONE:
                    total += batch.histograms[len(batch.free_slots) + task, k, -1, part]
            nodes.sums[0, k, part] = total


@subroutine
def _record_splits(state: Any, rules: Any, nodes: Nodes, batch: Batch) -> None:
    """Open each searched node that has a split worth making, and free the other histograms."""
    found, splits = batch.candidates, nodes.splits
    for index in range(state.n_jobs):
        if batch.jobs[index].built_place == NONE:
            _release(state, batch, nodes.notes[batch.jobs[index].built])
    for place in range(state.n_batch):
        node, winner = batch.nodes[place], place
        for other in range(place, state.tasks * len(batch.nodes), len(batch.nodes)):
            if found.records[other].score > found.records[winner].score:
                winner = other
        best, note = found.records[winner], nodes.notes[node]
        best.gain = best.score - note.score
        is_open = best.feature != NONE and np.float32(best.gain) >= np.float32(rules.gamma)
        if is_open:
            splits.records[node] = best
            for k in range(splits.left_sums.shape[1]):
                splits.left_sums[node, k, 0] = found.left_sums[winner, k, 0]
                splits.left_sums[node, k, 1] = found.left_sums[winner, k, 1]
            for i in range(best.set_size):
                splits.sets[node, i] = found.sets[winner, i]
            push_open(state, rules.leafwise, nodes.open, splits.records, node)
        # When slots run short, children do without their parent's histogram.
        if not is_open or state.n_free < 2 + len(batch.free_slots) // 8:
            _release(state, batch, note)
