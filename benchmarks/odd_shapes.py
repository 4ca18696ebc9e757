"""Train on odd and ever larger tables, under caps on memory and time. Linux only.

python benchmarks/odd_shapes.py [TEXT ...]

Runs the cases whose names hold any TEXT, or all, through `xgb.train` and through `gw.fit`. Each
answer is checked against plain NumPy. The exit status is 1 if any case fails.
"""

import contextlib
import ctypes
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

import gradwood as gw
from gradwood import xgb

# The cap on bytes counts what is reserved and never touched, as most of DuckDB's buffers are.
MAX_BYTES, MAX_SECONDS = 8 * 10**9, 120
HUGE = float(np.finfo(np.float32).max)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def walked(model, x):
    """Return the margins that a saved model's trees add up to, as (rows, outputs)."""
    saved = json.loads(model.save_raw("json"))["learner"]["gradient_booster"]["model"]
    sums = np.zeros((len(x), max(saved["tree_info"]) + 1))
    for tree, output in zip(saved["trees"], saved["tree_info"], strict=True):
        ends = np.cumsum(tree["categories_sizes"])
        sets = dict(zip(tree["categories_nodes"], np.split(tree["categories"], ends), strict=False))
        for row, cells in enumerate(x):
            node = 0
            while tree["left_children"][node] >= 0:
                cell = cells[tree["split_indices"][node]]
                if np.isnan(cell):
                    left = tree["default_left"][node]
                elif node in sets:
                    left = cell not in sets[node]
                else:
                    left = cell < np.float32(tree["split_conditions"][node])
                node = tree["left_children" if left else "right_children"][node]
            sums[row, output] += tree["split_conditions"][node]
    return sums


def boosted(x, y, rounds, weight=None, types=None, **parameters):
    """Train through gradwood.xgb. Check the margins, SHAP values and file; return predictions."""
    columns = {"feature_types": types, "enable_categorical": True}
    data = xgb.DMatrix(x, y, weight=weight, **columns)
    model = xgb.train({"base_score": 0, **parameters}, data, rounds)
    few = xgb.DMatrix(x[:8], **columns)
    margins = model.predict(few, output_margin=True, strict_shape=True)
    slack = 1e-3 * np.abs(margins).max()
    np.testing.assert_allclose(margins, walked(model, x[:8]), atol=slack)
    shares = model.predict(few, pred_contribs=True, strict_shape=True)
    np.testing.assert_allclose(shares.sum(-1, np.float64), margins, atol=slack)
    predicted = model.predict(data)
    assert (xgb.Booster(model_file=model.save_raw()).predict(data) == predicted).all()
    return predicted.astype(np.float64)


def fitted(columns, **keywords):
    """Train on a CSV through gw.fit. Check the SHAP values and file; return predictions."""
    table = pa.table(columns)
    csv.write_csv(table, "rows.csv")
    keywords.setdefault("set", {"rounds": 50, "eta": 0.2})
    gw.fit("rows.csv", "y", effort="fast", **keywords).save("rows.gw")
    model = gw.load("rows.gw")
    predicted, why = model.predict(table), model.explain(table.slice(0, 8))
    json.dumps(model.inspect(), allow_nan=False)
    if model.task == "regression":
        total = sum(it.to_numpy().astype(float) for it in why.drop("prediction").columns)
        np.testing.assert_allclose(total, predicted[:8], atol=1e-3 * np.abs(predicted).max())
    return predicted


def named(x, y, **others):
    return {**{f"x{index}": column for index, column in enumerate(x.T)}, "y": y, **others}


def close(predicted, y, share, weight=None):
    """Require less than this share of the best constant's squared error."""
    y = y.astype(np.float64)
    spread = np.average((y - np.average(y, weights=weight)) ** 2, weights=weight)
    error = np.average((predicted - y) ** 2, weights=weight)
    assert error < share * spread, f"{error / spread:.3g} of the variance is left"


def one_row(auto):
    x, y = normal(1, 3), np.array([2.5])
    predicted = fitted(named(x, y)) if auto else boosted(x, y, 200)
    np.testing.assert_allclose(predicted, y, rtol=1e-3)


def one_column(auto):
    x = normal(5000, 1)
    y = np.sin(3 * x[:, 0])
    close(fitted(named(x, y)) if auto else boosted(x, y, 50), y, 0.01)


def many_columns(auto, width=20_000):
    x = normal(200, width).round(1)
    y = 3 * x[:, -1] + x[:, width // 2]
    few = {"rounds": 10, "eta": 0.3, "colsample_bynode": 1}
    close(fitted(named(x, y), set=few) if auto else boosted(x, y, 10), y, 0.1)


def many_classes(auto, count=1000):
    y = np.arange(10 * count) % count
    x = np.stack([y // 40, y % 40], 1) + normal(len(y), 2).clip(-3, 3) / 100
    if auto:
        labels = np.char.add("class ", y.astype(str))
        right = fitted(named(x, labels), task="multiclass", set={"rounds": 5}) == labels
    else:
        gentle = {"min_child_weight": 0, "max_delta_step": 3}
        right = boosted(x, y, 5, objective="multi:softmax", num_class=count, **gentle) == y
    assert right.mean() > 0.9, f"{right.mean():.3g} of the rows are right"


def many_categories(auto, count=1_000_000):
    # Each occurs, and a few are common and matter.
    codes = np.random.default_rng(0).permutation(np.r_[:count, np.arange(count // 2) % 10])
    x = np.stack([codes, normal(len(codes)).round(2)], 1).astype(np.float32)
    y = 4.0 * ((codes < 10) & (codes % 2 == 0)) + x[:, 1]
    if auto:
        shops = pa.array(np.char.add("shop ", codes.astype(str)))
        few = {"rounds": 10, "eta": 0.4}
        close(fitted({"shop": shops, "size": x[:, 1], "y": y}, set=few), y, 0.01)
    else:
        close(boosted(x, y, 10, types=["c", "q"], eta=0.4, max_depth=4), y, 0.01)


def some_columns_missing(auto):
    x = normal(5000, 5)
    y = x[:, 2].copy()
    x[:, [0, 1, 4]] = np.nan
    close(fitted(named(x, y)) if auto else boosted(x, y, 30), y, 0.01)


def all_columns_missing(auto):
    x, y = np.full((500, 3), np.nan, np.float32), normal(500) + 7
    predicted = fitted(named(x, y)) if auto else boosted(x, y, 50)
    np.testing.assert_allclose(predicted, y.mean(), rtol=1e-3)


def depth_30(auto, rows=20_000):
    x = normal(rows, 4)
    y = x[:, 0] * x[:, 1] + x[:, 2]
    if auto:
        close(fitted(named(x, y), set={"max_depth": 30, "rounds": 8, "eta": 0.5}), y, 0.05)
    else:
        close(boosted(x, y, 3, max_depth=30, eta=1, reg_lambda=0), y, 1e-4)


def many_rounds(auto, rounds=10_000):
    x = normal(1000, 4)
    y = x[:, 0] * x[:, 1]
    if auto:
        changes = {"rounds": rounds, "patience": rounds, "eta": 10 / rounds, "max_depth": 4}
        close(fitted(named(x, y), set=changes), y, 0.1)
    else:
        close(boosted(x, y, rounds, eta=100 / rounds, max_depth=4), y, 0.01)


def extreme_features(auto):
    units = np.random.default_rng(0).uniform(-1, 1, (5000, 3))
    units[:2] = [[-1], [1]]
    x, y = (units * [HUGE, HUGE, 1e-39]).astype(np.float32), units.sum(1)
    close(fitted(named(x, y)) if auto else boosted(x, y, 50), y, 0.01)


def labels_of_size(size, auto):
    x = np.random.default_rng(0).uniform(-1, 1, (5000, 2)).astype(np.float32)
    y = (x[:, 0] * size).astype(np.float32)
    close(fitted(named(x, y)) if auto else boosted(x, y, 50), y, 0.01)


def spread_weights(auto):
    x = np.random.default_rng(0).uniform(0, 1, (5000, 3)).astype(np.float32)
    y, weight = np.sin(6 * x[:, 0]) + x[:, 1], 1e12 ** x[:, 2].astype(float)
    predicted = fitted(named(x, y, w=weight), weight="w") if auto else boosted(x, y, 50, weight)
    close(predicted, y, 0.01, weight)


def light_rows(auto, rows=5000):
    """Heavy rows are soon fitted, and leave the trees to rows whose hessians round to 0 or 1."""
    x = normal(rows, 2)
    step = 2.0 ** (40 - 50 + np.ceil(np.log2(rows)))
    weight = np.where(x[:, 0] > 1, 1e12, np.where(np.arange(rows) % 100, 0.45 * step, step))
    y = np.where(x[:, 0] > 1, 0, x[:, 1])
    predicted = fitted(named(x, y, w=weight), weight="w") if auto else boosted(x, y, 60, weight)
    assert np.abs(predicted).max() < 2 * np.abs(y).max()


SHAPES = {
    "one row": one_row,
    "one column": one_column,
    "20,000 columns": many_columns,
    "1,000 classes": many_classes,
    "a million categories": many_categories,
    "some columns all missing": some_columns_missing,
    "every column all missing": all_columns_missing,
    "depth 30": depth_30,
    "10,000 rounds": many_rounds,
    "features near 3e38 and 1e-39": extreme_features,
    "labels near 1e15": partial(labels_of_size, 1e15),
    "labels near 1e25": partial(labels_of_size, 1e25),
    "labels near 3e38": partial(labels_of_size, HUGE),
    "labels near 1e-30": partial(labels_of_size, 1e-30),
    "weights from 1 to 1e12": spread_weights,
    "weights of 1e12 beside very light ones": light_rows,
}


def status(field):
    """Return one of this process's sizes, in MB."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1000


def cost(job):
    """Return a job's CPU seconds, and the MB by which it raised the process's peak."""
    ctypes.CDLL(None).malloc_trim(0)  # or a small job would fit unseen in what others have freed
    Path("/proc/self/clear_refs").write_text("5")
    before, started = status("VmRSS"), time.process_time()
    job()
    return time.process_time() - started, status("VmHWM") - before


def capped(job):
    """Run a job in a fork of this process, which has loaded its kernels, in a folder of its own."""
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        with ProcessPoolExecutor(1, fork, set_caps, [folder]) as child:
            return child.submit(job).result()


def set_caps(folder):
    os.chdir(folder)
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_SECONDS, MAX_SECONDS))


def shape(case, auto):
    seconds, size = capped(partial(cost, partial(case, auto)))
    return f"right, in {seconds:.1f} s and {size:,.0f} MB"


def plain_job(auto, rows=2000, columns=10, rounds=10, max_depth=6, classes=0):
    """Return a job that trains and predicts. It has one thread, since idle ones spin."""
    x = normal(columns, rows).T
    y = x[:, 0] * x[:, 1] + normal(rows)
    y = y.argsort().argsort() * classes // rows if classes else y
    settings = {"max_depth": max_depth, "eta": 0.3 / rounds}
    if auto:
        table, task = pa.table(named(x, y)), "multiclass" if classes else "regression"
        settings |= {"rounds": rounds, "patience": rounds}
        keywords = {"task": task, "effort": "fast", "set": settings, "threads": 1}
        return lambda: gw.fit(table, "y", **keywords).predict(table)
    settings |= {"objective": "multi:softmax", "num_class": classes} if classes else {}

    def job():
        data, watched = xgb.DMatrix(x, y, nthread=1), xgb.DMatrix(x[:200], y[:200])
        evals = [(watched, "watched")]
        model = xgb.train(settings | {"nthread": 1}, data, rounds, evals=evals, verbose_eval=False)
        model.inplace_predict(x)
        model.predict(xgb.DMatrix(x[:16]), pred_contribs=True)
        model.save_raw()

    return job


def plain_cost(auto, sizes):
    return cost(plain_job(auto, **sizes))


def growth(axis, sizes, auto):
    larger = sizes | {axis: 10 * sizes[axis]}
    small, large = (capped(partial(plain_cost, auto, each)) for each in (sizes, larger))
    text = f"{small[0]:.2f} to {large[0]:.2f} s, {small[1]:,.0f} to {large[1]:,.0f} MB"
    assert large[0] < 15 * small[0] and large[1] < 12 * max(small[1], 5), text
    return text


def sizes_over_fits(auto):
    job, sizes = plain_job(auto, rows=300, columns=4, rounds=3), []
    for count in 100, 1000:
        for _ in range(count):
            job()
        sizes.append(status("VmRSS"))
    return sizes


def many_fits(auto):
    before, after = capped(partial(sizes_over_fits, auto))
    assert after - before < 10, f"grew by {after - before:.0f} MB"
    return f"grew by {after - before:.1f} MB"


CASES = {
    **{name: partial(shape, case) for name, case in SHAPES.items()},
    "10 × 100,000 rows": partial(growth, "rows", {"rows": 100_000, "rounds": 20}),
    "10 × 50,000 rows, at depth 30": partial(
        growth, "rows", {"rows": 50_000, "columns": 2, "rounds": 1, "max_depth": 30}
    ),
    # Trees this shallow are full at either width, so both sizes search as many nodes.
    "10 × 500 columns": partial(
        growth, "columns", {"columns": 500, "rows": 2000, "rounds": 5, "max_depth": 4}
    ),
    "10 × 1,000 rounds": partial(
        growth, "rounds", {"rounds": 1000, "rows": 1000, "columns": 4, "max_depth": 4}
    ),
    "10 × 100 classes": partial(
        growth, "classes", {"classes": 100, "rows": 5000, "columns": 2, "rounds": 2}
    ),
    "1,000 fits after the first 100": many_fits,
}


def outcome(case, auto):
    try:
        return case(auto)
    except gw.GradwoodError as error:
        return f"refused: {error}"
    except Exception as error:
        return f"FAILED: {error!r}"


def main(wanted):
    warnings.simplefilter("ignore", UserWarning)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for auto in False, True:
            many_columns(auto, 2)
            many_classes(auto, 100)
            plain_job(auto, rows=50_000, rounds=100, columns=2, max_depth=3)()
    print("| Case | `xgb.train` | `gw.fit` |\n|---|---|---|")
    failed = False
    for name, case in CASES.items():
        if not wanted or any(text in name for text in wanted):
            line = f"| {name} | {outcome(case, False)} | {outcome(case, True)} |"
            print(line, flush=True)
            failed |= "FAILED" in line
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
