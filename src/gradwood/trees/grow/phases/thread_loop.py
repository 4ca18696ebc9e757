"""The compiled loop in which a ThreadTeam carries out the phases of growth."""

from gradwood.runtime.arrays import Array
from gradwood.runtime.kernels import thread_team as team
from gradwood.runtime.kernels.jit import kernel
from gradwood.trees.grow.phases import schedule
from gradwood.trees.grow.phases.histogram import build_histograms
from gradwood.trees.grow.phases.partition import add_leaves, partition_segment, start_shard
from gradwood.trees.grow.phases.split import search_splits
from gradwood.trees.grow.phases.state import RowBuffers, SplitBuffers, Workspace


@kernel
def run_phases(w: Workspace, shared: Array, thread: int) -> int:
    """Do tasks until the tree is done. Thread 0 also plans the phases, and returns the last."""
    state, phase_id = w.state[0], 0
    while True:
        if thread == 0:
            schedule.advance(w)
            if state.phase >= schedule.DONE:
                return state.phase
            phase_id = team.publish_phase(shared, state.tasks)
        else:
            phase_id = team.wait_for_phase(shared, thread, phase_id)
            if phase_id == 0:
                return schedule.DONE
        task = team.claim_task(shared, thread, phase_id)
        while task >= 0:
            if state.phase == schedule.HISTOGRAM:
                rows, gradients, words, pairs, packed, sums = w.row_buffers
                copies = RowBuffers(
                    rows[task], gradients[task], words[task], pairs[task], packed[task], sums[task]
                )
                build_histograms(state, w.cells, w.rows, w.nodes.states, w.batch, copies, task)
            elif state.phase == schedule.SEARCH:
                left_sums, order, keys, scores = w.split_buffers
                buffers = SplitBuffers(left_sums[task], order[task], keys[task], scores[task])
                search_splits(state, w.criteria, w.nodes, w.batch, buffers, task)
            else:
                flags, spare = w.flags[task], w.row_buffers.rows[task]
                n_shards, params = len(w.rows.exponents), w.criteria.params[0]
                first, last = n_shards * task // state.tasks, n_shards * (task + 1) // state.tasks
                for shard in range(first, last):
                    if state.phase == schedule.INIT_ROOT:
                        start_shard(state, params, w.rows, shard, flags, spare)
                    elif state.phase == schedule.PARTITION:
                        partition_segment(state, w.cells, w.rows, w.nodes, 2 * shard, flags, spare)
                    else:
                        add_leaves(state, params, w.cells, w.rows, w.nodes, shard, flags, spare)
            team.finish_task(shared)
            task = team.claim_task(shared, thread, phase_id)
        if thread == 0:
            if not team.wait_for_tasks(shared, phase_id):
                return schedule.DONE
            if state.stepwise:
                return state.phase
