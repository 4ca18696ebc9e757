"""Compares a wheel's kernels with those that `gradwood warmup` builds for this processor.

Run it where gradwood is installed from a wheel. Times are CPU seconds on one thread, the best of
several runs in alternating processes.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

from gradwood import xgb

ROUNDS = 3


def measure():
    """Return the seconds of each job, and a digest of all that they computed."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((200_000, 28), np.float32)
    y = x[:, :14].sum(1) + x[:, 14] * x[:, 15] + rng.standard_normal(len(x)) > 0
    seconds, digest = {}, hashlib.sha256()

    def timed(name, job):
        for _ in range(3):
            start = time.process_time()
            result = job()
            seconds[name] = min(time.process_time() - start, seconds.get(name, np.inf))
        return result

    def train(depth):
        params = {"objective": "binary:logistic", "max_depth": depth, "nthread": 1}
        return xgb.train(params, xgb.QuantileDMatrix(x, y, nthread=1), 50)

    for depth in 10, 6:
        model = timed(f"train, depth {depth}", lambda depth=depth: train(depth))
        scores = timed(f"predict, depth {depth}", lambda model=model: model.inplace_predict(x))
        digest.update(bytes(model.save_raw()) + scores.tobytes())
    rows = xgb.DMatrix(x[:2000])
    digest.update(timed("SHAP", lambda: model.predict(rows, pred_contribs=True)).tobytes())
    timed("single rows", lambda: [model.inplace_predict(row) for row in x[:20_000, None]])
    return seconds, digest.hexdigest()


def main():
    runs = {"shipped": [], "native": []}
    with tempfile.TemporaryDirectory() as folder:
        for kind in [*runs] * ROUNDS:
            settings = os.environ | {"NUMBA_CACHE_DIR": f"{folder}/{kind}"}
            output = subprocess.check_output([sys.executable, __file__, kind], env=settings)
            runs[kind].append(json.loads(output))
        if os.path.exists(f"{folder}/shipped"):
            sys.exit("This gradwood compiled its kernels. Install it from a wheel.")
    for name in runs["shipped"][0][0]:
        shipped, native = (min(seconds[name] for seconds, _ in each) for each in runs.values())
        print(f"{name}: {shipped:.3f} s shipped, {native:.3f} s native ({shipped / native:.2f}×)")
    print("same bytes:", len({digest for each in runs.values() for _, digest in each}) == 1)


if __name__ == "__main__":
    if sys.argv[1:] == ["native"]:
        from gradwood.runtime.kernels.store import STORE

        STORE.ignore_shipped()
    print(json.dumps(measure())) if sys.argv[1:] else main()
