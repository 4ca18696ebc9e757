"""Rounds and predictions on a GPU. Import this only after `require_gpu`."""

from functools import cached_property
from typing import Any

import numpy as np
from numba import cuda

from gradwood.boost.data.dataset import Dataset
from gradwood.boost.engine.boosters import TreeBooster
from gradwood.boost.engine.ensemble import Ensemble, MatrixCache
from gradwood.boost.model.model import ModelData
from gradwood.boost.objectives.cuda import gradient_filler, transform
from gradwood.boost.params.resolved import Configuration
from gradwood.debug.boosting import RoundWatcher
from gradwood.runtime.arrays import Array
from gradwood.trees.cuda import require_one_worker
from gradwood.trees.cuda.bins import DeviceBins
from gradwood.trees.cuda.compiling import Kernel
from gradwood.trees.cuda.grower import DeviceGrower
from gradwood.trees.cuda.matrix import DeviceMatrix, in_kind
from gradwood.trees.cuda.memory import empty, upload
from gradwood.trees.cuda.traverse import add_margins
from gradwood.trees.grow.grower import GradientError
from gradwood.trees.predict.forest import Forest


class DeviceBooster(TreeBooster):
    """A TreeBooster whose margins stay on the device until the host asks for them."""

    _bins_class, _grower_class = DeviceBins, DeviceGrower
    _grower: Any

    def _prepare(self, ensemble: Ensemble, cache: MatrixCache, data: Dataset) -> None:
        require_one_worker()
        super()._prepare(ensemble, cache, data)
        self._labels = data.labels

    @cached_property
    def _fill_gradients(self) -> Any:
        buffers = self._grower.device_margin, self._grower.device_gradients
        return gradient_filler(self.configuration.objective, self._labels, *buffers)

    def step_alone(self, ensemble: Ensemble, cache: MatrixCache) -> bool:
        if self.configuration.drops or self._revisers or self._fill_gradients is None:
            return False
        self._send_margins(ensemble, cache)
        self._fill_gradients()
        try:
            super().step(ensemble, cache, None)
        except GradientError:  # the host does the round again, and can say which rows are at fault
            return False
        return True

    def step(self, ensemble: Ensemble, cache: MatrixCache, watcher: RoundWatcher | None) -> None:
        if cache.rounds == ensemble.model.n_rounds:
            self._send_margins(ensemble, cache)
        self._grower.send_gradients()
        super().step(ensemble, cache, watcher)

    def _send_margins(self, ensemble: Ensemble, cache: MatrixCache) -> None:
        ours = self._grower.device_margin
        if cache.on_device is not ours or cache.rounds != ensemble.model.n_rounds:
            ours.copy_to_device(ensemble.margins(cache, self.configuration.threads))
            cache.on_device = ours


def add_trees(model: ModelData, x: Any, margin: Array, begin: int) -> None:
    """Add the trees from `begin` on to (n_outputs, n_rows) margins on the host."""
    if begin < len(model.trees):
        trees, outputs = model.trees[begin:], model.tree_outputs[begin:]
        scales = model.tree_scales and model.tree_scales[begin:]
        forest = Forest(trees, outputs, model.n_outputs, model.n_features, scales)
        there = upload(margin)
        add_margins(forest, x, there, 0, None)
        there.copy_to_host(margin)


def predict(
    ensemble: Ensemble,
    configuration: Configuration,
    x: Any,
    own_margin: Array | None,
    trees: tuple[int, int | None],
    transformed: bool,
    strict_shape: bool,
) -> Any:
    """Return margins or values, as the sort of array that `x` came from."""
    n_rows, objective = x.shape[0], configuration.objective
    if own_margin is None:
        margin = empty((ensemble.model.n_outputs, n_rows), np.float32)
        _fill_columns.over(n_rows, upload(ensemble.base_margin), margin)
    else:
        margin = upload(ensemble.starting_margins(own_margin, n_rows).T.copy())
    add_margins(ensemble.forest(), x, margin, *trees)
    values = transform(objective, margin) if transformed else margin
    if values is None:
        by_row = objective.transform(margin.copy_to_host().T.copy(), configuration.threads)
        values = upload(by_row.T.copy())
    width = values.shape[0]
    if strict_shape or width > 1:
        result = empty((n_rows, width), np.float32)
        _transpose.over(n_rows, values, result)
    else:
        result = values.reshape(n_rows) if n_rows else empty((0,), np.float32)
    return in_kind(result, x.source) if isinstance(x, DeviceMatrix) else result.copy_to_host()


@Kernel
def _fill_columns(row: Array, out: Array) -> None:
    for column in range(cuda.grid(1), out.shape[1], cuda.gridsize(1)):
        for k in range(len(out)):
            out[k, column] = row[0, k]


@Kernel
def _transpose(values: Array, out: Array) -> None:
    for row in range(cuda.grid(1), len(out), cuda.gridsize(1)):
        for k in range(len(values)):
            out[row, k] = values[k, row]
