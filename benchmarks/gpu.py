"""Check trees on a GPU against the CPU's, and then time both. Needs NumPy, Numba and numba-cuda.

    python benchmarks/gpu.py [SHAPE ...] [--checks-only] [--rounds N] [--scale SHARE]

It exits with 1 if any model or prediction differs from the CPU's.
"""

import argparse
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np

# gradwood need not be installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

import gradwood as gw
from gradwood.matrix.batches import Batches
from gradwood.matrix.sparse import SparseRows
from gradwood.trees.cuda import host_array, require_gpu

SHAPES = {"tall": (1_000_000, 28), "wide": (200_000, 200), "10M": (10_000_000, 28)}
DEPTH = 6
BINARY = {"objective": "binary:logistic", "eta": 0.1, "max_depth": DEPTH}
CLASSES = {"objective": "multi:softprob", "num_class": 3}
CHECKS = {
    "binary": BINARY,
    "deep": {"max_depth": 12},
    "leaf by leaf": {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 40},
    "sampling": {"subsample": 0.7, "colsample_bynode": 0.5, "max_thresholds": 4},
    "sampling by gradient": {"subsample": 0.5, "sampling_method": "gradient_based"},
    "constraints": {"monotone_constraints": (1, -1), "interaction_constraints": [[0, 5], [1, 6]]},
    "1,000 bins": {"max_bin": 1000, "alpha": 0.5},
    "classes": CLASSES,
    "vector leaves": {**CLASSES, "multi_strategy": "multi_output_tree"},
    "dart": {"booster": "dart", "one_drop": True},
    **{name: {"objective": name} for name in ("count:poisson", "reg:tweedie", "binary:hinge")},
    **{
        f"reg:{name}error": {"objective": f"reg:{name}error"} for name in ("squaredlog", "absolute")
    },
    "reg:pseudohubererror": {"objective": "reg:pseudohubererror"},
}


def table(rows, columns):
    """Normal features, and noisy binary labels that depend on all of them and on some pairs."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, columns), np.float32)
    logit = x @ rng.normal(0, 1.5 / columns**0.5, columns).astype(np.float32)
    logit += x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + np.where(x[:, 4] > 0, abs(x[:, 3]), 0)
    return x, (logit + rng.logistic(size=rows) > 0).astype(np.float32)


def train(parameters, data, rounds):
    learner = gw.Learner(parameters)
    for number in range(rounds):
        learner.update_one_iter(number, data)
    return learner


def check(cuda, rows):
    """Yield each case's name, and whether the GPU's model and predictions have the CPU's bits."""
    rng = np.random.default_rng(1)
    x, y = table(rows, 12)
    x[:, 5], x[:, 6] = rng.integers(0, 3, rows), rng.integers(0, 400, rows) + 30 * y
    x[rng.random(x.shape) < np.where(np.arange(12) < 10, 0.05, 0.9)] = np.nan
    types = ["c" if column in (5, 6) else "q" for column in range(12)]
    stored = ~np.isnan(x)
    starts = np.concatenate([[0], np.cumsum(stored.sum(axis=1))])
    sparse = SparseRows(starts, np.nonzero(stored)[1].astype(np.int32), x[stored], x.shape)

    def same(parameters, here, there, weights=None):
        labels = y + (x[:, 5] == 1) if "num_class" in parameters else y
        results = []
        for device, features in (("cpu", here), ("cuda", there)):
            data = gw.DMatrix(features, labels, weight=weights, feature_types=types)
            learner = train({**parameters, "device": device}, data, 3)
            rows = x if isinstance(features, Batches) else features
            fresh = learner.inplace_predict(rows)
            if not isinstance(rows, SparseRows) and type(fresh) is not type(rows):
                return False
            fresh = host_array(fresh)
            results.append((learner.save_raw(), learner.predict(data).tobytes(), fresh.tobytes()))
        return results[0] == results[1]

    on_device = x if cuda.config.ENABLE_CUDASIM else cuda.to_device(x)
    for name, parameters in CHECKS.items():
        yield name, same(parameters, x, on_device)
    yield "uneven weights, from the host", same(BINARY, x, x, rng.lognormal(0, 4, rows))
    yield "sparse rows", same(BINARY, sparse, sparse)
    yield "rows in batches", same(BINARY, x, Batches(x.shape, lambda: np.array_split(x, 3)))
    if not cuda.config.ENABLE_CUDASIM:
        for name, foreign in foreign_arrays(x):
            yield name, same(BINARY, host_array(foreign), foreign)


def foreign_arrays(x):
    """Yield arrays of CuPy and PyTorch, where installed, from streams that don't wait for ours."""
    if find_spec("cupy"):
        import cupy

        with cupy.cuda.Stream(non_blocking=True):
            yield "CuPy, by columns", cupy.asfortranarray(cupy.asarray(x))
            yield "CuPy, strided float64", cupy.asarray(x, np.float64).repeat(2, axis=1)[:, ::2]
    if find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            with torch.cuda.stream(torch.cuda.Stream()):
                yield "PyTorch, with gradients", torch.tensor(x, device="cuda", requires_grad=True)
                yield "PyTorch, bfloat16", torch.tensor(x, device="cuda").bfloat16()


def timed(work, wait=lambda: None):
    """Return the best of three times, and a result. The first call also pays for compiling."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = work()
        wait()
        times.append(time.perf_counter() - start)
    return min(times), result


def bandwidth(cuda):
    """Return the card's peak memory bandwidth in bytes a second, at two transfers a clock."""
    device = cuda.get_current_device()
    return 2 * 1000 * device.MEMORY_CLOCK_RATE * device.GLOBAL_MEMORY_BUS_WIDTH / 8


def time_xgboost(x, y, rounds):
    if not find_spec("xgboost"):
        return "not installed"
    import xgboost

    if not xgboost.build_info()["USE_CUDA"]:
        return "built without CUDA"
    if find_spec("cupy"):  # XGBoost takes device arrays only through it
        import cupy

        x, y = cupy.asarray(x), cupy.asarray(y)
    parameters = {**BINARY, "device": "cuda"}
    try:
        seconds, _ = timed(lambda: xgboost.train(parameters, xgboost.QuantileDMatrix(x, y), rounds))
    except xgboost.core.XGBoostError as error:  # our own times are still worth printing
        return f"failed: {str(error).splitlines()[0]}"
    return f"{seconds:.3g}" + (", from the host" if isinstance(x, np.ndarray) else "")


def measure(cuda, rows, columns, rounds):
    """Return a row of the table. Times include finding the cuts and binning, but for the second."""
    x, y = table(rows, columns)
    there, on_gpu = cuda.to_device(x), {**BINARY, "device": "cuda"}
    total, ours = timed(lambda: train(on_gpu, gw.DMatrix(there, y), rounds), cuda.synchronize)
    binned = gw.DMatrix(there, y)
    growing, _ = timed(lambda: train(on_gpu, binned, rounds), cuda.synchronize)
    predicting, _ = timed(lambda: ours.inplace_predict(there))
    cpu, theirs = timed(lambda: train(BINARY, gw.DMatrix(x, y), rounds))
    floor = x.size * DEPTH * rounds / bandwidth(cuda)
    times = [f"{seconds:.3g}" for seconds in (total, growing, floor, predicting, cpu)]
    return [*times, time_xgboost(x, y, rounds)], ours.save_raw() == theirs.save_raw()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", help=f"any of {', '.join(SHAPES)}; all by default")
    parser.add_argument("--checks-only", action="store_true", help="time nothing")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--scale", type=float, default=1, help="a share of the rows to use")
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(SHAPES):
        parser.error(f"no shape is named {unknown.pop()}")
    try:
        require_gpu()
    except (ImportError, gw.GradwoodError) as error:
        sys.exit(str(error))
    from numba import cuda

    verdicts = []
    for name, equal in check(cuda, int(150_000 * options.scale)):
        verdicts.append(equal)
        print(f"{name}: {'the same as' if equal else 'DIFFERS from'} the CPU", flush=True)
    if not options.checks_only and not cuda.config.ENABLE_CUDASIM:
        print(f"\n{cuda.get_current_device().name}, {bandwidth(cuda) / 1e9:,.0f} GB/s; ", end="")
        print(f"{os.cpu_count()} cores. Seconds for {options.rounds} rounds at depth {DEPTH}.\n")
        print(
            "| Shape | GPU | Once binned | Reading the bins | Prediction | CPU | XGBoost | Same |"
        )
        print("|---" + "|--:" * 7 + "|")
        for shape in options.shapes or SHAPES:
            rows, columns = SHAPES[shape]
            cells, equal = measure(cuda, int(rows * options.scale), columns, options.rounds)
            verdicts.append(equal)
            print(f"| {shape} | {' | '.join(cells)} | {'yes' if equal else 'NO'} |", flush=True)
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
