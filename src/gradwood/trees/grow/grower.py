"""Grow trees on a binned matrix."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.thread_team import ThreadTeam
from gradwood.runtime.threads import run_queue, stop_if_abandoned
from gradwood.runtime.workers import current
from gradwood.trees.binning.binned_matrix import BinnedMatrix, Cells
from gradwood.trees.grow.allreduce import exchange
from gradwood.trees.grow.gradient_sampling import sample_by_gradient
from gradwood.trees.grow.settings import GrowthSettings
from gradwood.trees.grow.state import (
    DONE,
    NOT_FINITE,
    OUT_OF_NODES,
    RULES,
    START,
    STATE,
    Workspace,
    make_workspace,
)
from gradwood.trees.grow.thread_loop import run_phases
from gradwood.trees.tree import NODE, Tree

_CELLS_FOR_A_THREAD = 8192
_STEPWISE_CELLS = 100_000_000  # such a tree takes long enough that Ctrl-C shouldn't wait for it
_LINGER_ROWS = 100_000  # with more rows, the work between trees wants the cores for itself
_BY_CLASS_ROWS = 200_000
_FIRST_CAPACITY = 1023
_N_NODES, _N_CODES = (list(STATE.fields or ()).index(name) for name in ("n_nodes", "n_codes"))


class GradientError(GradwoodError):
    """A gradient is not finite. Every worker raises it, whichever has the row."""


class Grower:
    """Fits trees to `gradients` (n_outputs, n_rows, 2), and adds them to `margin`.

    The rows are this worker's, and each of the current workers gets the trees of all their rows.
    """

    def __init__(
        self, binned: BinnedMatrix, n_outputs: int, vector_leaves: bool = False, threads: int = 1
    ) -> None:
        n_rows, width = binned.shape[0], n_outputs if vector_leaves else 1
        self.gradients = scratch.zeros((n_outputs, n_rows, 2), np.float32, rewritten=True)
        self.margin = scratch.zeros((n_outputs, n_rows), np.float32, rewritten=True)
        # On a small table, threads do better with a class each than by sharing every tree.
        by_class = n_outputs // width >= 2 * threads and n_rows <= _BY_CLASS_ROWS
        by_class &= current().size == 1  # workers must exchange their sums in one order
        self._benches = [
            TreeBuilder(
                binned.cells, self.gradients, self.margin, width, 1 if by_class else threads
            )
            for _ in range(threads if by_class else 1)
        ]

    def grow_round(
        self, settings: GrowthSettings, keys: Sequence[Sequence[np.uint64]], add_to_margin: bool
    ) -> list[Tree]:
        """Return a tree for each of keys[output], output by output. Vector leaves are one output.

        A key decides the rows and features that its tree samples.
        """
        trees: list[list[Tree]] = [[] for _ in keys]

        def grow_output(builder: TreeBuilder, output: int) -> None:
            trees[output] = [
                builder.grow(settings, output, key, add_to_margin) for key in keys[output]
            ]

        jobs = [partial(grow_output, builder) for builder in self._benches]
        run_queue(jobs, deque(range(len(keys))))
        return [tree for own in trees for tree in own]


class TreeBuilder:
    """A workspace, and the threads that grow one tree at a time in it."""

    def __init__(
        self, cells: Cells, gradients: Array, margin: Array, width: int, threads: int
    ) -> None:
        self._cells, self._gradients, self._margin, self._width = cells, gradients, margin, width
        work = cells.by_column.size + len(cells.entries) + 64 * len(cells.edges)
        self._work = work * width
        self._tasks = max(1, min(threads, work // _CELLS_FOR_A_THREAD))
        self._settings: GrowthSettings | None = None
        self._workspace: Any = None
        self._crew: Any = None
        self._capacity, self._workers = 0, current()

    def grow(
        self, settings: GrowthSettings, output: int, key: np.uint64, add_to_margin: bool
    ) -> Tree:
        if not (settings.gradient_sampling and settings.subsample < 1):
            return self._grow(settings, output, key, add_to_margin)
        gradients = self._gradients[output : output + self._width]
        self._require_finite(output)
        original = scratch.zeros(gradients.shape, np.float32, rewritten=True)
        original[:] = gradients
        try:
            sample_by_gradient(gradients, settings.subsample, key, self._workers)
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
        while (phase := self._crew.run(linger or self._stepwise)) < DONE:
            stop_if_abandoned()
            if self._workers.size > 1:
                exchange(self._workspace, phase, self._workers)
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
        # The old buffers go first. If the new ones don't fit, the next tree starts over.
        self._workspace = self._crew = self._settings = None
        buffers = self._cells, self._gradients, self._margin, self._width
        self._workspace = make_workspace(*buffers, settings, capacity, self._tasks, self._workers)
        self._capacity, self._fields = capacity, self._workspace.state.view(np.int64)
        slow = self._work * (1 + capacity // 1024) > _STEPWISE_CELLS
        self._stepwise = slow or self._workers.size > 1
        self._node_bytes = self._workspace.nodes.tree.view(np.uint8)  # far quicker to copy
        self._crew = self._hire(self._workspace)
        self._set_rules(settings)

    def _hire(self, workspace: Workspace) -> Any:
        """Return what carries out the phases: its `lead` does one or more, and returns the last."""
        return ThreadTeam(self._tasks, run_phases, workspace)

    def _set_rules(self, settings: GrowthSettings) -> None:
        self._workspace.rules[0] = tuple(getattr(settings, name) for name in RULES.names or ())
        self._settings = settings

    def _require_finite(self, output: int) -> None:
        gradients = self._gradients[output : output + self._width]
        bad = np.flatnonzero(~np.isfinite(gradients).all(axis=(0, 2)))
        first_row, all_rows = self._workers.place(gradients.shape[1])
        counts, firsts = zip(*self._workers.gather((len(bad), bad[:1] + first_row)), strict=True)
        if sum(counts):
            raise GradientError(
                f"The gradient or hessian is not finite in {sum(counts)} of {all_rows} rows "
                f"(first at row {np.concatenate(firsts)[0]}). Check the objective, and rescale "
                "labels or weights that are near the float32 limit."
            )
