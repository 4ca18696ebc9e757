"""Reads and writes XGBoost's model files. One that is read predicts as it would have there."""

import json
from dataclasses import replace
from typing import Any

from gradwood.auto.data.encoder import Encoding
from gradwood.auto.model.members.trees import Trees, decode_forest
from gradwood.auto.options.log import note
from gradwood.auto.options.tasks import task_of
from gradwood.boost.formats.table import encode_model
from gradwood.boost.formats.xgboost.compatibility import with_one_base_score
from gradwood.boost.formats.xgboost.cut_names import LOST, are_cut, completed
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.predictor import Predictor
from gradwood.runtime.errors import GradwoodError
from gradwood.tables import Label, Schema, Table
from gradwood.tables.values.wording import listed


def from_xgboost(content: bytes, name: str, threads: int | None) -> tuple[Encoding, Trees]:
    model = decode_forest(content, name)
    try:
        estimator = dict(json.loads(model.attributes.get("scikit_learn", "{}")))
        best = int(model.attributes.get("best_iteration", model.n_rounds - 1))
        label = _label(model, estimator.get("classes"))
    except (TypeError, ValueError, RecursionError) as error:
        raise GradwoodError(f"{name} is damaged: its attributes are not valid ({error}).") from None
    if 0 <= best < model.n_rounds - 1 and model.trees:
        if estimator:  # which predicts with its best round, unlike a Booster
            model = model.slice(0, best + 1)
        else:
            note([f"All rounds of {name} are used, as by Booster.predict, though {best} was best."])
    names = model.features.names or [f"f{index}" for index in range(model.n_features)]
    by_name = zip(names, model.features.categories, strict=False)
    categories = {name: list(values) for name, values in by_name if values is not None}
    encoding = Encoding(Schema.for_features(names, categories), label)
    return encoding, Trees(Predictor(model), threads=threads)


def to_xgboost(forest: Predictor, suffix: str) -> bytes:
    """With no names in the file, XGBoost takes the plain matrix that `transform` gives."""
    model = forest.model
    unnamed = replace(model, features=replace(model.features, names=[], categories=[]))
    return encode_model(with_one_base_score(unnamed), "json" if suffix == ".json" else "ubj")


def _label(model: BoostedModel, classes: Any) -> Label:
    """`classes` are an estimator's labels, if it has any."""
    task = task_of(model.objective) or "regression"
    if model.n_classes:
        task = "multiclass"
    elif model.n_outputs == 1 and classes and model.objective in ("binary:hinge", "reg:logistic"):
        task = "binary"
    elif task != "binary" or model.n_outputs > 1:
        return Label("label", "regression" if task == "binary" else task, ())
    count = model.n_classes or 2
    if classes is None or len(classes) != count:
        return Label("label", task, tuple(range(count)))
    return Label.from_json({"name": "label", "task": task, "classes": classes, "decimal": None})


def complete_category_names(schema: Schema, batch: Table) -> Schema:
    """Complete the names of categories that XGBoost 3.1 to 3.3 cut short, from a table's values."""
    columns = list(schema.columns)
    for position, column in enumerate(columns):
        if not are_cut(column.categories):
            continue
        given = sorted(set(batch.cells(column.name).keys.drop_null().to_pylist()))
        names = tuple(completed(column.categories, given))
        if (unknown := set(given).difference(names)) and any(LOST in name for name in names):
            raise GradwoodError(
                f"XGBoost lost the last names of column {column.name!r} when it saved this model, "
                f"so {listed(sorted(unknown))} can't be matched. Score a table that has all of its "
                "categories, or train the model again with XGBoost 3.4."
            )
        columns[position] = replace(column, categories=names)
    return schema if tuple(columns) == schema.columns else replace(schema, columns=tuple(columns))
