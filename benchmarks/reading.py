"""Time reading a CSV into a matrix beside DuckDB's own typed read, and measure streaming's memory.

python benchmarks/reading.py FOLDER [speed | memory]

The files (about 0.7 GB) are made in FOLDER on the first run.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

import duckdb

from gradwood.tables import (
    Drift,
    ResultWriter,
    infer_label,
    infer_schema,
    open_source,
    read_batches,
    read_sharded,
)

COLUMNS = {
    "decimals": [f"round(random() * 8 - 4, 4) AS f{at}" for at in range(28)],
    "mixed": [
        *(f"round(random() * 100, 2) AS f{at}" for at in range(10)),
        *(f"(random() * 10 ** {at % 5 + 1})::INT AS n{at}" for at in range(10)),
        *(f"'c' || (random() * 4 ** {at % 5 + 1})::INT AS c{at}" for at in range(7)),
        "DATE '2020-01-01' + (random() * 999)::INT AS day",
    ],
    "narrow": [
        *(f"round(random() * 100, 2) AS f{at}" for at in range(4)),
        "(random() * 1000)::INT AS n",
        "'c' || (random() * 50)::INT AS c",
    ],
}


def csv_file(folder: Path, shape: str, rows: int) -> Path:
    path = folder / f"{shape}-{rows}.csv"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        duckdb.sql("SET enable_progress_bar = false")
        columns = ", ".join(COLUMNS[shape])
        duckdb.sql(f"SELECT {columns}, random()::INT AS y FROM range({rows})").write_csv(str(path))
    return path


def to_matrix(path: Path):
    with open_source(path) as source:
        table = read_sharded(source, text=["y"])
        infer_label(table, "y")[0].encode(table)
        schema, _ = infer_schema(table, exclude=["y"])
        schema.encode(table)
    return schema


def seconds(job) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def speed(folder: Path) -> None:
    for shape in ("decimals", "mixed"):
        path = csv_file(folder, shape, 1_000_000)
        jobs = (
            lambda p=path: duckdb.read_csv(str(p)).to_arrow_table(),
            lambda p=path: to_matrix(p),
        )
        peer, ours = map(min, zip(*(map(seconds, jobs) for _ in range(3)), strict=True))
        print(f"{shape}: DuckDB {peer:.2f} s, gradwood {ours:.2f} s, {ours / peer:.2f} times")


def stream(folder: Path, rows: int) -> None:
    """Read, encode and write as `predict` does, and print the peak resident memory in MB."""
    schema = to_matrix(csv_file(folder, "narrow", 10_000))
    drift = Drift()
    with (
        open_source(csv_file(folder, "narrow", rows)) as source,
        ResultWriter(folder / "scores.csv") as out,
    ):
        for table in read_batches(source, schema):
            out.write({"prediction": schema.encode(table, drift)[:, 0]})
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)


def memory(folder: Path) -> None:
    peaks = []
    for rows in (1_000_000, 10_000_000):
        if not (folder / f"narrow-{rows}.csv").exists():  # a child inherits its parent's peak
            subprocess.run([sys.executable, __file__, folder, "stream", str(rows)], check=True)
        command = [sys.executable, __file__, folder, "stream", str(rows)]
        peaks.append(int(subprocess.check_output(command).split()[-1]))
    print(f"peak: {peaks[0]} MB on 1M rows, {peaks[1]} MB on 10M, {peaks[1] / peaks[0]:.2f} times")


if __name__ == "__main__":
    place, *chosen = sys.argv[1:]
    if chosen[:1] == ["stream"]:
        stream(Path(place), int(chosen[1]))
    else:
        for name in chosen or ("memory", "speed"):
            {"speed": speed, "memory": memory}[name](Path(place))
