"""Next month's file: what has moved, and training again."""

import warnings

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

import gradwood as gw
from gradwood.cli import main

QUICK = {"rounds": 30, "eta": 0.3, "race": False}


def month(n=3000, seed=0):
    rng = np.random.default_rng(seed)
    mass, town = rng.lognormal(4, 0.3, n), (400 * rng.random(n) ** 4).astype(int)
    return pd.DataFrame(
        {
            "mass": mass,
            "refund": (rng.random(n) < 0.05) * rng.lognormal(size=n),
            "score": np.where(rng.random(n) < 0.2, np.nan, rng.normal(size=n)),
            "town": [f"t{it}" for it in town],
            "code": rng.integers(5, size=n),
            "day": np.datetime64("2020-01-01") + 30 * seed + rng.integers(30, size=n),
            "y": mass / 20 + town % 2 + rng.normal(size=n) > 3.5,
        }
    )


@pytest.fixture(scope="module")
def model():
    return gw.fit(month(), "y", set=QUICK, categorical="code")


@pytest.mark.parametrize("n", [1, 12, 100, 1000, 30_000])
def test_fresh_rows_have_not_moved(model, n):
    for seed in range(1, 6):
        new = month(n, seed).assign(day=month(n).day)
        assert not model.drift(month(n, seed))["drifted"]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.predict(new[new.mass > 70] if seed == 1 else new)
        assert not any("Check how it was made" in str(it.message) for it in caught)


@pytest.mark.parametrize(
    ("name", "change", "is_gross"),
    [
        ("mass", lambda it: it * 0, True),
        ("mass", lambda it: it / 1000, True),
        ("mass", lambda it: it * 2.2, False),
        ("refund", lambda it: it * 0, False),
        ("refund", lambda it: it * 100, False),
        ("score", lambda it: it.where(np.arange(len(it)) % 10 == 0), True),
        ("town", lambda it: it.where(np.arange(len(it)) % 10 == 0), True),
        ("town", lambda it: "x" + it, False),
        ("day", lambda it: it.where(np.arange(len(it)) % 10 == 0), True),
    ],
)
def test_a_broken_column_is_named(model, name, change, is_gross):
    new = month(1000).assign(**{name: lambda table: change(table[name])})
    assert model.drift(new)["moved"] == [name]
    if is_gross:
        with pytest.warns(gw.DataWarning, match=f"Column '{name}'"):
            model.predict(new)


def test_the_command_exits_past_its_limit(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("m.gw")
    month(1000).assign(mass=lambda it: it.mass * 1.3).to_csv("new.csv", index=False)
    moved = CliRunner().invoke(main, ["drift", "m.gw", "new.csv"])
    assert moved.exit_code == 3 and "Column 'mass' is above" in moved.output
    assert "The prediction" in moved.output
    assert CliRunner().invoke(main, ["drift", "m.gw", "new.csv", "--limit", "5"]).exit_code == 0


@pytest.mark.parametrize(
    "keywords",
    [{"threshold": "f1", "metric": "auc", "seed": 4}, {"time": "day"}, {"effort": "fast"}],
)
def test_a_model_like_another_repeats_it(keywords, tmp_path):
    first = gw.fit(
        month(1200), "y", categorical="code", drop="score", out=tmp_path / "m.gw", **keywords
    )
    again = gw.fit(month(1200).assign(leak=lambda it: it.y), like=tmp_path / "m.gw")
    assert_array_equal(again.predict_proba(month(50)), first.predict_proba(month(50)))
    assert again.threshold == first.threshold
    facts = gw.fit(month(1200, 1), like=first, set={"max_depth": 2}).inspect()
    assert facts["parameters"]["max_depth"] == 2 and facts["columns"] == first.inspect()["columns"]
    with pytest.raises(gw.GradwoodError, match="no column 'mass' for like="):
        gw.fit(month(100).drop(columns="mass"), like=first)


def test_like_follows_names_and_yields_to_what_is_given(tmp_path):
    table = month(600)[["mass", "score", "code", "y"]]
    first = gw.fit(
        table,
        "y",
        set=QUICK | {"monotone_constraints": {"mass": 1}},
        seed=5,
        effort="fast",
        out=tmp_path / "m.gw",
    )
    again = gw.fit(table[["code", "score", "mass", "y"]], like=first, seed=0, effort="normal")
    chosen = again.inspect()["parameters"]
    assert (chosen["monotone_constraints"], chosen["seed"], chosen["folds"]) == ([0, 0, 1], 0, 5)
    assert gw.fit(table, "mass", like=first, set=QUICK).task == "regression"
    with pytest.raises(gw.GradwoodError, match=r"m\.gw"):
        gw.fit(table, like=tmp_path / "m.gw", checkpoint=tmp_path / "m.gw")


def test_flags_and_exposures_are_watched_but_not_the_time():
    def periods(seed):
        rng = np.random.default_rng(seed)
        flag, years = rng.random(900) < 0.3, rng.random(900) + 0.1
        columns = {"t": np.arange(900) // 30 + 30 * seed, "flag": flag * 1, "years": years}
        return pd.DataFrame(columns).assign(y=rng.poisson(years * (1 + flag)))

    model = gw.fit(periods(0), "y", exposure="years", time="t", set=QUICK)
    assert not model.drift(periods(1))["moved"]
    for name, factor in ("flag", 100), ("flag", 0.01), ("years", 365), ("years", 0):
        new = periods(1)
        assert model.drift(new.assign(**{name: new[name] * factor}))["moved"] == [name]
    with pytest.warns(gw.DataWarning, match="'years' is far outside"):
        model.predict({"t": 30, "flag": 1, "years": 365})
