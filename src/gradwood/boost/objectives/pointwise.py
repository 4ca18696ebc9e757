"""Objectives whose gradient depends on one margin and one label."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from numpy import uint64

from gradwood.boost.objectives.base import Objective, ObjectiveTask, file_text
from gradwood.boost.objectives.links import GRAIN, IDENTITY, LOG, Link
from gradwood.boost.param_types import Parameter
from gradwood.metrics import Labels
from gradwood.runtime.arrays import Array
from gradwood.runtime.kernels.exp_log import ONE
from gradwood.runtime.kernels.templates import formula, specialise
from gradwood.runtime.threads import run_over_range


class LabelDomain(NamedTuple):
    """The labels that a loss is defined for."""

    description: str
    holds: Callable[[Array], Array]

    def check(self, labels: Labels, objective: str) -> None:
        labels.require(self.holds(labels.columns), objective, self.description)


FINITE = LabelDomain("finite", np.isfinite)


def _fill_rows(
    margin: Array,
    targets: Array,
    weights: Array,
    settings: Array,
    positive_weight: np.float32,
    out: Array,
    start: int,
    stop: int,
) -> None:
    """Apply a formula to the rows from start to stop.

    margin    (n_outputs, n_rows)
    targets   (n_outputs, n_rows), or (1, n_rows) to serve all outputs
    weights   (n_rows,), or empty
    settings  (n_outputs, 2), or (1, 2): the formula's setting and scale
    out       (n_outputs, 2 * n_rows)
    """
    row_weights = weights[start:stop]
    for output in range(len(margin)):
        margins = margin[output, start:stop]
        labels = targets[output % len(targets), start:stop]
        setting, scale = settings[output % len(settings), 0], settings[output % len(settings), 1]
        pairs = out[output, 2 * start : 2 * stop]
        for i in range(margins.size):
            gradient, hessian = formula(margins[i], labels[i], setting, scale)
            weight = row_weights[i] if row_weights.size else ONE
            weight *= positive_weight if labels[i] == ONE else ONE
            pairs[np.uint64(2 * i)] = gradient * weight
            pairs[np.uint64(2 * i + 1)] = hessian * weight


@dataclass
class Pointwise(Objective):
    """One output for each target. Its parameter, if it has one, is the formula's `setting`."""

    formula: Callable[..., Any]
    default_metric: str  # "{}" stands for the setting
    link: Link = IDENTITY
    domain: LabelDomain = FINITE
    parameters: Mapping[str, Sequence[Parameter]] = field(default_factory=dict)
    task: ObjectiveTask = "regression"
    starts_at_mean: bool = True  # or else one Newton step from a margin of 0

    def _prepare(self) -> None:
        setting = next(iter(self.values.values()), 0.0)
        self.default_metric = self.default_metric.format(file_text(setting))
        self._positive_weight = np.float32(self.values.get("scale_pos_weight", 1))
        self._fixed_settings = np.array([[setting, 0]], np.float32)

    def n_outputs(self, n_targets: int) -> int:
        return n_targets

    def check(self, labels: Labels) -> None:
        labels.derive(self.domain.check, self.name)

    def _settings(self, margin: Array, labels: Labels, threads: int) -> Array:
        return self._fixed_settings

    def _fill(self, margin: Array, labels: Labels, out: Array, key: uint64, threads: int) -> None:
        fill = specialise(_fill_rows, self.formula)
        settings = self._settings(margin, labels, threads)
        inputs = (margin, labels.columns, labels.row_weights, settings, self._positive_weight, out)
        grain = GRAIN // len(margin) + 1
        run_over_range(partial(fill, *inputs), labels.n_rows, threads, grain)

    def _base_score(self, labels: Labels) -> npt.ArrayLike:
        if not self.starts_at_mean or self._positive_weight != 1:
            return super()._base_score(labels)
        means = [labels.mean(column) for column in labels.columns]
        # Counts that are all zero would start from a margin of -inf.
        return [mean or 1e-6 for mean in means] if self.link is LOG else means
