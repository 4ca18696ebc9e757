"""Grow each round's trees on a binned matrix."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array
from gradwood.runtime.threads import run_queue
from gradwood.runtime.workers import current
from gradwood.trees.binning.binned_matrix import BinnedCells, BinnedMatrix
from gradwood.trees.grow.builder import TreeBuilder
from gradwood.trees.grow.gradient_scales import finite_scales
from gradwood.trees.grow.leaf_refit import add_values, refit_leaves
from gradwood.trees.grow.projection import directions, project
from gradwood.trees.grow.settings import GrowthSettings
from gradwood.trees.tree import Tree

_BY_CLASS_ROWS = 200_000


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
        buffers = binned.cells, self.gradients, self.margin
        n_builders, team_size = (threads, 1) if by_class else (1, threads)
        self._arguments, self._n_builders = (*buffers, width, team_size), n_builders
        self._builders: list[TreeBuilder | RefittingBuilder] = []

    def grow_round(
        self, settings: GrowthSettings, keys: Sequence[Sequence[np.uint64]], add_to_margin: bool
    ) -> list[Tree]:
        """Return a tree for each of keys[output], output by output. Vector leaves are one output.

        A key decides the rows and features that its tree samples.
        """
        trees: list[list[Tree]] = [[] for _ in keys]
        self._make_builders(RefittingBuilder if settings.refit_leaves else TreeBuilder)

        def grow_output(builder: TreeBuilder | RefittingBuilder, output: int) -> None:
            for key in keys[output]:
                trees[output].append(builder.grow(settings, output, key, add_to_margin))

        jobs = [partial(grow_output, builder) for builder in self._builders]
        run_queue(jobs, deque(range(len(keys))))
        return [tree for of_output in trees for tree in of_output]

    def grow_on(
        self, given: Array, settings: GrowthSettings, keys: Sequence[np.uint64], add_to_margin: bool
    ) -> list[Tree]:
        """Return a tree of all outputs for each key, split on `given` (columns, n_rows, 2)."""
        self._make_builders(RefittingBuilder)
        builder = self._builders[0]
        assert isinstance(builder, RefittingBuilder)
        return [builder.grow(settings, 0, key, add_to_margin, given) for key in keys]

    def _make_builders(self, kind: "type[TreeBuilder | RefittingBuilder]") -> None:
        if not (self._builders and isinstance(self._builders[0], kind)):
            self._builders = [kind(*self._arguments) for _ in range(self._n_builders)]


class RefittingBuilder:
    """Chooses splits on a sample of the rows, and then sets leaves from all the gradients.

    Splits may also see stand-ins for the outputs: a few random sums of them, or the caller's own.
    """

    def __init__(
        self, cells: BinnedCells, gradients: Array, margin: Array, width: int, threads: int
    ) -> None:
        self._cells, self._gradients, self._margin, self._width = cells, gradients, margin, width
        self._threads, self._workers = threads, current()
        self._settings: GrowthSettings | None = None
        self._n_columns = -1

    def grow(
        self,
        settings: GrowthSettings,
        output: int,
        key: np.uint64,
        add_to_margin: bool,
        given: Array | None = None,
    ) -> Tree:
        count = settings.split_projections if settings.split_projections < self._width else 0
        self._configure(settings, count if given is None else len(given))
        outputs, parallel = slice(output, output + self._width), (self._workers, self._threads)
        gradients = self._gradients[outputs]
        scales = finite_scales(gradients, *parallel)
        if given is not None:
            self._stand_ins[:] = given
        elif count:
            project(gradients, directions(self._width, count, key), self._stand_ins, self._threads)
        first = 0 if self._n_columns else output
        tree = self._builder.grow(self._for_splits, first, key, add_to_margin=True)
        w = self._builder.workspace
        leaves, limits = w.rows.margin[0], (w.nodes.bounds, w.criteria.params)
        tree = refit_leaves(tree, leaves, gradients, scales, *limits, *parallel)
        if add_to_margin:
            add_values(tree, leaves, self._margin[outputs], self._threads)
        return tree

    def _configure(self, settings: GrowthSettings, n_columns: int) -> None:
        """With no columns of stand-ins, the builder samples the gradients where they are."""
        if n_columns != self._n_columns:
            # Though rewritten, they go to disk early: the workspace still needs its room.
            self._stand_ins = scratch.zeros((n_columns, self._margin.shape[1], 2), np.float32)
            buffers = self._stand_ins if n_columns else self._gradients, self._margin
            width = n_columns or self._width
            self._builder = TreeBuilder(self._cells, *buffers, width, self._threads)
            self._n_columns = n_columns
        if settings is not self._settings:
            self._settings, self._for_splits = settings, replace(settings, number_leaves=True)
