"""Reads LightGBM's text models, which then predict as they would have there."""

from dataclasses import replace

from gradwood.auto.data.encoder import Encoding
from gradwood.auto.model.members.trees import Trees
from gradwood.auto.options.log import warn
from gradwood.auto.options.tasks import task_of
from gradwood.boost.formats.lightgbm.model_file import is_lightgbm, read_lightgbm
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.predictor import Predictor
from gradwood.runtime.errors import GradwoodError
from gradwood.tables import Label, Schema, Source
from gradwood.tables.schema.kinds.numeric import NumericColumn
from gradwood.tables.values.wording import listed

__all__ = ["check_source", "from_lightgbm", "is_lightgbm", "library_of"]

# Attributes of the trees, so that they last through a .gw file.
_LIBRARY, _DENSE_ONLY = "imported_from", "dense_only"


def from_lightgbm(content: bytes, name: str, threads: int | None) -> tuple[Encoding, Trees]:
    model, n_classes, categories, features = read_lightgbm(content, name)
    names = model.features.names or [f"f{index}" for index in range(model.n_features)]
    schema = Schema.for_features(names, {names[at]: values for at, values in categories.items()})
    columns = list(schema.columns)
    for at in categories:
        if len(set(columns[at].categories) - {None}) < len(categories[at]):
            raise GradwoodError(
                f"Cannot load {name}: column {names[at]!r} has categories that are blank, or that "
                "a table can't tell apart, such as 'a' and 'a '. Rename them and train again."
            )
    for at in features.zero_is_missing:
        if at in categories:
            raise GradwoodError(
                f"Cannot load {name}: it takes the first ordered category of {names[at]!r} as "
                "missing. Train it without zero_as_missing."
            )
        columns[at] = NumericColumn(names[at], missing_values=(0.0,))
    if features.beyond_float32:
        coarse = listed([names[at] for at in sorted(features.beyond_float32)])
        advice = "so some rows will differ from LightGBM's. Subtract an offset and train again."
        warn([f"{name} splits {coarse} more finely than float32 can hold, {advice}"])
    model.attributes[_LIBRARY] = "LightGBM"
    if features.nan_is_not_zero or features.zero_is_missing:
        model.attributes[_DENSE_ONLY] = "1"
    task = task_of(model.objective) or "regression"
    if n_classes:
        task = "multiclass" if model.n_outputs > 1 else "binary"
    label = Label("label", task, tuple(range(n_classes)))
    encoding = Encoding(replace(schema, columns=tuple(columns)), label)
    return encoding, Trees(Predictor(model), threads=threads)


def library_of(model: BoostedModel) -> str:
    """Return the library that trained a model which has no record of training."""
    return model.attributes.get(_LIBRARY, "XGBoost")


def check_source(model: BoostedModel, source: Source) -> None:
    """LightGBM takes a LibSVM file's absent entries as 0, and our trees take them as missing."""
    if source.sparse and _DENSE_ONLY in model.attributes:
        raise GradwoodError(
            f"{source.name} is a LibSVM file, whose absent entries this LightGBM model would "
            "misread. Give it a table with the zeros written out, such as CSV or Parquet."
        )
