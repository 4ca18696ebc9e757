"""Spark DataFrames. A barrier stage starts the tasks together, each with a partition.

TorchDistributor starts such a stage too, but has no public way to hand its tasks any rows.
"""

import pickle
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyspark import BarrierTaskContext
from pyspark.sql import functions
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

from gradwood.auto.model.model import Model
from gradwood.clusters.tasks import model_or_raise, train, with_predictions
from gradwood.runtime.distributed.rendezvous import group_of_tasks
from gradwood.runtime.errors import GradwoodError, import_extra

OPTIONS = ()  # beyond those of gradwood.fit
_ROLE, _ORDER = "__gradwood_table", "__gradwood_row"
Batches = Iterator[pa.RecordBatch]


def fit(tables: Mapping[str, Any], workers: Any, options: dict[str, Any]) -> Model:
    if not isinstance(workers, int):
        raise TypeError(f"With Spark, workers is a whole number, not {workers!r}.")
    columns = {name: frame.columns for name, frame in tables.items()}
    # A stage takes one frame, so the validation rows travel with the training rows.
    shares = [_numbered(frame, name) for name, frame in tables.items()]
    rows = reduce(lambda a, b: a.unionByName(b, allowMissingColumns=True), shares)
    rows = rows.repartitionByRange(workers, _ORDER).sortWithinPartitions(_ORDER)
    empty = _without_rows(rows)

    def task(batches: Batches) -> Batches:
        own = pa.Table.from_batches(received) if (received := list(batches)) else empty
        parts = {
            name: own.filter(pc.field(_ROLE) == name).select(names)
            for name, names in columns.items()
        }
        context = BarrierTaskContext.get()
        rank = context.partitionId()
        hosts = [info.address.rpartition(":")[0].strip("[]") for info in context.getTaskInfos()]
        torch = import_extra("torch", "torch", "Training on several workers")
        with group_of_tasks(torch.distributed, rank, hosts, context.allGather):
            outcome = train(parts, options)
        if not rank:
            yield pa.record_batch({"outcome": [pickle.dumps(outcome)]})

    if not (results := _mapped(rows, task, "outcome binary", barrier=True).collect()):
        raise GradwoodError("The DataFrame has no rows. Check its source and its filters.")
    return model_or_raise(pickle.loads(results[0].outcome))  # as Spark returns any task's result


def _numbered(frame: Any, name: str) -> Any:
    added = {_ROLE: functions.lit(name), _ORDER: functions.monotonically_increasing_id()}
    return frame.withColumns(added)


def _mapped(
    frame: Any, job: Callable[[Batches], Batches], schema: Any, barrier: bool = False
) -> Any:
    """As `mapInArrow`, which takes a name such as Sepal.Length for a field of a struct."""
    names = frame.columns

    def named(batches: Batches) -> Batches:
        return job(batch.rename_columns(names) for batch in batches)

    return frame.toDF(*map("c{}".format, range(len(names)))).mapInArrow(named, schema, barrier)


def _without_rows(frame: Any) -> pa.Table:
    """Return a table with the types that a task's batches have."""
    zone = frame.sparkSession.conf.get("spark.sql.session.timeZone")
    return to_arrow_schema(frame.schema, timezone=zone).empty_table()


def predict(model: Model, frame: Any, interval: float | None) -> Any:
    # Spark needs the result's types first, and a missing column is then named at once.
    empty = with_predictions(model, interval, _without_rows(frame))
    schema = from_arrow_schema(empty.schema)
    for field, own in zip(schema, frame.schema, strict=False):
        field.dataType, field.metadata = own.dataType, own.metadata  # or a Vector becomes a struct

    def add_predictions(batches: Batches) -> Batches:
        for batch in batches:
            yield from with_predictions(model, interval, pa.table(batch)).to_batches()

    return _mapped(frame, add_predictions, schema)
