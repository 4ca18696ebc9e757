"""One raw row of `adult`, beside default CatBoost, and through `gradwood serve` on loopback.

python benchmarks/raw_rows.py FOLDER [--seconds 5]
"""

import argparse
import json
import runpy
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import catboost
import numpy as np

import gradwood as gw


def microseconds(predict, rows):
    started = time.perf_counter()
    for row in rows:
        predict(row)
    return (time.perf_counter() - started) / len(rows) * 1e6


def beside_catboost(model, x, y, x_test, rows):
    texts = list(x.select_dtypes(exclude="number"))
    x, x_test = (it.fillna(dict.fromkeys(texts, "missing")) for it in (x, x_test))
    peer = catboost.CatBoostClassifier(cat_features=texts, verbose=0, allow_writing_files=False)
    peer.fit(x, y)
    lists = x_test[: len(rows)].to_numpy().tolist()  # its quickest form of a row
    calls = {
        "gradwood, a dict": (model.predict_proba, rows),
        "CatBoost, a list": (peer.predict_proba, lists),
        "CatBoost, a list, one thread": (
            lambda row: peer.predict_proba(row, thread_count=1),
            lists,
        ),
    }
    turns = [[microseconds(*call) for call in calls.values()] for _ in range(7)]
    for name, best in zip(calls, np.min(turns, axis=0), strict=True):
        print(f"{name}: {best:.0f} µs a row")


def load_test(address, bodies, clients, seconds):
    def client(_):
        times, end = [], time.perf_counter() + seconds
        with closing(HTTPConnection(address)) as connection:
            while (started := time.perf_counter()) < end:
                connection.request("POST", "/predict", bodies[len(times) % len(bodies)])
                response = connection.getresponse()
                assert response.read() and response.status == 200
                times.append(time.perf_counter() - started)
        return times

    with ThreadPoolExecutor(clients) as pool:
        times = np.concatenate(list(pool.map(client, range(clients)))) * 1000
    middle, tail = np.quantile(times, [0.5, 0.99])
    rate = len(times) / seconds
    print(f"{clients} clients: {rate:,.0f} a second; median {middle:.2f} ms, 99% {tail:.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore", gw.DataWarning)
    x, y, x_test, _ = runpy.run_path(str(options.folder / "splits.py"))["load"]("adult")
    model = gw.fit(x.assign(target=y), "target")
    rows = json.loads(x_test[:1000].to_json(orient="records"))
    beside_catboost(model, x, y, x_test, rows)
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "adult.gw"))
        command = [sys.executable, "-m", "gradwood", "serve", path, "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                address = next(line for line in server.stderr if "Serving" in line).split("//")[1]
                for clients in 1, 8:
                    bodies = [json.dumps(row).encode() for row in rows]
                    load_test(address.strip(), bodies, clients, options.seconds)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
