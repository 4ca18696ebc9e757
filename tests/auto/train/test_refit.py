"""After one split, the saved model learns from the held-out rows too."""

import gc
import weakref

import numpy as np
import pytest

import gradwood as gw
from gradwood.auto.train import trees

pytestmark = pytest.mark.filterwarnings("ignore::gradwood.DataWarning")


def series(levels):
    rng = np.random.default_rng(0)
    day, x = np.arange(len(levels)) / 2, rng.normal(size=len(levels))
    return {"day": day, "x": x, "y": levels + x / 2 + rng.normal(size=len(levels)) / 5}


@pytest.mark.parametrize("model", ["trees", "net"])
@pytest.mark.parametrize("levels", [(0, 0, 0, 0, 0, 10), (-10, -10, 0, 10, 10, 0)])
def test_a_model_split_by_time_knows_the_latest_level(levels, model):
    """In the second series, a constant wins on the latest rows, and stops training at once."""
    changes = {"eta": 0.1}
    if model == "net":
        pytest.importorskip("torch")
        changes = {"net_width": 16, "net_epochs": 15}
    table, keywords = (
        series(np.repeat(levels, 160)[:900]),
        {"time": "day", "set": changes, "model": model},
    )
    scored, saved = (gw.fit(table, "y", refit=it, **keywords) for it in (False, True))
    assert saved.inspect()["scores"] == scored.inspect()["scores"]
    assert "refitted on all 900 rows" in saved.inspect()["validation"]
    assert np.abs(saved.predict(table) - table["y"]).mean() < 1
    assert not saved.inspect().get("trend")
    assert np.abs(scored.predict(table) - table["y"]).mean() > 0.5


def test_a_refit_is_a_model_of_all_the_rows():
    table = series(np.zeros(500))
    saved = gw.fit(table, "y", effort="fast", set={"eta": 0.3})
    names = ("eta", "max_depth", "subsample", "colsample_bynode", "lambda", "min_child_weight")
    facts, x = saved.inspect(), saved.transform(table)
    learner = gw.Learner({name: facts["parameters"][name] for name in names})
    learner.train(gw.DMatrix(x, table["y"]), facts["rounds"])
    np.testing.assert_array_equal(saved.predict(table), learner.inplace_predict(x))


def test_a_large_refit_keeps_its_first_rounds_and_grows_the_rest_on_all_rows(monkeypatch):
    monkeypatch.setattr(trees, "_QUICKLY_REGROWN_ROWS", 0)
    monkeypatch.setattr(trees, "_REGROWN_PER_NEW_ROW", 1)
    rng = np.random.default_rng(0)
    x = rng.random(800)
    table = {"x": x, "y": np.sin(20 * x)}
    keywords = {"effort": "fast", "set": {"eta": 0.2, "rounds": 60, "max_depth": 2}}
    scored, saved = (gw.fit(table, "y", refit=it, **keywords) for it in (False, True))
    first, second = (it._contents.blend.trees.model.trees for it in (scored, saved))
    same = [np.array_equal(a.values, b.values) for a, b in zip(first, second, strict=True)]
    assert same == [True] * (len(same) - 20) + [False] * 20 and any(same)
    assert [it[-1].nodes["cover"][0] for it in (first, second)] == pytest.approx([512, 640], 0.1)


def test_a_refit_follows_the_users_schedule():
    table, halted = series(np.zeros(300)), gw.loop.Schedule(lambda index: 0.3 * (index < 2) + 1e-9)
    keywords = {"effort": "fast", "set": {"eta": 0.3, "rounds": 2}}
    expected = gw.fit(table, "y", **keywords).predict(table)
    keywords["set"] = {"eta": 0.01, "rounds": 9}
    found = gw.fit(table, "y", callbacks=[halted], **keywords).predict(table)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_table_that_has_no_random_split_is_still_refitted():
    table = {"day": np.arange(10) / 2, "y": list("abcdefghij")}
    assert "refitted" in gw.fit(table, "y", time="day").inspect()["validation"]


@pytest.mark.parametrize("weights", [[0] * 40 + [1] * 10, [1] * 40 + [0] * 10])
def test_a_split_with_no_weight_on_one_side_is_refused(weights):
    with pytest.raises(gw.GradwoodError, match="one side have a weight of 0"):
        gw.fit(series(np.zeros(50)) | {"w": weights}, "y", time="day", weight="w")


def test_the_scored_run_is_freed_before_the_refit(monkeypatch, tmp_path):
    runs, usual, booster = [], trees._refit, trees.CVBooster

    def watched(*arguments, **keywords):
        runs.append(weakref.ref(made := booster(*arguments, **keywords)))
        return made

    def refit(*arguments):
        assert [run() for run in runs] == [None]
        return usual(*arguments)

    monkeypatch.setattr(trees, "CVBooster", watched)
    monkeypatch.setattr(trees, "_refit", refit)
    keywords = {"effort": "fast", "set": {"rounds": 3}, "checkpoint_every": 0}
    gc.disable()
    try:
        model = gw.fit(series(np.zeros(100)), "y", out=tmp_path / "m.gw", **keywords)
    finally:
        gc.enable()
    assert "refitted" in model.inspect()["validation"]
