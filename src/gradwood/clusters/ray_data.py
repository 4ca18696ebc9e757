"""Ray Datasets. Ray Train starts the tasks and their process group."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import ray
from ray.train import ScalingConfig, get_context
from ray.train.torch import TorchConfig, TorchTrainer

from gradwood.auto.model.model import Model
from gradwood.clusters.tasks import model_or_raise, train, with_predictions
from gradwood.runtime.errors import GradwoodError

OPTIONS = ("run_config",)  # beyond those of gradwood.fit


def fit(tables: Mapping[str, Any], workers: Any, options: dict[str, Any]) -> Model:
    scaling = workers if isinstance(workers, ScalingConfig) else ScalingConfig(num_workers=workers)
    if not isinstance(scaling.num_workers, int):
        raise GradwoodError("Each worker keeps its rows, so num_workers must be one whole number.")
    run_config = options.pop("run_config", None)
    # Ray Train's own shards take blocks as they come, so each run would give another model.
    shares = {name: _shares(table, scaling.num_workers) for name, table in tables.items()}

    def task() -> Model | GradwoodError:
        rank = get_context().get_world_rank()
        return train({name: _joined(each[rank]) for name, each in shares.items()}, options)

    gloo = TorchConfig(backend="gloo")
    trainer = TorchTrainer(task, torch_config=gloo, scaling_config=scaling, run_config=run_config)
    return model_or_raise(trainer.fit().return_value)


def _shares(dataset: Any, count: int) -> list[list[Any]]:
    """Return equal runs of rows, in order, as references to their blocks."""
    execution = dataset.context.execution_options
    before, execution.preserve_order = execution.preserve_order, True
    try:
        stored = dataset.materialize()
        if (n_rows := stored.count()) < count:
            raise GradwoodError(
                f"The Dataset has {n_rows} rows for {count} workers. Check its source and filters."
            )
        cuts = [n_rows * rank // count for rank in range(1, count)]
        parts = stored.split_at_indices(cuts) if cuts else [stored]
        return [part.to_arrow_refs() for part in parts]
    finally:
        execution.preserve_order = before


def _joined(blocks: list[Any]) -> pa.Table:
    return pa.concat_tables(filter(len, ray.get(blocks)), promote_options="permissive")


def predict(model: Model, dataset: Any, interval: float | None) -> Any:
    def add_predictions(block: pa.Table) -> pa.Table:
        return with_predictions(model, interval, block)

    return dataset.map_batches(add_predictions, batch_size=None, batch_format="pyarrow")
