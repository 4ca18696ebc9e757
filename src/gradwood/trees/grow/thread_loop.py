"""The compiled loop in which a crew of threads carries out the plan's phases."""

from gradwood.runtime.arrays import Array
from gradwood.runtime.kernels.jit import kernel
from gradwood.runtime.kernels.thread_team import (
    announce,
    await_tasks,
    claim,
    next_ticket,
    report_done,
)
from gradwood.trees.grow.histogram import fill_histograms
from gradwood.trees.grow.partition import add_leaves, partition_segment, start_shard
from gradwood.trees.grow.schedule import advance
from gradwood.trees.grow.split import search_splits
from gradwood.trees.grow.state import DONE, FILL, PARTITION, SEARCH, SURVEY, Workspace


@kernel
def run_phases(w: Workspace, board: Array, member: int) -> int:
    """Do tasks until the tree is done. Member 0 also plans the phases, and returns the last."""
    state, rules, scratch, ticket = w.state[0], w.rules[0], w.scratch, 0
    while True:
        if member == 0:
            advance(w)
            if state.phase >= DONE:
                return state.phase
            ticket = announce(board, state.tasks)
        else:
            ticket = next_ticket(board, member, ticket)
            if ticket == 0:
                return DONE
        task = claim(board, member, ticket)
        while task >= 0:
            if state.phase == FILL:
                fill_histograms(state, w.cells, w.rows, w.nodes.notes, w.batch, scratch, task)
            elif state.phase == SEARCH:
                features, monotone, scales = w.cells.features, w.constraints.monotone, w.rows.scales
                search_splits(
                    state, rules, features, monotone, scales, w.nodes, w.batch, scratch, task
                )
            else:
                n_shards, flags, spare = len(w.rows.survey), scratch.flags[task], scratch.rows[task]
                first, last = n_shards * task // state.tasks, n_shards * (task + 1) // state.tasks
                for segment in range(2 * first, 2 * last):
                    if state.phase == PARTITION:
                        partition_segment(state, w.cells, w.rows, w.nodes, segment, flags, spare)
                    elif state.phase != SURVEY:
                        add_leaves(state, w.cells, w.rows, w.nodes, segment, flags)
                    elif segment % 2 == 0:
                        start_shard(state, rules.subsample, w.rows, segment // 2, flags, spare)
            report_done(board)
            task = claim(board, member, ticket)
        if member == 0:
            if not await_tasks(board, ticket):
                return DONE
            if state.stepwise:
                return state.phase
