"""Objectives whose gradient depends on one margin and one label."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from gradwood.boost.objectives.base import Objective, Task, file_number
from gradwood.boost.objectives.links import GRAIN, IDENTITY, LOG, Link
from gradwood.metrics import Labels
from gradwood.metrics.settings import Parameters, number
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.exp_log import ONE
from gradwood.runtime.kernels.templates import formula, specialise
from gradwood.runtime.threads import run_over_range


class Domain(NamedTuple):
    """The labels that a loss is defined for."""

    words: str
    holds: Callable[[Array], Array]

    def check(self, labels: Labels, user: str) -> None:
        labels.require(self.holds(labels.columns), user, self.words)


FINITE = Domain("finite", np.isfinite)


class Setting(NamedTuple):
    """A loss's one parameter, and the block of the model file that holds it."""

    block: str
    name: str
    default: float
    words: str
    holds: Callable[[float], bool]


POSITIVE_WEIGHT = Setting("reg_loss_param", "scale_pos_weight", 1, "0 or more", lambda x: x >= 0)


@dataclass(frozen=True)
class Loss:
    """An entry in the table of objectives."""

    formula: Callable[..., Any]
    metric: str  # "{}" stands for the setting
    link: Link = IDENTITY
    domain: Domain = FINITE
    setting: Setting | None = None
    task: Task = "regression"
    starts_at_mean: bool = True  # or else one Newton step from a margin of 0

    def __call__(self, name: str, parameters: Parameters) -> Objective:
        return Pointwise(name, parameters, self)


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
        truth = targets[output % len(targets), start:stop]
        setting, scale = settings[output % len(settings), 0], settings[output % len(settings), 1]
        pairs = out[output, 2 * start : 2 * stop]
        for i in range(margins.size):
            gradient, hessian = formula(margins[i], truth[i], setting, scale)
            weight = row_weights[i] if row_weights.size else ONE
            weight *= positive_weight if truth[i] == ONE else ONE
            pairs[np.uint64(2 * i)] = gradient * weight
            pairs[np.uint64(2 * i + 1)] = hessian * weight


class Pointwise(Objective):
    """One output for each target."""

    def __init__(self, name: str, parameters: Parameters, loss: Loss) -> None:
        self.name, self.task, self.link, self._loss = name, loss.task, loss.link, loss
        self._setting = 0.0
        if setting := loss.setting:
            self._setting = number(parameters, setting.name, setting.default)
            if not setting.holds(self._setting):
                raise GradwoodError(
                    f"{name} needs a {setting.name} that is {setting.words}, not {self._setting:g}."
                )
            if setting.name == "max_delta_step":
                self.default_max_delta_step = self._setting
        self.default_metric = loss.metric.format(file_number(self._setting))
        self._positive_weight = np.float32(self._setting if setting is POSITIVE_WEIGHT else 1)
        self._fixed_settings = np.array([[self._setting, 0]], np.float32)

    def n_outputs(self, n_targets: int) -> int:
        return n_targets

    def check(self, labels: Labels) -> None:
        labels.derive(self._loss.domain.check, self.name)

    def _settings(self, margin: Array, labels: Labels, threads: int) -> Array:
        return self._fixed_settings

    def _fill(
        self, margin: Array, labels: Labels, out: Array, key: np.uint64, threads: int
    ) -> None:
        fill = specialise(_fill_rows, self._loss.formula)
        settings = self._settings(margin, labels, threads)
        inputs = (margin, labels.columns, labels.row_weights, settings, self._positive_weight, out)
        grain = GRAIN // len(margin) + 1
        run_over_range(
            lambda start, stop: fill(*inputs, start, stop), labels.n_rows, threads, grain
        )

    def _base_score(self, labels: Labels) -> npt.ArrayLike:
        if not self._loss.starts_at_mean or self._positive_weight != 1:
            return super()._base_score(labels)
        means = [labels.mean(column) for column in labels.columns]
        # Counts that are all zero would start from a margin of -inf.
        return [mean or 1e-6 for mean in means] if self.link is LOG else means

    def saved_state(self) -> dict[str, Any]:
        setting = self._loss.setting
        return {setting.block: {setting.name: file_number(self._setting)}} if setting else {}
