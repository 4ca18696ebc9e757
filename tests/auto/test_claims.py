"""Exposure, survival, and intervals for skewed targets."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwood as gw
from gradwood.auto.model.scores.formulas import concordance

QUICK = {"rounds": 40, "eta": 0.2, "max_depth": 2, "race": False}


def policies(n=4000, seed=0):
    rng = np.random.default_rng(seed)
    is_young, years = rng.random(n) < 0.3, rng.random(n).round(2)
    claims = rng.poisson(years * np.where(is_young, 1.5, 0.3))
    return pd.DataFrame({"young": is_young, "x": rng.random(n), "years": years, "claims": claims})


@pytest.mark.parametrize("size", [1, 100.5])
def test_predictions_scale_with_exposure(size, tmp_path):
    table = policies().assign(claims=lambda it: it.claims * size)
    gw.fit(
        table,
        "claims",
        exposure="years",
        set=QUICK,
        out=tmp_path / "m.gw",
        report=tmp_path / "m.html",
    )
    model = gw.load(tmp_path / "m.gw")
    predicted = model.predict(table)
    assert model.task == ("count" if size == 1 else "regression")
    assert_array_equal(model.predict(table.assign(years=2 * table.years)), 2 * predicted)
    rates = model.predict(table.assign(years=1)) / size
    assert_allclose([rates[table.young].mean(), rates[~table.young].mean()], [1.5, 0.3], rtol=0.12)
    assert model.predict(table.iloc[3].to_dict()) == predicted[3]
    rmse = model.evaluate(table)["scores"]["rmse"]
    flat = table.years * table.claims.sum() / table.years.sum()
    for found, guess in (rmse["model"], predicted), (rmse["constant"], flat):
        guess = np.where(table.years > 0, guess, np.nan)  # a row with no exposure has no weight
        assert found == pytest.approx(np.sqrt(np.mean((table.claims - guess) ** 2)), rel=1e-5)
    margins = model.explain(table).to_pandas().iloc[:, 1:].sum(axis=1)
    assert_allclose(np.exp(margins) if size == 1 else margins, predicted, rtol=1e-4, atol=1e-4)
    with pytest.raises(gw.GradwoodError, match="no column 'years' for the exposure"):
        model.predict(table.drop(columns="years"))


def test_held_out_counts_are_the_tables():
    table = policies(500)
    held = gw.fit(table, "claims", exposure="years", set=QUICK).held_out().to_pandas()
    assert_array_equal(held.claims, table.claims)
    assert not held.prediction[table.years == 0].any()


@pytest.mark.parametrize(
    ("cells", "message"),
    [((-1, 0), "0 or more in every row"), ((None, 0), "0 or more"), ((0, 2), "must be 0 where")],
)
def test_a_bad_exposure_is_placed(cells, message):
    table = policies(100)
    table.loc[7, ["years", "claims"]] = cells
    with pytest.raises(gw.GradwoodError, match=f"{message}.* row"):
        gw.fit(table, "claims", exposure="years")


def patients(n=1500, seed=0):
    rng = np.random.default_rng(seed)
    age, ward = rng.normal(size=n), rng.integers(15, size=n)
    life, seen = rng.exponential(30 * np.exp(-age - ward % 2)), rng.exponential(40, n)
    days = np.minimum(life, seen).round()
    return pd.DataFrame(
        {"age": age, "ward": [f"w{it}" for it in ward], "days": days, "died": life < seen}
    )


def by_pairs(days, died, risks, weights):
    earlier = died[:, None] & ((days[:, None] < days) | ((days[:, None] == days) & ~died))
    pairs = earlier * np.outer(weights, weights)
    return (pairs * (np.sign(risks[:, None] - risks) + 1) / 2).sum() / pairs.sum()


@pytest.mark.parametrize("seed", range(3))
def test_concordance_counts_every_pair(seed):
    rng = np.random.default_rng(seed)
    days, risks, weights = rng.integers(1, 9, size=(3, 200)).astype(float)
    died = rng.random(200) < 0.6
    found = concordance(np.where(died, days, -days), risks, weights)
    assert found == pytest.approx(by_pairs(days, died, risks, weights))


@pytest.mark.parametrize(("objective", "sign"), [("survival:cox", 1), ("survival:aft", -1)])
def test_survival_is_learnt_and_scored(objective, sign, tmp_path):
    files = {"out": tmp_path / "m.gw", "report": tmp_path / "m.html"}
    fresh = gw.fit(patients(), "days", event="died", set=QUICK | {"objective": objective}, **files)
    model, new = gw.load(tmp_path / "m.gw"), patients(800, seed=1)
    expected = by_pairs(
        new.days.to_numpy(), new.died.to_numpy(), sign * model.predict(new), np.ones(800)
    )
    assert model.evaluate(new)["score"] == pytest.approx(expected) and expected > 0.72
    assert "Kaplan-Meier" in (tmp_path / "m.html").read_text("utf-8")
    assert_array_equal(fresh.held_out()["died"], patients().died)


def test_an_event_is_never_guessed():
    table = patients(300).assign(died=lambda it: it.died + 1)
    with pytest.raises(gw.GradwoodError, match="Say which is the event with positive="):
        gw.fit(table, "days", task="survival", event="died")
    named = gw.fit(table, "days", event="died", positive=2, set=QUICK)
    assert_array_equal(
        named.predict(table), gw.fit(patients(300), "days", event="died", set=QUICK).predict(table)
    )
    with pytest.raises(gw.GradwoodError, match="go together"):
        gw.fit(table, "days", task="survival")


def test_intervals_of_a_skewed_target_miss_equally_and_stay_positive():
    def prices(n, seed):
        x, noise = np.random.default_rng(seed).normal(size=(2, n))
        return pd.DataFrame({"x": x, "y": np.exp(x / 2 + noise)})

    model, new = gw.fit(prices(6000, 0), "y", set=QUICK), prices(20_000, 1)
    lower, upper = model.predict_interval(new, 0.9).T
    assert lower.min() >= 0
    assert_allclose([np.mean(new.y < lower), np.mean(new.y > upper)], 0.05, atol=0.015)


@pytest.mark.filterwarnings("ignore::gradwood.DataWarning")
@pytest.mark.parametrize("years", [0.5, 5, 12])
def test_intervals_widen_with_the_exposure(years):
    model, new = gw.fit(policies(), "claims", exposure="years", set=QUICK), policies(seed=1)
    claims = np.random.default_rng(2).poisson(years * np.where(new.young, 1.5, 0.3))
    lower, upper = model.predict_interval(new.assign(years=years)).T
    assert np.mean((lower <= claims) & (claims <= upper)) > 0.78
