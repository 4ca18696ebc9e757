"""What a table's shape chooses: encodings of exact values, sampling, and trees for all classes."""

import json

import numpy as np
import pytest

import gradwood as gw
from gradwood.auto.train import params
from gradwood.auto.train.features import value_search
from gradwood.auto.train.tuning import search

pytestmark = pytest.mark.filterwarnings("ignore::gradwood.DataWarning")

N, QUICK = 12_000, {"rounds": 40, "race": False, "folds": 1, "eta": 0.3}


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(value_search, "_MIN_ROWS", 5000)
    monkeypatch.setattr(search, "_MIN_SHARED_ROWS", 1000)


def prices(n_rows=N, seed=0):
    """Each item has an effect at each of its prices, which no order of either shows."""
    rng = np.random.default_rng(seed)
    item, price = rng.integers(60, size=n_rows), rng.integers(12, size=n_rows)
    effect, other = np.random.default_rng(9).normal(size=(60, 12)), rng.normal(size=n_rows)
    y = effect[item, price] + other + rng.normal(size=n_rows) / 4
    price = np.where(price == 11, np.nan, price * 0.25 - 1)
    return {"item": item * 37.0 + 0.5, "price": price, "other": other, "y": y}


def encoded(model, folder):
    return json.loads(model.export(folder / "model.json")[1].read_text())["derived"]["by_value"]


def chosen(model):
    return model.inspect()["parameters"]


@pytest.mark.parametrize("folds", [1, 3])
def test_exact_values_are_learnt_saved_and_exported(folds, tmp_path):
    table, new = prices(), prices(2000, 1)
    model = gw.fit(table, "y", set=QUICK | {"folds": folds})
    plain = gw.fit(table, "y", set=QUICK | {"folds": folds, "value_means": False})
    errors = [np.std(each.predict(new) - new["y"]) for each in (model, plain)]
    assert errors[0] < 0.4 < 0.6 < errors[1]
    model.save(tmp_path / "model.gw")
    np.testing.assert_array_equal(gw.load(tmp_path / "model.gw").predict(new), model.predict(new))

    entry = encoded(model, tmp_path)[0]
    assert entry["features"] == [0, 1]
    by_key = dict(zip(map(tuple, entry["keys"]), entry["values"], strict=True))
    for item, price, _, mean, count in model.transform(new)[:100, :5].tolist():
        assert by_key[item, None if np.isnan(price) else price] == [mean, count]
        same_price = np.isnan(table["price"]) if np.isnan(price) else table["price"] == price
        own = table["y"][(table["item"] == item) & same_price] - table["y"].mean()
        assert (mean, count) == pytest.approx((own.sum() / (len(own) + 5), len(own)), abs=1e-5)


def test_rare_values_are_not_stored_and_new_ones_get_zeros(tmp_path):
    table = prices()
    table["item"][:2], table["price"][:2] = 1234.75, 0.0
    model = gw.fit(table, "y", set=QUICK)
    for entry in encoded(model, tmp_path):
        assert not any(1234.75 in key for key in entry["keys"])
        assert min(count for _, count in entry["values"]) >= 3
    rows = {"item": [1234.75, 0.5, 0.5], "price": [0.0, 0.0, -0.0], "other": [0.0] * 3}
    rare, zero, negative_zero = model.transform(rows)[:, 3:5].tolist()
    assert rare == [0, 0] != zero == negative_zero


def test_values_that_say_nothing_are_not_encoded(tmp_path):
    table = prices()
    table["y"] = table["other"] + np.random.default_rng(1).normal(size=N)
    assert encoded(gw.fit(table, "y", set=QUICK), tmp_path) == []


def test_values_that_the_latest_rows_lack_are_not_encoded(tmp_path):
    rng = np.random.default_rng(0)
    day = np.sort(rng.integers(600, size=N))
    table = {"day": day, "x": rng.normal(size=N), "y": rng.normal(size=600)[day] + rng.random(N)}
    assert encoded(gw.fit(table, "y", set=QUICK), tmp_path)[0]["features"] == [0]
    assert encoded(gw.fit(table, "y", time="day", set=QUICK), tmp_path) == []


def test_a_new_value_is_still_predicted_as_a_number():
    rng = np.random.default_rng(0)
    level = rng.integers(400, size=N)
    y = level / 20 + rng.normal(size=400)[level] + rng.normal(size=N) / 2
    model = gw.fit({"price": level + 0.5, "y": y}, "y", set=QUICK | {"rounds": 100})
    new = np.arange(400) + 0.75
    assert not model.transform({"price": new})[:, 1:].any()
    assert np.std(model.predict({"price": new}) - new / 20) < 1.2  # the mean alone gives 5.8


@pytest.mark.parametrize("kind", ["entity", "date", "few held out"])
def test_values_that_would_mislead_are_not_encoded(kind, tmp_path):
    rng = np.random.default_rng(0)
    level = rng.integers(600, size=N)
    table = {
        "key": level + 0.5,
        "y": rng.normal(size=600)[level] + rng.random(N) * (kind != "entity"),
    }
    if kind == "date":
        table["key"] = np.datetime64("2020-01-01") + level
    valid = (
        {name: column[:50] for name, column in table.items()} if kind == "few held out" else None
    )
    settings = {"rounds": 2, "race": False}
    assert encoded(gw.fit(table, "y", valid=valid, set=settings), tmp_path) == []


def test_the_run_names_what_it_encoded(caplog):
    with caplog.at_level("INFO", "gradwood"):
        gw.fit(prices(), "y", set=QUICK)
    assert "The exact values of 'item' with 'price'" in caplog.text


def test_one_output_has_nothing_to_project():
    with pytest.raises(gw.GradwoodError, match="split_projections has no effect"):
        gw.fit(prices(100), "y", set={"split_projections": 1})


def test_a_constrained_number_is_not_encoded(tmp_path):
    model = gw.fit(prices(), "y", set=QUICK | {"monotone_constraints": {"price": 1}})
    assert not any(1 in entry["features"] for entry in encoded(model, tmp_path))


def test_a_large_table_samples_its_splits_and_says_how_to_repeat_that(monkeypatch):
    monkeypatch.setitem(params._SAMPLE_SCALES, "regression", 432)
    monkeypatch.setattr(search, "_MAX_ROWS", 3000)
    table, given = prices(), {"folds": 1, "rounds": 40}
    model = gw.fit(table, "y", set=given)
    assert (chosen(model)["subsample"], chosen(model)["refit_leaves"]) == (0.21, True)
    again = gw.fit(table, "y", set=given | chosen(model))
    np.testing.assert_array_equal(again.predict(table), model.predict(table))
    assert "refit_leaves" not in chosen(gw.fit(table, "y", set=QUICK | {"subsample": 0.5}))


def clusters(n_rows=1500):
    rng = np.random.default_rng(0)
    centres, cluster = rng.normal(size=(24, 5)), rng.integers(24, size=n_rows)
    x = centres[cluster] + rng.normal(size=(n_rows, 5)) / 3
    return dict(zip("abcde", x.T, strict=True)) | {"y": np.array(list("pqrstuvw"))[cluster % 8]}


def test_classes_share_trees_and_the_settings_repeat_that():
    table = clusters()
    model = gw.fit(table, "y", set={"patience": 5})
    assert chosen(model)["split_projections"] == 1
    assert np.mean(model.predict(table) == table["y"]) > 0.95
    again = gw.fit(table, "y", set=chosen(model))
    np.testing.assert_array_equal(again.predict_proba(table), model.predict_proba(table))


@pytest.mark.parametrize("given", [{"rounds": 20}, {"split_projections": 0}])
def test_classes_do_not_share_trees_against_the_settings(given):
    assert not chosen(gw.fit(clusters(), "y", set=given | {"patience": 2})).get("split_projections")


def test_classes_with_features_of_their_own_get_their_own_trees():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(16, 3000))
    y = (4 * (x > 1) + rng.gumbel(size=x.shape)).argmax(axis=0)
    table = {f"x{index}": column for index, column in enumerate(x)} | {"y": y}
    model = gw.fit(table, "y", task="multiclass", set={"pairs": 0, "patience": 3})
    assert "split_projections" not in chosen(model)
