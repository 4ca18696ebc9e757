"""Time saving and loading 3,000 trees beside XGBoost, on the same model and threads.

    python benchmarks/model_files.py [CASE ...] [--threads N] [--models FOLDER]

XGBoost trains each model on 5,000 rows of the synthetic workload. The libraries then take turns,
and each one's least time is shown. Both load the file that XGBoost wrote, but their own pickle.
"""

import argparse
import os
import pickle
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xgboost
from prediction import CATEGORIES, COLUMNS, make

from gradwood import xgb

TREES, ROWS = 3000, 5000


class Case(NamedTuple):
    depth: int
    data: str = "numbers"


CASES = {
    f"{data}{depth}": Case(depth, data) for data in ("numbers", "categories") for depth in (3, 6, 9)
}


class Record(NamedTuple):
    """Times are seconds for one call."""

    model: str
    work: str
    gradwood: float
    xgboost: float

    @property
    def ratio(self):
        return self.xgboost / self.gradwood


def model_file(case, folder):
    path = Path(folder, f"saved-{case.data}-{case.depth}.ubj")
    if not path.exists():
        categorical = CATEGORIES if case.data == "categories" else ()
        types = ["c" if column in categorical else "q" for column in range(COLUMNS)]
        data = xgboost.QuantileDMatrix(
            *make(case.data, ROWS, seed=0), feature_types=types, enable_categorical=True
        )
        # Small steps on a squared error leave enough to learn for the last trees to be deep too.
        params = {"max_depth": case.depth, "eta": 0.002, "colsample_bytree": 0.3}
        xgboost.train(params, data, TREES).save_model(path)
    return path


def callers(library, path, threads, scratch):
    """Return a function for each way to save and to load."""
    params = {"nthread": threads}
    booster, theirs = library.Booster(params, model_file=path), xgboost.Booster(model_file=path)
    calls, pickled = {}, pickle.dumps(booster)
    for format in "ubj", "json":
        source, target = Path(scratch, f"source.{format}"), Path(scratch, f"target.{format}")
        source.write_bytes(raw := theirs.save_raw(format))
        calls |= {
            f"Save .{format}": lambda target=target: booster.save_model(target),
            f"Load .{format}": lambda source=source: library.Booster(params, model_file=source),
            f"Save {format} bytes": lambda format=format: booster.save_raw(format),
            f"Load {format} bytes": lambda raw=raw: library.Booster(params, model_file=raw),
        }
    return calls | {
        "Pickle": lambda: pickle.dumps(booster),
        "Unpickle": lambda: pickle.loads(pickled),
    }


def least_times(calls, budget=1.0):
    """Take from two to nine turns, for as long as the budget of seconds lasts."""
    turns = []
    while len(turns) < 2 or (len(turns) < 9 and np.sum(turns) < budget):
        turns.append([])
        for call in calls:
            start = time.perf_counter()
            call()
            turns[-1].append(time.perf_counter() - start)
    return np.min(turns, axis=0).tolist()


def measure(threads, names=tuple(CASES), models=None):
    """Yield a `Record` for each case and call. Models are kept in the folder `models`, if given."""
    with tempfile.TemporaryDirectory() as scratch, xgboost.config_context(nthread=threads):
        for case in map(CASES.get, names):
            path = model_file(case, models or scratch)
            ours, theirs = (callers(library, path, threads, scratch) for library in (xgb, xgboost))
            for work in ours:
                times = least_times([ours[work], theirs[work]])
                yield Record(f"Depth {case.depth}, {case.data}", work, *times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--models", help="a folder that keeps the trained models between runs")
    options = parser.parse_args()
    print(
        f"XGBoost {xgboost.__version__}, {options.threads} threads, milliseconds; the target is 1×"
    )
    print("| 3,000 trees | Work | gradwood | XGBoost | Ratio |")
    print("|---|---|--:|--:|--:|")
    for each in measure(options.threads, options.cases or CASES, options.models):
        times = " | ".join(f"{1e3 * t:.4g}" for t in (each.gradwood, each.xgboost))
        print(f"| {each.model} | {each.work} | {times} | {each.ratio:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
