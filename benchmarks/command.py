"""Measures the command as a user meets it: start-up, and the memory of a long prediction.

python benchmarks/command.py start-up    # help, and training on the penguins
python benchmarks/command.py first-run   # that training in a new environment, and then again
python benchmarks/command.py cold-start  # from a new process to one prediction, against XGBoost
python benchmarks/command.py memory      # predict's peak on 1M and 10M rows of CSV

Run it where gradwood is installed from a wheel, or the first run compiles the kernels.
`start-up --against FOLDER` also times the gradwood in another checkout's src folder.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

PENGUINS = Path(__file__).resolve().parents[1] / "examples" / "penguins.csv"
COMMAND = ["-m", "gradwood"]
TRAIN = [*COMMAND, "train", str(PENGUINS), "--target", "species", "--out", "penguins.gw"]
ROUNDS = 7

PREDICT_RAW = """
import gradwood
row = dict(island="Dream", bill_length_mm=39.1, bill_depth_mm=18.7, flipper_length_mm=181,
           body_mass_g=3750, sex="male", year=2007)
gradwood.load("penguins.gw").predict(row)
"""
PREDICT_ENCODED = """
import numpy as np
import {} as xgb
booster = xgb.Booster(model_file="trees.ubj")
booster.inplace_predict(np.zeros((1, booster.num_features()), np.float32))
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def run(arguments, folder, **environment):
    """Return what one Python process costs."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, **environment},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"python {' '.join(arguments)} failed")
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak)


def compare(jobs):
    """Run the jobs in turn, several times. Print their medians, and each over the last job's."""
    rounds = [[job() for job in jobs.values()] for _ in range(ROUNDS)]
    medians = [
        Cost(*map(statistics.median, zip(*costs, strict=True)))
        for costs in zip(*rounds, strict=True)
    ]
    for name, cost in zip(jobs, medians, strict=True):
        wall, cpu = cost.seconds / medians[-1].seconds, cost.cpu_seconds / medians[-1].cpu_seconds
        ratios = f" ({wall:.2f}× and {cpu:.2f}×)" if cost is not medians[-1] else ""
        print(f"{name}: {cost.seconds:.2f} s, {cost.cpu_seconds:.2f} s of CPU{ratios}")


def start_up(folder, against=None):
    jobs = {"train, with its report": lambda: run(TRAIN, folder)}
    if against:
        jobs[f"the same in {against}"] = lambda: run(TRAIN, folder, PYTHONPATH=str(against))
    for job in jobs.values():
        job()
    compare({"--help": lambda: run([*COMMAND, "--help"], folder)})
    compare(jobs)


def first_run(folder):
    caches = []

    def first():
        caches.append(tempfile.mkdtemp(dir=folder))
        return second()

    def second():
        return run(TRAIN, caches[-1], NUMBA_CACHE_DIR=caches[-1])

    compare({"train, with an empty cache": first, "train again": second})


def cold_start(folder):
    run(TRAIN, folder)
    run([*COMMAND, "export", "penguins.gw", "--format", "xgboost", "--out", "trees.ubj"], folder)
    programs = {
        "gradwood.load, on a raw row": PREDICT_RAW,
        "gradwood.xgb, on an encoded row": PREDICT_ENCODED.format("gradwood.xgb"),
        "XGBoost, on an encoded row": PREDICT_ENCODED.format("xgboost"),
    }
    compare({name: lambda it=text: run(["-c", it], folder) for name, text in programs.items()})


def memory(folder):
    run(TRAIN, folder)
    header, *lines = PENGUINS.read_text().splitlines(keepends=True)
    thousand = "".join((lines * 3)[:1000])
    peaks = []
    for rows in (100_000, 1_000_000, 10_000_000):
        with open(Path(folder, "rows.csv"), "w") as stream:
            stream.writelines([header, *[thousand] * (rows // 1000)])
        predict = [*COMMAND, "predict", "penguins.gw", "rows.csv", "--out", "scores.csv"]
        seconds, _, peak = run(predict, folder)
        if rows >= 1_000_000:  # the first only compiles
            peaks.append(peak)
            print(f"predict, {rows:,} rows: {peak:.0f} MB at the peak, {seconds:.1f} s")
    print(f"ratio of the peaks: {peaks[1] / peaks[0]:.2f}")


if __name__ == "__main__":
    parts = {"first-run": first_run, "cold-start": cold_start, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="part", required=True)
    commands.add_parser("start-up").add_argument("--against", type=os.path.abspath)
    for part in parts:
        commands.add_parser(part)
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as scratch:
        {"start-up": start_up, **parts}[options.pop("part")](scratch, **options)
