"""Formulas, the folds' mix of settings, and the high effort."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwood as gw
from gradwood.auto.model.derived.features import Derived
from gradwood.auto.model.derived.formula import Formula
from gradwood.auto.train import job
from gradwood.auto.train.tuning import search


def numbers(label, n=1500, seed=0):
    table = pd.DataFrame(np.random.default_rng(seed).random((n, 6)) + 0.5, columns=list("abcdef"))
    return table.assign(y=label(table))


def test_a_formula_is_computed_named_and_stored():
    formula = Formula((2, 0, 1, 3), (-0.5, "/", "*"))
    x = np.array([[2, 4, 9, 3], [2, 0, 9, 3]], np.float32)
    assert_array_equal(formula.compute(x), [[6], [np.nan]])
    assert Derived(formula).names(list("abcd")) == ["(c - 0.5 * a) / b * d"]
    stored = Derived(formula, Formula((0, 1), (1.0,))).to_arrays()
    assert Formula.from_arrays(stored) == [formula, Formula((0, 1), (1.0,))]


@pytest.mark.parametrize(
    "label", [lambda t: t.a + t.b + t.c + t.d > 4, lambda t: t.a * t.b / t.c > 1]
)
def test_a_sharp_rule_on_several_numbers_is_found(label):
    model, new = gw.fit(numbers(label), "y"), numbers(label, seed=1)
    assert (model.predict(new) != new.y).mean() < 0.012


def test_folds_with_unlike_settings_are_listed_replayed_and_exported(tmp_path, xgboost):
    noise = np.random.default_rng(5).normal(size=1500)
    table = numbers(lambda t: np.sin(5 * t.a) + t.b * t.c + (t.d > t.e) + noise)
    model = gw.fit(table, "y")
    facts, predicted = model.inspect(), model.predict(table)
    shares = [trial["share"] for trial in facts["trials"]]
    assert sum(shares) == pytest.approx(1) and max(shares) < 1
    as_typed = {name: str(value) for name, value in facts["parameters"].items()}
    assert_array_equal(gw.fit(table, "y", set=as_typed).predict(table), predicted)
    booster = xgboost.Booster(model_file=model.export(tmp_path / "m.json")[0])
    assert_allclose(booster.inplace_predict(model.transform(table)), predicted, atol=1e-4)
    assert "mix" not in gw.fit(table, "y", set={"mix": False}).inspect()["parameters"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"set": {"mix": [{"seed": 1}]}}, "a list of changes"),
        ({"set": {"mix": [{"eta": 0.1}]}, "effort": "fast"}, "mix is for random folds"),
    ],
)
def test_a_mix_that_cannot_work_is_refused(keywords, message):
    with pytest.raises(gw.GradwoodError, match=message):
        gw.fit(numbers(lambda t: t.a, 100), "y", **keywords)


def test_high_effort_tries_more_and_fills_a_time_limit(monkeypatch):
    table, runs, usual = numbers(lambda t: t.a + t.b, 150), [], search.run_trials

    def counted(job, folds, configs, *rounds):
        runs.extend(configs)
        return usual(job, folds, configs, *rounds)

    monkeypatch.setattr(search, "run_trials", counted)
    facts = gw.fit(table, "y", effort="high", set={"rounds": 5}).inspect()
    assert facts["parameters"]["folds"] == 10 and 20 <= len(facts["trials"]) == len(runs)
    runs.clear()
    for module in "gradwood.auto.fit", job.__name__:  # a trial takes a second on this clock
        monkeypatch.setattr(f"{module}.monotonic", lambda: len(runs))
    gw.fit(table, "y", effort="high", time_limit=120, set={"rounds": 5})
    assert 50 < len(runs) < 70
