"""Whole numbers, the positive class, and a target far from zero."""

import json

import numpy as np
import pytest

import gradwood as gw
from gradwood.auto.data.dataset import Rows
from gradwood.auto.prepare.target import choose_positive
from gradwood.auto.prepare.whole_numbers import are_class_codes
from gradwood.tables import Feature

pytestmark = pytest.mark.filterwarnings("ignore::gradwood.DataWarning")

QUICK = {"rounds": 30, "eta": 0.3, "max_depth": 3}


def whole_numbers(seed, n=2000):
    """Return features, of which the last is a category, and quantities and codes made of them."""
    rng = np.random.default_rng(seed)
    x, noise, kind = rng.normal(size=(n, 5)), rng.normal(size=n), rng.integers(20, size=n)
    a, b = x[:, 0], x[:, 1]

    def cut(signal, count):
        return np.searchsorted(np.quantile(signal, np.arange(1, count) / count), signal)

    def rating(signal):
        return np.clip(np.round(3 + signal), 1, 5)

    quantities = {
        "rare claims": rng.poisson(0.1 * np.exp(a / 2)),
        "counts that nothing explains": rng.poisson(2, n),
        "counts with extra zeros": (a + noise > 0) * rng.poisson(3, n),
        "counts by category": rng.poisson(1 + kind),
        "a rating": rating(a + noise / 2),
        "a rating of a square": cut(a**2 + noise / 3, 5),
        "a rating of a product": rating(a * b + noise / 3),
        "a weak, even rating": cut(a / 3 + noise, 5),
        "uneven steps": np.array([0, 5, 10, 20, 50])[cut(a + noise, 5)],
        "a sum of flags": (x > 0).sum(axis=1),
        "ages": np.round(40 + 8 * a + 5 * noise),
        "a price list": np.append(rng.integers(5, 3000, 20), np.arange(20))[kind + 20 * (a > 0)],
    }
    codes = {
        "shuffled bands": np.array([3, 0, 4, 1, 2])[cut(a + noise / 2, 5)],
        "many shuffled bands": 100 + 7 * rng.permutation(25)[cut(a + noise / 20, 25)],
        "the likeliest of five": (2 * x + rng.gumbel(size=(n, 5))).argmax(axis=1),
        "by falling frequency": (2 * x - np.arange(5) + rng.gumbel(size=(n, 5))).argmax(axis=1),
        "three even species": cut(a, 3),
        "by category": np.where(noise < 0.5, kind % 4, rng.integers(4, size=n)),
        "even noise": rng.integers(4, size=n),
    }
    return np.column_stack([x, kind]).astype(np.float32), quantities, codes


@pytest.mark.parametrize("seed", range(3))
def test_quantities_are_told_from_codes(seed):
    x, quantities, codes = whole_numbers(seed)
    features = [Feature(str(it), str(it), it == 5) for it in range(6)]
    every = quantities | codes
    found = [it for it in every if are_class_codes("y", Rows(x, 1.0 * every[it]), features)[0]]
    assert found == list(codes)


def test_the_choice_is_said_and_a_metric_settles_it(caplog):
    x, quantities, _ = whole_numbers(0)
    table = {"a": x[:, 0], "y": quantities["rare claims"]}
    with caplog.at_level("INFO", "gradwood"):
        model = gw.fit(table, "y", effort="fast")
    assert model.predict(table).sum() == pytest.approx(table["y"].sum(), rel=0.05)
    assert "are read as numbers" in caplog.text and "--task multiclass" in caplog.text
    assert gw.fit(table, "y", metric="merror", set={"rounds": 1}).task == "multiclass"


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("insurance_claims", "regression"),
        ("wine_quality", "regression"),
        ("bike_sharing", "regression"),
        ("covertype_20k", "multiclass"),
    ],
)
def test_public_targets_get_their_tasks(shared, name, task):
    path = shared / "data" / "tables" / f"{name}.parquet"
    assert gw.fit(path, "target", effort="fast", set={"rounds": 1}).task == task


@pytest.mark.parametrize(
    ("classes", "counts", "asked", "expected"),
    [
        ((0, 1), (1, 9), None, 1),
        ((False, True), (1, 9), None, True),
        (("Yes", "no"), (9, 1), None, "Yes"),
        ((-1, 1), (1, 9), None, 1),
        (("fraud", "legit"), (1, 9), None, "fraud"),
        ((1, 2), (1, 9), None, 1),
        (("a", "b"), (5, 5), None, "b"),
        ((0.0, 1.0), (9, 1), "0", 0.0),
        ((False, True), (9, 1), "false", False),
        (("A", "a"), (1, 9), "a", "a"),
    ],
)
def test_the_positive_class(classes, counts, asked, expected):
    assert classes[choose_positive(classes, counts, asked)] == expected


def test_an_unknown_positive_class_is_refused():
    with pytest.raises(gw.GradwoodError, match="Did you mean 'fraud'"):
        choose_positive(("fraud", "legit"), (1, 9), "frod")


def test_the_names_of_the_classes_change_only_the_order_of_columns(tmp_path, xgboost):
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    rare, changes = x + rng.normal(size=600) > 1.5, QUICK | {"scale_pos_weight": 2}
    plain, named = ({"x": x, "y": np.where(rare, *it)} for it in (("yes", "no"), ("fraud", "ok")))
    expected = gw.fit(plain, "y", metric="aucpr", set=changes)
    out, report = tmp_path / "m.gw", tmp_path / "m.html"
    gw.fit(named, "y", metric="aucpr", set=changes, out=out, report=report)
    model = gw.load(out)
    assert (model.classes, model.positive) == (["fraud", "ok"], "fraud")
    np.testing.assert_array_equal(
        model.predict_proba(named), expected.predict_proba(plain)[:, ::-1]
    )
    np.testing.assert_array_equal(model.predict(named) == "fraud", expected.predict(plain) == "yes")
    assert model.evaluate(named)["scores"] == expected.evaluate(plain)["scores"]
    assert model.inspect()["verdict"][-1] == "The positive class is 'fraud'."
    assert "favours y = fraud" in report.read_text()
    explained = model.explain(named)
    assert set(explained["explained"].to_pylist()) == {"fraud"}
    assert explained["x"].equals(expected.explain(plain)["x"])
    np.testing.assert_array_equal(model.explain(named, output="ok")["x"], -np.array(explained["x"]))
    booster = xgboost.Booster(model_file=model.export(tmp_path / "m.json")[0])
    theirs = booster.predict(xgboost.DMatrix(model.transform(named)))
    np.testing.assert_allclose(theirs, model.predict_proba(named)[:, 1], atol=1e-5)


@pytest.mark.parametrize(
    "keywords", [{}, {"task": "quantile"}, {"metric": "mae", "effort": "fast"}, {"model": "net"}]
)
def test_a_target_far_from_zero_is_fitted_as_a_centred_one(keywords, tmp_path):
    changes = QUICK
    if "model" in keywords:
        pytest.importorskip("torch")
        changes = {"net_epochs": 4, "net_width": 16, "folds": 2}
    rng, far = np.random.default_rng(0), -3e11
    x = rng.normal(size=600)
    table = {"x": x, "y": 2 * x + rng.normal(size=600)}
    shifted = table | {"y": table["y"] + far}
    expected = gw.fit(table, "y", set=changes, **keywords)
    gw.fit(shifted, "y", set=changes, out=tmp_path / "m.gw", **keywords)
    model = gw.load(tmp_path / "m.gw")
    level = None if "task" in keywords else 0.9
    ours, theirs = (it.predict_table(table, interval=level) for it in (model, expected))
    for name in ours.column_names:
        assert np.abs(np.subtract(ours[name], far) - theirs[name]).mean() < 0.1
    score = expected.evaluate(table)["score"]
    assert model.evaluate(shifted)["score"] == pytest.approx(score, rel=0.03)
    if "model" not in keywords:
        explained = model.explain(table)
        total = np.add(explained["baseline"], explained["x"])
        assert np.abs(total - ours["prediction"].to_numpy()).mean() < 0.01


@pytest.mark.parametrize("task", ["regression", "quantile"])
def test_an_export_has_the_offset_as_nearly_as_float32_can(task, tmp_path, xgboost):
    runtime = pytest.importorskip("onnxruntime")
    x = np.linspace(0, 1, 300)
    table = {"x": x, "y": 1e6 + 9 * x + np.arange(300) % 2}
    model = gw.fit(table, "y", task=task, set={"rounds": 60})
    expected = np.array(model.predict_table(table).columns[task == "quantile" :]).T
    matrix = model.transform(table)
    path, beside = model.export(tmp_path / "m.json")
    theirs = xgboost.Booster(model_file=path).predict(xgboost.DMatrix(matrix), strict_shape=True)
    session = runtime.InferenceSession(model.export(tmp_path / "m.onnx")[0])
    for found in (np.sort(theirs), session.run(["prediction"], {"features": matrix})[0]):
        np.testing.assert_allclose(found, expected, atol=0.13, rtol=0)
    assert json.loads(beside.read_text())["exports"].keys() == {"m.json", "m.onnx"}
