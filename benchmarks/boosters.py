"""The same training job, put to each library: from data in memory to a finished model."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np


@dataclass
class Job:
    """`params` are XGBoost's. `loss` scores test margins, or for softmax test probabilities."""

    x: Any
    y: Any
    x_test: Any
    loss: Callable[[np.ndarray], float]
    params: dict[str, Any]
    threads: int
    rounds: int = 100
    matrix_options: dict[str, Any] = field(default_factory=dict)

    @property
    def task(self):
        return self.params["objective"].partition(":")[0]

    @property
    def leaves(self):
        return self.params.get("max_leaves") or 2 ** self.params["max_depth"]


def with_xgboost_names(xgb, job):
    data = xgb.QuantileDMatrix(
        job.x, job.y, nthread=job.threads, enable_categorical=True, **job.matrix_options
    )
    booster = xgb.train({**job.params, "nthread": job.threads}, data, job.rounds)
    kind = "value" if job.task == "multi" else "margin"
    return lambda: booster.inplace_predict(job.x_test, predict_type=kind)


def gradwood(job):
    from gradwood import xgb

    return with_xgboost_names(xgb, job)


def xgboost(job):
    import xgboost

    return with_xgboost_names(xgboost, job)


def hessboost(job):
    import hessboost

    data = hessboost.DMatrix(job.x, job.y)
    booster = hessboost.train({**job.params, "nthread": job.threads}, data, job.rounds)
    return lambda: booster.predict(job.x_test, output_margin=True)


def lightgbm(job, quantized=False):
    import lightgbm

    params = {
        "objective": "binary",
        "learning_rate": job.params["eta"],
        "max_depth": job.params["max_depth"],
        "num_leaves": job.leaves,
        "bagging_fraction": job.params.get("subsample", 1),
        "bagging_freq": int("subsample" in job.params),
        "use_quantized_grad": quantized,
        "num_threads": job.threads,
        "verbose": -1,
    }
    booster = lightgbm.train(params, lightgbm.Dataset(job.x, job.y), job.rounds)
    return lambda: booster.predict(job.x_test, raw_score=True)


def catboost(job):
    from catboost import CatBoostClassifier

    model = CatBoostClassifier(
        iterations=job.rounds,
        learning_rate=job.params["eta"],
        depth=job.params["max_depth"],
        thread_count=job.threads,
        verbose=False,
        allow_writing_files=False,
    ).fit(job.x, job.y)
    return lambda: model.predict(job.x_test, prediction_type="RawFormulaVal")


def scikit_learn(job):
    from sklearn.ensemble import HistGradientBoostingClassifier
    from threadpoolctl import threadpool_limits

    with threadpool_limits(job.threads, "openmp"):
        model = HistGradientBoostingClassifier(
            max_iter=job.rounds,
            learning_rate=job.params["eta"],
            max_depth=job.params["max_depth"],
            max_leaf_nodes=job.leaves,
            early_stopping=False,
        ).fit(job.x, job.y)
    return lambda: model.decision_function(job.x_test)


#: The first two take any job; the others take binary ones.
LIBRARIES = {
    "gradwood": gradwood,
    "XGBoost": xgboost,
    "hessboost": hessboost,
    "LightGBM": lightgbm,
    "LightGBM quantized": partial(lightgbm, quantized=True),
    "CatBoost": catboost,
    "scikit-learn": scikit_learn,
}


def race(job, names=("gradwood", "XGBoost"), budget=20.0, least_turns=1):
    """Return each library's (median seconds, test loss).

    The libraries take turns, so that a drift in the machine's speed falls on all alike: up to nine
    turns, for as long as the budget of seconds lasts. Past it, the first two libraries go on alone
    until they have had `least_turns`.
    """
    seconds, losses = {name: [] for name in names}, {}
    for turn in range(9):
        within_budget = sum(map(sum, seconds.values())) < budget
        for name in names if within_budget else names[:2] if turn < least_turns else ():
            time.sleep(0.05)  # lets the last library's threads stop spinning
            start = time.perf_counter()
            predict = LIBRARIES[name](job)
            seconds[name].append(time.perf_counter() - start)
            if name not in losses:
                losses[name] = job.loss(predict())
    return {name: (median(seconds[name]), losses[name]) for name in names}


def fastest_peers(named_jobs, budget=20.0):
    """Yield a header, then a row for each job: seconds (test loss), and gradwood's lead."""
    names = ("gradwood", "hessboost", "LightGBM quantized", "XGBoost")
    yield ["Seconds (test loss)", *names, "Over XGBoost", "Over the fastest"]
    for label, job in named_jobs:
        race(replace(job, rounds=1), names, budget=1e-9)  # imports and compiles
        result = race(job, names, budget, least_turns=3)
        ours, *peers = (seconds for seconds, _ in result.values())
        cells = (f"{seconds:.3g} ({loss:.4f})" for seconds, loss in result.values())
        yield [label, *cells, f"{peers[-1] / ours:.1f}×", f"**{min(peers) / ours:.1f}×**"]
