"""Test loss and training time of the defaults, over default CatBoost's.

    python benchmarks/accuracy.py FOLDER [--model trees] [--collection NAME] [--tables adult magic]

FOLDER has splits.py. A collection is a folder of tables with an index.json: a sub-folder of FOLDER,
or the full path of one that public_tables.py wrote. CatBoost is trained in the same run on the same
threads; --stored takes its loss from the collection's baselines.json instead, and gives no ratio of
times. With --log, each table's figures are added to a file and tables that it already holds are not
run again, so a long run can be made in parts.

A blend trains the very members that `trees` and `net` would, so by default one fit gives all three.
Each member's time is that of the whole fit, less the training of the other member.
"""

import argparse
import json
import runpy
import sys
import time
import warnings
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import gradwood as gw
from gradwood.auto.model.members.blend import Blend
from gradwood.auto.model.scores.conformal import Residuals
from gradwood.auto.train import run
from gradwood.runtime.errors import DataWarning
from gradwood.runtime.threads import thread_count

LEVEL = 0.9


@contextmanager
def watched(module, name):
    """Note how long a member's training takes, and the errors that its intervals would rest on."""
    seen, train = {}, getattr(module, name)

    def timed(job, *others, **keywords):
        started = time.perf_counter()
        member, outputs, _ = trained = train(job, *others, **keywords)
        seen.update(seconds=time.perf_counter() - started, member=member)
        seen.update(rows=job.validation.held_out, predicted=outputs[:, 0])
        return trained

    with mock.patch.object(module, name, timed):
        yield seen


def fit(table, model, **keywords):
    """Return each kind of model that one fit gives, with its seconds."""
    if model != "blend":
        started = time.perf_counter()
        trained = gw.fit(table, "target", model=model, **keywords)
        return {model: (trained, time.perf_counter() - started)}

    from gradwood.auto.train import net as net_training

    with watched(run, "train_trees") as trees, watched(net_training, "train_net") as net:
        started = time.perf_counter()
        blend = gw.fit(table, "target", model=model, **keywords)
        seconds = time.perf_counter() - started

    def alone(members, seen):
        residuals = blend._contents.residuals
        residuals = residuals and Residuals.of(seen["rows"], seen["predicted"], residuals.floor)
        return type(blend)(replace(blend._contents, blend=members, residuals=residuals))

    return {
        "trees": (alone(Blend([trees["member"]]), trees), seconds - net["seconds"]),
        "net": (alone(Blend([net["member"]]), net), seconds - trees["seconds"]),
        "blend": (blend, seconds),
    }


def run_gradwood(splits, name, task, model, **keywords):
    x, y, x_test, y_test = splits["load"](name)
    results = {}
    for kind, (trained, seconds) in fit(x.assign(target=y), model, task=task, **keywords).items():
        predict = trained.predict if task == "regression" else trained.predict_proba
        results[kind] = {"seconds": seconds, "loss": splits["loss"](task, y_test, predict(x_test))}
        if task == "regression":
            lower, upper = trained.predict_interval(x_test, LEVEL).T
            covered = int(((lower <= y_test) & (y_test <= upper)).sum())
            results[kind] |= {"covered": covered, "rows": len(lower)}
    return results


def for_catboost(x, entry):
    """Give it the time as days, month, weekday and any hour, and text as a category too."""
    import pandas as pd

    if time_column := entry.get("time_column"):
        dates = pd.to_datetime(x.pop(time_column))
        days = (dates - pd.Timestamp(0)).dt.days
        x = x.assign(days=days, month=dates.dt.month, weekday=dates.dt.day_of_week)
        if dates.dt.hour.any():
            x = x.assign(hour=dates.dt.hour + dates.dt.minute / 60)
    return x.assign(**{f"{name} text": x[name] for name in entry.get("text_columns", ())})


def run_catboost(splits, name, entry, threads):
    import catboost

    x, y, x_test, y_test = splits["load"](name)
    x, x_test, task = for_catboost(x, entry), for_catboost(x_test, entry), entry["task"]
    prose = [f"{name} text" for name in entry.get("text_columns", ())]
    texts = list(x.select_dtypes(exclude=["number", "bool"]))
    x, x_test = (
        part.astype(dict.fromkeys(texts, object)).fillna(dict.fromkeys(texts, "missing"))
        for part in (x, x_test)
    )
    kind = catboost.CatBoostRegressor if task == "regression" else catboost.CatBoostClassifier
    columns = {"cat_features": sorted({*texts} - {*prose}), "text_features": prose or None}
    model = kind(**columns, thread_count=threads, verbose=0, allow_writing_files=False)
    started = time.perf_counter()
    model.fit(x, y)
    seconds = time.perf_counter() - started
    predicted = model.predict(x_test) if task == "regression" else model.predict_proba(x_test)
    return {"seconds": seconds, "loss": splits["loss"](task, y_test, predicted)}


def warm_up(model, threads):
    """Load the libraries and the compiled kernels, which is no part of any one table's time."""
    rng = np.random.default_rng(0)
    table = {"a": rng.random(1200), "b": rng.random(1200), "c": rng.integers(60, size=1200)}
    short = {"trees": {"rounds": 5}, "net": {"net_epochs": 1}}
    changes = short.get(model, short["trees"] | short["net"])
    for y in (table["a"], table["a"] > table["b"], table["c"] % 3):
        gw.fit({**table, "y": y}, "y", categorical="c", model=model, threads=threads, set=changes)


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def show(results, kinds):
    """Print the table of docs/reference/accuracy.md, from each table's results by kind of model."""

    def ratios(kind, figure):
        return [it[kind][figure] / it["catboost"].get(figure, np.nan) for it in results.values()]

    def line(cells):
        print(f"| {' | '.join(cells)} |")

    print()
    quoted = [f"`{kind}`" for kind in kinds]
    line(["Table", "CatBoost's loss", *quoted, "CatBoost's seconds", *quoted])
    print("|---|" + "--:|" * (2 + 2 * len(kinds)))
    for row, (name, found) in enumerate(results.items()):
        theirs = found["catboost"]
        losses = [f"{ratios(kind, 'loss')[row]:.3f}" for kind in kinds]
        times = [f"{ratios(kind, 'seconds')[row]:.2f}" for kind in kinds]
        seconds = f"{theirs.get('seconds', np.nan):.1f}"
        line([name, f"{theirs['loss']:.5g}", *losses, seconds, *times])
    losses = [f"**{geometric_mean(ratios(kind, 'loss')):.3f}**" for kind in kinds]
    times = [f"**{geometric_mean(ratios(kind, 'seconds')):.2f}**" for kind in kinds]
    line(["**Geometric mean**", "", *losses, "", *times])
    print()
    for kind in kinds:
        if rows := sum(it[kind].get("rows", 0) for it in results.values()):
            share = sum(it[kind].get("covered", 0) for it in results.values()) / rows
            print(f"The {LEVEL:.0%} intervals of `{kind}` cover {share:.1%} of {rows:,} test rows.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="blend", choices=["trees", "net", "blend"])
    parser.add_argument("--effort", default="normal")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--no-refit", action="store_true")
    parser.add_argument("--collection", default="tables")
    parser.add_argument("--tables", nargs="+")
    parser.add_argument("--threads", type=int, default=thread_count())
    parser.add_argument("--stored", action="store_true")
    parser.add_argument("--log", type=Path)
    options = parser.parse_args()
    warnings.simplefilter("ignore", DataWarning)

    splits = runpy.run_path(str(options.folder / "splits.py"))
    collection = options.folder / options.collection
    splits["load"] = partial(splits["load"], folder=collection)
    index = json.loads((collection / "index.json").read_text("utf-8"))
    names = options.tables or list(index)
    if (stored := collection / "baselines.json").exists() or options.stored:
        baselines = json.loads(stored.read_text("utf-8"))
        names = options.tables or [it for it in names if baselines.get(it, {}).get("catboost")]
    kinds = ["trees", "net", "blend"] if options.model == "blend" else [options.model]
    logged = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    results = {name: {} for name in names}
    for name, found in map(json.loads, logged):
        results.get(name, {}).update(found)

    def record(name, found):
        results[name].update(found)
        figures = [
            f"{kind} {it['loss']:.5g} in {it['seconds']:.1f} s" for kind, it in found.items()
        ]
        place = f"{names.index(name) + 1}/{len(names)}"
        print(f"{place} {name}: {', '.join(figures)}", file=sys.stderr, flush=True)
        if options.log:
            with options.log.open("a") as log:
                print(json.dumps([name, found]), file=log)

    warm_up(options.model, options.threads)
    for name in names:
        task, keywords = index[name]["task"], {"effort": options.effort, "threads": options.threads}
        keywords |= {
            "set": dict(it.split("=") for it in options.set),
            "refit": not options.no_refit,
            "time": index[name].get("time_column"),
            "series": index[name].get("series_column"),
        }
        if options.model not in results[name]:
            record(name, run_gradwood(splits, name, task, options.model, **keywords))
        if options.stored:
            results[name]["catboost"] = {"loss": baselines[name]["catboost"]["loss"]}
        elif "catboost" not in results[name]:
            record(name, {"catboost": run_catboost(splits, name, index[name], options.threads)})
    tables_by_kind = {}
    for name, found in results.items():
        tables_by_kind.setdefault(index[name].get("kind"), {})[name] = found
    for tables in tables_by_kind.values():
        show(tables, kinds)


if __name__ == "__main__":
    main()
