"""Time predictions from LightGBM's models beside LightGBM, on the same file, rows and threads.

    python benchmarks/lightgbm_models.py [--threads N]

LightGBM trains each model on 50,000 rows of the synthetic workload. The libraries take turns, and
each one's median is shown. On one thread the times are CPU time.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
from prediction import CATEGORIES, make

import gradwood as gw

#: Name -> (data, trees, leaves)
MODELS = {
    "100 trees of 31 leaves": ("numbers", 100, 31),
    "500 trees of 63 leaves, 10% missing": ("missing", 500, 63),
    "100 trees of 31 leaves, 6 categorical": ("categories", 100, 31),
}


def medians(calls, clock):
    seconds = np.zeros((4, len(calls)))
    for turn, index in np.ndindex(seconds.shape):
        start = clock()
        calls[index]()
        seconds[turn, index] = clock() - start
    return np.median(seconds[1:], axis=0)  # the first turn loads kernels


def race(data, trees, leaves, path, threads):
    """Yield each job's name, and gradwood's and LightGBM's seconds."""
    categorical = list(CATEGORIES) if data == "categories" else []
    rows = lightgbm.Dataset(*make(data, 50_000, seed=0), categorical_feature=categorical)
    params = {"objective": "binary", "num_leaves": leaves, "num_threads": threads, "verbose": -1}
    lightgbm.train(params, rows, trees).save_model(path)
    loads = partial(gw.load, path, threads=threads), partial(lightgbm.Booster, model_file=path)
    ours, theirs, x = loads[0](), loads[1](), make(data, 50_000, seed=1)[0]
    predict = partial(theirs.predict, num_threads=threads)
    np.testing.assert_allclose(ours.predict_proba(x[:5000])[:, 1], predict(x[:5000]), atol=1e-5)
    jobs = {
        "50,000 rows": (partial(ours.predict_proba, x), partial(predict, x)),
        "One row": (partial(ours.predict_proba, x[:1]), partial(predict, x[:1])),
        "SHAP, 200 rows": (
            partial(ours.explain, x[:200]),
            partial(predict, x[:200], pred_contrib=True),
        ),
        "Loading": loads,
    }
    for job, calls in jobs.items():
        yield job, *medians(calls, time.process_time if threads == 1 else time.perf_counter)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=1)
    threads = parser.parse_args().threads
    print(f"LightGBM {lightgbm.__version__}, {threads} thread(s), milliseconds")
    print("| Model | Work | gradwood | LightGBM | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, shape in MODELS.items():
            for job, ours, theirs in race(*shape, Path(folder, "model.txt"), threads):
                times = f"{ours * 1e3:.1f} | {theirs * 1e3:.1f} | {theirs / ours:.2g}×"
                print(f"| {name} | {job} | {times} |", flush=True)


if __name__ == "__main__":
    main()
