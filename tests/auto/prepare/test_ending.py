"""An incomplete or mistaken last period doesn't move the forecast."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwood as gw

QUICK = {"rounds": 60, "eta": 0.3, "race": False}
pytestmark = pytest.mark.filterwarnings("ignore::gradwood.DataWarning")


def sales(width=1, last=1.0, months=120, seed=0):
    """Return the months to learn, with the last one's sales multiplied, and the next year."""
    month, shop = np.divmod(np.arange((months + 12) * width), width)
    noise = np.random.default_rng(seed).normal(0, 3, len(month))
    y = (300 + month + 60 * (month % 12 == 5)) * (1 + shop / width) + noise
    y[month == months - 1] *= last
    table = pd.DataFrame({"date": np.datetime64("2005-01") + month, "shop": shop, "y": y})
    return table[month < months], table[month >= months]


def fit(table, settings=None, **keywords):
    return gw.fit(table, "y", time="date", set=QUICK | (settings or {}), **keywords)


def is_left_out(table):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(table, {"rounds": 1, "trend": False}, effort="fast")
    return any("far more at the last" in str(it.message) for it in caught)


@pytest.mark.parametrize("keywords", [{}, {"effort": "fast"}, {"task": "quantile"}])
@pytest.mark.parametrize(("width", "last"), [(1, 0.8), (1, 0), (1, 10), (5, 0.3)])
def test_the_forecast_is_that_of_the_complete_months(width, last, keywords):
    table, later = sales(width, last)
    way = "falls" if last < 1 else "rises"
    with pytest.warns(gw.DataWarning, match=f"{way} far more at the last 'date'.* its {width} row"):
        model = fit(table, **keywords)
    expected = fit(table[:-width], **keywords)
    assert_allclose(model.predict(later), expected.predict(later), rtol=0.02)
    assert model.inspect()["rows"] == len(table) - width
    assert_allclose(model.predict(later).T / later.y.to_numpy(), 1, atol=0.12)


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize("last", [0.5, 2])
def test_the_bounds_reach_both_levels(width, last, tmp_path):
    table, later = sales(width, last)
    fit(table, out=tmp_path / "m.gw")
    low, high = gw.load(tmp_path / "m.gw").predict_interval(later).T
    assert ((low <= later.y) & (later.y <= high)).mean() > 0.85
    assert_allclose((low if last < 1 else high).mean(), last * later.y.mean(), rtol=0.25)
    assert_allclose((high if last < 1 else low).mean(), later.y.mean(), rtol=0.1)


def test_a_real_change_is_kept_on_request():
    table, later = sales(5, 0.5)
    model = fit(table, {"keep_last_time": True})
    assert model.inspect()["rows"] == len(table)
    assert model.predict(later).mean() < 0.7 * later.y.mean()
    again = gw.fit(table, "y", time="date", set=model.inspect()["parameters"])
    assert_array_equal(again.predict(later), model.predict(later))
    assert gw.fit(table, like=model).inspect()["rows"] == len(table)
    with pytest.raises(gw.GradwoodError, match="keep_last_time needs time="):
        gw.fit(table, "y", set={"keep_last_time": True})


def test_changes_that_have_a_cause_or_a_precedent_stay():
    assert not is_left_out(sales(5, months=114)[0])  # it ends on the yearly peak
    table = sales(5)[0]
    table["closed"] = table.date.isin(table.date.unique()[[7, 20, 33, 50, -1]])
    assert not is_left_out(table.assign(y=table.y * np.where(table.closed, 0.1, 1)))
    assert not is_left_out(sales(5)[0][:-4])  # one shop has reported, in full
    steady = pd.DataFrame({"date": np.arange(60), "y": np.arange(60) / 7})
    assert not is_left_out(steady)


@pytest.mark.parametrize("length", [12, 30, 200])
def test_noise_and_walks_seldom_end_suddenly(length):
    noises = np.random.default_rng(0).normal(size=(30, length))
    tables = [{"date": np.arange(length), "y": y} for y in (*noises, *noises.cumsum(axis=1))]
    assert sum(map(is_left_out, tables)) <= 2


def test_rows_out_of_order_with_text_weights_and_stray_dates(tmp_path):
    table, later = (it.copy() for it in sales(5, 0.3))
    for rows in table, later:
        rows["note"] = [f"sold by team {i % 7} in hall {i % 11}" for i in range(len(rows))]
        rows["w"] = 1.0 + rows.shop
    table.loc[[3, 9], "date"] = [pd.NaT, pd.Timestamp("2200-01-01")]
    table = table.sample(frac=1, random_state=0)
    model = fit(table, text="note", weight="w", held_out=tmp_path / "held.csv")
    assert model.inspect()["rows"] == len(table) - 5
    assert_allclose(model.predict(later).mean(), later.y.mean(), rtol=0.05)
    held = pd.read_csv(tmp_path / "held.csv")
    assert_allclose(table.y.iloc[held.row], held.y, rtol=1e-6)
