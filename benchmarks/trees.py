"""Measure boosted trees beside their peers, and write docs/reference/benchmarks.md's tables.

    python benchmarks/trees.py [SECTION ...] [--threads N] [--budget SECONDS]

Run it with XGBoost 3.4, on a machine that is doing nothing else.
"""

import argparse
import os
import platform
import re
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean, mean

import ceilings
import jobs
from boosters import LIBRARIES, fastest_peers, race

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAIR = ("gradwood, s", "XGBoost, s", "Speed", "gradwood loss", "XGBoost loss")


def table(header, rows):
    """Return Markdown, and print each row as it is measured."""
    lines = []
    for row in (header, ["---"] + ["--:"] * (len(header) - 1)):
        lines.append("| " + " | ".join(row) + " |")
    for row in rows:
        lines.append("| " + " | ".join(row) + " |")
        print(lines[-1], flush=True)
    return "\n".join(lines)


def pair_cells(result):
    (ours, our_loss), (theirs, their_loss) = result["gradwood"], result["XGBoost"]
    times = f"{ours:.3g}", f"{theirs:.3g}", f"**{theirs / ours:.1f}×**"
    return [*times, f"{our_loss:.5g}", f"{their_loss:.5g}"]


def machine(threads, budget):
    import xgboost
    from llvmlite.binding import get_host_cpu_features, get_host_cpu_name

    wide = "with" if get_host_cpu_features().get("avx512f") else "without"
    names = (
        "numba",
        "numpy",
        "lightgbm",
        "catboost",
        "hessboost",
        "scikit-learn",
        "scikit-learn-intelex",
    )
    versions = ", ".join(f"{name} {version(name)}" for name in names)
    return (
        f"{os.cpu_count()} cores of `{get_host_cpu_name()}` ({wide} AVX-512), {threads} threads.\n"
        f"Python {platform.python_version()}, XGBoost {xgboost.__version__}, {versions}."
    )


def shapes(threads, budget):
    ceilings.warm_up(threads, LIBRARIES)
    results = {}

    def rows():
        for shape in jobs.shape_names():
            job = jobs.shape(shape, threads)
            result = results[shape] = race(job, list(LIBRARIES), budget, least_turns=3)
            for name, (seconds, loss) in result.items():
                speed = "" if name == "gradwood" else f"**{seconds / result['gradwood'][0]:.1f}×**"
                yield [f"`{shape}`, {name}", f"{seconds:.3g}", speed, f"{loss:.4f}"]

    text = table(("Shape and library", "Seconds", "gradwood's speed", "Test log loss"), rows())
    draw(results, DOCS / "images" / "training.svg")
    return text


def draw(results, path):
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.3), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True)
    for axes, (shape, result) in zip(panels, results.items(), strict=True):
        colours = ["#1b7f5c" if name == "gradwood" else "#a9b2b8" for name in result]
        bars = axes.barh(list(result), [seconds for seconds, _ in result.values()], color=colours)
        axes.bar_label(bars, fmt="%.3g s", padding=3, fontsize=9)
        axes.set(title=shape, xticks=[], xmargin=0.4, yinverted=True)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gradwood"}):
        figure.savefig(path, metadata={"Date": None})


def tables(threads, budget):
    def rows():
        ratios = []
        for name in jobs.table_names():
            job = jobs.table(name, threads)
            race(replace(job, rounds=1), budget=1e-9)  # compiles this objective
            result = race(job, budget=budget / 8)
            (ours, our_loss), (theirs, their_loss) = result.values()
            ratios.append((theirs / ours, our_loss / their_loss))
            yield [name, *pair_cells(result)]
        speed, loss = map(geometric_mean, zip(*ratios, strict=True))
        yield ["Geometric mean", "", "", f"**{speed:.1f}×**", f"{loss:.4f}", "1"]

    return table(("Table", *PAIR), rows())


def variants(threads, budget):
    def rows():
        for variant in jobs.VARIANTS:
            job = variant(threads)
            LIBRARIES["gradwood"](replace(job, rounds=1))
            yield [variant.__doc__, *pair_cells(race(job, budget=budget / 2))]

    return table(("Work", *PAIR), rows())


def prediction(threads, budget):
    from prediction import measure

    def cells(each):
        times = (f"{1e3 * t:.4g}" for t in (each.gradwood, each.first_call, each.xgboost))
        return [each.work, *times, f"**{each.ratio:.1f}×**", f"{each.difference:.0e}"]

    header = ("Work", "gradwood, ms", "First call, ms", "XGBoost, ms", "Speed", "Difference")
    return table(header, map(cells, measure(threads)))


def peers(threads, budget):
    rows = fastest_peers(jobs.equal_parameters(threads), budget)
    return table(next(rows), rows)


def edges(threads, budget):
    def rows():
        job, ratios = jobs.grocery(threads), []
        for max_bin in 256, 250, 244, 238:
            bins = {"max_bin": max_bin}
            binned = replace(job, params=job.params | bins, matrix_options=bins)
            ours, theirs = (job.loss(LIBRARIES[name](binned)()) for name in ("gradwood", "XGBoost"))
            ratios.append(ours / theirs)
            yield [str(max_bin), f"{ours:.4f}", f"{theirs:.4f}", f"{ratios[-1]:.3f}"]
        yield ["Mean", "", "", f"**{mean(ratios):.3f}**"]

    return table(("`max_bin`", "gradwood loss", "XGBoost loss", "Ratio"), rows())


def depths(threads, budget):
    from depths import HEADER, measure

    return table(HEADER, measure(threads))


def model_files(threads, budget):
    from model_files import measure

    ratios = {}
    for each in measure(threads, ("numbers3", "categories6", "numbers9")):
        ratios.setdefault(each.work, {})[each.model] = f"{each.ratio:.2f}×"
    header = ("Speed over XGBoost", *ratios["Pickle"])
    return table(header, ([work, *row.values()] for work, row in ratios.items()))


def main_job(threads, budget):
    from main_job import HEADER, measure

    stages = {}
    text = table(HEADER, measure(threads, stages))
    names = dict.fromkeys(name for each in stages.values() for name in each)
    rows = ([name, *(f"{each.get(name, 0):.1f}" for each in stages.values())] for name in names)
    return f"{text}\n\n{table(('Seconds in', *(f'`{name}`' for name in stages)), rows)}"


def memory(threads, budget):
    rows = (
        [name, f"{ceilings.in_fresh_process(ceilings.peak_megabytes, name, threads):.0f}"]
        for name in ("gradwood", "XGBoost")
    )
    return table(("Library", "Peak above the input, MB"), rows)


def scaling(threads, budget):
    def rows():
        for shape in jobs.shape_names():
            job = jobs.shape(shape, 1)
            one, two = (
                race(replace(job, threads=count), ["gradwood"], budget / 8)["gradwood"][0]
                for count in (1, 2)
            )
            yield [f"`{shape}`", f"{one / two:.2f}×"]

    ceilings.warm_up(threads)
    return table(("Shape", "Speed-up on two threads"), rows())


def histogram(threads, budget):
    bare, ours = ceilings.nanoseconds_per_cell()
    rows = [
        ["A bare loop of updates, all in the first-level cache", f"{bare:.2f}", "100%"],
        ["gradwood, from float gradients to the root's split", f"{ours:.2f}", f"{bare / ours:.0%}"],
    ]
    return table(("Work", "ns per cell", "Share of the limit"), rows)


SECTIONS = {
    section.__name__: section
    for section in (
        machine,
        shapes,
        peers,
        edges,
        tables,
        variants,
        prediction,
        depths,
        model_files,
        main_job,
        memory,
        scaling,
        histogram,
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--budget", type=float, default=20, help="seconds of repeats for a shape")
    options = parser.parse_args()
    page = DOCS / "reference" / "benchmarks.md"
    for name in options.sections or SECTIONS:
        print(f"\n{name}", flush=True)
        text = SECTIONS[name](options.threads, options.budget)
        before, _, after = re.split(f"<!-- /?{name} -->", page.read_text("utf-8"))
        page.write_text(f"{before}<!-- {name} -->\n{text}\n<!-- /{name} -->{after}", "utf-8")


if __name__ == "__main__":
    main()
