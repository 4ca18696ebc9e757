"""Compiles the kernels ahead of use, by doing a little of everything. A wheel ships the result."""

import tempfile
import warnings
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from gradwood.auto.fit import fit
from gradwood.auto.options.tasks import TASKS
from gradwood.boost.data.dmatrix import DMatrix
from gradwood.boost.learner import Learner
from gradwood.boost.objectives.table import OBJECTIVES
from gradwood.matrix.batches import Batches
from gradwood.matrix.checksum import checksum_of
from gradwood.matrix.forms import to_sparse
from gradwood.metrics.aft_distributions import DISTRIBUTIONS
from gradwood.metrics.labels import Labels
from gradwood.metrics.table import METRICS, get_metric
from gradwood.optim.update import fused_step
from gradwood.runtime.counter_rng import key_for, uniforms
from gradwood.runtime.errors import DataWarning
from gradwood.runtime.kernels.store import STORE
from gradwood.runtime.kernels.targets import why_not_baseline
from gradwood.trees.predict.forest import compile_kernels

# Enough for the paths that only batches take.
_ROWS = 5000
_BY_GRADIENT = {"subsample": 0.5, "sampling_method": "gradient_based"}
_ARGUMENTS = {"ams": "@0.5", "tweedie-nloglik": "@1.5"}
#: The parameters that choose a kernel's formula, by the objectives and metrics that read them.
_VARIANTS: dict[str, list[dict[str, Any]]] = {
    "aft": [{"aft_loss_distribution": name} for name in DISTRIBUTIONS],
    "expectile": [{"expectile_alpha": levels} for levels in ([0.5], [0.2, 0.8])],
    "quantile": [{"quantile_alpha": levels} for levels in ([0.5], [0.2, 0.8])],
    "multi:": [{"num_class": 2}],
    "rank:": [
        {"lambdarank_pair_method": method, "lambdarank_unbiased": unbiased}
        for method, unbiased in (("topk", False), ("topk", True), ("mean", False))
    ],
}


def warm_up() -> None:
    """Fill the cache with every kernel, compiled for this very processor."""
    STORE.ignore_shipped()
    run_every_kernel()


def ship_kernels() -> None:
    """Write every kernel into the package, compiled for this processor's whole family."""
    if reason := why_not_baseline():
        warnings.warn(f"No kernels are built into the package: {reason}.", stacklevel=1)
        return
    STORE.start_shipping()
    run_every_kernel()


def run_every_kernel() -> None:
    """Train, predict, explain and report for every task, and use every objective and metric."""
    compile_kernels()  # those that only far larger jobs would reach
    _run_other_engine_paths()
    _run_objectives()
    _run_metrics()
    for dtype in np.float32, np.float64:
        fused_step((dtype, [], [[], []]), [], (0, 0, 0, 0, False), 1)
    size, shade, noise = (uniforms(key_for(name), np.arange(_ROWS)) for name in range(3))
    grade = (2 * size + shade + noise).astype(np.int64)
    columns: dict[str, Any] = {
        "size": np.where(noise < 0.1, np.nan, size),
        "shade": [f"tone {int(9 * value)}" for value in shade],
        "ended": noise > 0.5,
        "query": np.arange(_ROWS) // 10,
    }
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
        warnings.simplefilter("ignore", DataWarning)
        for task in TASKS:
            table = {**columns, "grade": grade > 1 if task == "binary" else grade}
            query = "query" if task == "ranking" else None
            event = "ended" if task == "survival" else None
            model = fit(table, "grade", task=task, query=query, event=event, set={"rounds": 30})
            model.predict(table)
            model.predict({name: values[:1] for name, values in table.items()})
            model.report(Path(folder, "report.html"))
        remarks = [f"{a} then {b}" for a in columns["shade"][:30] for b in ["xy", "yz", "zx", "wx"]]
        fit({"remark": remarks, "size": size[:120]}, "size", text="remark", set={"rounds": 2})
        sparse = Path(folder, "rows.libsvm")
        sparse.write_text("".join(f"{row % 2} {row % 50}:{row % 7}\n" for row in range(_ROWS)))
        model = fit(sparse, task="binary", set={"rounds": 30}, report=Path(folder, "report.html"))
        model.predict(sparse)


def _run_other_engine_paths() -> None:
    """Reach the registered kernels that only other parameters, or larger tables, need."""
    x = np.arange(150_000, dtype=np.float32).reshape(-1, 1) % 3  # more rows than are sampled
    y, batches = x[:, 0] + 1, Batches(x.shape, lambda: [x])
    checksum_of(x)
    for params, features in (
        ({"booster": "gblinear", "objective": "survival:cox"}, x),
        ({"booster": "gblinear", "objective": "survival:aft"}, to_sparse(x)),
        ({"tree_method": "exact"}, to_sparse(x)),
        ({"num_class": 4, "split_projections": 1, **_BY_GRADIENT}, x),
        ({"objective": "multi:softprob", "num_class": 4, "eval_metric": "merror"}, batches),
    ):
        learner, data = Learner(params), DMatrix(features, y)
        data.set_info(label_lower_bound=y, label_upper_bound=y)
        learner.update_one_iter(0, data)
        learner.evaluate([data, DMatrix(batches, y) if features is batches else data], ["a", "b"])
    ranked = DMatrix(x[:6], y[:6], group=[6])
    learner = Learner({"objective": "rank:ndcg", "eval_metric": "auc"})
    learner.update_one_iter(0, ranked)
    learner.evaluate([ranked], ["training"])


def _run_objectives() -> None:
    x, y = np.arange(6, dtype=np.float32).reshape(-1, 1), np.ones(6)  # 1 is a valid label for all
    data = DMatrix(x, y, group=[6])
    data.set_info(label_lower_bound=y, label_upper_bound=y)
    for name in OBJECTIVES:
        for variant in _variants(name):
            learner = Learner({"objective": name, "validate_parameters": False, **variant})
            learner.update_one_iter(0, data)
            learner.evaluate([data], ["training"])


def _run_metrics() -> None:
    y = np.arange(6, dtype=np.float32) % 2
    for (name, entry), groups in product(METRICS.items(), (None, np.array([0, 6]))):
        labels = Labels(y, groups=groups, lower=y + 1, upper=y + 1)
        for variant in _variants(name):
            levels = variant.get(f"{name}_alpha", [0.5])
            n_outputs = 2 if entry.builder.startswith("multiclass.") else len(levels)
            predictions = np.full((6, n_outputs), 0.5)
            get_metric(name + _ARGUMENTS.get(name, ""), variant)(predictions, labels)


def _variants(name: str) -> list[dict[str, Any]]:
    found = [each for part, variants in _VARIANTS.items() if part in name for each in variants]
    return found or [{}]
