"""Test loss and training time of the defaults, over default CatBoost's.

    python benchmarks/accuracy.py FOLDER [--model trees net blend] [--tables adult magic]

FOLDER has splits.py, and tables/ with index.json and baselines.json. CatBoost is trained in the
same run on the same threads; --stored takes its loss from baselines.json instead, and gives no
ratio of times. With --log, each table's figures are added to a file and tables that it already
holds are not run again, so a long run can be made in parts.
"""

import argparse
import json
import runpy
import time
import warnings
from pathlib import Path

import numpy as np

import gradwood as gw
from gradwood.auto import DataWarning
from gradwood.runtime.threads import thread_count

LEVEL = 0.9


def run_gradwood(splits, name, task, model, effort, threads):
    x, y, x_test, y_test = splits["load"](name)
    table, started = x.assign(target=y), time.perf_counter()
    trained = gw.fit(table, "target", task=task, model=model, effort=effort, threads=threads)
    found = {"seconds": time.perf_counter() - started}
    if task == "regression":
        lower, upper = trained.predict_interval(x_test, LEVEL).T
        found |= {"covered": int(((lower <= y_test) & (y_test <= upper)).sum()), "rows": len(lower)}
    predicted = trained.predict(x_test) if task == "regression" else trained.predict_proba(x_test)
    return {**found, "loss": splits["loss"](task, y_test, predicted)}


def run_catboost(splits, name, task, threads):
    import catboost

    x, y, x_test, y_test = splits["load"](name)
    texts = list(x.select_dtypes(exclude=["number", "bool"]))
    x, x_test = (
        part.astype(dict.fromkeys(texts, object)).fillna(dict.fromkeys(texts, "missing"))
        for part in (x, x_test)
    )
    kind = catboost.CatBoostRegressor if task == "regression" else catboost.CatBoostClassifier
    model = kind(cat_features=texts, thread_count=threads, verbose=0, allow_writing_files=False)
    started = time.perf_counter()
    model.fit(x, y)
    seconds = time.perf_counter() - started
    predicted = model.predict(x_test) if task == "regression" else model.predict_proba(x_test)
    return {"seconds": seconds, "loss": splits["loss"](task, y_test, predicted)}


def warm_up(models, threads):
    """Load the libraries and the compiled kernels, which is no part of any one table's time."""
    rng = np.random.default_rng(0)
    table = {"a": rng.random(1200), "b": rng.random(1200), "c": rng.choice(list("xyz"), 1200)}
    for model in models:
        for y in (table["a"], table["a"] > table["b"], table["c"]):
            gw.fit({**table, "y": y}, "y", model=model, threads=threads, time_limit=0.5)


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def show(model, results, names):
    print(f"\n| Table | `{model}` loss | CatBoost's | Ratio | Seconds | CatBoost's | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    pairs = [(results[name, model], results[name, "catboost"]) for name in names]
    losses = [ours["loss"] / theirs["loss"] for ours, theirs in pairs]
    times = [ours["seconds"] / theirs.get("seconds", np.nan) for ours, theirs in pairs]
    for name, (ours, theirs), loss, share in zip(names, pairs, losses, times, strict=True):
        print(
            f"| {name} | {ours['loss']:.5g} | {theirs['loss']:.5g} | {loss:.3f} | "
            f"{ours['seconds']:.1f} | {theirs.get('seconds', np.nan):.1f} | {share:.2f} |"
        )
    print(
        f"| **Geometric mean** | | | **{geometric_mean(losses):.3f}** | | | "
        f"**{geometric_mean(times):.2f}** |"
    )
    if rows := sum(ours.get("rows", 0) for ours, _ in pairs):
        covered = sum(ours.get("covered", 0) for ours, _ in pairs)
        print(f"\nThe {LEVEL:.0%} intervals cover {covered / rows:.1%} of {rows:,} test rows.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", nargs="+", default=["trees"], choices=["trees", "net", "blend"])
    parser.add_argument("--effort", default="normal")
    parser.add_argument("--tables", nargs="+")
    parser.add_argument("--threads", type=int, default=thread_count())
    parser.add_argument("--stored", action="store_true")
    parser.add_argument("--log", type=Path)
    options = parser.parse_args()
    warnings.simplefilter("ignore", DataWarning)

    splits = runpy.run_path(str(options.folder / "splits.py"))
    index, baselines = (
        json.loads((options.folder / "tables" / f"{name}.json").read_text("utf-8"))
        for name in ("index", "baselines")
    )
    names = options.tables or [name for name in index if baselines.get(name, {}).get("catboost")]
    logged = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    results = {(it["table"], it["model"]): it for it in map(json.loads, logged)}
    warm_up(options.model, options.threads)
    for name in names:
        task = index[name]["task"]
        if options.stored:
            results.setdefault((name, "catboost"), {"loss": baselines[name]["catboost"]["loss"]})
        for model in (*options.model, "catboost"):
            if (name, model) in results:
                continue
            if model == "catboost":
                found = run_catboost(splits, name, task, options.threads)
            else:
                found = run_gradwood(splits, name, task, model, options.effort, options.threads)
            results[name, model] = {"table": name, "model": model, **found}
            print(json.dumps(results[name, model]), flush=True)
            if options.log:
                with options.log.open("a") as log:
                    print(json.dumps(results[name, model]), file=log)
    for model in options.model:
        show(model, results, names)


if __name__ == "__main__":
    main()
