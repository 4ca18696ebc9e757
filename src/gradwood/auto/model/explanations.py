"""SHAP values, as columns under the user's names."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gradwood.auto.model.gw_file import Contents
from gradwood.auto.model.members.trees import Trees
from gradwood.auto.model.output_columns import (
    join_columns,
    main_output,
    outputs_for,
    predictions,
    with_offset,
)
from gradwood.auto.model.scorer import Inputs
from gradwood.matrix.forms import Matrix, feature_values, is_sparse, take_rows
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, Option, suggest
from gradwood.tables import Schema
from gradwood.tables.values.arrow import as_text, combined, texts
from gradwood.tables.values.wording import listed

_MAX_CELLS = 2**23  # of one call's contributions, which has a cell for each class and feature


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


def explanation_columns(
    contents: Contents, inputs: Inputs, output: Any = None, top: int | None = None
) -> dict[str, Any]:
    """Explain `output`: by default the positive class of two, or the predicted one of several."""
    trees = contents.blend.only_trees("explain")
    x, outputs = inputs.x, outputs_for(contents, inputs)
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

    by_column = dict(zip(names, values.T, strict=False))
    if (exposure := contents.encoding.exposure) and inputs.exposures is not None:
        if trees.predictor.objective.link_name == "exp":
            with np.errstate(divide="ignore"):
                by_column[exposure.name] = np.log(inputs.exposures).astype(np.float32)
        else:
            values *= inputs.exposures[:, None]
    predicted = predictions(contents, outputs)
    leading = {"prediction": predicted if predicted.ndim == 1 else outputs[:, chosen[:1]].ravel()}
    if len(choices) > 1:
        leading["explained"] = np.array(choices, predicted.dtype if label.classes else None)[chosen]
    leading["baseline"] = with_offset(contents, values[:, -1])
    return join_columns(
        leading, by_column if top is None else _leading_reasons(by_column, inputs, top)
    )


def _leading_reasons(by_column: Mapping[str, Array], inputs: Inputs, top: int) -> dict[str, Any]:
    """Return each row's columns that move its prediction most, either way, with their values."""
    names, values = list(by_column), np.column_stack(list(by_column.values()))
    order = np.argsort(-np.abs(values), axis=1, kind="stable")[:, :top]
    used, places = np.unique(order, return_inverse=True)
    rows, reasons = np.arange(len(values)), {}

    def cells(index: int) -> Any:
        if is_sparse(inputs.x):  # its columns are its features
            return pa.array(feature_values(inputs.x, index), from_pandas=True)
        return combined(inputs.cells(names[index]))

    written = pa.concat_arrays([texts([]), *(as_text(cells(index)) for index in used)])
    for rank, (chosen, place) in enumerate(
        zip(order.T, places.reshape(order.shape).T, strict=True), 1
    ):
        reasons[f"column_{rank}"] = texts(names).take(chosen)
        reasons[f"value_{rank}"] = written.take(place * len(rows) + rows)
        reasons[f"contribution_{rank}"] = values[rows, chosen]
    return reasons


def check_top(top: object) -> None:
    if top is not None and (
        isinstance(top, bool) or not isinstance(top, int | np.integer) or top < 1
    ):
        raise GradwoodError(Option("top"), f" is a number of columns, such as 3, not {top!r}.")


def _find_output(output: Any, choices: Sequence[Any]) -> int:
    names = [str(choice) for choice in choices]
    if str(output) not in names:
        cause = f"The model has no class or output {output!r}.{suggest(str(output), names)}"
        advice = f" It has {listed(names, 10, str)}. To name a file, use "
        raise GradwoodError(cause, advice, Option("out"), ".")
    return names.index(str(output))
