"""Train from a DataIter with the bins on disk, and with them in memory. Linux only.

python benchmarks/batches.py [--rows 10000000] [--rounds 8] [--folder .]

The two take turns, a round at a time. The peak is the process's own memory, RssAnon, from its
start until the bins on disk have been made and trained on for a round.
"""

import argparse
import statistics
import threading
import time
from pathlib import Path

import numpy as np

from gradwood import xgb
from gradwood.runtime.scratch import own_memory

COLUMNS, BATCH = 28, 250_000
PARAMETERS = {"objective": "binary:logistic", "max_depth": 8}


class Rows(xgb.DataIter):
    """One random batch with its columns in turn, so that making the data costs next to nothing."""

    def __init__(self, n_rows: int, **options) -> None:
        super().__init__(**options)
        rng = np.random.default_rng(0)
        self.x = rng.standard_normal((BATCH, COLUMNS), np.float32)
        self.noise, self.n_batches = rng.logistic(size=BATCH), n_rows // BATCH

    def reset(self) -> None:
        self.at = 0

    def next(self, input_data) -> bool:
        if self.at == self.n_batches:
            return False
        x = np.roll(self.x, self.at, axis=1)
        signal = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + (x[:, 3] + x[:, 4] + x[:, 5]) / 2
        input_data(data=x, label=signal + self.noise > 0)
        self.at += 1
        return True


def timed(job, *arguments):
    started = time.perf_counter()
    return job(*arguments), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--folder", type=Path, default=Path())
    given, peak, done = parser.parse_args(), [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            peak[0] = max(peak[0], own_memory())

    threading.Thread(target=watch, daemon=True).start()
    runs = {}
    for name, prefix in ("on disk", given.folder / "cache"), ("in memory", None):
        data, seconds = timed(xgb.QuantileDMatrix, Rows(given.rows, cache_prefix=prefix))
        runs[name] = data, xgb.train(PARAMETERS, data, 0), seconds, []
        runs[name][1].update(data, 0)
        done.set()
    for number in range(1, given.rounds + 1):
        for data, model, _, times in runs.values():
            times.append(timed(model.update, data, number)[1])
    rounds = [statistics.median(run[3]) for run in runs.values()]
    for (name, run), a_round in zip(runs.items(), rounds, strict=True):
        print(f"{name:10} {run[2]:5.1f} s to make the matrix, {a_round:.3f} s a round")
    same = len({bytes(run[1].save_raw()) for run in runs.values()}) == 1
    print(
        f"On disk: peak {peak[0] / 1e6:,.0f} MB, {rounds[0] / rounds[1]:.2f} times as long a round."
    )
    print(f"The same model: {same}.")


if __name__ == "__main__":
    main()
