"""One raw row as a dict, and the graph that takes raw columns."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwood as gw
from gradwood.auto.train.features import value_search

pytestmark = pytest.mark.filterwarnings("ignore::gradwood.DataWarning")


@pytest.fixture(scope="module")
def table():
    rng, n = np.random.default_rng(0), 1500
    a, town, shop = (
        rng.normal(size=n),
        (70 * rng.random(n) ** 3).astype(int),
        rng.integers(60, size=n),
    )
    return pd.DataFrame(
        {
            "a": np.where(rng.random(n) < 0.1, np.nan, a),
            "b": np.where(rng.random(n) < 0.1, -999, rng.integers(12, size=n)),
            "margin": 1e9 + rng.random(n),
            "town": [None if it == 5 else f"Town {it}" for it in town],
            "shop": [f"s{it}" for it in shop],
            "flag": rng.random(n) < 0.5,
            "size": pd.Categorical.from_codes(shop % 3, ["S", "M", "L"], ordered=True),
            "y": a + town % 3 + shop % 2 + rng.normal(size=n),
        }
    )


@pytest.fixture(scope="module")
def model(table):
    return gw.fit(table, "y", set={"rounds": 15, "pairs": 12, "race": False, "eta": 0.3})


ODD = {
    "a": [None, float("nan"), float("inf"), 1e300, 2**70, True, "1.5", "", np.float32(0.1), -0.0],
    "b": [-999, -999.0, "-999", 3.0, np.int64(4), 500],
    "margin": [1e9 + 0.25, 10**9, "1000000000.5"],
    "town": ["Town 0", " town 1 ", "nowhere", "NA", "", None, float("nan"), 3, np.str_("Town 2")],
    "flag": [True, 0, "TRUE", "false", None, 1.0],
    "size": ["L", "XL", None],
}


def outcome(predict, given):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return predict(given).tobytes(), [str(warning.message) for warning in caught]


def test_a_row_has_the_bits_and_warnings_of_a_batch(model, table):
    rows = table[:200].to_dict("records")
    assert_array_equal(
        np.concatenate([model.predict(row) for row in rows]), model.predict(table[:200])
    )
    assert_array_equal(
        np.vstack([model.transform(row) for row in rows]), model.transform(table[:200])
    )
    for name, values in ODD.items():
        for row in ({**rows[0], name: value} for value in values):
            assert outcome(model.transform, row) == outcome(model.transform, [row]), row[name]
    assert model.explain(rows[1]).equals(model.explain(table[:2])[1:])
    assert model.predict({key.upper(): value for key, value in rows[0].items()}) == model.predict(
        rows[0]
    )


def test_every_task_and_kind_of_column_takes_a_row(shop, models, task):
    rows, model = shop[task][:20], models[task]
    predict = model.predict_proba if model.classes else model.predict
    assert_array_equal(np.concatenate(list(map(predict, rows.to_dict("records")))), predict(rows))


def test_a_bad_row_names_its_column(model, table):
    row = table.iloc[0].to_dict()
    with pytest.raises(gw.GradwoodError, match="Column 'a' has 'many'"):
        model.predict(row | {"a": "many"})
    with pytest.raises(gw.GradwoodError, match="is a single value"):
        model.predict(row | {"a": [1, 2]})
    with pytest.raises(gw.GradwoodError, match="lacks the column 'town'"):
        model.predict({name: row[name] for name in row if name != "town"})


def test_threads_share_a_model(model, table):
    rows = table[:400].to_dict("records")
    with ThreadPoolExecutor(8) as pool:
        assert_array_equal(np.concatenate(list(pool.map(model.predict, rows))), model.predict(rows))


def run_graph(model, table, folder):
    runtime = pytest.importorskip("onnxruntime")
    path, _ = model.export(folder / "m.onnx", inputs="columns")
    pytest.importorskip("onnx").checker.check_model(path, full_check=True)
    session, feeds = runtime.InferenceSession(path), {}
    for entry in session.get_inputs():
        values = table[entry.name]
        if entry.type == "tensor(string)":
            values = values.astype(object).fillna("").astype(str)
        feeds[entry.name] = values.to_numpy(object if entry.type == "tensor(string)" else float)[
            :, None
        ]
    return dict(
        zip((it.name for it in session.get_outputs()), session.run(None, feeds), strict=True)
    )


def test_a_graph_of_columns_agrees_with_predict(model, table, tmp_path):
    new = table.copy()
    new.loc[:3, "town"] = ["TOWN 1", "nowhere", "NA", "town 0"]
    new.loc[:2, "a"] = [np.inf, -1e300, 0]
    outputs = run_graph(model, new, tmp_path)
    assert list(outputs) == ["prediction", "margin_"]
    assert_allclose(outputs["prediction"][:, 0], model.predict(new), atol=1e-5)


@pytest.mark.parametrize(
    ("labels", "keywords"),
    [(["fraud", "ok"], {"threshold": 0.3}), ([0, 1], {}), (["a", "b", "c"], {})],
)
def test_a_graph_gives_labels(labels, keywords, table, tmp_path):
    table = table.assign(y=np.array(labels)[np.digitize(table.y, [0.5, 2][: len(labels) - 1])])
    model = gw.fit(table, "y", set={"rounds": 9, "race": False, "eta": 0.3}, **keywords)
    outputs = run_graph(model, table, tmp_path)
    assert_allclose(outputs["prediction"][:, -1], model.predict_proba(table)[:, -1], atol=1e-5)
    assert_array_equal(outputs["label"][:, 0], model.predict(table))


def test_a_graph_has_recurring_numbers_and_exposure(table, tmp_path, monkeypatch):
    for name in "_MIN_ROWS", "_MIN_HELD_OUT":
        monkeypatch.setattr(value_search, name, 0)
    rng = np.random.default_rng(1)
    price, years = rng.integers(100, size=1500), rng.random(1500) + 0.5
    y = rng.poisson(years * 20 * rng.random(100)[price])
    table = table[["a"]].assign(price=np.where(price == 7, np.nan, price / 10), years=years, y=y)
    model = gw.fit(table, "y", exposure="years", effort="fast", set={"rounds": 9})
    assert model.transform(table).shape[1] > 2
    assert_allclose(
        run_graph(model, table, tmp_path)["prediction"][:, 0], model.predict(table), 1e-5
    )


def test_a_graph_refuses_a_date_by_name(models, tmp_path):
    pytest.importorskip("onnx")
    with pytest.raises(gw.GradwoodError, match="Column 'day' is of the kind datetime"):
        models["binary"].export(tmp_path / "m.onnx", inputs="columns")
    with pytest.raises(gw.GradwoodError, match="for ONNX, columns"):
        models["binary"].export(tmp_path / "m.json", inputs="columns")
    assert not list(tmp_path.iterdir())
