"""Rounds and predictions on a GPU. Import this only after `require_gpu`."""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numba import cuda

from gradwood.boost.data.batches import BatchedRows
from gradwood.boost.data.dataset import Dataset
from gradwood.boost.engine import predict as cpu
from gradwood.boost.engine.boosters import RoundUpdate, TreeBooster
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.objectives.cuda import gradient_filler, transform
from gradwood.boost.predictor import Predictor
from gradwood.matrix.forms import to_host
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.cuda import require_one_worker
from gradwood.trees.cuda.bins import DeviceBins
from gradwood.trees.cuda.compiling import Kernel
from gradwood.trees.cuda.grower import DeviceGrower
from gradwood.trees.cuda.matrix import DeviceMatrix, as_type_of
from gradwood.trees.cuda.memory import empty, upload
from gradwood.trees.cuda.traverse import add_margins
from gradwood.trees.grow.gradient_scales import GradientError
from gradwood.trees.predict.forest import Forest

# split_projections turns refit_leaves on, so it is named first.
_CPU_ONLY = ("min_data_in_leaf", "split_projections", "refit_leaves")
_NO_KERNEL = "Leaves and SHAP values are computed on the CPU, even with device='cuda'."


class DeviceBooster(TreeBooster):
    """A TreeBooster whose margins stay on the device until the host asks for them."""

    _bins_class, _grower_class = DeviceBins, DeviceGrower
    _grower: Any

    def _prepare(self, model: BoostedModel, data: Dataset) -> None:
        require_one_worker()
        for name in filter(self.configuration.values.get, _CPU_ONLY):
            raise GradwoodError(f"{name} does not run on a GPU. Leave it out, or set device='cpu'.")
        super()._prepare(model, data)
        self._labels = data.labels
        self.can_fuse = not (self.configuration.drops or self._revisers)

    @cached_property
    def _fill_gradients(self) -> Callable[[], None] | None:
        buffers = self._grower.device_margin, self._grower.device_gradients
        return gradient_filler(self.configuration.objective, self._labels, *buffers)

    def fused_step(self, model: BoostedModel) -> RoundUpdate | None:
        if self._fill_gradients is None:
            return None
        self._send_margins()
        self._fill_gradients()
        try:
            return super().step(model, None)
        except GradientError:  # the host does the round again, and can say which rows are at fault
            return None

    def step(self, model: BoostedModel, original: BoostedModel | None) -> RoundUpdate:
        if self.cache.rounds == model.n_rounds:
            self._send_margins()
        self._grower.send_gradients()
        return super().step(model, original)

    def _send_margins(self) -> None:
        if self.cache.on_device is not self._grower.device_margin:
            self._grower.device_margin.copy_to_device(self.cache.host_margin())
            self.cache.on_device = self._grower.device_margin


def predict(
    predictor: Predictor,
    x: Any,
    start: Array | None,
    kind: int,
    begin: int,
    end: int,
    strict_shape: bool,
    threads: int,
) -> Any:
    """As the CPU's `predict`. Margins and values come as the sort of array that `x` came from."""
    model, request = predictor.model, (kind, begin, end, strict_shape, threads)
    n_rows, span = x.shape[0], model.body.tree_range(begin, end)
    if isinstance(x, BatchedRows):
        # Bins stand in for a source that may be gone.
        if kind in cpu.SUMS and x.bins_for(model.body.trees[slice(*span)], None, threads):
            return cpu.predict(predictor, x, start, *request)
        return cpu.by_block(predict, predictor, x, start, *request)
    if kind not in cpu.SUMS:
        warnings.warn(_NO_KERNEL, UserWarning, stacklevel=3)
        return cpu.predict(predictor, to_host(x), start, *request)
    if start is None:
        margin = empty((model.n_outputs, n_rows), np.float32)
        _fill_columns.over(n_rows, upload(predictor.base_margin), margin)
    else:
        margin = upload(predictor.starting_margins(start, n_rows).T.copy())
    assert isinstance(predictor.scorer, Forest)
    add_margins(predictor.scorer, x, margin, *span)
    values = transform(predictor.objective, margin) if kind == cpu.VALUE else margin
    if values is None:
        by_row = predictor.objective.transform(margin.copy_to_host().T.copy(), threads)
        values = upload(by_row.T.copy())
    width = values.shape[0]
    if strict_shape or width > 1:
        result = empty((n_rows, width), np.float32)
        _transpose.over(n_rows, values, result)
    else:
        result = values.reshape(n_rows) if n_rows else empty((0,), np.float32)
    return as_type_of(result, x.source) if isinstance(x, DeviceMatrix) else result.copy_to_host()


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
