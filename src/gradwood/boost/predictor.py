"""Predictions from a model, with none of the code that trains one."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from gradwood.boost.model.linear import LinearModel
from gradwood.boost.model.model import BoostedModel, ModelBody
from gradwood.boost.model.tree_ensemble import ALL_TREES, TreeRange
from gradwood.boost.objectives.base import Objective
from gradwood.boost.objectives.table import get_objective
from gradwood.matrix.forms import Matrix
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.predict.forest import Forest


class Predictor:
    """A snapshot of a model. Its answers never change, and any number of threads may share it.

    x      float32, with the model's columns and codes. Absent trailing columns are missing.
    start  (n_rows, n_outputs) float32 margins before any round, in place of the base score
    """

    def __init__(self, model: BoostedModel, objective: Objective | None = None) -> None:
        self.model = model.copy()
        self.objective = objective or _saved_objective(model)
        score = np.full(model.n_outputs, model.base_score, np.float32)
        self.base_margin = base_margin(model.body, score, self.objective)

    @cached_property
    def scorer(self) -> Forest | LinearModel:
        return self.model.body.scorer(self.model.n_outputs, self.model.n_features)

    def starting_margins(self, start: Array | None, n_rows: int) -> Array:
        """Return a new (n_rows, n_outputs) array of the margins before any round."""
        if start is None:
            return self.base_margin.copy() if n_rows == 1 else self.base_margin.repeat(n_rows, 0)
        check_base_margin(start, (n_rows, self.model.n_outputs))
        return start.copy()

    def margins(
        self, x: Matrix, threads: int = 1, start: Array | None = None, span: TreeRange = ALL_TREES
    ) -> Array:
        """Return the raw sums, (n_rows, n_outputs)."""
        margin = self.starting_margins(start, x.shape[0])
        self.scorer.add_margins(x, margin, span[0], span[1], threads)
        return margin

    def outputs(self, x: Matrix, threads: int = 1) -> Array:
        """Return the margins through the objective's link."""
        return self.objective.transform(self.margins(x, threads), threads)

    @cached_property
    def of_one_row(self) -> Callable[[Array], Array] | None:
        """`outputs` as a (1,) array, for a contiguous row. Most of that call's time is Python's.

        It is None unless the model is a forest with one output.
        """
        has_plain_link = type(self.objective).transform is Objective.transform
        if not (isinstance(self.scorer, Forest) and self.model.n_outputs == 1 and has_plain_link):
            return None
        start, add, link = (
            self.base_margin[0],
            self.scorer.row_adder(),
            self.objective.link.in_place(),
        )

        def output(row: Array) -> Array:
            add(row, margin := start.copy())
            if link is not None:
                link(margin)
            return margin

        return output

    def contributions(
        self,
        x: Matrix,
        threads: int = 1,
        start: Array | None = None,
        span: TreeRange = ALL_TREES,
        approximate: bool = False,
        pairwise: bool = False,
    ) -> Array:
        """Return SHAP values, (n_rows, n_outputs, n_features + 1), with the bias last.

        With `pairwise` they are interaction values, on one more axis of n_features + 1.
        """
        margin = self.starting_margins(start, x.shape[0])
        explain = self.scorer.interactions if pairwise else self.scorer.contributions
        values = explain(x, *span, threads, approximate)
        (values[..., -1, -1] if pairwise else values[..., -1])[...] += margin
        return values

    def contributions_against(
        self,
        x: Matrix,
        background: Matrix,
        threads: int = 1,
        start: Array | None = None,
        span: TreeRange = ALL_TREES,
    ) -> Array:
        """As `contributions`, but interventional: the bias is the background's mean margin."""
        if not background.shape[0]:
            raise GradwoodError("The background data has 0 rows. Give it at least one.")
        values = self.scorer.contributions_against(x, background, *span, threads)
        zeros = np.zeros((background.shape[0], self.model.n_outputs), np.float32)
        mean = self.margins(background, threads, zeros, span).mean(axis=0, dtype=np.float64)
        values[..., -1] = self.starting_margins(start, x.shape[0]) + mean
        return values

    def leaves(self, x: Matrix, threads: int = 1, span: TreeRange = ALL_TREES) -> Array:
        """Return the node at which each row ends in each tree, (n_rows, n_trees) int32."""
        return self.scorer.leaves(x, *span, threads)


def _saved_objective(model: BoostedModel) -> Objective:
    objective = get_objective(model.objective, model.objective_parameters)
    objective.restore(model.objective_state)
    if (needed := objective.n_outputs(model.n_targets)) not in (1, model.n_outputs):
        raise GradwoodError(
            f"The model is damaged: {objective.name} needs {needed} output(s), and the model has "
            f"{model.n_outputs}."
        )
    return objective


def base_margin(body: ModelBody, score: Array, objective: Objective) -> Array:
    """Return the (1, n_outputs) margins that a base score stands for."""
    margin = objective.to_margin(score)[None]
    # A linear model starts every output from the first one's score, as its file has only that.
    return np.full_like(margin, margin[0, 0]) if isinstance(body, LinearModel) else margin


def check_base_margin(start: Array, shape: tuple[int, int]) -> None:
    if start.shape != shape:
        raise GradwoodError(
            f"Invalid shape of base_margin: it is {start.shape}, and the model needs {shape}."
        )
