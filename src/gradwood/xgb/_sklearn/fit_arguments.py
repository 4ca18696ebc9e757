"""Evaluation sets, objectives and metrics in scikit-learn's style, as `train` takes them."""

import inspect
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.xgb._core.matrices import DMatrix
from gradwood.xgb.objective import Objective

#: What DMatrix takes for one set of rows: data, label, weight and so on.
MatrixArguments = dict[str, Any]


#: For each field of a matrix, the arguments of `fit` that give it: for training and evaluation.
_FIELDS = {
    "weight": ("sample_weight", "sample_weight_eval_set"),
    "base_margin": ("base_margin", "base_margin_eval_set"),
    "group": ("group", "eval_group"),
    "qid": ("qid", "eval_qid"),
}


def matrix_arguments(fit: Mapping[str, Any]) -> list[MatrixArguments]:
    """Sort the arguments of `fit` into those of the training set and of each evaluation set."""
    eval_set = fit["eval_set"]
    if eval_set is not None and any(
        not isinstance(pair, tuple | list) or len(pair) != 2 for pair in eval_set
    ):
        raise GradwoodError("`eval_set` must be a list of pairs, such as [(X_valid, y_valid)].")
    sets = [{"data": X, "label": y} for X, y in eval_set or ()]
    training = {"data": fit["X"], "label": fit["y"]}
    for key, (name, argument) in _FIELDS.items():
        training[key], values = fit.get(name), fit.get(argument)
        if values is not None and len(values) != len(sets):
            raise GradwoodError(
                f"{argument}'s length does not equal `eval_set`'s length, expecting {len(sets)}, "
                f"got {len(values)}."
            )
        for index, rows in enumerate(sets):
            rows[key] = None if values is None else values[index]
    return [training, *sets]


def as_objective(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function of (labels, margins[, sample_weight]) that returns (gradients, hessians)."""
    if isinstance(function, Objective):
        return function
    takes_weights = "sample_weight" in inspect.signature(function).parameters

    def objective(margins: Array, data: DMatrix) -> Any:
        weights = data.get_weight()
        if not weights.size:
            return function(data.get_label(), margins)
        if not takes_weights:
            raise GradwoodError(
                "Custom objective doesn't have the `sample_weight` parameter, but the rows have "
                "weights. Add that parameter, and multiply the gradients and hessians by it."
            )
        return function(data.get_label(), margins, sample_weight=weights)

    return objective


def as_metric(function: Callable[..., Any], per_group: bool) -> Callable[[Array, Any], Any]:
    """Wrap a function of (labels, predictions[, sample_weight]) that returns a score."""
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)

    def over_rows(predictions: Array, data: DMatrix) -> tuple[str, float]:
        weights = data.get_weight()
        extra = {"sample_weight": weights} if weights.size else {}
        return name, function(data.get_label(), predictions, **extra)

    def over_groups(predictions: Array, data: DMatrix) -> tuple[str, float]:
        labels, weights = data.get_label(), data.get_weight()
        # A lone row can't be ranked wrongly.
        scores = [
            function(labels[start:stop], predictions[start:stop]) if stop - start > 1 else 1.0
            for start, stop in pairwise(data.get_uint_info("group_ptr"))
        ]
        return name, float(np.average(scores, weights=weights if weights.size else None))

    return over_groups if per_group else over_rows


def split_metrics(eval_metric: Any) -> tuple[list[str] | None, Callable[..., Any] | None]:
    """Return the names of built-in metrics, and the custom one."""
    if eval_metric is None:
        return None, None
    metrics = list(eval_metric) if isinstance(eval_metric, list | tuple | set) else [eval_metric]
    names = [metric for metric in metrics if isinstance(metric, str)]
    functions = [metric for metric in metrics if callable(metric)]
    if len(names) + len(functions) < len(metrics):
        raise TypeError(
            f"Invalid type for the `eval_metric`: {eval_metric!r}. Give names or a function."
        )
    if len(functions) > 1:
        raise NotImplementedError("Using multiple custom metrics is not yet supported.")
    return names or None, functions[0] if functions else None
