"""Held-out predictions, thresholds, scores, segments and reasons."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwood as gw

metrics = pytest.importorskip("sklearn.metrics")
QUICK = {"rounds": 30, "eta": 0.2, "max_depth": 3, "race": False}


def payments(n=6000, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, n))
    is_fraud = rng.random(n) < 1 / (1 + np.exp(3.6 - 1.3 * a - b * (a > 0)))
    shop, weight = rng.choice(["north", "south", None], n), rng.integers(1, 4, size=n)
    return pd.DataFrame(
        {"a": a, "b": b, "shop": shop, "w": weight, "y": np.where(is_fraud, "fraud", "ok")}
    )


@pytest.fixture(scope="module")
def plain():
    return gw.fit(payments(), "y", drop="w", set=QUICK)


def test_held_out_rows_are_placed_and_give_the_score(tmp_path):
    table = payments(900)
    table.loc[[2, 5], "y"] = None
    with pytest.warns(gw.DataWarning, match="Dropped 2"):
        model = gw.fit(
            table, "y", set=QUICK, out=tmp_path / "m.gw", held_out=tmp_path / "h.parquet"
        )
    held = model.held_out().to_pandas()
    assert list(held) == ["row", "fold", "y", "prediction", "probability_fraud", "probability_ok"]
    assert held.row.tolist() == table.dropna(subset="y").index.tolist()
    assert held.y.tolist() == table.y[held.row].tolist() and set(held.fold) == set(range(5))
    assert metrics.log_loss(held.y, held.probability_ok) == pytest.approx(model.inspect()["score"])
    assert pd.read_parquet(tmp_path / "h.parquet").equals(held)
    with pytest.raises(gw.GradwoodError, match="holds no rows"):
        gw.load(tmp_path / "m.gw").held_out()


def test_forward_folds_are_numbered_in_time():
    held = gw.fit(payments(800), "b", time="a", set=QUICK).held_out().to_pandas()
    assert_array_equal(held.b, payments(800).b[held.row])
    assert held.fold[payments(800).a[held.row].to_numpy().argsort()].is_monotonic_increasing


def test_a_threshold_for_recall_holds_on_fresh_rows(plain, tmp_path):
    gw.fit(payments(), "y", drop="w", set=QUICK, threshold="recall=0.8", out=tmp_path / "m.gw")
    model, new = gw.load(tmp_path / "m.gw"), payments(30_000, seed=1)
    flagged, chances = model.predict(new) == "fraud", model.predict_proba(new)
    assert flagged[new.y == "fraud"].mean() == pytest.approx(0.8, abs=0.05)
    assert_array_equal(chances, plain.predict_proba(new))
    assert_array_equal(flagged, chances[:, 0] >= model.threshold)
    assert_array_equal(plain.predict(new, threshold="recall=0.8"), model.predict(new))
    assert_array_equal(model.predict(new, threshold=0.5), plain.predict(new))


@pytest.mark.parametrize(
    ("rule", "merit"),
    [
        ("f1", metrics.f1_score),
        ("balanced", metrics.balanced_accuracy_score),
        (
            "cost=20:1",
            lambda y, flagged: (20 * (y & flagged).sum() - (~y & flagged).sum()) / 20 / y.sum(),
        ),
        ("precision=0.5", lambda y, flagged: (y[flagged].mean() >= 0.5) * flagged[y].mean()),
    ],
)
def test_a_rule_is_about_as_good_as_brute_force(rule, merit):
    model = gw.fit(payments(), "y", drop="w", set=QUICK, threshold=rule)
    held = model.held_out().to_pandas()
    y, chances = (held.y == "fraud").to_numpy(), held.probability_fraud.to_numpy()
    best = max(merit(y, chances >= cut) for cut in chances[y][::4])
    assert merit(y, (held.prediction == "fraud").to_numpy()) >= best - 0.005


@pytest.mark.parametrize("metric", ["F1", "balanced_accuracy"])
def test_a_metric_of_labels_chooses_its_threshold(metric, plain):
    facts = gw.fit(payments(), "y", drop="w", set=QUICK, metric=metric).inspect()
    assert facts["threshold"] < 0.4
    assert facts["score"] > plain.inspect()["scores"][metric.lower()]["model"] + 0.05


def test_a_precision_out_of_reach_loses_no_model():
    table = payments(2000).assign(a=0.0, b=np.arange(2000) % 2)
    with pytest.warns(gw.DataWarning, match="No threshold gives a precision of 0.9"):
        assert gw.fit(table, "y", set=QUICK, threshold="precision=0.9").threshold is None


@pytest.mark.parametrize("rule", ["recall=2", "cost=0:1", "best", 1.5, float("nan"), True])
def test_a_bad_rule_is_refused(rule, plain):
    with pytest.raises(gw.GradwoodError, match="threshold= is a probability, f1"):
        plain.predict(payments(5), threshold=rule)


def test_a_threshold_needs_two_classes():
    with pytest.raises(gw.GradwoodError, match="is for two classes"):
        gw.fit(payments(100), "a", threshold=0.3)


@pytest.mark.parametrize("target", ["y", "shop", "b"])
def test_scores_agree_with_scikit_learn(target):
    table, new = (payments(1500, seed).fillna("west") for seed in (0, 1))
    model = gw.fit(table, target, weight="w", set=QUICK, threshold=0.2 if target == "y" else None)
    given, weights = (new[target], model.predict(new)), {"sample_weight": new.w}
    if target == "b":
        expected = {"r2": metrics.r2_score(*given, **weights)}
    else:
        mean = (
            {"pos_label": "fraud", "average": "binary"} if target == "y" else {"average": "macro"}
        )
        found = metrics.precision_recall_fscore_support(*given, zero_division=0, **mean, **weights)
        expected = dict(zip(("precision", "recall", "f1"), found, strict=False))
        expected["balanced_accuracy"] = metrics.balanced_accuracy_score(*given, **weights)
        expected["error" if target == "y" else "merror"] = 1 - metrics.accuracy_score(
            *given, **weights
        )
    scores = model.evaluate(new)["scores"]
    assert {name: scores[name]["model"] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_a_rare_class_is_told_by_what_is_caught(plain, tmp_path):
    verdict = " ".join(plain.inspect()["verdict"])
    assert (
        "times the usual rate" in verdict
        and "--threshold f1" in verdict
        and "is right" not in verdict
    )
    plain.report(tmp_path / "m.html")
    page = (tmp_path / "m.html").read_text("utf-8")
    assert page.index("The tenth of the rows") < page.index("constant guess")
    assert "Lift" in page and "Precision and recall" in page


def test_each_segment_scores_as_its_rows_alone(plain, tmp_path):
    new = payments(900, seed=1)
    new.loc[0, "y"] = None
    with pytest.warns(gw.DataWarning):
        segments = plain.evaluate(new, by="Shop", report=tmp_path / "m.html")["segments"]
    parts = new[1:].groupby(new.shop.fillna("(missing)"))
    assert [it["value"] for it in segments] == ["north", "south", "(missing)"]
    for segment in segments:
        part = parts.get_group(segment["value"])
        assert (segment["rows"], segment["scores"]) == (len(part), plain.evaluate(part)["scores"])
    assert "By shop" in (tmp_path / "m.html").read_text("utf-8")
    assert [it["rows"] for it in plain.evaluate(payments(900), by="a")["segments"]] == [90] * 10


def test_top_reasons_are_the_largest_contributions(plain):
    new = payments(50, seed=1)
    every, top = (plain.explain(new, top=top).to_pandas() for top in (None, 2))
    values = every[["a", "b", "shop"]]
    assert top.column_1.tolist() == values.abs().idxmax(axis=1).tolist()
    assert_allclose(top.contribution_2.abs(), np.sort(values.abs())[:, 1])
    row = int(np.argmax(top.column_1 == "a"))
    assert float(top.value_1[row]) == new.a[row] and "column_3" not in top
    assert plain.explain(new[:0], top=9).num_rows == 0


def test_codes_stay_apart_and_dates_fall_into_ranges():
    days = (np.datetime64("2024-01-01") + np.arange(600) % 120).tolist()
    table = payments(600).assign(code=np.arange(600) % 50, day=[f"{it:%d/%m/%Y}" for it in days])
    with warnings.catch_warnings(action="ignore"):
        model = gw.fit(table, "y", categorical="code", set=QUICK)
        by_code, by_day = (model.evaluate(table, by=it)["segments"] for it in ("code", "day"))
    assert len(by_code) == 50 and by_day[0]["value"] == "01/01/2024 to 12/01/2024"
