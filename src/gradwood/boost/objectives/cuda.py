"""Gradients and links on a GPU. Each thread runs the CPU's loop, over one row."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
from numba import cuda

from gradwood.boost.objectives import pointwise, softmax
from gradwood.boost.objectives.base import Objective
from gradwood.metrics import Labels
from gradwood.runtime.arrays import Array
from gradwood.runtime.kernels.templates import formula
from gradwood.trees.cuda.compiling import THREADS, Kernel, blocks_for, from_cpu, specialise
from gradwood.trees.cuda.memory import DeviceArray, empty, upload

_fill_classes = from_cpu(softmax._fill_rows)
_fill_probabilities = from_cpu(softmax._fill_probabilities)
_TARGETS, _WEIGHTS = attrgetter("columns"), attrgetter("row_weights")


def gradient_filler(
    objective: Objective, labels: Labels, margin: DeviceArray, out: DeviceArray
) -> Callable[[], None] | None:
    """Return what fills `out` from `margin`, or None if only the CPU can."""
    objective.check(labels)
    n_outputs, n_rows = margin.shape
    if (objective.n_outputs(labels.n_targets), labels.n_rows) != (n_outputs, n_rows):
        return None  # the CPU says what is wrong
    if isinstance(objective, softmax.Softprob):
        kernel = _class_gradients
        inputs: tuple[Any, ...] = labels.derive(_uploaded, objective._classes), _scratch(margin)
    elif type(objective) is pointwise.Pointwise:
        kernel = specialise(_gradients, from_cpu(pointwise._fill_rows, objective.formula))
        settings = upload(objective._fixed_settings), objective._positive_weight
        inputs = labels.derive(_uploaded, _TARGETS), *settings
    else:
        return None
    weights = labels.derive(_uploaded, _WEIGHTS)
    return lambda: kernel.over(n_rows, margin, weights, *inputs, out)


def _uploaded(labels: Labels, part: Callable[[Labels], Array]) -> DeviceArray:
    return upload(np.ascontiguousarray(part(labels)))


def _scratch(margin: DeviceArray) -> DeviceArray:
    """A column for each thread."""
    return empty((margin.shape[0] + 2, blocks_for(margin.shape[1]) * THREADS), np.float32)


def transform(objective: Objective, margin: DeviceArray) -> DeviceArray | None:
    """Return (n_outputs, n_rows) predictions, perhaps in `margin`, or None if only the CPU can."""
    if type(objective) is softmax.Softprob:
        out = empty(margin.shape, np.float32)
        _probabilities.over(margin.shape[1], margin, _scratch(margin), out)
        return out
    if type(objective).transform is not Objective.transform:
        return None
    if objective.link.forward is not None:
        specialise(_link, from_cpu(objective.link.forward)).over(margin.shape[1], margin)
    return margin


def _gradients(
    margin: Array, weights: Array, targets: Array, settings: Array, positive: float, out: Array
) -> None:
    for row in range(cuda.grid(1), margin.shape[1], cuda.gridsize(1)):
        formula(margin, targets, weights, settings, positive, out, row, row + 1)


def _link(margin: Array) -> None:
    for row in range(cuda.grid(1), margin.shape[1], cuda.gridsize(1)):
        for k in range(len(margin)):
            margin[k, row] = formula(margin[k, row])


@Kernel
def _class_gradients(
    margin: Array, weights: Array, classes: Array, scratch: Array, out: Array
) -> None:
    thread = cuda.grid(1)
    for row in range(thread, margin.shape[1], cuda.gridsize(1)):
        _fill_classes(margin, classes, weights, scratch[:, thread : thread + 1], out, row, row + 1)


@Kernel
def _probabilities(margin: Array, scratch: Array, out: Array) -> None:
    thread = cuda.grid(1)
    for row in range(thread, margin.shape[1], cuda.gridsize(1)):
        _fill_probabilities(margin, scratch[:, thread : thread + 1], out, row, row + 1)
