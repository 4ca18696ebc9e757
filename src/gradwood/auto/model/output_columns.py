"""Predictions, as columns under the user's names."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gradwood.auto.model.gw_file import Contents
from gradwood.auto.model.scorer import Inputs
from gradwood.auto.model.scores.thresholds import decide
from gradwood.auto.options.threshold import parse_threshold, require_two_classes
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, Option


def probabilities(outputs: Array, positive: int = 1) -> Array:
    """Return a column for each class, from a classifier's outputs."""
    if outputs.shape[1] > 1:
        return outputs
    return np.concatenate([1 - outputs, outputs] if positive else [outputs, 1 - outputs], axis=1)


def with_offset(contents: Contents, outputs: Array) -> Array:
    """Add the target's offset. That takes float64, since float32 could not hold the sum."""
    offset = contents.encoding.offset
    return outputs.astype(np.float64) + offset if offset else outputs


def main_output(contents: Contents) -> int:
    """Return the output that stands for the model: of several quantiles, the median."""
    levels = contents.blend.first.quantiles
    return int(np.abs(np.array(levels) - 0.5).argmin()) if levels else 0


def outputs_for(contents: Contents, inputs: Inputs) -> Array:
    """Return the members' outputs, times any exposure."""
    outputs = contents.blend.predict(inputs.x)
    if inputs.exposures is None:
        return outputs
    return (outputs * inputs.exposures[:, None]).astype(np.float32)


def threshold_for(contents: Contents, given: object) -> float | None:
    """Return the threshold that was asked for, or else the model's own."""
    if given is None:
        return contents.threshold
    require_two_classes(contents.encoding.label.task)
    if (rule := parse_threshold(given)).name == "probability":
        return rule.value
    if contents.decision is None:
        cause = "This model has no record of its held-out rows to choose a threshold on. Give "
        raise GradwoodError(cause, Option("threshold"), " a probability.")
    return contents.decision.curve.choose(rule)


def predictions(contents: Contents, outputs: Array, threshold: float | None = None) -> Array:
    """Return one label or number a row; a row of numbers only for XGBoost's multiple targets."""
    if classes := contents.encoding.learnt_classes:
        names = np.array(classes, dtype=object if isinstance(classes[0], str) else None)
        return names[decide(outputs, contents.threshold if threshold is None else threshold)]
    if outputs.shape[1] > 1 and not contents.blend.first.quantiles:
        return outputs
    return with_offset(contents, outputs[:, main_output(contents)])


def bounds(contents: Contents, predicted: Array, level: float, inputs: Inputs) -> Array:
    """Return (rows, 2) conformal bounds, or say why the model has none at this level."""
    if contents.residuals is not None:
        offset = contents.encoding.offset
        return with_offset(
            contents,
            contents.residuals.bounds(predicted - offset, level, inputs.exposures, inputs.x),
        )
    if contents.training is None:
        raise GradwoodError("An interval needs held-out errors, which imported models don't keep.")
    if (task := contents.encoding.label.task) == "count":
        raise GradwoodError(
            "This model of counts is from before they had intervals. Train it again."
        )
    raise GradwoodError(
        f"An interval is for regression and counts, and this model's task is {task}."
    )


def prediction_columns(
    contents: Contents,
    inputs: Inputs,
    interval: float | None = None,
    threshold: float | None = None,
) -> dict[str, Array]:
    outputs = outputs_for(contents, inputs)
    if interval is None:
        return _columns(contents, outputs, threshold)
    predicted = predictions(contents, outputs, threshold)
    lower, upper = bounds(contents, predicted, interval, inputs).T
    return {"prediction": predicted, "lower": lower, "upper": upper}


def _columns(
    contents: Contents,
    outputs: Array,
    threshold: float | None = None,
) -> dict[str, Array]:
    predicted = predictions(contents, outputs, threshold)
    if predicted.ndim > 1:
        return _named("prediction", range(outputs.shape[1]), outputs)
    if classes := contents.encoding.label.classes:
        shares = probabilities(outputs, contents.encoding.positive)
        return {"prediction": predicted, **_named("probability", classes, shares)}
    levels = contents.blend.first.quantiles
    quantiles = _named("quantile", levels, with_offset(contents, outputs)) if levels else {}
    return {"prediction": predicted, **quantiles}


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


def held_out_columns(contents: Contents) -> dict[str, Array]:
    """Return each held-out row's position, fold and label, and its prediction from that fold."""
    if (sample := contents.sample) is None or sample.folds is None:
        cause = (
            "A model's file holds no rows, so only a model fresh from training has held-out ones."
        )
        raise GradwoodError(cause, " Train with ", Option("held_out"), " to write them to a file.")
    rows, encoding = sample.rows, contents.encoding
    numbers = rows.labels + encoding.offset
    if rows.exposures is not None:  # a rate times its exposure may miss a count by its last bit
        numbers = rows.amounts(numbers)
        numbers = np.where(np.isclose(numbers, numbers.round(), 1e-15, 0), numbers.round(), numbers)
    labels = {encoding.label.name: numbers}
    if classes := encoding.learnt_classes:
        labels = {encoding.label.name: np.array(classes)[rows.labels.astype(np.intp)]}
    if (event := encoding.event) and rows.durations is not None:
        events = np.array(event.label.classes)[
            np.where(rows.durations > 0, event.positive, 1 - event.positive)
        ]
        labels = {encoding.label.name: np.abs(rows.durations), event.label.name: events}
    places = {"row": rows.columns["source_rows"], "fold": sample.folds}
    predicted = _columns(contents, rows.amounts(sample.outputs))
    columns, order = (
        join_columns(places, join_columns(labels, predicted)),
        np.argsort(places["row"]),
    )
    return {name: values[order] for name, values in columns.items()}
