"""Intervals of forecasts hold as many rows as they say, on average over many series."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gradwood as gw
from gradwood.auto.model.scores.conformal import Residuals
from gradwood.auto.model.scores.horizon import Persistence

QUICK = {"rounds": 15, "eta": 0.3, "race": False}
pytestmark = pytest.mark.filterwarnings("ignore::gradwood.DataWarning")


def reverting(noise):
    for day in range(1, len(noise)):
        noise[day] += 0.6 * noise[day - 1]
    return noise


DAYS = np.arange(250)[:, None]
#: Each makes a column for each series, from columns of noise.
SERIES = {
    "walk": lambda noise: noise[:, :1].cumsum(axis=0),
    "drift": lambda noise: noise[:, :1].cumsum(axis=0) + DAYS / 5,
    "reverting": lambda noise: reverting(noise[:, :1]),
    "seasons": lambda noise: noise[:, :1] + DAYS / 25 + 2 * np.sin(DAYS * 2 * np.pi / 7),
    "shared shocks": lambda noise: (noise[:, :1] + noise[:, 1:] / 2).cumsum(axis=0),
}


def bounds_ahead(values, **keywords):
    """Return the bounds and the targets of the latest fifth."""
    day, shop = np.divmod(np.arange(values.size), values.shape[1])
    columns = {"date": np.datetime64("2020-01-01") + day, "y": 100 + values.ravel()}
    table = pd.DataFrame(columns | ({"shop": shop} if shop.any() else {}))
    model = gw.fit(table[day < 200], "y", time="date", set=QUICK, threads=1, **keywords)
    return *model.predict_interval(table[day >= 200], 0.9).T, table.y[day >= 200]


def noises(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 250, 5))


@pytest.mark.parametrize("effort", ["normal", "fast"])
@pytest.mark.parametrize("kind", SERIES)
def test_nine_rows_in_ten_are_held(kind, effort):
    make, held = SERIES[kind], []
    for seed, noise in enumerate(noises(12 if kind in ("reverting", "seasons") else 40), 1):
        low, high, _ = bounds_ahead(make(noise.copy()), effort=effort)
        for future in noises(20, seed)[:, 200:]:  # one fit meets many, which steadies the mean
            y = 100 + make(np.concatenate([noise[:200], future]))[200:].ravel()
            held.append((low <= y) & (y <= high))
    assert 0.83 < np.mean(held) < 0.96


@pytest.mark.parametrize("effort", ["normal", "fast"])
def test_independent_noise_gets_its_own_width(effort):
    found = [bounds_ahead(noise, effort=effort) for noise in noises(10)]
    assert_allclose(np.mean([high - low for low, high, _ in found]), 2 * 1.645, rtol=0.12)


def test_skewed_noise_gets_lopsided_bounds():
    low, high, y = bounds_ahead(np.exp(noises(1)[0]))
    assert high.mean() - y.mean() > 1.5 * (y.mean() - low.mean())


def test_persistence_is_the_share_of_error_that_lasts():
    rng, (day, shop) = np.random.default_rng(0), np.divmod(np.arange(48_000), 100)
    periods = np.split(np.arange(len(day)), 2)
    common, own = np.where(day < 240, 1, -1), np.where(shop % 2, 1, -1)
    errors = (common + own + np.sqrt(2) * rng.normal(size=len(day))) * (1 + shop)
    errors[::7] = np.nan
    assert_allclose(Persistence.of(day, shop, errors, periods), [0.5, 0.25, 2], atol=0.02)
    assert Persistence.of(day, shop, 0.0 * day, periods).allowance == 1
    assert Persistence.of(day * np.nan, shop, errors, periods).allowance == 1


def test_small_series_of_a_panel_get_narrow_bounds():
    sizes = np.array([10, 10, 1000, 1000, 1000])
    low, high, y = bounds_ahead(sizes * (1 + noises(1)[0] / 10) - 100)
    is_small, is_held = y < 100, (low <= y) & (y <= high)
    assert np.median((high - low)[is_small]) < np.median((high - low)[~is_small]) / 4
    assert is_held[is_small].mean() > 0.75 and is_held[~is_small].mean() > 0.75


def test_a_small_band_borrows_only_from_its_neighbours():
    errors = [(np.linspace(-1, 1, 60) * 10**band).tolist() for band in range(4)]
    residuals = Residuals([1.0, 2.0, 3.0], errors, rows=240, signed=True)
    bounds = residuals.bounds(np.arange(4.0), 0.99)
    assert_allclose(np.diff(bounds)[:, 0] / 2, [10, 100, 1000, 1000])
