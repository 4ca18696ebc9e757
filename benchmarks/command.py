"""Measures the command as a user meets it: start-up, and the memory of a long prediction.

python benchmarks/command.py start-up    # help, and training on the penguins with warm caches
python benchmarks/command.py first-run   # the same training with empty caches
python benchmarks/command.py memory      # predict's peak on 1M and 10M rows of CSV
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PENGUINS = Path(__file__).resolve().parents[1] / "examples" / "penguins.csv"
TRAIN = ["train", str(PENGUINS), "--target", "species"]


def run(arguments, folder, **environment):
    """Return the seconds and the peak resident megabytes of one command."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "gradwood", *arguments],
        cwd=folder,
        env={**os.environ, **environment},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"gradwood {' '.join(arguments)} failed")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def start_up(folder):
    for name, arguments in (("--help", ["--help"]), ("train, with its report", TRAIN)):
        run(arguments, folder)
        seconds = statistics.median(run(arguments, folder)[0] for _ in range(3))
        print(f"{name}: {seconds:.2f} s")


def first_run(folder):
    seconds, _ = run(TRAIN, folder, NUMBA_CACHE_DIR=f"{folder}/cache")
    print(f"train, with its report and an empty cache: {seconds:.1f} s")


def memory(folder):
    run(TRAIN, folder)
    header, *lines = PENGUINS.read_text().splitlines(keepends=True)
    thousand = "".join((lines * 3)[:1000])
    peaks = []
    for rows in (100_000, 1_000_000, 10_000_000):
        with open(Path(folder, "rows.csv"), "w") as stream:
            stream.writelines([header, *[thousand] * (rows // 1000)])
        seconds, peak = run(["predict", "penguins.gw", "rows.csv", "--out", "scores.csv"], folder)
        if rows >= 1_000_000:  # the first only compiles
            peaks.append(peak)
            print(f"predict, {rows:,} rows: {peak:.0f} MB at the peak, {seconds:.1f} s")
    print(f"ratio of the peaks: {peaks[1] / peaks[0]:.2f}")


if __name__ == "__main__":
    parts = {"start-up": start_up, "first-run": first_run, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    with tempfile.TemporaryDirectory() as scratch:
        parts[parser.parse_args().part](scratch)
