"""Time prediction at each depth of tree, beside daal4py and XGBoost.

    python benchmarks/depths.py [DEPTH ...] [--threads N]

All three load one model that XGBoost trained, take turns, and give probabilities.
"""

import argparse
import os
import time

import daal4py
import numpy as np
import xgboost
from jobs import BINARY
from prediction import make

from gradwood import xgb

DEPTHS = range(4, 13)
TREES, TRAINING_ROWS, BATCH_ROWS, SINGLE_ROWS, TURNS = 200, 200_000, 100_000, 500, 7
HEADER = (
    *("Depth", "100k rows, ms", "Over daal4py", "Over XGBoost"),
    *("One row, µs", "Over daal4py", "Over XGBoost"),
)


def predictors(depth, threads):
    data = xgboost.QuantileDMatrix(*make("numbers", TRAINING_ROWS, seed=0))
    theirs = xgboost.train(BINARY | {"max_depth": depth, "nthread": threads}, data, TREES)
    ours = xgb.Booster({"nthread": threads}, model_file=theirs.save_raw())
    daal4py.daalinit(threads)
    converted = daal4py.mb.convert_model(theirs)
    return ours.inplace_predict, lambda x: converted.predict_proba(x)[:, 1], theirs.inplace_predict


def median_seconds(calls, parts):
    """Return each call's time for one of the parts."""
    seconds = np.empty((TURNS, len(calls)))
    for turn, index in np.ndindex(seconds.shape):
        time.sleep(0.05)  # lets the last library's threads stop spinning
        start = time.perf_counter()
        for part in parts:
            calls[index](part)
        seconds[turn, index] = time.perf_counter() - start
    return np.median(seconds, axis=0) / len(parts)


def measure(threads, depths=DEPTHS):
    """Yield the cells of a row of the table for each depth."""
    x = make("numbers", BATCH_ROWS, seed=1)[0]
    for depth in depths:
        calls, cells = predictors(depth, threads), [str(depth)]
        for call in calls[1:]:
            np.testing.assert_allclose(calls[0](x), call(x), atol=1e-4)
        for parts, unit in ([x], 1e3), (np.split(x[:SINGLE_ROWS], SINGLE_ROWS), 1e6):
            ours, daal, theirs = median_seconds(calls, parts)
            cells += [f"{ours * unit:.3g}", f"**{daal / ours:.1f}×**", f"{theirs / ours:.1f}×"]
        yield cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("depths", nargs="*", type=int, default=DEPTHS)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    print(*HEADER, sep=" | ")
    for row in measure(options.threads, options.depths):
        print(*row, sep=" | ", flush=True)
