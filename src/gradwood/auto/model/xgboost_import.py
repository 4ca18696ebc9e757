"""Makes a model of one of XGBoost's files, which predicts as whatever saved it would."""

import json
from dataclasses import replace
from typing import Any

from gradwood.auto.data.encoder import Encoding
from gradwood.auto.model.trees import Trees
from gradwood.auto.options.log import note
from gradwood.auto.options.tasks import TASKS
from gradwood.boost.formats.xgboost.cut_names import LOST, are_cut, completed
from gradwood.boost.model.model import BoostedModel
from gradwood.runtime.errors import GradwoodError
from gradwood.tables import Label, Schema, Table
from gradwood.tables.values.wording import listed


def from_xgboost(content: bytes, name: str, threads: int | None) -> tuple[Encoding, Trees]:
    trees = Trees.from_bytes(content, name, threads)
    data = trees.data
    try:
        estimator = dict(json.loads(data.attributes.get("scikit_learn", "{}")))
        best = int(data.attributes.get("best_iteration", data.n_rounds - 1))
        label = _label(data, estimator.get("classes"))
    except (TypeError, ValueError, RecursionError) as error:
        raise GradwoodError(f"{name} is damaged: its attributes are not valid ({error}).") from None
    if 0 <= best < data.n_rounds - 1 and data.trees:
        if estimator:  # which predicts with its best round, unlike a Booster
            trees = Trees(data.slice(0, best + 1), threads)
        else:
            note([f"All rounds of {name} are used, as by Booster.predict, though {best} was best."])
    names = data.features.names or [f"f{index}" for index in range(data.n_features)]
    categories = {
        feature: list(values)
        for feature, values in zip(names, data.features.categories, strict=False)
        if values is not None
    }
    return Encoding(Schema.for_features(names, categories), label), trees


def _label(data: BoostedModel, classes: Any) -> Label:
    """`classes` are an estimator's own labels, if it has any."""
    task = next((task for task in TASKS if data.objective in TASKS[task].objectives), "regression")
    if data.n_classes:
        task = "multiclass"
    elif data.n_outputs == 1 and classes and data.objective in ("binary:hinge", "reg:logistic"):
        task = "binary"
    elif task != "binary" or data.n_outputs > 1:
        return Label("label", "regression" if task == "binary" else task, ())
    count = data.n_classes or 2
    if classes is None or len(classes) != count:
        return Label("label", task, tuple(range(count)))
    return Label.from_json({"name": "label", "task": task, "classes": classes, "decimal": None})


def with_whole_names(schema: Schema, batch: Table) -> Schema:
    """Complete the names of categories that XGBoost 3.1 to 3.3 cut short, from a table's own."""
    columns = list(schema.columns)
    for place, column in enumerate(columns):
        if not are_cut(column.categories):
            continue
        given = sorted(set(batch.cells(column.name).keys.drop_null().to_pylist()))
        names = tuple(completed(column.categories, given))
        if (unknown := set(given).difference(names)) and any(LOST in it for it in names):
            raise GradwoodError(
                f"XGBoost lost the last names of column {column.name!r} when it saved this model, "
                f"so {listed(sorted(unknown))} can't be matched. Score a table that has all of its "
                "categories, or train the model again with XGBoost 3.4."
            )
        columns[place] = replace(column, categories=names)
    return schema if tuple(columns) == schema.columns else replace(schema, columns=tuple(columns))
