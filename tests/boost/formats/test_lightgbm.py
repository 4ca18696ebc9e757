"""LightGBM's models, against LightGBM. Those that need no LightGBM use the file beside this one."""

import json
import pickle
import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import gradwood as gw
from gradwood.cli import main

STORED = Path(__file__).with_name("lightgbm")
QUIET = {"verbose": -1, "num_threads": 1, "min_data_in_leaf": 5}
LABELS = {
    "regression": "number",
    "regression_l1": "number",
    "huber": "number",
    "fair": "number",
    "quantile": "number",
    "mape": "positive",
    "poisson": "positive",
    "gamma": "positive",
    "tweedie": "positive",
    "binary": "flag",
    "cross_entropy": "flag",
    "multiclass": "class",
    "multiclassova": "class",
    "lambdarank": "class",
    "rank_xendcg": "class",
}


@pytest.fixture(scope="module")
def lightgbm():
    return pytest.importorskip("lightgbm")


@pytest.fixture
def opened(tmp_path):
    def load(booster, **options):
        booster.save_model(tmp_path / "model.txt")
        return gw.load(tmp_path / "model.txt", **options)

    return load


def numbers(rng, rows=600):
    """Columns with NaN, with zeros, with both, with neither, and of codes."""
    x = rng.normal(size=(rows, 6)).astype(np.float32)
    x[:, 4], x[:, 5] = rng.integers(70, size=rows), rng.integers(-2, 3, size=rows)
    x[:, :2][rng.random((rows, 2)) < 0.2] = np.nan
    x[:, 1:3][rng.random((rows, 2)) < 0.3] = 0
    signal = np.nan_to_num(x[:, :4], nan=1.5).sum(1) + 2 * (x[:, 2] == 0) + np.sin(x[:, 4] * 7)
    return x, signal + x[:, 5] / 2


def labels_for(objective, signal):
    return {
        "number": signal,
        "positive": np.exp(signal / 3),
        "flag": signal > 1,
        "class": np.digitize(signal, [0, 2]),
    }[LABELS[objective]]


def hard_rows(rng, x, booster):
    """Cells that lie on and beside the thresholds, or are missing, zero, tiny or unseen codes."""
    found = " ".join(re.findall("^threshold=(.*)", booster.model_to_string(), re.MULTILINE))
    edges = np.array(found.split(), float).clip(-1e38, 1e38).astype(np.float32)
    near = np.concatenate([edges, np.nextafter(edges, 9), np.nextafter(edges, -9)])
    odd = np.float32([np.nan, 0, -0.0, -1, 69, 70, 500, 3.5, 2e-35, -2e-35])
    if booster.params.get("zero_as_missing"):  # where only an exact zero is missing here
        near = near[abs(near) > 1.1e-35]
    rows = np.where(rng.random(x.shape) < 0.4, rng.choice([1, *near], x.shape), x)
    rows = np.where(rng.random(x.shape) < 0.2, rng.choice(odd, x.shape), rows)
    rows[:, 4] = np.where((rows[:, 4] < 0) & (rows[:, 4] > -1), 0, rows[:, 4])
    return rows.astype(np.float32)


def outputs_of(model, rows):
    if model.classes is None:
        return model.predict(rows)
    shares = model.predict_proba(rows)
    return shares[:, 1] if model.task == "binary" else shares


@pytest.mark.parametrize("seed", range(45))
def test_predictions_margins_and_shap_values_are_lightgbms(lightgbm, opened, seed):
    rng, objective = np.random.default_rng(seed), list(LABELS)[seed % len(LABELS)]
    x, signal = numbers(rng)
    y = labels_for(objective, signal)
    params = QUIET | {
        "objective": objective,
        "num_class": 3 if objective.startswith("multi") else 1,
        "num_leaves": int(rng.choice([2, 7, 40])),
        "boosting": rng.choice(["gbdt", "gbdt", "dart", "rf"]),
        "bagging_freq": 1,
        "bagging_fraction": 0.8,
        "sigmoid": rng.choice([1, 0.7]),
        "min_data_per_group": 3,
        **[{}, {"zero_as_missing": True}, {"use_missing": False}][seed // len(LABELS)],
    }
    group = [20] * 30 if "rank" in objective else None
    booster = lightgbm.train(
        params, lightgbm.Dataset(x, y, group=group, categorical_feature=[4]), 8
    )
    model, rows = opened(booster), hard_rows(rng, x, booster)

    np.testing.assert_allclose(outputs_of(model, rows), booster.predict(rows), 1e-5, 1e-6)

    # LightGBM leaves the sigmoid's slope and a forest's average out of its margins.
    scale = params["sigmoid"] if objective in ("binary", "multiclassova") else 1
    scale /= 8 if params["boosting"] == "rf" else 1
    last = {"output": 2} if objective.startswith("multi") else {}
    table = model.explain(rows, **last).to_pandas()
    ours = table[[*(f"f{index}" for index in range(6)), "baseline"]].to_numpy()
    margins = booster.predict(rows, raw_score=True).reshape(len(rows), -1)[:, -1]
    np.testing.assert_allclose(ours.sum(1), scale * margins, 0, 1e-5)
    theirs = booster.predict(rows, pred_contrib=True)[:, -7:]
    np.testing.assert_allclose(ours, scale * theirs, 0, 1e-5)


def test_float64_values_take_lightgbms_paths(lightgbm, opened, tmp_path):
    """Thresholds lie halfway between decimals, and so on other rows' decimals."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(3000, 3)).round(2), columns=list("abc"))
    frame["time"] = 1_700_000_000 + rng.integers(10**6, size=3000)
    y = np.sin(frame * [3, 3, 3, 1e-4]).sum(axis=1)
    booster = lightgbm.train(QUIET, lightgbm.Dataset(frame[:300], y[:300]), 30)
    model, expected = opened(booster), booster.predict(frame)
    model.save(tmp_path / "model.gw")
    frame.to_csv(tmp_path / "rows.csv", index=False)

    assert abs(booster.predict(frame.astype(np.float32)) - expected).max() > 0.01
    for each in model, gw.load(tmp_path / "model.gw"), pickle.loads(pickle.dumps(model)):
        for rows in frame, frame.astype(str), frame.to_numpy(), tmp_path / "rows.csv":
            np.testing.assert_allclose(each.predict(rows), expected, 0, 1e-5)
    parts = model.explain(frame).to_pandas()[[*frame, "baseline"]]
    np.testing.assert_allclose(parts, booster.predict(frame, pred_contrib=True), 0, 1e-5)


@pytest.mark.parametrize("objective", LABELS)
def test_xgboost_predicts_with_an_export(lightgbm, xgboost, opened, tmp_path, objective):
    x, signal = numbers(np.random.default_rng(0))
    params = QUIET | {"objective": objective, "num_class": 3 if "multi" in objective else 1}
    data = lightgbm.Dataset(x, labels_for(objective, signal), group=[20] * 30)
    booster = lightgbm.train(params, data, 3)
    opened(booster).export(tmp_path / "model.json")

    exported = xgboost.Booster(model_file=tmp_path / "model.json")
    np.testing.assert_allclose(exported.inplace_predict(x), booster.predict(x), 1e-5, 1e-6)


def shops(rows=500):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "floor area": rng.normal(size=rows).astype(np.float32),
            "city": pd.Categorical(rng.choice(["Oslo", "Genève", "NA", "Lyon", None], rows)),
            "size": pd.Categorical(rng.choice(list("SML"), rows), list("SML"), ordered=True),
            "chain": pd.Categorical(rng.choice([40, 10, 30], rows), [30, 10, 40]),
            "open": pd.Categorical(rng.random(rows) < 0.5),
            "tax": pd.Categorical(rng.choice([0.5, 2.0, 7.25], rows)),
        }
    )
    y = frame["floor area"] + sum(np.cos(2 * frame[name].cat.codes) for name in list(frame)[1:])
    return frame, y


def test_categories_go_by_name_in_any_table_and_last_through_saving(lightgbm, opened, tmp_path):
    frame, y = shops()
    booster = lightgbm.train(QUIET, lightgbm.Dataset(frame, y), 20)
    model, expected = opened(booster), booster.predict(frame)
    model.save(tmp_path / "model.gw")
    plain = frame.astype(dict.fromkeys(list(frame)[1:], object))[list(frame)[::-1]]

    for each in model, gw.load(tmp_path / "model.gw"), pickle.loads(pickle.dumps(model)):
        assert str(each).startswith("A model from LightGBM")
        np.testing.assert_allclose(each.predict(frame), expected, 0, 1e-5)
        np.testing.assert_allclose(each.predict(plain), expected, 0, 1e-5)
    unseen = frame.assign(city=pd.Categorical(["Rome"] * len(frame)))
    with pytest.warns(UserWarning, match="unseen"):
        np.testing.assert_allclose(model.predict(unseen), booster.predict(unseen), 0, 1e-5)


def test_lists_of_categories_that_could_be_either_columns_are_refused(lightgbm, opened):
    frame, y = shops()
    frame = frame[["size"]].assign(stars=np.arange(len(frame)) % 3)
    with pytest.raises(gw.GradwoodError, match="which columns its lists of categories belong to"):
        opened(lightgbm.train(QUIET, lightgbm.Dataset(frame, y), 3))


def test_missing_zeros_by_position_and_through_saving(lightgbm, opened, tmp_path):
    x, y = numbers(np.random.default_rng(0))
    booster = lightgbm.train(QUIET | {"zero_as_missing": True}, lightgbm.Dataset(x, y), 10)
    opened(booster).save(tmp_path / "model.gw")
    model = gw.load(tmp_path / "model.gw", by_position=True)

    named = pd.DataFrame(x, columns=list("abcdef"))
    np.testing.assert_allclose(model.predict(named), booster.predict(x), 0, 1e-5)


def test_libsvm_is_taken_only_where_absent_means_zero(lightgbm, opened, tmp_path):
    from sklearn.datasets import dump_svmlight_file

    x, y = numbers(np.random.default_rng(0))
    filled, path = np.nan_to_num(x), tmp_path / "rows.libsvm"
    dump_svmlight_file(filled, y, str(path))
    booster = lightgbm.train(QUIET, lightgbm.Dataset(filled, y), 10)

    np.testing.assert_allclose(opened(booster).predict(path), booster.predict(filled), 0, 1e-5)
    with pytest.raises(gw.GradwoodError, match="zeros written out"):
        opened(lightgbm.train(QUIET, lightgbm.Dataset(x, y), 10)).predict(path)


def test_a_lone_leaf_and_a_custom_objective(lightgbm, opened):
    x, y = numbers(np.random.default_rng(0))
    custom = {"objective": lambda margins, data: (margins - y, np.ones(len(y)))}
    for params in {"min_gain_to_split": 1e9}, custom:
        booster = lightgbm.train(QUIET | params, lightgbm.Dataset(x, y), 3)
        np.testing.assert_allclose(opened(booster).predict(x), booster.predict(x), 0, 1e-5)


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"linear_tree": True}, "linear leaves"),
        ({"reg_sqrt": True}, "'regression sqrt'"),
        ({"objective": "cross_entropy_lambda"}, "cross_entropy_lambda"),
    ],
)
def test_what_cannot_be_predicted_is_refused_by_name(lightgbm, opened, params, words):
    x, y = numbers(np.random.default_rng(0))
    with pytest.raises(gw.GradwoodError, match=words):
        opened(lightgbm.train(QUIET | params, lightgbm.Dataset(x, y > 1), 3))


def test_splits_finer_than_float32_warn(lightgbm, opened):
    seconds = pd.DataFrame({"time": 1.7e9 + np.arange(200.0)})
    with pytest.warns(UserWarning, match="'time' more finely than float32"):
        opened(lightgbm.train(QUIET, lightgbm.Dataset(seconds, np.arange(200.0)), 3))


def test_other_files_are_named(lightgbm, tmp_path):
    catboost = pytest.importorskip("catboost")
    x, y = numbers(np.random.default_rng(0))
    model = catboost.CatBoostRegressor(2, silent=True, allow_writing_files=False).fit(x, y)
    for kind in "cbm", "json":
        model.save_model(str(tmp_path / "model"), kind)
        with pytest.raises(gw.GradwoodError, match="is a CatBoost model"):
            gw.load(tmp_path / "model")
    dump = lightgbm.train(QUIET, lightgbm.Dataset(x, y), 2).dump_model()
    (tmp_path / "model").write_text(json.dumps(dump))
    with pytest.raises(gw.GradwoodError, match="dump of a LightGBM model"):
        gw.load(tmp_path / "model")


def test_the_commands_predict_and_explain_with_a_stored_model(tmp_path):
    """The column `expected` is LightGBM 4.7's prediction."""
    rows, results = pd.read_csv(STORED / "shops.csv"), {}
    for command in "predict", "explain":
        paths = [STORED / "shops.txt", STORED / "shops.csv", "--out", tmp_path / f"{command}.csv"]
        result = CliRunner().invoke(main, [command, *map(str, paths)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        results[command] = pd.read_csv(paths[-1])

    np.testing.assert_allclose(results["predict"]["prediction"], rows["expected"], 0, 1e-5)
    parts = results["explain"].drop(columns="prediction")
    np.testing.assert_allclose(parts.sum(axis=1), rows["expected"], 0, 1e-5)
    assert "LightGBM" in CliRunner().invoke(main, ["inspect", str(STORED / "shops.txt")]).output


def test_a_booster_points_to_gradwood_load():
    with pytest.raises(gw.GradwoodError, match=r"LightGBM model\. Open it with gradwood\.load"):
        gw.Learner().load_model(STORED / "shops.txt")


def damaged(content, rng):
    words = re.split(rb"([ =\n])", content)
    odd = (
        b"|0|-1|1|2|7|-99|nan|inf|1e999|4294967296|99999999999999999999|999999999|1.5|x|\xff|[|1 1"
    )
    for at in rng.integers(len(words) - 1, size=rng.integers(1, 3)) // 2 * 2:
        words[at] = rng.choice(np.array([*odd.split(b"|"), *words[at % 50 :: 50]], object))
    lines = b"".join(words).split(b"\n")
    if rng.random() < 0.2:
        lines[rng.integers(len(lines))] = lines[rng.integers(len(lines))]
    return b"\n".join(lines)


def test_a_damaged_file_is_refused_or_is_safe_to_predict_with(tmp_path):
    """Kernels check their bounds in the tests."""
    content, rows = (STORED / "shops.txt").read_bytes(), pd.read_csv(STORED / "shops.csv")
    rng, path, refused = np.random.default_rng(0), tmp_path / "model.txt", 0
    for _ in range(400):
        path.write_bytes(damaged(content, rng))
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                assert gw.load(path).explain(rows[:4]).num_rows == 4
        except gw.GradwoodError:
            refused += 1
    assert 150 < refused < 400


def test_a_file_that_has_lost_its_names_of_categories_is_refused(tmp_path):
    content, path = (STORED / "shops.txt").read_bytes(), tmp_path / "model.txt"
    start, end = content.index(b"importances:"), content.index(b"pandas_categorical")
    sizes = *range(20, end - 2, 97), *range(start, start + 80), *range(end + 1, len(content) - 1)
    for size in sizes:
        path.write_bytes(content[:size])
        with pytest.raises(gw.GradwoodError, match="cut off"):
            gw.load(path)
