"""The warnings catch what they should, and stay quiet otherwise."""

import numpy as np
import pytest

import gradwood as gw

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore::gradwood.DataWarning")

N = 1500
RNG = np.random.default_rng(0)
X, NOISE, CHANCE = RNG.normal(size=N), RNG.normal(size=N), RNG.random(N)
AMOUNT = X + NOISE
CHURNED = AMOUNT > 0.8


def warnings_of(table, **keywords):
    model = gw.fit(table, "y", effort="fast", refit=False, set={"rounds": 15}, **keywords)
    return "\n".join(model.inspect()["warnings"])


@pytest.mark.parametrize(
    ("y", "leak", "said"),
    [
        (CHURNED, np.where(CHURNED, X, np.nan), "predicts the target almost alone"),
        (CHURNED, np.where(CHURNED ^ (CHANCE < 0.02), "gone", "here"), "predicts the target"),
        (AMOUNT, np.exp(AMOUNT + CHANCE / 100), "predicts the target"),
        (AMOUNT, np.array(list("dacb"))[np.digitize(AMOUNT, [-1, 0, 1])], "predicts the target"),
        (CHURNED, np.where(CHURNED & (CHANCE < 0.7), "moved", None), "is filled only where"),
        (CHURNED, np.where(CHURNED & (CHANCE < 0.7), "moved", "none"), "is filled only where"),
        (CHURNED, np.where(CHURNED & (CHANCE < 0.5), np.nan, CHANCE), "is empty only where"),
        (CHURNED, CHURNED * (CHANCE < 0.5) * X, "is other than 0 only where the target is True"),
        (
            CHURNED * np.exp(X),
            np.where(CHURNED & (CHANCE < 0.5), "fire", None),
            "is filled only where the target",
        ),
    ],
    ids=range(9),
)
def test_a_leak_is_named(y, leak, said):
    assert warnings_of({"x": X, "leak": leak, "y": y}).startswith(f"Column 'leak' {said}")


@pytest.mark.parametrize("categorical", [(), "store_id"])
@pytest.mark.parametrize("n_stores", [3, 45])
def test_a_store_that_sets_the_level_of_sales_is_no_leak(n_stores, categorical):
    store = np.arange(N) % n_stores
    level = np.random.default_rng(1).permutation(np.linspace(1, 9, n_stores))[store]
    table = {"store_id": store, "x": X, "y": level * (1 + NOISE / 50)}
    assert not warnings_of(table, categorical=categorical)


@pytest.mark.parametrize("row", range(4))
def test_a_wild_label_is_no_leak(row):
    assert not warnings_of({"a": X, "b": CHANCE, "y": np.where(np.arange(N) == row, 1e5, NOISE)})


def test_gaps_that_only_lean_to_one_class_are_no_leak():
    assert not warnings_of({"x": np.where(CHANCE < 0.1 + 0.5 * CHURNED, np.nan, X), "y": CHURNED})


def test_duplicates_are_rows_that_are_equal_in_every_column():
    once = pd.DataFrame({"x": X, "note": [f"n{it}" for it in range(N)], "y": AMOUNT})
    twice = pd.concat([once, once])
    assert "duplicates of training rows" in warnings_of(twice)
    assert "duplicates of training rows" in warnings_of(once, valid=once[:99])
    assert "duplicates of training rows" in warnings_of(once, valid=once[["x", "y"]][:99])
    assert not warnings_of(twice, split_by="note")
    for other in (np.arange(2 * N).astype(str), np.arange(2 * N)):
        assert not warnings_of(twice.assign(note="n" + pd.Series(other).astype(str).to_numpy()))
        assert not warnings_of(twice.assign(batch=other), drop="batch")


def test_coarse_columns_are_not_mistaken_for_duplicates():
    assert not warnings_of({"a": X > 0, "b": NOISE > 0, "y": CHANCE > 0.5})
    one_hot = {
        f"{name}{k}": np.digitize(it, [-1, 0, 1]) == k
        for k in range(4)
        for name, it in (("a", X), ("b", NOISE))
    }
    assert not warnings_of(one_hot | {"y": CHANCE > 0.5})


@pytest.mark.parametrize("rows_each", [2, 6])
@pytest.mark.parametrize("form", [int, "c{}".format])
def test_a_customer_in_several_folds_is_named_if_that_flatters_the_score(rows_each, form):
    owner = np.arange(N) // rows_each
    table = {"CustomerID": list(map(form, owner)), "x": X, "y": AMOUNT + 2 * NOISE[::-1][owner]}
    assert "--split-by CustomerID" in warnings_of(table)
    assert not warnings_of(table, split_by="CustomerID")
    assert not warnings_of(table | {"y": AMOUNT})


def test_a_trend_under_a_random_split_suggests_time():
    days = np.datetime64("2020-01-01") + np.arange(N)
    table = {"sold on": days, "x": X, "y": AMOUNT + np.arange(N) / 100}
    assert "give --time 'sold on'" in warnings_of(table)
    assert not warnings_of(table, time="sold on")
    assert not warnings_of(table | {"y": AMOUNT + np.arange(N) % 7})


def test_a_class_of_one_row_is_kept_and_named():
    y = ["odd", *np.where(CHURNED, "yes", "no")[1:]]
    assert "Very rare classes: 'odd' (1 row)" in warnings_of({"x": X, "y": y})
