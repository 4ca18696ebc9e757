"""An incomplete or mistaken last period doesn't move the forecast."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwood as gw
from gradwood.auto.model.scores.conformal import LevelChange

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


def is_left_out(table, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(table, {"rounds": 1, "trend": False}, effort="fast", **keywords)
    return any("suddenly at the last" in str(it.message) for it in caught)


@pytest.mark.parametrize("keywords", [{}, {"effort": "fast"}, {"task": "quantile"}])
@pytest.mark.parametrize(("width", "last"), [(1, 0.8), (1, 0), (1, 10), (5, 0.3)])
def test_the_forecast_is_that_of_the_complete_months(width, last, keywords):
    table, later = sales(width, last)
    way = "falls" if last < 1 else "rises"
    with pytest.warns(gw.DataWarning, match=f"{way} suddenly .* 2014-12-01.* its {width} row"):
        model = fit(table, **keywords)
    expected = fit(table[:-width], **keywords)
    assert_allclose(model.predict(later), expected.predict(later), rtol=0.02)
    assert model.inspect()["rows"] == len(table) - width
    assert_allclose(model.predict(later).T / later.y.to_numpy(), 1, atol=0.12)


def shops(months, sizes, growth=1.0, peak=1.0, seed=0):
    month, shop = np.divmod(np.arange(months * len(sizes)), len(sizes))
    y = np.take(sizes, shop) * growth ** (month / 12) * np.where(month % 12 == 11, peak, 1)
    y *= np.random.default_rng(seed).lognormal(0, 0.02, len(y))
    return pd.DataFrame({"date": np.datetime64("2015-01") + month, "shop": shop, "y": y})


def scaled(table, factor, at=-1):
    return table.assign(y=table.y * np.where(table.date == table.date.unique()[at], factor, 1))


@pytest.mark.parametrize("last", [0.3, 20])
def test_each_series_has_bounds_that_reach_both_its_levels(last, tmp_path):
    table = shops(72, 10 * 2.0 ** np.arange(10))
    table, later = table[:600], table[600:]
    fit(scaled(table, last), series="shop", out=tmp_path / "m.gw")
    model = gw.load(tmp_path / "m.gw")
    bounds, expected = (
        model.predict_interval(later),
        fit(table[:-10], series="shop").predict_interval(later),
    )
    expected[:, int(last > 1)] += (last - 1) * model.predict(later)
    assert_allclose(bounds, np.maximum(expected, 0), rtol=0.1, atol=3)


@pytest.mark.parametrize("start", [1000, 0])
def test_the_other_bound_stays_as_a_walk_goes_on(start):
    walk = start + np.random.default_rng(0).normal(0, 5, 6000).cumsum()
    table, later = pd.DataFrame({"date": np.arange(6000), "y": walk}), {"date": [6001, 7000]}
    expected = fit(table[:-1]).predict_interval(later)
    table.loc[5999, "y"] -= 300
    assert_allclose(fit(table).predict_interval(later), expected - [300, 0], atol=30)


@pytest.mark.parametrize(("months", "growth"), [(24, 1), (36, 1), (48, 1.3), (72, 1.5)])
def test_a_yearly_peak_stays_unless_it_is_cut_short(months, growth):
    for seed in range(3):
        table = shops(months, np.arange(100, 200, 10), growth, 1.8, seed)
        assert not is_left_out(table)
        assert is_left_out(scaled(table, 0.4))


@pytest.mark.parametrize("shock", [0.1, 30])
def test_an_earlier_shock_neither_hides_an_ending_nor_makes_one(shock):
    table = scaled(shops(96, [100]), shock, -25)
    assert not is_left_out(table)
    assert is_left_out(scaled(table, 0.3))


def test_a_refund_changes_nothing():
    for seed in range(40, 60):
        y = np.random.default_rng(seed).lognormal(3, 1.2, 500)
        y[3] = -1
        assert not is_left_out({"date": np.arange(500), "y": y})
    table = shops(61, [10, 100, 10_000])
    table.loc[3, "y"] = -1
    low, _ = fit(scaled(table[:-3], 0.4), series="shop").predict_interval(table[-3:]).T
    complete = fit(table[:-6], series="shop")
    moves = low - complete.predict_interval(table[-3:])[:, 0]
    assert_allclose(moves, -0.6 * complete.predict(table[-3:]), rtol=0.1)


@pytest.mark.filterwarnings("error::RuntimeWarning:gradwood.auto.data.times")
def test_wild_values_wide_tables_and_zones_are_checked():
    table = sales(1, 0.3)[0]
    assert is_left_out(table.assign(y=np.where(table.index == 30, 9.9e36, table.y / 3e4)))
    assert is_left_out(table.assign(date=np.where(table.index < 20, -np.inf, table.index)))
    noise = pd.DataFrame(np.random.default_rng(0).random((len(table), 80))).add_prefix("x")
    assert is_left_out(noise.join(table))
    with pytest.warns(gw.DataWarning, match="2014-11-30 15:00:00 UTC"):
        fit(table.assign(date=table.date.dt.tz_localize("Asia/Tokyo")))


@pytest.mark.parametrize("fields", [{}, {"share": np.nan}, {"shift": 1e300}])
def test_a_stored_change_is_checked(fields):
    with pytest.raises(ValueError, match="ending is malformed"):
        LevelChange(**fields)


def test_later_rows_of_no_weight_do_not_hide_an_ending():
    table, later = sales(5, 0.3)
    assert is_left_out(pd.concat([table.assign(w=1), later.assign(w=0)]), weight="w")


def test_rates_are_judged_by_their_exposure():
    for seed in range(8):
        years = np.append(np.full(59, 100.0), 2)
        claims = np.random.default_rng(seed).poisson(5 * years)
        table = pd.DataFrame({"date": np.arange(60), "years": years, "y": claims})
        assert not is_left_out(table, exposure="years")
    assert is_left_out(table.assign(years=100.0), exposure="years")


def test_a_real_change_is_kept_on_request():
    table, later = sales(5, 0.5)
    model = fit(table, {"keep_last_time": True})
    assert model.inspect()["rows"] == len(table)
    assert model.predict(later).mean() < 0.7 * later.y.mean()
    again = gw.fit(table, "y", time="date", set=model.inspect()["parameters"])
    assert_array_equal(again.predict(later), model.predict(later))
    assert gw.fit(table, like=model).inspect()["rows"] == len(table)
    assert (
        "keep_last_time" not in gw.fit(table, like=model, split_by="shop").inspect()["parameters"]
    )
    with pytest.raises(gw.GradwoodError, match="keep_last_time needs time="):
        gw.fit(table, "y", set={"keep_last_time": True})


def test_changes_that_have_a_cause_or_a_precedent_stay():
    assert not is_left_out(sales(5, months=114)[0])  # it ends on the yearly peak
    table = sales(5)[0]
    table["closed"] = table.date.isin(table.date.unique()[[7, 20, 33, 50, -1]])
    assert not is_left_out(table.assign(y=table.y * np.where(table.closed, 0.1, 1)))
    assert not is_left_out(sales(5)[0][:-4])  # one shop has reported, in full
    opened = pd.DataFrame({"date": table.date[-1:], "shop": 9, "y": 3000})
    assert not is_left_out(pd.concat([sales(5)[0], opened]), series="shop")
    assert not is_left_out(
        {"date": np.arange(99), "y": 1 * (np.arange(99) % 49 == 0)}, task="count"
    )
    steady = pd.DataFrame({"date": np.arange(60), "y": np.arange(60) / 7})
    assert not is_left_out(steady)


@pytest.mark.parametrize("length", [12, 30, 200])
def test_noise_and_walks_seldom_end_suddenly(length):
    noises = np.random.default_rng(0).normal(size=(30, length))
    others = *noises.cumsum(axis=1), *(np.exp(noises / 20) * 1.2 ** np.arange(length))
    tables = [{"date": np.arange(length), "y": y} for y in (*noises, *others)]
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
