"""Base classes for custom objectives that want to know the round."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from gradwood.boost.data.dmatrix import DMatrix
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError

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
        """Return None, or `grad` and `hess` unchanged. Anything else is refused."""
        return None


def with_round(objective: Objective | PlainObjective) -> Callable[[int, Array, DMatrix], Any]:
    """Return either kind of objective as a function of (round, margins, training matrix)."""
    if not isinstance(objective, Objective):
        return lambda iteration, margins, dtrain: objective(margins, dtrain)
    if not isinstance(objective, TreeObjective):
        return objective

    def checked(iteration: int, margins: Array, dtrain: DMatrix) -> Any:
        gradients = objective(iteration, margins, dtrain)
        for_splits = objective.split_grad(iteration, *gradients)
        if for_splits is not None and not all(map(np.array_equal, for_splits, gradients)):
            raise GradwoodError(
                "Choosing splits by reduced gradients is not supported. Return None from "
                "`split_grad` to use the full ones."
            )
        return gradients

    return checked
