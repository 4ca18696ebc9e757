"""Grow trees on a binned matrix."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array, aligned_zeros
from gradwood.runtime.crew import Crew, announce, await_tasks, claim, next_ticket, report_done
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.jit import kernel
from gradwood.runtime.threads import run_parallel
from gradwood.trees.bins import BinnedMatrix, Cells
from gradwood.trees.histogram import fill_histograms
from gradwood.trees.partition import add_leaves, partition_segment, start_shard
from gradwood.trees.plan import advance
from gradwood.trees.sampling import gradient_sample
from gradwood.trees.search import search_splits
from gradwood.trees.settings import GrowthSettings
from gradwood.trees.tree import NODE, Tree
from gradwood.trees.workspace import (
    DONE,
    FILL,
    NOT_FINITE,
    OUT_OF_NODES,
    PARTITION,
    RULES,
    SEARCH,
    START,
    STATE,
    SURVEY,
    Workspace,
    make_workspace,
)

_CELLS_FOR_A_THREAD = 8192
_STEPWISE_CELLS = 100_000_000  # such a tree takes long enough that Ctrl-C shouldn't wait for it
_LINGER_ROWS = 100_000  # with more rows, the work between trees wants the cores for itself
_BY_CLASS_ROWS = 200_000
_FIRST_CAPACITY = 1023
_N_NODES, _N_CODES = (list(STATE.fields or ()).index(name) for name in ("n_nodes", "n_codes"))


class Grower:
    """Fits trees to `gradients` (n_outputs, n_rows, 2), and adds them to `margin`."""

    def __init__(
        self, binned: BinnedMatrix, n_outputs: int, vector_leaves: bool = False, threads: int = 1
    ) -> None:
        n_rows, width = binned.shape[0], n_outputs if vector_leaves else 1
        self.gradients = aligned_zeros((n_outputs, n_rows, 2), np.float32)
        self.margin = aligned_zeros((n_outputs, n_rows), np.float32)
        # On a small table, threads do better with a class each than by sharing every tree.
        by_class = n_outputs // width >= 2 * threads and n_rows <= _BY_CLASS_ROWS
        self._benches = [
            Bench(binned.cells, self.gradients, self.margin, width, 1 if by_class else threads)
            for _ in range(threads if by_class else 1)
        ]

    def grow_round(
        self, settings: GrowthSettings, keys: Sequence[Sequence[np.uint64]], add_to_margin: bool
    ) -> list[Tree]:
        """Return a tree for each of keys[output], output by output. Vector leaves are one output.

        A key decides the rows and features that its tree samples.
        """
        trees: list[list[Tree]] = [[] for _ in keys]
        waiting = iter(range(len(keys)))  # shared: each output goes to whichever thread is free

        def take_outputs(bench: int) -> None:
            grow = self._benches[bench].grow
            try:
                for output in waiting:
                    own = keys[output]
                    trees[output] = [grow(settings, output, key, add_to_margin) for key in own]
            finally:
                list(waiting)  # after an error or Ctrl-C, the others stop too

        run_parallel(take_outputs, len(self._benches))
        return [tree for own in trees for tree in own]


class Bench:
    """A workspace, and the threads that grow one tree at a time in it."""

    def __init__(
        self, cells: Cells, gradients: Array, margin: Array, width: int, threads: int
    ) -> None:
        self._cells, self._gradients, self._margin, self._width = cells, gradients, margin, width
        work = cells.by_column.size + len(cells.entries) + 64 * len(cells.edges)
        self._work = work * width
        self._tasks = max(1, min(threads, work // _CELLS_FOR_A_THREAD))
        self._settings: GrowthSettings | None = None
        self._capacity = 0

    def grow(
        self, settings: GrowthSettings, output: int, key: np.uint64, add_to_margin: bool
    ) -> Tree:
        if not (settings.gradient_sampling and settings.subsample < 1):
            return self._grow(settings, output, key, add_to_margin)
        gradients = self._gradients[output : output + self._width]
        self._require_finite(output)
        original = gradients.copy()
        try:
            gradients *= gradient_sample(gradients, settings.subsample, key)[:, None]
            return self._grow(replace(settings, subsample=1.0), output, key, add_to_margin)
        finally:
            gradients[:] = original

    def _grow(
        self, settings: GrowthSettings, output: int, key: np.uint64, add_to_margin: bool
    ) -> Tree:
        if settings is not self._settings:
            self._adopt(settings)
        n_outputs, n_rows = self._margin.shape
        linger = n_rows * n_outputs < _LINGER_ROWS or output + self._width < n_outputs
        self._fields[:5] = output, int(key) >> 1, add_to_margin, self._stepwise, START
        while (phase := self._crew.lead(linger or self._stepwise)) < DONE:
            pass
        if phase == NOT_FINITE:
            self._require_finite(output)
        if phase == OUT_OF_NODES:
            self._make_room(settings, 4 * self._capacity)
            return self._grow(settings, output, key, add_to_margin)
        nodes, count = self._workspace.nodes, self._fields[_N_NODES]
        return Tree(
            self._node_bytes[: count * NODE.itemsize].copy().view(NODE),
            nodes.values[:count].copy(),
            nodes.weights[:count].copy(),
            nodes.categories[: self._fields[_N_CODES]].copy(),
        )

    def _adopt(self, settings: GrowthSettings) -> None:
        old = self._settings
        if old is None or replace(settings, eta=old.eta) != old:
            most_leaves = min(settings.max_leaves or 2**31, 2 ** min(settings.max_depth or 31, 31))
            self._make_room(settings, min(2 * most_leaves + 1, _FIRST_CAPACITY))
        self._set_rules(settings)

    def _make_room(self, settings: GrowthSettings, capacity: int) -> None:
        self._workspace = make_workspace(
            self._cells, self._gradients, self._margin, self._width, settings, capacity, self._tasks
        )
        self._capacity, self._fields = capacity, self._workspace.state.view(np.int64)
        self._stepwise = self._work * (1 + capacity // 1024) > _STEPWISE_CELLS
        self._node_bytes = self._workspace.nodes.tree.view(np.uint8)  # far quicker to copy
        self._crew = self._hire(self._workspace)
        self._set_rules(settings)

    def _hire(self, workspace: Workspace) -> Any:
        """Return what carries out the phases: its `lead` does one or more, and returns the last."""
        return Crew(self._tasks, _work, workspace)

    def _set_rules(self, settings: GrowthSettings) -> None:
        self._workspace.rules[0] = tuple(getattr(settings, name) for name in RULES.names or ())
        self._settings = settings

    def _require_finite(self, output: int) -> None:
        gradients = self._gradients[output : output + self._width]
        rows = np.flatnonzero(~np.isfinite(gradients).all(axis=(0, 2)))
        if len(rows):
            raise GradwoodError(
                f"The gradient or hessian is not finite in {len(rows)} of {gradients.shape[1]} "
                f"rows (first at row {rows[0]}). Check the objective, and rescale labels or "
                "weights that are near the float32 limit."
            )


@kernel
def _work(w: Workspace, board: Array, member: int) -> int:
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
