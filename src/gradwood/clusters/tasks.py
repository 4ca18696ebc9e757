"""What a task does with its rows, whichever scheduler has started it."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from gradwood.auto.fit import fit
from gradwood.auto.model.model import Model
from gradwood.auto.model.output_columns import join_columns
from gradwood.runtime.distributed.cluster import distributed
from gradwood.runtime.errors import GradwoodError


def train(tables: Mapping[str, pa.Table], options: Mapping[str, Any]) -> Model | GradwoodError:
    """Join the other tasks and train. A mistake in the input is returned, as no retry mends it."""
    try:
        with distributed():
            return fit(**tables, **options)
    except GradwoodError as error:
        return error


def model_or_raise(outcome: Model | GradwoodError) -> Model:
    if isinstance(outcome, GradwoodError):
        raise outcome
    return outcome


def with_predictions(model: Model, interval: float | None, rows: pa.Table) -> pa.Table:
    """Return the rows as they came, and then the model's columns."""
    tables = rows, model.predict_table(rows, interval=interval)
    columns = [dict(zip(each.column_names, each.columns, strict=True)) for each in tables]
    if model.classes and not len(rows):  # with no labels to show their type
        columns[1]["prediction"] = pa.array(model.classes)[:0]
    return pa.table(join_columns(*columns))
