"""Forward folds, naive forecasts, series and trends."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwood as gw
from gradwood.auto.train import run
from gradwood.auto.train.checkpoint import Checkpoints

QUICK = {"rounds": 60, "eta": 0.3, "race": False}
pytestmark = pytest.mark.filterwarnings("ignore::gradwood.DataWarning")


def panel(months=120, shape=lambda month, shop: 100 + 10 * shop + (shop - 1) * month, noise=2):
    month, shop = np.divmod(np.arange(months * 4), 4)
    season, rng = 8 * (month % 12 == 11), np.random.default_rng(0)
    return pd.DataFrame(
        {
            "date": np.datetime64("2010-01") + month,
            "shop": shop + 1,
            "y": shape(month, shop + 0.5) + season + noise * rng.normal(size=len(month)),
        }
    )


def error_ahead(table, **keywords):
    model, later = gw.fit(table[:384], "y", time="date", **keywords), table[384:]
    return model, np.sqrt(np.mean(np.square(model.predict(later) - later.y)))


@pytest.mark.parametrize("keywords", [{"series": "shop"}, {}, {"effort": "fast"}])
def test_each_series_follows_its_own_trend(keywords):
    model, error = error_ahead(panel(), set=QUICK, **keywords)
    assert model.inspect()["trend"] and error < 6
    assert error_ahead(panel(), set={**QUICK, "trend": False}, **keywords)[1] > 15


@pytest.mark.parametrize(
    "keywords", [{}, {"task": "count"}, {"task": "quantile"}, {"metric": "mae"}]
)
def test_growth_by_a_share_is_followed(keywords):
    table = panel(shape=lambda month, shop: 100 * shop * 1.02**month)
    assert error_ahead(table, set=QUICK, **keywords)[1] < 0.07 * table.y[384:].mean()


@pytest.mark.parametrize(
    "spell",
    [
        lambda dates: (dates - pd.Timestamp("1899-12-30")).dt.days,
        lambda dates: dates.dt.strftime("%Y%m%d").astype(int),
    ],
    ids=["a spreadsheet's days", "digits"],
)
def test_dates_written_as_numbers_give_the_same_forecast(spell):
    table = panel()
    expected, expected_error = error_ahead(table, set=QUICK)
    model, error = error_ahead(table.assign(date=spell(table.date)), set=QUICK)
    assert error == expected_error
    assert model.inspect()["forecasts"] == expected.inspect()["forecasts"]


def test_none_names_no_column(tmp_path):
    unnamed = dict.fromkeys(("series", "text", "categorical", "drop"))
    model, error = error_ahead(panel(), set=QUICK, out=tmp_path / "m.gw", **unnamed)
    assert error == error_ahead(panel(), set=QUICK)[1]
    assert gw.fit(panel(), like=model).inspect()["trend"]
    x, y = panel()[["shop"]], panel().y
    plain, told = (gw.GradwoodRegressor(set=QUICK, **it).fit(x, y) for it in ({}, unnamed))
    assert_array_equal(told.predict(x), plain.predict(x))


@pytest.mark.parametrize("is_a_walk", [True, False])
@pytest.mark.parametrize("keywords", [{}, {"effort": "fast"}, {"refit": False}])
def test_intervals_widen_as_fast_as_errors_grow(is_a_walk, keywords, tmp_path):
    steps = np.random.default_rng(0).normal(size=(120, 150))
    day, shop = np.divmod(np.arange(steps.size), 150)
    y = 100 + (steps.cumsum(axis=0) if is_a_walk else steps).ravel()
    table = pd.DataFrame({"day": day, "shop": shop, "y": y})
    keywords = {"time": "day", "series": "shop", "set": QUICK, "out": tmp_path / "m.gw", **keywords}
    gw.fit(table[day < 80], "y", **keywords)
    model, late = gw.load(tmp_path / "m.gw"), table[day >= 110]
    lower, upper = model.predict_interval(late).T
    assert 0.8 < ((lower <= late.y) & (late.y <= upper)).mean() < 0.96
    assert_array_equal(
        model.predict_interval(late[-1:].to_dict("records")[0]), [[lower[-1], upper[-1]]]
    )
    assert np.isfinite(model.predict_interval({"day": None, "shop": 0})).all()


def test_a_mistyped_year_leaves_the_horizon_alone():
    walk = np.random.default_rng(0).normal(size=400).cumsum()
    table = pd.DataFrame({"t": pd.date_range("2020-01-01", periods=400), "y": walk})
    table.loc[5, "t"] = pd.Timestamp("2200-01-01")
    model = gw.fit(table, "y", time="t", set=QUICK)
    near, far = np.diff(model.predict_interval({"t": ["2021-02-04", "2022-02-04"]}))[:, 0]
    assert far > 1.5 * near


def test_the_time_needs_no_name_for_its_digits_to_be_dates():
    table = panel()
    table["ds"] = table.pop("date").dt.strftime("%Y%m%d").astype(int)
    assert gw.fit(table, "y", time="ds", set=QUICK).inspect()["columns"]["ds"] == "datetime"


def test_a_level_series_gets_no_trend_and_can_be_exported(tmp_path):
    model, error = error_ahead(panel(shape=lambda month, shop: 100 * shop), set=QUICK)
    assert not model.inspect()["trend"] and error < 3
    model.export(tmp_path / "m.json")


def test_a_trend_is_saved_explained_and_replayed(tmp_path):
    table = panel()
    model = gw.fit(table[:384], "y", time="date", out=tmp_path / "m.gw")
    predicted = model.predict(table)
    assert_array_equal(gw.load(tmp_path / "m.gw").predict(table), predicted)
    again = gw.fit(table[:384], "y", time="date", set=model.inspect()["parameters"])
    assert_array_equal(again.predict(table), predicted)
    reasons = model.explain(table).to_pandas()
    assert_allclose(reasons.baseline + reasons.date + reasons.shop, predicted, atol=1e-3)
    assert reasons.date.iloc[-1] > 50 and reasons.date.iloc[3] < -50
    odd = model.predict({"date": [None, "2200-01-01"], "shop": [1, 99]})
    assert (odd >= 0).all() and (odd < 3 * table.y.max()).all()
    with pytest.raises(gw.GradwoodError, match=r"adds a trend.*'trend': False"):
        model.export(tmp_path / "m.json")


def test_folds_move_forward_and_naive_forecasts_match_pandas(monkeypatch):
    jobs, train, table = [], run.train_trees, panel(96)
    monkeypatch.setattr(run, "train_trees", lambda job: jobs.append(job) or train(job))
    facts = gw.fit(table, "y", time="date", series="shop", set=QUICK).inspect()
    folds, errors = jobs[0].validation.folds, {"": [], "month": []}
    assert [len(fold.training) for fold in folds] == [336, 288, 240, 192]
    assert all(fold.training.times.max() < fold.held_out.times.min() for fold in folds)
    table["month"] = table.date.dt.month
    for start in range(192, 384, 48):
        for season, found in errors.items():
            keys = ["shop", season] if season else ["shop"]
            joined = table[start : start + 48].join(
                table[:start].groupby(keys).y.last().rename("last"), on=keys
            )
            found.extend(joined.y - joined["last"])
    expected = [np.sqrt(np.mean(np.square(found))) for found in errors.values()]
    assert list(facts["forecasts"]) == ["the last value", "the last value in the same month"]
    assert_allclose(list(facts["forecasts"].values()), expected, rtol=1e-5)
    assert facts["verdict"][1].startswith("It beats repeating")


def test_the_verdict_says_when_the_last_value_wins():
    settings = {**QUICK, "trend": False, "eta": 0.01}
    facts = gw.fit(panel(), "y", time="date", set=settings).inspect()
    assert facts["verdict"][1].startswith("Simply repeating the last value wins")


def test_the_report_has_a_chart_with_dates(tmp_path):
    gw.fit(panel(), "y", time="date", set=QUICK, report=tmp_path / "m.html")
    page = (tmp_path / "m.html").read_text("utf-8")
    assert "Over time" in page and ">2017</text>" in page and "trend=" in page


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"series": "shop"}, "series= needs time="),
        ({"series": "shop", "time": "date", "drop": "shop"}, "must name a column that is used"),
        ({"set": {"trend": True}}, "A trend needs time="),
        ({"set": {"trend": True}, "time": "date", "drop": "date"}, "a time that is also a feature"),
    ],
)
def test_options_that_cannot_work_are_refused(keywords, message):
    with pytest.raises(gw.GradwoodError, match=message):
        gw.fit(panel(), "y", **keywords)


def line(shape, name="t"):
    times = np.arange(600)
    return pd.DataFrame(
        {name: times, "y": shape(times) + 4 * np.random.default_rng(0).normal(size=600)}
    )


def error_after(table, name="t", rows=None):
    model = gw.fit(table[:480] if rows is None else rows, "y", time=name, set=QUICK)
    return np.sqrt(np.mean(np.square(model.predict(table[480:]) - table.y[480:])))


@pytest.mark.parametrize("name", ["time_idx", "week_no", "index"])
def test_the_time_is_no_identifier(name):
    assert error_after(line(lambda t: 50 + t / 2, name), name) < 8


def test_a_trend_that_has_ended_or_that_a_column_explains_is_not_followed():
    assert error_after(line(lambda t: 50 + 0.3 * np.minimum(t, 350))) < 7
    x = 100 - np.abs(np.arange(600) - 480) / 5 + 20 * np.random.default_rng(1).normal(size=600)
    assert error_after(line(lambda _: 200 + 3 * x).assign(x=x)) < 12


@pytest.mark.parametrize(
    ("rows", "time"), [(slice(9, 10), -9000), (slice(9, 10), 70_000), (slice(0, 480, 20), None)]
)
def test_missing_and_mistyped_times_leave_the_trend_alone(rows, time):
    table = line(lambda t: 50 + t / 2).astype(float)
    training = table[:480].copy()
    training.iloc[rows, 0] = time
    assert error_after(table, rows=training) < 11


def rise_ahead(values):
    table = {"t": np.arange(len(values)), "y": values}
    model = gw.fit(table, "y", time="t", effort="fast", set={**QUICK, "trend": True})
    return np.diff(model.predict({"t": [len(values), len(values) + 100]}))[0]


def test_a_slope_is_followed_as_far_as_it_was_steady():
    noises, times = np.random.default_rng(0).normal(size=(12, 400)), np.arange(400)
    walks = noises.cumsum(axis=1)
    by_chance = np.abs(np.polyfit(times, walks.T, 1)[0]).mean() * 100
    assert np.mean([abs(rise_ahead(walk)) for walk in walks]) < by_chance / 2
    assert_allclose(rise_ahead(noises[0] + times / 10), 10, rtol=0.1)
    assert abs(rise_ahead(noises[0] - np.abs(times - 320) / 10)) < 0.1  # it has turned


def test_a_checkpoint_whose_trend_has_a_pooling_and_a_damping_resumes(monkeypatch):
    expected, cached = error_ahead(panel(), set=QUICK)[1], Checkpoints.cached

    def longer(self, stage, compute):
        found = cached(self, stage, compute)
        return ((*found[0], 0.5, 0.9), *found[1:]) if stage == "time" else found

    monkeypatch.setattr(Checkpoints, "cached", longer)
    assert error_ahead(panel(), set=QUICK)[1] == expected


def forecast_months(values, **keywords):
    """Learn 120 months of each column. Return the model, and the rows of the later months."""
    values = values.reshape(len(values), -1)
    month, shop = np.divmod(np.arange(values.size), values.shape[1])
    columns = {"date": np.datetime64("2005-01") + month, "y": values.ravel()}
    table = pd.DataFrame(columns | ({"shop": shop} if shop.any() else {}))
    return gw.fit(table[month < 120], "y", time="date", set=QUICK, **keywords), table[month >= 120]


MONTHS = np.arange(144)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("truth", [400 - 2.0 * MONTHS, 100 * 1.015**MONTHS], ids=["line", "growth"])
def test_the_bolder_form_is_taken_if_the_rows_lie_evenly_about_it(truth, seed):
    noise = np.random.default_rng(seed).normal(size=144) * (10 if truth[0] > 100 else truth / 20)
    model, later = forecast_months(truth + noise)
    assert_allclose(model.predict(later)[12:].mean(), truth[132:].mean(), rtol=0.09)


def test_flat_series_do_not_hold_back_one_that_grows():
    values = 400 + np.random.default_rng(0).normal(0, 5, (144, 10))
    values[:, 0] += 2 * MONTHS
    model, later = forecast_months(values, series="shop")
    assert_allclose(np.ptp(model.predict(later[later.shop == 0])[[0, 12]]), 24, rtol=0.2)


def test_bounds_grow_with_an_exponential_level():
    held = []
    for noise in np.random.default_rng(0).normal(0, 0.1, (8, 144)):
        model, later = forecast_months(100 * 1.03**MONTHS * np.exp(noise))
        low, high = model.predict_interval(later, 0.9).T
        held.append((low <= later.y) & (later.y <= high))
    assert 0.8 < np.mean(held) < 0.99
