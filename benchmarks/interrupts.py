"""Press Ctrl-C during each kind of long work, and time how soon it ends. Not for Windows.

python benchmarks/interrupts.py [TEXT ...]

Runs the cases whose names hold any TEXT, or all. Each is started anew for each press. The exit
status is 1 if any wait is over a second, or a command does not end with just "Aborted!".
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet
from scipy import sparse

import gradwood as gw
from gradwood import xgb

PRESSES = 0.4, 1.5  # seconds into the work
START_UP = 1.5  # of a command


def wait_in_python(job, delay):
    """Return the seconds from Ctrl-C to KeyboardInterrupt. A job that ends first is repeated."""
    due = time.monotonic() + delay
    threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]).start()
    try:
        while time.monotonic() < due + 30:
            job()
    except KeyboardInterrupt:
        return time.monotonic() - due
    raise AssertionError("Ctrl-C was lost")


def wait_for_command(arguments, delay):
    command = [sys.executable, "-m", "gradwood", *arguments.split()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
        time.sleep(START_UP + delay)
        child.send_signal(signal.SIGINT)
        pressed, said = time.monotonic(), child.communicate()[1].decode()
    assert said.endswith("Aborted!\n") and "Traceback" not in said, said
    return time.monotonic() - pressed


def cases():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2_000_000, 50), np.float32).round(3)
    y = x[:, 0] * x[:, 1] + rng.standard_normal(len(x), np.float32)
    wide, scattered = x.reshape(-1, 1000), sparse.csr_array(x[:500_000])
    table = pa.table({**{f"x{j}": x[:, j] for j in range(20)}, "y": y})
    csv.write_csv(table, "rows.csv")
    parquet.write_table(table, "rows.parquet")
    data, few = xgb.QuantileDMatrix(x, y), xgb.DMatrix(x[:5000], y[:5000])
    model, rows = xgb.train({"max_depth": 10, "eta": 0.01}, few, 100), xgb.DMatrix(x)
    settings = {"rounds": 300, "patience": 300, "max_depth": 8, "eta": 0.01}
    fitted = gw.fit(table.slice(0, 2000), "y", effort="fast", set=settings, out="model.gw")
    in_python = {
        "reading a CSV": lambda: gw.fit("rows.csv", "y"),
        "reading Parquet": lambda: gw.fit("rows.parquet", "y"),
        "binning 100,000 × 1,000": lambda: xgb.QuantileDMatrix(wide, weight=y[: len(wide)] ** 2),
        "binning 25M sparse entries": lambda: xgb.QuantileDMatrix(scattered),
        "training on 2M × 50": lambda: xgb.train({}, data, 1000),
        "training at depth 30": lambda: xgb.train({"max_depth": 30}, data, 1000),
        "training on folds": lambda: gw.fit(table.slice(0, 100_000), "y", set=settings),
        "predicting an array": lambda: model.inplace_predict(x),
        "predicting a CSV": lambda: fitted.predict("rows.csv"),
        "SHAP values": lambda: model.predict(rows, pred_contribs=True),
        "SHAP interactions": lambda: model.predict(few, pred_interactions=True),
    }
    for name, job in in_python.items():
        yield name, wait_in_python, job
    for arguments in (
        "train rows.csv --target y",
        "train rows.parquet --target y",
        "predict model.gw rows.csv --out scores.csv",
        "explain model.gw rows.parquet --out why.parquet",
    ):
        yield f"`gradwood {arguments}`", wait_for_command, arguments


def main(wanted):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts deaf
    print("| Work | Longest wait, s |\n|---|--:|")
    longest = 0
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, wait, job in cases():
            if not wanted or any(text in name for text in wanted):
                seconds = max(wait(job, delay) for delay in PRESSES)
                print(f"| {name} | {seconds:.2f} |", flush=True)
                longest = max(longest, seconds)
    return longest > 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
