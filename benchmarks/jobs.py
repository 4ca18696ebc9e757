"""The training jobs that speed is stated on. The tables and shapes come from ../shared."""

import json
import runpy
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from boosters import Job

SHARED = Path(__file__).resolve().parents[2] / "shared"
BINARY = {"objective": "binary:logistic", "eta": 0.1, "max_depth": 6}


@cache
def shared(script):
    if not (SHARED / script).is_file():
        raise SystemExit(f"This benchmark needs {SHARED / script}, beside the checkout.")
    return runpy.run_path(str(SHARED / script))


def shape_names():
    return list(shared("spikes/workload.py")["SHAPES"])


def synthetic(rows, columns, threads, **params):
    workload = shared("spikes/workload.py")
    x_test, y_test = workload["make"](50_000, columns, seed=1)
    loss = partial(workload["log_loss"], y_test)
    return Job(*workload["make"](rows, columns), x_test, loss, BINARY | params, threads)


def shape(name, threads):
    rows, columns, depth = shared("spikes/workload.py")["SHAPES"][name]
    return synthetic(rows, columns, threads, max_depth=depth)


def grocery(threads):
    x, y, x_test, y_test = shared("data/grocery.py")["arrays"]()
    loss = partial(shared("spikes/workload.py")["log_loss"], y_test)
    return Job(x, y, x_test, loss, BINARY | {"max_depth": 8}, threads)


def equal_parameters(threads):
    """Yield the jobs beyond the shapes that are timed against the fastest peers, by name."""
    yield "`grocery`, depth 8", grocery(threads)
    tall = shape("tall", threads)
    yield "`tall`, `subsample=0.1`", replace(tall, params=tall.params | {"subsample": 0.1})


def table_names():
    index = json.loads((SHARED / "data/tables/index.json").read_text())
    tasks = {name: entry["task"] for name, entry in index.items()}
    return {n: t for n, t in tasks.items() if t in ("binary", "multiclass", "regression")}


def table(name, threads):
    """A real table as pandas frames, text as categories, at XGBoost's default parameters."""
    splits, task = shared("data/splits.py"), table_names()[name]
    x, y, x_test, y_test = splits["load"](name, SHARED / "data/tables")
    for column in x.select_dtypes(exclude=["number", "bool"]):
        x[column] = x[column].astype("category")
        seen = x_test[column].where(x_test[column].isin(x[column].cat.categories))
        x_test[column] = seen.astype(x[column].dtype)
    params = {"objective": "reg:squarederror"}
    if task != "regression":
        classes = y_test.attrs["labels"]
        y = np.searchsorted(classes, y.to_numpy())
        params = {"objective": "multi:softprob", "num_class": len(classes)}
    if task == "binary":
        params = {"objective": "binary:logistic"}

    def loss(out):
        return splits["loss"](task, y_test, 1 / (1 + np.exp(-out)) if task == "binary" else out)

    return Job(x, y, x_test, loss, params, threads)


def classes(threads):
    """100k × 28, 10 classes"""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((150_000, 28), np.float32)
    scores = x @ rng.normal(size=(28, 10)) / 4 + np.sin(2 * x[:, :10]) * x[:, 10:20]
    y = (scores + rng.gumbel(size=scores.shape)).argmax(1)

    def loss(p):
        return -np.log(p[np.arange(50_000), y[100_000:]]).mean()

    params = BINARY | {"objective": "multi:softprob", "num_class": 10}
    return Job(x[:100_000], y[:100_000], x[100_000:], loss, params, threads)


def leafwise(threads):
    """500k × 28, 255 leaves, leaf-wise"""
    return synthetic(500_000, 28, threads, grow_policy="lossguide", max_leaves=255, max_depth=0)


def sparse(threads):
    """100k × 20k sparse at 0.2%, 5 rounds"""
    import scipy.sparse

    rng = np.random.default_rng(0)
    x = scipy.sparse.random_array((120_000, 20_000), density=0.002, dtype=np.float32, rng=rng)
    x = scipy.sparse.csr_matrix(x)
    y = x @ (rng.normal(size=20_000) * 8 * (rng.random(20_000) < 0.05)) + rng.logistic(size=120_000)
    y = (y > 0).astype(np.float32)
    loss = partial(shared("spikes/workload.py")["log_loss"], y[100_000:])
    return Job(x[:100_000], y[:100_000], x[100_000:], loss, BINARY, threads, rounds=5)


def ranking(threads):
    """200k × 50 in queries of 50, `rank:ndcg`; loss is 1 − NDCG"""
    from sklearn.metrics import ndcg_score

    rng = np.random.default_rng(0)
    x = rng.standard_normal((300_000, 50), np.float32)
    merit = x @ rng.normal(size=50) / 7 + x[:, 0] * x[:, 1] / 2 + rng.normal(size=len(x))
    y = np.digitize(merit, [0.3, 1.3, 2.1, 2.8]).astype(np.float32)

    def loss(scores):
        return 1 - ndcg_score(2 ** y[200_000:].reshape(-1, 50) - 1, scores.reshape(-1, 50))

    job = Job(x[:200_000], y[:200_000], x[200_000:], loss, BINARY, threads)
    options = {"qid": np.arange(200_000) // 50}
    return replace(job, params=BINARY | {"objective": "rank:ndcg"}, matrix_options=options)


VARIANTS = (classes, leafwise, sparse, ranking)
