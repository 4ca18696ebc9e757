"""Time prediction and SHAP beside XGBoost, on the same model file, rows and threads.

    python benchmarks/prediction.py [CASE ...] [--threads N] [--models FOLDER]

XGBoost trains each model on 50,000 rows of the synthetic workload. The libraries then take turns,
and each one's median is shown. gradwood's first call on the newly loaded model, which includes
preparing it, is shown as well.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import xgboost
from jobs import BINARY, shared

from gradwood import xgb
from gradwood.trees.predict.forest import compile_kernels

COLUMNS = 28
#: For the "categories" data: column -> the number of its categories.
CATEGORIES = {5: 4, 6: 8, 7: 16, 8: 32, 9: 64, 10: 200}


class Case(NamedTuple):
    work: str
    target: float
    trees: int = 500
    depth: int = 6
    data: str = "numbers"
    rows: int = 100_000
    call: str = "batch"  # or "one row", or the name of one of predict's flags


CASES = {
    "batch": Case("100k rows, 500 trees of depth 6", 5),
    "depth8": Case("100k rows, 500 trees of depth 8", 2.5, depth=8),
    "trees100": Case("100k rows, 100 trees of depth 6", 2.5, trees=100),
    "missing": Case("100k rows, 500 trees of depth 6, 10% missing", 5, data="missing"),
    "categories": Case("100k rows, 500 trees of depth 6, 6 categorical", 5, data="categories"),
    "depth10": Case("100k rows, 100 trees of depth 10", 1, trees=100, depth=10),
    "depth30": Case("100k rows, 30 trees of depth 30", 1, trees=30, depth=30),
    "row": Case("One row, 500 trees of depth 6", 10, rows=500, call="one row"),
    "row100": Case("One row, 100 trees of depth 6", 10, trees=100, rows=500, call="one row"),
    "shap": Case("Exact SHAP, 2,000 rows, 500 trees", 3, rows=2000, call="pred_contribs"),
    "interactions": Case(
        "Interactions, 200 rows, 500 trees", 1, rows=200, call="pred_interactions"
    ),
}


class Record(NamedTuple):
    """Times are seconds for one call. `difference` is the largest between the two answers."""

    work: str
    target: float
    gradwood: float
    xgboost: float
    first_call: float
    difference: float

    @property
    def ratio(self):
        return self.xgboost / self.gradwood


def make(data, rows, seed):
    x, y = shared("spikes/workload.py")["make"](rows, COLUMNS, seed)
    if data == "missing":
        x[np.random.default_rng(seed).random(x.shape) < 0.1] = np.nan
    if data == "categories":
        for column, size in CATEGORIES.items():
            bands = np.clip((x[:, column] + 2.5) * size / 5, 0, size - 1).astype(int)
            x[:, column] = np.random.default_rng(column).permutation(size)[bands]
    return x, y


def model_file(case, folder):
    path = Path(folder, f"{case.data}-{case.trees}-{case.depth}.ubj")
    if not path.exists():
        categorical = CATEGORIES if case.data == "categories" else ()
        types = ["c" if column in categorical else "q" for column in range(COLUMNS)]
        data = xgboost.QuantileDMatrix(
            *make(case.data, 50_000, seed=0), feature_types=types, enable_categorical=True
        )
        xgboost.train(BINARY | {"max_depth": case.depth}, data, case.trees).save_model(path)
    return path


def caller(library, case, path, x, threads):
    booster = library.Booster(model_file=path)
    booster.set_param({"nthread": threads})
    if case.call == "batch":
        return lambda: booster.inplace_predict(x)
    if case.call == "one row":
        rows = np.split(x, len(x))
        return lambda: [booster.inplace_predict(row) for row in rows]
    data = library.DMatrix(x, nthread=threads)
    return lambda: booster.predict(data, **{case.call: True})


def race(case, threads, folder, budget=3.0):
    """Take from three to nine turns, for as long as the budget of seconds lasts."""
    path, x = model_file(case, folder), make(case.data, case.rows, seed=1)[0]
    caller(xgb, case, path, x[:2], threads)()  # loads the objective's kernels
    calls = [caller(library, case, path, x, threads) for library in (xgb, xgboost)]
    seconds, answers = ([], []), [None, None]
    while len(seconds[0]) < 3 or (len(seconds[0]) < 9 and np.sum(seconds) < budget):
        for index, call in enumerate(calls):
            time.sleep(0.05)  # lets the last library's threads stop spinning
            start = time.perf_counter()
            answers[index] = call()
            seconds[index].append(time.perf_counter() - start)
    each = np.array(seconds) / (case.rows if case.call == "one row" else 1)
    ours, theirs = each.tolist()
    difference = float(np.abs(np.subtract(*answers)).max())
    return Record(case.work, case.target, median(ours), median(theirs), ours[0], difference)


def measure(threads, names=tuple(CASES), models=None):
    """Yield a `Record` for each case. Models are kept in the folder `models`, if one is given."""
    compile_kernels()
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            yield race(CASES[name], threads, models or scratch)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--models", help="a folder that keeps the trained models between runs")
    options = parser.parse_args()
    print(f"XGBoost {xgboost.__version__}, {options.threads} threads, milliseconds")
    print("| Work | gradwood | First call | XGBoost | Ratio | Target | Largest difference |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for each in measure(options.threads, options.cases or CASES, options.models):
        times = " | ".join(f"{1e3 * t:.4g}" for t in (each.gradwood, each.first_call, each.xgboost))
        ratios = f"{each.ratio:.1f}× | {each.target:g}×"
        print(f"| {each.work} | {times} | {ratios} | {each.difference:.0e} |", flush=True)


if __name__ == "__main__":
    main()
