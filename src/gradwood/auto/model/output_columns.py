"""Predictions and SHAP values, as columns under the user's names."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gradwood.auto.model.gw_file import Contents
from gradwood.auto.model.members.trees import Trees
from gradwood.matrix.forms import Matrix, take_rows
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, Option, suggest
from gradwood.tables import Schema
from gradwood.tables.values.wording import listed

_MAX_CELLS = 2**23  # of one call's contributions, which has a cell for each class and feature


def probabilities(outputs: Array, positive: int = 1) -> Array:
    """Return a column for each class, from a classifier's outputs."""
    if outputs.shape[1] > 1:
        return outputs
    return np.hstack([1 - outputs, outputs] if positive else [outputs, 1 - outputs])


def with_offset(contents: Contents, outputs: Array) -> Array:
    """Add the target's offset. That takes float64, since float32 could not hold the sum."""
    offset = contents.encoding.offset
    return outputs.astype(np.float64) + offset if offset else outputs


def main_output(contents: Contents) -> int:
    """Return the output that stands for the model: of several quantiles, the median."""
    levels = contents.blend.first.quantiles
    return int(np.abs(np.array(levels) - 0.5).argmin()) if levels else 0


def predictions(contents: Contents, outputs: Array) -> Array:
    """Return one label or number a row; a row of numbers only for XGBoost's multiple targets."""
    if classes := contents.encoding.label.classes:
        names = np.array(classes, dtype=object if isinstance(classes[0], str) else None)
        return names[probabilities(outputs, contents.encoding.positive).argmax(axis=1)]
    if outputs.shape[1] > 1 and not contents.blend.first.quantiles:
        return outputs
    return with_offset(contents, outputs[:, main_output(contents)])


def bounds(contents: Contents, predicted: Array, level: float) -> Array:
    """Return (rows, 2) conformal bounds, or say why the model has none at this level."""
    if contents.residuals is not None:
        offset = contents.encoding.offset
        return with_offset(contents, contents.residuals.bounds(predicted - offset, level))
    if contents.training is None:
        raise GradwoodError("An interval needs held-out errors, which imported models don't keep.")
    task = contents.encoding.label.task
    raise GradwoodError(f"An interval is for regression, and this model's task is {task}.")


def prediction_columns(contents: Contents, x: Matrix, interval: float | None) -> dict[str, Array]:
    outputs = contents.blend.predict(x)
    predicted = predictions(contents, outputs)
    if interval is not None:
        lower, upper = bounds(contents, predicted, interval).T
        return {"prediction": predicted, "lower": lower, "upper": upper}
    if predicted.ndim > 1:
        return _named("prediction", range(outputs.shape[1]), outputs)
    if classes := contents.encoding.label.classes:
        shares = probabilities(outputs, contents.encoding.positive)
        return {"prediction": predicted, **_named("probability", classes, shares)}
    levels = contents.blend.first.quantiles
    quantiles = _named("quantile", levels, with_offset(contents, outputs)) if levels else {}
    return {"prediction": predicted, **quantiles}


def contributions(schema: Schema, trees: Trees, x: Matrix) -> Array:
    """Return SHAP values as (rows, outputs, used columns + baseline)."""
    names, owners = used_columns(schema)
    by_feature = trees.contributions(x)
    if owners == list(range(len(owners))):
        return by_feature
    by_column = np.zeros((*by_feature.shape[:2], len(names) + 1), np.float32)
    for feature, column in enumerate([*owners, len(names)]):
        by_column[:, :, column] += by_feature[:, :, feature]
    return by_column


def used_columns(schema: Schema) -> tuple[list[str], list[int]]:
    """Return the columns that the model uses, and the position among them of each feature's."""
    positions: dict[str, int] = {}
    owners = [positions.setdefault(feature.column, len(positions)) for feature in schema.features]
    return list(positions), owners


def explanation_columns(contents: Contents, x: Matrix, output: Any) -> dict[str, Array]:
    """Explain `output`: by default the positive class of two, or the predicted one of several."""
    trees = contents.blend.only_trees("explain")
    outputs = trees.predict(x)
    label, positive = contents.encoding.label, contents.encoding.positive
    choices = label.classes or trees.quantiles or range(outputs.shape[1])
    if output is not None:
        chosen = np.full(len(outputs), _find_output(output, choices))
    elif label.task == "multiclass":
        chosen = outputs.argmax(axis=1)
    else:
        chosen = np.full(len(outputs), positive if label.classes else main_output(contents))

    names, _ = used_columns(contents.encoding.schema)
    values = np.empty((len(outputs), len(names) + 1), np.float32, order="F")
    step = max(1, _MAX_CELLS // (outputs.shape[1] * (trees.model.n_features + 1)))
    for start in range(0, len(outputs), step):
        rows = np.arange(start, min(start + step, len(outputs)))
        part = contributions(contents.encoding.schema, trees, take_rows(x, rows))
        if label.task == "binary":  # one class's log-odds are minus the other's
            values[rows] = part[:, 0] * np.where(chosen[rows, None] == positive, 1, -1)
        else:
            values[rows] = part[rows - start, chosen[rows]]

    predicted = predictions(contents, outputs)
    leading = {"prediction": predicted if predicted.ndim == 1 else outputs[:, chosen[:1]].ravel()}
    if len(choices) > 1:
        leading["explained"] = np.array(choices, predicted.dtype if label.classes else None)[chosen]
    leading["baseline"] = with_offset(contents, values[:, -1])
    return join_columns(leading, dict(zip(names, values.T, strict=False)))


def join_columns(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Join two sets of columns. Where names clash, the first set's gains an underscore."""
    columns = {}
    for name, values in first.items():
        while name in second or name in columns:
            name += "_"
        columns[name] = values
    return {**columns, **second}


def _named(prefix: str, names: Iterable[Any], matrix: Array) -> dict[str, Array]:
    return {f"{prefix}_{name}": values for name, values in zip(names, matrix.T, strict=True)}


def _find_output(output: Any, choices: Sequence[Any]) -> int:
    names = [str(choice) for choice in choices]
    if str(output) not in names:
        cause = f"The model has no class or output {output!r}.{suggest(str(output), names)}"
        advice = f" It has {listed(names, 10, str)}. To name a file, use "
        raise GradwoodError(cause, advice, Option("out"), ".")
    return names.index(str(output))
