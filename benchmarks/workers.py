"""Time single-thread workers on loopback against one process, and count the bytes they exchange.

    python benchmarks/workers.py [--workers 2] [--rows 10000000] [--rounds 40]

Rank 0 also holds the whole table, and trains on it alone while the others sleep. The table follows
the rule of the shape `tall`, at its depth. The ceiling is the speed of the same processes training
on their shares with no exchange at all: what the machine's cores and memory allow. Run it on a
machine that is doing nothing else.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import jobs
import numpy as np

import gradwood as gw
from gradwood.runtime.distributed.rendezvous import STORE_FILE
from gradwood.runtime.workers import alone, current

COLUMNS, DEPTH, TURN = 28, 6, 5
PARAMETERS = {"objective": "binary:logistic", "max_depth": DEPTH, "eta": 0.1, "nthread": 1}


def formula(bins, workers):
    """Return the bytes that a round of complete trees adds up: histograms, counts and a survey."""
    return 16 * (bins + 1) * 2 ** (DEPTH - 1) + 8 * (2**DEPTH - 2) + 48 * workers


def timed_rounds(learner, data, count, together=True):
    """Return the seconds until every worker has done these rounds; one with no learner waits."""
    current().gather(None)
    start = time.perf_counter()
    with nullcontext() if together else alone():
        for _ in range(count if learner else 0):
            learner.update_one_iter(learner.boosted_rounds, data)
    current().gather(None)
    return time.perf_counter() - start


def count_bytes(learner, data):
    """Return the bytes that one more round adds up, and those that it writes to sockets (Linux)."""

    def written():
        return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])

    workers, sizes = current(), []
    add_up, before = workers.add_up, written()
    workers.add_up = lambda integers: (sizes.append(integers.nbytes), add_up(integers))
    learner.update_one_iter(learner.boosted_rounds, data)
    del workers.add_up
    return sum(sizes), written() - before


def measure(workers, rows, rounds):
    def share(rank):
        return jobs.shared("spikes/workload.py")["make"](rows // workers.size, COLUMNS, seed=rank)

    def start(x, y):
        return gw.Learner(PARAMETERS), gw.xgb.DMatrix(x, y, nthread=1)

    x, y = share(workers.rank)
    timed_rounds(*start(x[:100_000], y[:100_000]), 2)  # loads the kernels
    (learner, data), apart, single = start(x, y), start(x, y), (None, None)
    if workers.rank == 0:
        parts = zip((x, y), *map(share, range(1, workers.size)), strict=True)
        single = start(*map(np.concatenate, parts))
    one, many, ideal = [], [], []
    # The first round also finds the bins. Short turns expose all to the same noise.
    for count in [1, *map(len, np.array_split(range(1, rounds), -(-(rounds - 1) // TURN)))]:
        one.append(timed_rounds(*single, count, together=False))
        many.append(timed_rounds(learner, data, count))
        ideal.append(timed_rounds(*apart, count, together=False))
    model, bins = learner.save_raw(), len(data.get_quantile_cut()[1])
    added, sent = count_bytes(learner, data)
    if workers.rank:
        return
    assert model == single[0].save_raw(), "The workers' model differs from one process's."
    print(f"{rows:,} x {COLUMNS}, {rounds} rounds of depth {DEPTH}; the models have the same bytes")
    print(f"{'seconds':26}1 worker  {workers.size} workers  speed  ceiling")
    spans = {
        "binning and first round": slice(1),
        "other rounds": slice(1, None),
        "all": slice(None),
    }
    for name, turns in spans.items():
        slow, fast, best = (sum(seconds[turns]) for seconds in (one, many, ideal))
        print(f"{name:26}{slow:8.2f}  {fast:9.2f}  {slow / fast:.2f}x  {slow / best:6.2f}x")
    predicted, ring = formula(bins, workers.size), 2 * (workers.size - 1) / workers.size
    print(f"bytes added up in a round: {added:,} counted, {predicted:,} by the formula")
    print(
        f"bytes that a worker sent:  {sent:,} counted, {round(ring * predicted):,} by the formula"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"workers": 2, "rows": 10_000_000, "rounds": 40}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    if "RANK" in os.environ:
        with gw.distributed() as workers:
            measure(workers, given.rows, given.rounds)
        return
    with tempfile.TemporaryDirectory() as folder:
        group = {"WORLD_SIZE": str(given.workers), STORE_FILE: f"{folder}/store"}
        variables = os.environ | group | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        processes = [
            subprocess.Popen([sys.executable, *sys.argv], env=variables | {"RANK": str(rank)})
            for rank in range(given.workers)
        ]
        sys.exit(max(abs(process.wait()) for process in processes))


if __name__ == "__main__":
    main()
