"""Train on a table that is larger than the memory limit, and again with no limit. Linux only.

python benchmarks/memory.py FOLDER [--rows 20000000] [--limit 1GB] [--rounds 30]

The Parquet file (2.3 GB) is made in FOLDER on the first run, and scratch files go there too.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

COLUMNS, ROWS_A_GROUP = 28, 250_000
SAMPLE_SECONDS = 0.005


def parquet_file(folder: Path, n_rows: int) -> Path:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    path = folder / f"rows-{n_rows}.parquet"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    rng, names = np.random.default_rng(0), [f"f{at}" for at in range(COLUMNS)]
    schema = pa.schema([*((name, pa.float32()) for name in names), ("y", pa.int8())])
    with pq.ParquetWriter(path.with_suffix(".part"), schema, use_dictionary=False) as writer:
        for start in range(0, n_rows, ROWS_A_GROUP):
            x = rng.standard_normal((COLUMNS, min(ROWS_A_GROUP, n_rows - start)), np.float32)
            signal = x[0] * x[1] + np.sin(2 * x[2]) + np.abs(x[3]) + x[4:16].sum(axis=0) / 3 - 1
            y = (signal + rng.logistic(size=len(signal)) > 0).astype(np.int8)
            writer.write_table(pa.Table.from_arrays([*x, y], schema=schema))
    return path.with_suffix(".part").rename(path)


def own_memory(process: int) -> int:
    """Return RssAnon: the resident bytes that no file backs, which the system cannot drop."""
    for line in Path(f"/proc/{process}/status").read_text().splitlines():
        if line.startswith("RssAnon:"):
            return int(line.split()[1]) * 1024
    return 0  # it has just ended


def timed_command(arguments: list[str]) -> None:
    """Be `gradwood train`, and print when each round of the scored run ended."""
    from gradwood import loop
    from gradwood.auto.train.job import TrainingJob
    from gradwood.cli import main

    ends, usual = [], TrainingJob.callbacks

    class Clock(loop.Callback):
        def on_epoch_end(self, context):
            ends.append(time.monotonic())

    def callbacks(job, stage, *others):
        return usual(job, stage, *others) + [Clock()] * (stage == "trees")

    TrainingJob.callbacks = callbacks
    main(["train", *arguments], standalone_mode=False)
    print(json.dumps(ends))


def measure(table: Path, name: str, rounds: int, flags: list[str]) -> tuple[float, bytes]:
    model = table.with_name(f"{name}.gw")
    arguments = [str(table), "--target", "y", "--out", str(model), "--set", f"rounds={rounds}"]
    started, peak = time.monotonic(), 0
    child = subprocess.Popen(
        [sys.executable, __file__, "train", *arguments, *flags],
        env=os.environ | {"TMPDIR": str(table.parent)},
        stdout=subprocess.PIPE,
    )
    while child.poll() is None:
        peak = max(peak, own_memory(child.pid))
        time.sleep(SAMPLE_SECONDS)
    if child.returncode:
        raise SystemExit(child.returncode)
    ends = json.loads(child.stdout.read().splitlines()[-1])
    a_round = (ends[-1] - ends[0]) / (len(ends) - 1)  # the first round also makes the bins
    print(
        f"{name:10} peak {peak / 1e6:6,.0f} MB, {ends[0] - started:5.1f} s to the first tree, "
        f"{a_round:.3f} s a round, {time.monotonic() - started:5.1f} s in all",
        flush=True,
    )
    return a_round, model.read_bytes()


def compare() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--limit", default="1GB")
    parser.add_argument("--rounds", type=int, default=30)
    given = parser.parse_args()
    table = parquet_file(given.folder, given.rows)
    limited, model = measure(table, "limited", given.rounds, ["--memory-limit", given.limit])
    free, same = measure(table, "in-memory", given.rounds, [])
    print(f"A round takes {limited / free:.2f} times as long. The same bytes: {model == same}.")


if __name__ == "__main__":
    timed_command(sys.argv[2:]) if sys.argv[1:2] == ["train"] else compare()
