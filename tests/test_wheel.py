"""A wheel built from this checkout, installed elsewhere, with nowhere to cache."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from gradwood.runtime.kernels.targets import why_not_baseline

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(why_not_baseline()), reason="none ship")]

ROOT = Path(__file__).parents[1]
LIGHTGBM = ROOT / "tests/boost/formats/lightgbm/shops"
#: Prints a digest of each model and of its predictions.
WORK = """
import hashlib, sys, warnings
import numpy as np
import gradwood as gw
from gradwood import xgb
from gradwood.auto.options.tasks import TASKS

def show(name, *parts):
    print(name, hashlib.sha256(b"".join(map(bytes, parts))).hexdigest())

warnings.simplefilter("ignore", gw.DataWarning)
rng = np.random.default_rng(0)
x = rng.random((600, 4))
grade = (3 * x[:, 0] + x[:, 1]).astype(int)
words = rng.choice([f"word{i}" for i in range(40)], (600, 3))
table = {
    "size": np.where(x[:, 3] < 0.1, np.nan, x[:, 0]),
    "shade": [f"tone {int(9 * value)}" for value in x[:, 1]],
    "day": np.datetime64("2020-01-01") + (900 * x[:, 2]).astype(int),
    "note": [" ".join(row) for row in words],
    "ended": x[:, 3] > 0.5,
    "query": np.arange(600) // 10,
}
many = {name: np.tile(values, 40) for name, values in table.items()}
for task in TASKS:
    labelled = table | {"y": grade > 1 if task == "binary" else grade}
    query = "query" if task == "ranking" else None
    event = "ended" if task == "survival" else None
    gw.fit(labelled, "y", task=task, query=query, event=event, out=f"{task}.gw", report="r.html")
    model = gw.load(f"{task}.gw")
    model.explain(table)
    model.predict({name: values[0] for name, values in table.items()})
    show(task, open(f"{task}.gw", "rb").read(), repr(model.predict(many).tolist()).encode())

for params in (
    {"objective": "reg:gamma", "grow_policy": "lossguide", "subsample": 0.5},
    {"objective": "reg:expectileerror", "expectile_alpha": [0.1, 0.5, 0.9]},
    {"objective": "reg:tweedie", "booster": "dart", "rate_drop": 0.2, "eval_metric": "mape"},
    {"objective": "reg:pseudohubererror", "booster": "gblinear"},
):
    data = xgb.DMatrix(np.asfortranarray(x), grade + 1)
    booster = xgb.train(params, data, 5, evals=[(data, "train")], verbose_eval=False)
    show(params["objective"], booster.save_raw(), booster.predict(data, pred_contribs=True).data)

data = xgb.DMatrix(np.repeat(x, 2, axis=0)[::2], grade)
booster = xgb.train({"num_class": 4, "multi_strategy": "multi_output_tree"}, data, 3)
against = xgb.interpret.shap_values(booster, data, X_background=x[:20])[0]
show("shap", against.tobytes(), booster.predict(data, pred_interactions=True).tobytes())

rising = table | {"y": 9 * x[:, 2] + x[:, 0]}
model = gw.fit(rising, "y", time="day", text="note", set={"trend": True, "rounds": 5})
show("trend", model.predict_interval(rising).tobytes(), repr(model.drift(table)).encode())

model, rows = gw.load(f"{sys.argv[1]}.txt"), f"{sys.argv[1]}.csv"
show("lightgbm", repr(model.explain(rows).to_pydict()).encode())
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "tests")
    shutil.copytree(ROOT, folder / "clone", ignore=ignored)
    settings = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "./clone"]
    subprocess.run(build, cwd=folder, env=settings, check=True)
    shutil.rmtree(folder / "clone")
    (wheel,) = folder.glob("*.whl")
    assert "-py3-none-" in wheel.name and not wheel.name.endswith("-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def read_only(site):
    """Return a command's prefix that mounts the folder read-only, where Linux lets us."""
    script = 'mount --bind -o ro "$0" "$0" && ! test -w "$0" && exec "$@"'
    prefix = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, site]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    return prefix


def work(folder, prefix=(), last="", **settings):
    folder.mkdir()
    usual = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    command = [*prefix, sys.executable, "-c", WORK + last, LIGHTGBM]
    ended = subprocess.run(
        command, cwd=folder, env=usual | settings, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    return ended


def test_every_task_runs_without_compiling_and_gives_the_bytes_of_native_code(site, tmp_path):
    no_numba = "import sys; assert 'numba' not in sys.modules"
    no_cache = {"HOME": os.devnull, "XDG_CACHE_HOME": os.devnull}
    shipped = work(tmp_path / "a", read_only(site), no_numba, PYTHONPATH=str(site), **no_cache)
    assert shipped.stderr == ""
    assert {"binary", "ranking", "reg:gamma"} <= set(shipped.stdout.split())
    # With the checks that the other tests have compiled already. They change no result.
    native = work(tmp_path / "b", PYTHONPATH=str(ROOT / "src"), NUMBA_BOUNDSCHECK="1")
    assert shipped.stdout == native.stdout


def test_the_kernels_do_not_name_the_folder_of_the_build(site):
    kernels = list(site.rglob("*.kernel"))
    assert len(kernels) > 50
    assert not [path for path in kernels if os.fsencode(site.parent) in path.read_bytes()]


def test_the_wheel_holds_every_file_of_the_package(site):
    files = [path for path in (ROOT / "src/gradwood").rglob("[!.]*") if path.is_file()]
    names = [path.relative_to(ROOT / "src") for path in files if "__pycache__" not in path.parts]
    assert [name for name in names if not (site / name).is_file()] == []
