"""Carry out the grower's phases on a GPU. The schedule, and so the tree, is the CPU's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from gradwood.runtime import scratch
from gradwood.runtime.kernels.jit import compiled_for, kernel
from gradwood.trees.cuda.bins import DeviceBins
from gradwood.trees.cuda.histogram import DeviceHistograms
from gradwood.trees.cuda.memory import DeviceArray, empty
from gradwood.trees.cuda.partition import DevicePartition
from gradwood.trees.cuda.split import DeviceSearch
from gradwood.trees.grow.builder import Runner, TreeBuilder
from gradwood.trees.grow.phases import schedule
from gradwood.trees.grow.phases.state import Workspace
from gradwood.trees.grow.settings import GrowthSettings
from gradwood.trees.tree import Tree


class DeviceGrower(TreeBuilder):
    """A Grower that reads `device_gradients` (n_outputs, 2 * n_rows) and adds to `device_margin`.

    `gradients` and `margin` are their counterparts on the host, which the caller copies as needed.
    """

    def __init__(
        self, binned: DeviceBins, n_outputs: int, vector_leaves: bool = False, threads: int = 1
    ) -> None:
        self._binned, n_rows = binned, binned.shape[0]
        self.gradients = scratch.zeros((n_outputs, n_rows, 2), np.float32, rewritten=True)
        self.margin = scratch.zeros((n_outputs, n_rows), np.float32, rewritten=True)
        self._pairs = empty((n_outputs, n_rows), np.uint64)
        self._flat_gradients = self._pairs.reshape(n_outputs * n_rows).view(np.float32)
        self.device_gradients = self._flat_gradients.reshape(n_outputs, 2 * n_rows)
        self.device_margin = empty((n_outputs, n_rows), np.float32)
        width = n_outputs if vector_leaves else 1
        super().__init__(binned.cells, self.gradients, self.margin, width, 1)

    def send_gradients(self) -> None:
        """Copy the host's gradients to the device."""
        self._flat_gradients.copy_to_device(self.gradients.reshape(-1))

    def grow_round(
        self, settings: GrowthSettings, keys: Sequence[Sequence[np.uint64]], add_to_margin: bool
    ) -> list[Tree]:
        """As `Grower.grow_round`."""
        requests = ((output, key) for output, output_keys in enumerate(keys) for key in output_keys)
        return [self.grow(settings, output, key, add_to_margin) for output, key in requests]

    @contextmanager
    def _sampled(self, settings: GrowthSettings, output: int, key: np.uint64) -> Iterator[None]:
        """A sample by gradient is drawn on the host. The device gets zeros for the other rows."""
        if not settings.gradient_sampling:
            yield
            return
        self._flat_gradients.copy_to_host(self.gradients.reshape(-1))
        try:
            with super()._sampled(settings, output, key):
                is_kept = self.workspace.rows.order[:, None] != 0
                for k in range(output, output + self._width):
                    sample = np.where(is_kept, self.gradients[k], np.float32(0))
                    self.device_gradients[k].copy_to_device(sample.reshape(-1))
                yield
        finally:
            self.send_gradients()

    def _require_finite(self, output: int) -> None:
        self._flat_gradients.copy_to_host(self.gradients.reshape(-1))
        super()._require_finite(output)

    def _make_runner(self, workspace: Workspace) -> Runner:
        return DeviceRunner(workspace, self._binned, self._pairs, self.device_margin)


class DeviceRunner:
    """Does what the CPU's threads would. To the schedule, the device is one shard and one task."""

    def __init__(
        self, w: Workspace, bins: DeviceBins, gradients: DeviceArray, margin: DeviceArray
    ) -> None:
        rows = w.rows._replace(spans=w.rows.spans[:2].copy(), exponents=w.rows.exponents[:1].copy())
        self._w = w = w._replace(rows=rows)
        self._rows = DevicePartition(w, bins.columns, gradients, margin)
        self._histograms = DeviceHistograms(w, bins, gradients)
        self._search = DeviceSearch(w, bins.columns.features, self._histograms.sums)
        self._advance = compiled_for(_advance, w)

    def run(self, keep_spinning: bool) -> int:
        """Plan the next phase, carry it out, and return it."""
        self._advance(self._w)
        state = self._w.state[0]
        phase, output = int(state["phase"]), int(state["output"])
        if phase == schedule.INIT_ROOT:
            self._rows.start(output, int(state["key"]))
        elif phase == schedule.HISTOGRAM and state["n_jobs"]:
            self._histograms.fill(self._rows.order, output, int(state["n_jobs"]))
        elif phase == schedule.SEARCH and state["n_batch"]:
            self._search.run(int(state["n_batch"]), int(state["key"]))
        elif phase == schedule.PARTITION:
            self._rows.partition(int(state["first_new"]), int(state["n_nodes"]))
        elif phase == schedule.ADD_LEAVES:
            self._rows.add_leaves(output, int(state["n_nodes"]))
        return phase

    def stop_spinning(self) -> None:
        """It has no threads that wait."""


@kernel
def _advance(w: Workspace) -> None:
    schedule.advance(w)
