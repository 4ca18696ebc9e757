"""Grow one tree at a time on a binned matrix."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Protocol

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.kernels.thread_team import ThreadTeam
from gradwood.runtime.threads import stop_if_abandoned
from gradwood.runtime.workers import current
from gradwood.trees.binning.binned_matrix import BinnedCells
from gradwood.trees.grow.gradient_sampling import sampled_by_gradient
from gradwood.trees.grow.gradient_scales import finite_scales
from gradwood.trees.grow.phases import schedule
from gradwood.trees.grow.phases.allreduce import all_reduce
from gradwood.trees.grow.phases.state import Workspace, make_workspace
from gradwood.trees.grow.phases.thread_loop import run_phases
from gradwood.trees.grow.settings import GrowthSettings
from gradwood.trees.tree import NODE, Tree

_CELLS_FOR_A_THREAD = 8192
_STEPWISE_CELLS = 100_000_000  # such a tree takes long enough that Ctrl-C shouldn't wait for it
_SPINNING_ROWS = 100_000  # with more rows, the work between trees wants the cores for itself
_FIRST_CAPACITY = 1023


class Runner(Protocol):
    """Carries out the phases of growth: a ThreadTeam on the CPU, or a GPU's DeviceRunner."""

    def run(self, keep_spinning: bool) -> int:
        """Plan and carry out one phase or more, and return the last."""

    def stop_spinning(self) -> None:
        """Undo `keep_spinning`."""


class TreeBuilder:
    """A workspace, and the threads that grow one tree at a time in it."""

    def __init__(
        self, cells: BinnedCells, gradients: Array, margin: Array, width: int, threads: int
    ) -> None:
        self._cells, self._gradients, self._margin, self._width = cells, gradients, margin, width
        work = cells.by_column.size + len(cells.entries) + 64 * len(cells.edges)
        self._work = work * width
        self._tasks = max(1, min(threads, work // _CELLS_FOR_A_THREAD))
        self._settings: GrowthSettings | None = None
        self._active: tuple[Workspace, Runner] | None = None
        self._workers = current()

    def grow(
        self, settings: GrowthSettings, output: int, key: np.uint64, add_to_margin: bool
    ) -> Tree:
        if settings is not self._settings:
            self._configure(settings)
        while True:
            with self._sampled(settings, output, key):
                if self._run_phases(settings, output, key, add_to_margin) == schedule.DONE:
                    return self._finished_tree()
            self._configure(settings, 4 * len(self.workspace.nodes.tree))

    def _sampled(
        self, settings: GrowthSettings, output: int, key: np.uint64
    ) -> AbstractContextManager[None]:
        """Draw any sample that is by gradient. A uniform one is drawn with the root."""
        if not settings.gradient_sampling:
            return nullcontext()
        gradients, kept = self._gradients[output : output + self._width], self.workspace.rows.order
        parallel = self._workers, self._tasks
        return sampled_by_gradient(gradients, kept, settings.subsample, key, *parallel)

    def _run_phases(
        self, settings: GrowthSettings, output: int, key: np.uint64, add_to_margin: bool
    ) -> int:
        """Return DONE or OUT_OF_NODES."""
        assert self._active
        (w, runner), (n_outputs, n_rows, _) = self._active, self._gradients.shape
        state = w.state[0]
        state["output"], state["key"], state["phase"] = output, int(key) >> 1, schedule.START
        state["add_to_margin"] = add_to_margin
        has_work_between = settings.gradient_sampling or settings.number_leaves
        is_followed = output + self._width < n_outputs and not has_work_between
        keep_spinning = n_rows * n_outputs < _SPINNING_ROWS or is_followed
        while (phase := runner.run(keep_spinning or self._stepwise)) < schedule.DONE:
            stop_if_abandoned()
            if self._workers.size > 1:
                all_reduce(w, phase, self._workers)
        if phase != schedule.DONE or not keep_spinning:
            runner.stop_spinning()
        if phase == schedule.NOT_FINITE:
            self._require_finite(output)
        return phase

    def _finished_tree(self) -> Tree:
        state, nodes = self.workspace.state[0], self.workspace.nodes
        count = state["n_nodes"]
        tree = self._node_bytes[: count * NODE.itemsize].copy().view(NODE)
        values, weights = nodes.values[:count].copy(), nodes.weights[:count].copy()
        return Tree(tree, values, weights, nodes.categories[: state["n_codes"]].copy())

    def _configure(self, settings: GrowthSettings, capacity: int = 0) -> None:
        """Take on new settings. Allocate if `capacity` is given or more than `eta` has changed."""
        old = self._settings
        if capacity or old is None or replace(settings, eta=old.eta) != old:
            max_leaves = min(settings.max_leaves or 2**31, 2 ** min(settings.max_depth or 31, 31))
            capacity = capacity or min(2 * max_leaves + 1, _FIRST_CAPACITY)
            # The old buffers go first. If the new ones don't fit, the next tree starts over.
            self._active = self._settings = None
            buffers = self._cells, self._gradients, self._margin, self._width
            w = make_workspace(*buffers, settings, capacity, self._tasks, self._workers)
            slow = self._work * (1 + capacity // 1024) > _STEPWISE_CELLS
            w.state["stepwise"] = self._stepwise = slow or self._workers.size > 1
            self._node_bytes = w.nodes.tree.view(np.uint8)  # far quicker to copy
            self._active = w, self._make_runner(w)
        assert self._active
        params, self._settings = self._active[0].criteria.params, settings
        params[0] = tuple(getattr(settings, name) for name in params.dtype.names or ())
        if settings.min_data_in_leaf:
            hessians = self._active[0].rows.counts.view(np.float32)[1::2]
            hessians[:] = 1 if settings.counted_rows is None else settings.counted_rows

    def _make_runner(self, workspace: Workspace) -> Runner:
        return ThreadTeam(self._tasks, run_phases, workspace)

    def _require_finite(self, output: int) -> None:
        finite_scales(self._gradients[output : output + self._width], self._workers, self._tasks)

    @property
    def workspace(self) -> Workspace:
        """The state that the latest tree left."""
        assert self._active
        return self._active[0]
