"""Time `gw.fit` with no options beside version 0.1.0, which is taken from the git history.

    python benchmarks/main_job.py TABLE THREADS

prints one fit's figures as JSON. `benchmarks/trees.py main_job` runs it for both versions.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import jobs

ROOT, RELEASE = Path(__file__).resolve().parents[1], "fa1b835"
TABLES = ("grocery", "letter", "covertype_20k")
HEADER = ("Table and version", "Fit, s", "Speed", "Test loss", "Predict, s", "Speed", "Peak MB")
STAGES = {
    "find_recurring": "the search for encodings",
    "encode_folds": "encodings",
    "_cached_search": "the search for settings",
    "_boost": "boosting",
    "_refit": "the refit",
}


def split(name):
    """Return the training table, the test features and labels, and the task."""
    if name == "grocery":
        table = jobs.shared("data/grocery.py")["table"]()
        test = table[:100_000].copy()
        return table[100_000:], test, test.pop("target"), "binary"
    x, y, x_test, y_test = jobs.shared("data/splits.py")["load"](name)
    return x.assign(target=y), x_test, y_test, "multiclass"


def time_stages(stack, seconds):
    """Add each stage's time to `seconds`, less that of the stages within it."""
    from gradwood.auto.train import trees

    def timed(function, stage):
        def run(*arguments):
            start, others = time.perf_counter(), seconds.total()
            result = function(*arguments)
            inner = seconds.total() - others
            seconds[stage] += time.perf_counter() - start - inner
            return result

        return run

    for name, stage in STAGES.items():
        stack.enter_context(mock.patch.object(trees, name, timed(getattr(trees, name), stage)))


def fit_once(name, threads):
    import gradwood as gw

    warnings.simplefilter("ignore")
    train, x_test, y_test, task = split(name)
    # Loads most kernels. The caller has had them compiled.
    gw.fit(train[:3000], "target", task=task, set={"rounds": 2}).predict_proba(x_test[:100])
    stages = Counter()
    with ExitStack() as stack:
        if gw.__version__ != "0.1.0":
            time_stages(stack, stages)
        start = time.perf_counter()
        model = gw.fit(train, "target", task=task, threads=threads)
        fitted = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    probabilities = model.predict_proba(x_test)
    predicted = time.perf_counter()
    loss = jobs.shared("data/splits.py")["loss"](task, y_test, probabilities)
    stages["reading, checks and scores"] = fitted - start - stages.total()
    return fitted - start, loss, predicted - fitted, peak, stages


def measure(threads, stages):
    """Yield the rows of the table, and put today's seconds on each table's stages in `stages`."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)

        def run(root, *arguments):
            environment = os.environ | {"PYTHONPATH": str(Path(root, "src"))}
            return subprocess.check_output([sys.executable, *arguments], env=environment)

        for root in folder, ROOT:
            run(root, "-m", "gradwood", "warmup")
        for name in TABLES:
            turns = [
                [json.loads(run(root, __file__, name, str(threads))) for root in (folder, ROOT)]
                for _ in range(1 if name == "grocery" else 3)
            ]
            # Each version's turn with the median time of fitting.
            old, new = (sorted(runs)[len(runs) // 2] for runs in zip(*turns, strict=True))
            stages[name] = new[-1]
            for version, (fit, loss, predict, peak, _) in (("0.1.0", old), ("now", new)):
                speeds = [
                    f"**{a / b:.1f}×**" * (a != b) for a, b in ((old[0], fit), (old[2], predict))
                ]
                figures = f"{fit:.3g}", speeds[0], f"{loss:.4f}", f"{predict:.2f}", speeds[1]
                yield [f"`{name}`, {version}", *figures, f"{peak:.0f}"]


if __name__ == "__main__":
    print(json.dumps(fit_once(sys.argv[1], int(sys.argv[2]))))
