"""Base classes for custom objectives that want to know the round."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from gradwood.boost.data.dmatrix import DMatrix
from gradwood.boost.engine.round import SplitGradients
from gradwood.runtime.arrays import Array

#: (margins, training matrix) -> (gradients, hessians), with any weights already applied.
PlainObjective = Callable[[Array, Any], tuple[Any, Any]]


class Objective(ABC):
    """Pass an instance as `obj`."""

    @abstractmethod
    def __call__(self, iteration: int, y_pred: Array, dtrain: DMatrix) -> tuple[Any, Any]:
        """Return the gradients and hessians at the margins `y_pred`."""


class TreeObjective(Objective):
    """XGBoost's experimental hook for choosing splits by other gradients than the leaves'."""

    def split_grad(self, iteration: int, grad: Any, hess: Any) -> tuple[Any, Any] | None:
        """Return what splits are chosen on, each (rows,) or (rows, columns); or None for these.

        It needs multi_strategy="multi_output_tree". Leaves are set from `grad` and `hess`.
        """
        return None


def with_round(objective: Objective | PlainObjective) -> Callable[[int, Array, DMatrix], Any]:
    """Return either kind of objective as a function of (round, margins, training matrix)."""
    if not isinstance(objective, Objective):
        return lambda iteration, margins, dtrain: objective(margins, dtrain)
    if not isinstance(objective, TreeObjective):
        return objective

    def with_splits(iteration: int, margins: Array, dtrain: DMatrix) -> Any:
        gradients = objective(iteration, margins, dtrain)
        for_splits = objective.split_grad(iteration, *gradients)
        return gradients if for_splits is None else SplitGradients(gradients, for_splits)

    return with_splits
