"""The base class of objectives."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import chain
from types import MappingProxyType
from typing import Any, Literal, Self

import numpy as np
import numpy.typing as npt
from numpy import uint64

from gradwood.boost.objectives.links import IDENTITY, Link
from gradwood.boost.param_types import Parameter, as_text
from gradwood.metrics import Labels
from gradwood.metrics.sums import block_sum
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.errors import GradwoodError

ObjectiveTask = Literal["regression", "binary", "multiclass", "ranking", "survival"]

NO_KEY = np.uint64(0)


def in_block(block: str, *parameters: Parameter) -> Mapping[str, Sequence[Parameter]]:
    """Return an objective's `parameters`, which a model file holds in an object of this name."""
    return {block: parameters}


class Objective(ABC):
    """A loss. Margins are float32 sums of trees; predictions are what `transform` makes of them.

    The table of objectives holds one of each as a template, and `configured` makes those in use.
    """

    name: str
    task: ObjectiveTask
    default_metric: str
    link: Link = IDENTITY
    #: What it reads and saves: see `in_block`. The table of parameters takes them from here.
    parameters: Mapping[str, Sequence[Parameter]] = MappingProxyType({})
    values: dict[str, Any]  # of those parameters
    is_random = False  # whether `gradients` draws from its key
    #: The levels that the outputs estimate, if they are quantiles.
    quantiles: tuple[float, ...] = ()

    def configured(self, name: str, given: Mapping[str, Any]) -> Self:
        """Return a copy that has read its parameters, from values or from text."""
        objective = copy.copy(self)
        objective.name, objective.values = name, {}
        for key, default, kind, *_ in chain(*self.parameters.values()):
            value = given.get(key)
            checked = default if value is None else kind.checked(value, f"parameter {key!r}")
            objective.values[key] = checked
        objective._prepare()
        return objective

    def _prepare(self) -> None:  # noqa: B027
        """Work out what follows from `values`."""

    @property
    def link_name(self) -> str | None:
        """The common name of the function from margins to predictions, if it has one."""
        return self.link.name

    def n_outputs(self, n_targets: int) -> int:
        """Return the number of margins for each row."""
        return 1

    @abstractmethod
    def check(self, labels: Labels) -> None:
        """Raise a GradwoodError if this loss cannot be trained on these labels.

        This runs every round, so the work goes through `labels.derive`.
        """

    def gradients(
        self, margin: Array, labels: Labels, out: Array, key: np.uint64 = NO_KEY, threads: int = 1
    ) -> None:
        """Write each row's weighted gradient and hessian.

        margin  (n_outputs, n_rows) float32
        out     (n_outputs, n_rows, 2) float32, contiguous
        key     this round's key, for an objective that draws at random
        """
        self.check(labels)
        shape = (self.n_outputs(labels.n_targets), labels.n_rows)
        if margin.shape != shape or out.shape != (*shape, 2):
            raise GradwoodError(
                f"{self.name} with these labels needs {shape[0]} output(s) for each of {shape[1]} "
                f"rows, but the model gives {margin.shape[0]} for each of {margin.shape[-1]}."
            )
        assert out.flags.c_contiguous and out.dtype == np.float32
        if labels.workers.size > 1 and self._couples_all_rows(labels):
            all_pairs = np.empty((shape[0], labels.all_rows, 2), np.float32)
            self.gradients(labels.gathered(margin), labels.all_labels, all_pairs, key, threads)
            out[:] = all_pairs[:, labels.first_row :][:, : labels.n_rows]
        elif labels.all_rows:  # a worker with no rows still takes part in the sums
            pairs = out.reshape(shape[0], 2 * shape[1])
            self._fill(read_only(margin, np.float32), labels, pairs, key, threads)

    def _couples_all_rows(self, labels: Labels) -> bool:
        """Whether a row's gradient depends on all the others, so that workers must gather them."""
        return False

    @abstractmethod
    def _fill(self, margin: Array, labels: Labels, out: Array, key: uint64, threads: int) -> None:
        """As `gradients`, with all checked. out[k, 2 * row] is a gradient; its hessian is next."""

    def estimate_base_score(self, labels: Labels) -> Array:
        """Return the float32 prediction, one for each output, that boosting starts from."""
        self.check(labels)
        if not labels.total_weight > 0:
            return np.full(self.n_outputs(labels.n_targets), 0.5, np.float32)
        return np.asarray(self._base_score(labels), np.float32)

    def _base_score(self, labels: Labels) -> npt.ArrayLike:
        start = np.zeros(self.n_outputs(labels.n_targets), np.float32)
        return self.link.apply(self._newton_step(labels, start), 1)

    def _newton_step(self, labels: Labels, start: Array) -> Array:
        """Return -ΣG / ΣH for each output, where every row has the margins `start`."""
        margin = scratch.zeros((len(start), labels.n_rows), np.float32)
        margin[:] = start[:, None]
        out = scratch.zeros((*margin.shape, 2), np.float32)
        self.gradients(margin, labels, out)
        sums = [[block_sum(part, labels.workers) for part in pairs.T] for pairs in out]
        return np.array([-g / max(h, 1e-6) for g, h in sums], np.float32)

    def to_margin(self, base_score: npt.ArrayLike) -> Array:
        """Return the float32 margins that a base score stands for."""
        return self.link.backward(np.array(base_score, np.float32).reshape(-1))

    def transform(self, margin: Array, threads: int = 1) -> Array:
        """Return predictions for (n_rows, n_outputs) margins, which may be returned themselves."""
        return self.link.apply(margin, threads)

    def transform_for_metrics(self, margin: Array, threads: int = 1) -> Array:
        """As `transform`, but in the form that this objective's metrics score."""
        return self.transform(margin, threads)

    def saved_state(self) -> dict[str, Any]:
        """Return what the model file's "objective" holds beside the name."""
        return {
            block: {parameter.name: file_text(self.values[parameter.name]) for parameter in listed}
            for block, listed in self.parameters.items()
        }

    def restore(self, saved: Mapping[str, Any]) -> None:  # noqa: B027
        """Take back what training learned, from an earlier `saved_state()`."""


def file_text(value: Any) -> str:
    """Return a parameter as a model file has it. Floats get the shortest digits of a float32."""
    if isinstance(value, tuple):
        return f"[{','.join(map(file_text, value))}]"
    return str(np.float32(value)).removesuffix(".0") if isinstance(value, float) else as_text(value)
