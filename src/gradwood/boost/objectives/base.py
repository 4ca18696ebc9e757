"""What every objective can do."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from gradwood.boost.objectives.links import IDENTITY, Link
from gradwood.metrics import Labels
from gradwood.metrics.sums import block_sum
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.errors import GradwoodError

Task = Literal["regression", "binary", "multiclass", "ranking", "survival"]

NO_KEY = np.uint64(0)


class Objective(ABC):
    """A loss. Margins are float32 sums of trees; predictions are what `transform` makes of them."""

    name: str
    task: Task
    default_metric: str
    link: Link = IDENTITY
    #: What the trees' max_delta_step is when the user has not set it.
    default_max_delta_step = 0.0
    #: The levels that the outputs estimate, if they are quantiles.
    quantiles: tuple[float, ...] = ()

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
            everyone = np.empty((shape[0], labels.all_rows, 2), np.float32)
            self.gradients(labels.gathered(margin), labels.all_labels, everyone, key, threads)
            out[:] = everyone[:, labels.first_row :][:, : labels.n_rows]
        elif labels.all_rows:  # a worker with no rows still takes part in the sums
            pairs = out.reshape(shape[0], 2 * shape[1])
            self._fill(read_only(margin, np.float32), labels, pairs, key, threads)

    def _couples_all_rows(self, labels: Labels) -> bool:
        """Whether a row's gradient depends on all the others, so that workers must gather them."""
        return False

    @abstractmethod
    def _fill(
        self, margin: Array, labels: Labels, out: Array, key: np.uint64, threads: int
    ) -> None:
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
        return {}

    def restore(self, saved: Mapping[str, Any]) -> None:  # noqa: B027
        """Take back whatever was learned in training from an earlier `saved_state()`."""


def file_number(value: float) -> str:
    """Return the shortest text that reads back as the same float32."""
    return str(np.float32(value)).removesuffix(".0")
