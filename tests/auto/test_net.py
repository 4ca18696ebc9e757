"""`model="net"` and `model="blend"`, from the table to the file."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner

import gradwood as gw
from gradwood.runtime.errors import GradwoodError, MissingExtraError

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::gradwood.DataWarning")

SMALL = {"net_width": 32, "net_members": 2, "net_epochs": 6, "net_pieces": 8, "folds": 2}
BOTH = {**SMALL, "rounds": 25, "eta": 0.3}
TASKS = ["binary", "multiclass", "regression", "count", "quantile"]


@pytest.fixture(scope="module")
def nets(shop):
    return {task: gw.fit(shop[task], "y", task=task, model="net", set=SMALL) for task in TASKS}


@pytest.fixture(scope="module")
def blend(shop):
    return gw.fit(shop["regression"], "y", model="blend", set=BOTH)


@pytest.mark.parametrize("name", TASKS)
def test_a_net_learns_each_task_and_survives_its_file(shop, nets, name, tmp_path):
    model, table = nets[name], shop[name]
    facts = model.inspect()
    assert facts["kind"] == "net"
    assert facts["score"] < 0.92 * facts["constant_score"]
    assert next(iter(facts["importance"])) == "size"
    assert model.evaluate(table, report=tmp_path / "page.html")["score"] < facts["score"]
    model.save(tmp_path / "net.gw")
    loaded = gw.load(tmp_path / "net.gw")
    assert loaded.predict_table(table).equals(model.predict_table(table))
    assert loaded.inspect() == facts
    assert len(loaded.predict(table[:0])) == 0


def test_quantiles_hold_their_shares(shop, nets):
    table = shop["quantile"]
    found = nets["quantile"].predict_table(table)
    for level in (0.1, 0.5, 0.9):
        below = table["y"] <= found[f"quantile_{level}"].to_numpy()
        assert below.mean() == pytest.approx(level, abs=0.07)


def test_a_blend_is_the_weighted_mean_of_the_two_models(shop, nets, blend, tmp_path):
    table = shop["regression"]
    trees = gw.fit(table, "y", set={"rounds": 25, "eta": 0.3, "folds": 2})
    weight, net = blend.inspect()["net_weight"], nets["regression"]
    assert 0 < weight < 1
    expected = weight * net.predict(table) + (1 - weight) * trees.predict(table)
    blend.save(tmp_path / "blend.gw")
    np.testing.assert_allclose(gw.load(tmp_path / "blend.gw").predict(table), expected, atol=1e-4)
    assert blend.inspect()["score"] < min(trees.inspect()["score"], net.inspect()["score"])


@pytest.mark.parametrize("metric", ["logloss", "auc"])
def test_a_blend_leans_on_the_better_member(shop, metric):
    idle = {**BOTH, "net_learning_rate": 1e-9, "net_epochs": 1}
    model = gw.fit(shop["binary"], "y", model="blend", metric=metric, set=idle)
    assert model.inspect()["scores"]["auc"]["model"] > 0.8
    assert model.inspect()["net_weight"] < 0.6


def test_the_score_and_the_intervals_hold_on_new_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 4000))
    y = 1e6 + 100 * (x[0] * x[1] + rng.normal(size=4000))
    old, new = ({"a": x[0, at], "b": x[1, at], "y": y[at]} for at in np.split(np.arange(4000), 2))
    model = gw.fit(old, "y", model="net", set=SMALL)
    assert model.evaluate(new)["score"] == pytest.approx(model.inspect()["score"], rel=0.08)
    lower, upper = model.predict_interval(new, 0.9).T
    assert np.mean((lower <= new["y"]) & (new["y"] <= upper)) == pytest.approx(0.9, abs=0.03)


def test_many_levels_are_learned_but_random_labels_are_not(tmp_path):
    rng = np.random.default_rng(0)
    codes = rng.integers(150, size=(2, 1200))
    table = {"a": [f"a{it}" for it in codes[0]], "b": [f"b{it}" for it in codes[1]]}
    noise = gw.fit({**table, "y": rng.random(1200) < 0.5}, "y", model="net", set=SMALL).inspect()
    assert noise["score"] > 0.995 * noise["constant_score"]
    table["y"] = codes[0] % 2 == 0
    gw.fit(table, "y", model="net", set=SMALL, out=tmp_path / "levels.gw")
    assert (gw.load(tmp_path / "levels.gw").predict(table) == table["y"]).mean() > 0.97


def test_weights_decide_between_rows_that_disagree():
    table = {"x": np.tile([0.0, 1, 2, 3], 100), "y": np.repeat([0.5, 10.5], 200)}
    table["w"] = np.repeat([1.0, 9.0], 200)
    model = gw.fit(table, "y", task="regression", weight="w", model="net", set=SMALL)
    np.testing.assert_allclose(model.predict(table), 9.5, atol=0.5)


def test_predictions_stay_within_the_targets_range():
    x = np.random.default_rng(0).normal(size=300)
    table = {"x": x, "y": np.exp(3 * x)}
    with torch.no_grad():  # the caller's own mode must not stop the learning
        model = gw.fit(table, "y", model="net", metric="rmsle", set=SMALL)
    assert model.predict(table).min() >= 0
    assert model.inspect()["score"] < model.inspect()["constant_score"] / 5


def test_the_seed_alone_decides_the_file(shop, tmp_path):
    def content(**keywords):
        gw.fit(shop["binary"], "y", model="net", set=SMALL, out=tmp_path / "net.gw", **keywords)
        return (tmp_path / "net.gw").read_bytes()

    assert content(threads=1) == content(threads=2) != content(seed=1)


def test_a_time_limit_gives_the_model_so_far(shop, tmp_path):
    endless = {**BOTH, "net_epochs": 10**6, "net_patience": 10**6}
    for kind, limit in (("blend", 1e-3), ("net", 0.5)):
        changes = {k: v for k, v in endless.items() if kind == "blend" or k in SMALL or "_" in k}
        out, report = tmp_path / "cut.gw", tmp_path / "cut.html"
        gw.fit(
            shop["binary"], "y", model=kind, set=changes, time_limit=limit, out=out, report=report
        )
        assert "The time limit ended training" in report.read_text()
        assert np.isfinite(gw.load(out).predict_proba(shop["binary"])).all()


def test_a_sparse_file_and_one_split(tmp_path):
    rng = np.random.default_rng(0)
    features = rng.integers(1, 5, size=300)
    lines = [f"{int(it < 3)} {it}:1 7:{rng.random():.3f}\n" for it in features]
    (path := tmp_path / "rows.libsvm").write_text("".join(lines))
    model = gw.fit(path, model="net", effort="fast", set={"net_epochs": 4, "net_depth": 1})
    assert model.inspect()["parameters"]["folds"] == 1
    assert (model.predict(path) == (features < 3)).all()


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("binary", {"set": {"net_width": 8}}, "Add model='net'"),
        ("binary", {"model": "net", "set": {"max_depth": 3}}, "max_depth is for trees"),
        ("binary", {"model": "net", "set": {"net_widht": 3}}, "Did you mean 'net_width'"),
        ("binary", {"model": "net", "set": {"net_depth": 0}}, "'net_depth'.* from 1 to 8"),
        ("binary", {"model": "blend", "set": {"monotone_constraints": (1,)}}, "can't keep to"),
        ("regression", {"model": "blend", "set": {"objective": "reg:gamma"}}, "one objective"),
        ("ranking", {"model": "blend", "query": "search"}, "can't be trained for ranking"),
    ],
)
def test_what_a_net_cannot_honour_is_refused(shop, name, keywords, message):
    with pytest.raises(GradwoodError, match=message):
        gw.fit(shop[name], "y", **keywords)


def test_explain_and_export_say_that_they_support_only_trees(shop, nets, blend, tmp_path):
    for model in (nets["regression"], blend):
        with pytest.raises(GradwoodError, match=r"explain supports only trees.*net"):
            model.explain(shop["regression"], out=tmp_path / "why.csv")
        with pytest.raises(GradwoodError, match=r"export supports only trees.*net"):
            model.export(tmp_path / "trees.json")
    assert not list(tmp_path.iterdir())


DAMAGE = {
    "a lost tensor": lambda entry, arrays: arrays.pop("network.heads"),
    "a NaN": lambda entry, arrays: arrays["network.first"].fill(np.nan),
    "a column past the last": lambda entry, arrays: arrays["inputs.numeric"].fill(99),
    "a short tensor": lambda entry, arrays: arrays.update({"inputs.known": np.zeros(1, "i8")}),
    "a wrong type": lambda entry, arrays: arrays.update({"network.heads": np.zeros(1, "i8")}),
    "a huge shape": lambda entry, arrays: entry["shape"].update(width=10**6),
    "a shape in words": lambda entry, arrays: entry["shape"].update(width="wide"),
    "another task": lambda entry, arrays: entry["target"].update(task="count"),
    "a wrong weight": lambda entry, arrays: entry.update(weight=7),
    "another kind": lambda entry, arrays: entry.update(kind="trees"),
    "no safetensors": lambda entry, arrays: entry.update(file="trees.ubj"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_net_is_named(blend, damage, tmp_path):
    blend.save(path := tmp_path / "blend.gw")
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(files["manifest.json"])
    arrays = {k: v.copy() for k, v in safetensors.numpy.load(files["net.safetensors"]).items()}
    DAMAGE[damage](manifest["members"][1], arrays)
    files["manifest.json"] = json.dumps(manifest)
    files["net.safetensors"] = safetensors.numpy.save(arrays)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    with pytest.raises(GradwoodError, match=r"blend\.gw is damaged"):
        gw.load(path)


def test_a_missing_torch_says_how_to_install_it(blend, tmp_path, monkeypatch):
    blend.save(tmp_path / "blend.gw")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(MissingExtraError, match=r"a net needs torch.*pip install"):
        gw.fit("unread.csv", "y", model="net")
    with pytest.raises(MissingExtraError, match=r"holds a net needs torch.*pip install"):
        gw.load(tmp_path / "blend.gw")


def test_trees_never_import_torch(tmp_path):
    script = (
        "import sys, gradwood as gw; table = {'x': list(range(40)), 'y': [0, 1] * 20}\n"
        "gw.fit(table, 'y', out='m.gw', report='m.html', set={'rounds': 2})\n"
        "gw.load('m.gw').predict(table); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("kind", ["net", "blend"])
def test_the_command(shop, kind, tmp_path):
    from gradwood.cli import main

    def run(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)))

    shop["regression"].to_csv(data := tmp_path / "shop.csv", index=False)
    model = tmp_path / "shop.gw"
    changes = [f"--set={k}={v}" for k, v in (SMALL if kind == "net" else BOTH).items()]
    trained = run("train", data, "--target", "y", "--model", kind, "--out", model, *changes)
    assert trained.exit_code == 0, trained.output
    assert "a net" in (tmp_path / "shop.html").read_text()
    assert "net_width=32" in run("inspect", model).output
    assert "prediction,lower,upper" in run("predict", model, data, "--interval", 0.9).output
    refused = run("explain", model, data)
    assert refused.exit_code and "supports only trees" in refused.output
