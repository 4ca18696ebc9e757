"""Reads LightGBM's text models, which then predict as they would have there."""

from dataclasses import dataclass, field, fields, replace

import msgspec
import numpy as np

from gradwood.auto.data.encoder import Encoding
from gradwood.auto.model.members.trees import Trees
from gradwood.auto.options.log import warn
from gradwood.auto.options.tasks import task_of
from gradwood.boost.formats.lightgbm.model_file import is_lightgbm, read_lightgbm
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.objectives.table import get_objective
from gradwood.boost.predictor import Predictor
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables import Drift, Label, Schema, Source
from gradwood.tables.schema.kinds.numeric import NumericColumn
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.values.wording import Advice, listed

__all__ = ["check_source", "from_lightgbm", "is_lightgbm", "library_of", "with_thresholds"]

# Attributes of the trees, so that they last through a .gw file.
_LIBRARY, _DENSE_ONLY, _THRESHOLDS = "imported_from", "dense_only", "float64_thresholds"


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
    # An export needs the objective's parameters, or XGBoost would not load it.
    model.objective_state = get_objective(model.objective, model.objective_parameters).saved_state()
    thresholds = {at: each.tolist() for at, each in features.thresholds.items()}
    model.attributes |= {
        _LIBRARY: "LightGBM",
        _THRESHOLDS: msgspec.json.encode(thresholds).decode(),
    }
    if features.nan_is_not_zero or features.zero_is_missing:
        model.attributes[_DENSE_ONLY] = "1"
    task = task_of(model.objective) or "regression"
    if n_classes:
        task = "multiclass" if model.n_outputs > 1 else "binary"
    label = Label("label", task, tuple(range(n_classes)))
    encoding = Encoding(replace(schema, columns=tuple(columns)), label)
    return encoding, Trees(Predictor(model), threads=threads)


@dataclass(frozen=True, kw_only=True)
class _SplitColumn(NumericColumn):
    """Numbers that are rounded to float32 without crossing any of the model's thresholds.

    LightGBM puts one halfway between 0.1 and 0.3, where a later row may well have 0.2.
    """

    edges: Array = field(compare=False)  # -inf, the thresholds in order, and inf

    def read(self, piece: ColumnScan, advice: Advice = (), drift: Drift | None = None) -> Array:
        values = super().read(piece, advice, drift)
        if piece.stored_type == "float":  # Arrow's float32
            return values
        with np.errstate(over="ignore"):
            rounded, edges = values.astype(np.float32), self.edges.astype(np.float32)
        # A value can only cross a threshold that rounds as it does. Searching for all is slow.
        is_near = np.zeros(2**16, bool)
        is_near[edges.view(np.uint32).astype(np.uint16)] = True
        rows = np.flatnonzero(is_near[rounded.view(np.uint32).astype(np.uint16)])
        if not len(rows := rows[np.isfinite(rounded[rows]) & (rounded[rows] != values[rows])]):
            return values
        near, at = rounded[rows], np.searchsorted(self.edges, values[rows])
        towards = np.where(near > self.edges[at], -np.inf, near)
        towards = np.where(near <= self.edges[at - 1], np.inf, towards)
        values = values.copy()
        values[rows] = np.nextafter(near, towards)
        return values


def with_thresholds(encoding: Encoding, model: BoostedModel) -> Encoding:
    """Return an encoding by which float64 values take the paths that they take in LightGBM."""
    if _THRESHOLDS not in model.attributes:
        return encoding
    try:
        thresholds = msgspec.json.decode(model.attributes[_THRESHOLDS], type=dict[int, list[float]])
    except msgspec.DecodeError as error:
        raise GradwoodError(
            f"The model's thresholds are damaged: {error}. Copy it again."
        ) from None
    columns = list(encoding.schema.columns)
    for at, column in enumerate(columns):
        if at in thresholds and type(column) is NumericColumn:
            settings = {key.name: getattr(column, key.name) for key in fields(column)}
            columns[at] = _SplitColumn(
                **settings, edges=np.sort([-np.inf, *thresholds[at], np.inf])
            )
    return replace(encoding, schema=replace(encoding.schema, columns=tuple(columns)))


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
