"""What users of boosted-tree libraries have been bitten by, one test or more for each."""

import json
import multiprocessing
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from gradwood import xgb


def noisy(n=300, features=5, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, features))
    return x, x[:, 0] - x[:, 1] * x[:, 2] + rng.normal(size=n)


def reloaded(booster, raw_format="json"):
    return xgb.Booster(model_file=booster.save_raw(raw_format))


def every_prediction(booster, x):
    data = xgb.DMatrix(x)
    return [
        booster.predict(data),
        booster.inplace_predict(x),
        np.concatenate([booster.inplace_predict(row[None]) for row in x]),
        booster.predict(data, pred_leaf=True),
        booster.predict(data, pred_contribs=True),
    ]


@pytest.mark.parametrize(
    "column", [np.repeat([20240130.0, 20240131.0], 100), 1.7e9 + np.arange(200.0)]
)
def test_values_that_float32_cannot_tell_apart(column):
    x, y = column[:, None], np.arange(200.0)
    narrow = x.astype(np.float32)
    params = {"eta": 1, "lambda": 0}
    booster = xgb.train(params, xgb.DMatrix(x, y), 2)

    assert booster.save_raw() == xgb.train(params, xgb.DMatrix(narrow, y), 2).save_raw()
    means = pd.Series(y).groupby(narrow[:, 0]).transform("mean")
    assert_allclose(booster.inplace_predict(x), means, rtol=1e-5)
    expected = every_prediction(booster, narrow)
    for model in (booster, reloaded(booster), reloaded(booster, "ubj")):
        for got, wanted in zip(every_prediction(model, x), expected, strict=True):
            assert_array_equal(got, wanted)
    assert_allclose(expected[4].sum(axis=1), expected[0], rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-30, 0.1, 1.7e9])
def test_a_value_equal_to_a_printed_threshold_goes_right(scale):
    x = np.linspace(1, 2, 50)[:, None] * scale
    booster = xgb.train({"max_depth": 1}, xgb.DMatrix(x, np.arange(50)), 1)
    text = re.search(r"f0<([^\]]+)\] yes=(\d),no=(\d)", booster.get_dump()[0])
    threshold = np.float32(text[1])

    assert threshold == np.float32(
        json.loads(booster.get_dump("", False, "json")[0])["split_condition"]
    )
    either_side = np.array([[np.nextafter(threshold, np.float32(0))], [threshold]])
    for model in (booster, reloaded(booster)):
        leaves = model.predict(xgb.DMatrix(either_side), pred_leaf=True)
        assert leaves.tolist() == [int(text[2]), int(text[3])]


def animals(names):
    return pd.DataFrame({"animal": pd.Categorical(names)})


def test_categories_match_by_name():
    frame, y = animals(["ant", "bee", "cat"] * 20), np.tile([0.0, 5.0, 9.0], 20)
    cats = animals(["cat"] * 20)
    dtrain, dcats = xgb.DMatrix(frame, y), xgb.DMatrix(cats, np.full(20, 9.0))
    history = {}
    booster = xgb.train({"eta": 1}, dtrain, 4, evals=[(dcats, "cats")], evals_result=history)

    assert history["cats"]["rmse"][-1] < 0.01
    resumed = xgb.train({"eta": 1}, xgb.DMatrix(cats, np.full(20, 7.0)), 4, xgb_model=booster)
    assert_allclose(resumed.inplace_predict(frame)[2], 7.0, atol=0.01)
    assert resumed.get_categories(True).to_arrow() == booster.get_categories(True).to_arrow()
    for model in (booster, reloaded(booster), pickle.loads(pickle.dumps(booster))):
        assert model.predict(dcats)[0] == model.inplace_predict(cats)[0] == model.predict(dtrain)[2]
        with pytest.raises(ValueError, match="'dog'"):
            model.inplace_predict(animals(["dog"]))
        with pytest.raises(ValueError, match="'dog'"):
            model.predict(xgb.DMatrix(animals(["dog"])))


@pytest.mark.parametrize("columns", [["income", "age"], ["age"], ["age", "income", "height"]])
def test_other_columns_are_never_taken_by_position(columns):
    x, y = noisy(features=3)
    frame = pd.DataFrame(x, columns=["age", "income", "height"])
    model = xgb.XGBRegressor(n_estimators=2).fit(frame[["age", "income"]], y)
    booster, other = model.get_booster(), frame[columns]

    for call in (
        lambda: model.predict(other),
        lambda: model.apply(other),
        lambda: booster.inplace_predict(other),
        lambda: booster.predict(xgb.DMatrix(other)),
        lambda: booster.eval(xgb.DMatrix(other, y)),
        lambda: xgb.train({}, xgb.DMatrix(other, y), 1, xgb_model=booster),
    ):
        with pytest.raises(ValueError, match=r"feature_names mismatch.*income|shape mismatch"):
            call()
    if len(columns) == 2:
        by_position = booster.inplace_predict(other, validate_features=False)
        assert_array_equal(by_position, booster.inplace_predict(other.to_numpy()))


@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.csc_array, sparse.coo_matrix])
def test_an_absent_entry_is_missing_and_a_stored_zero_is_zero(convert):
    x = np.tile([[0, 3], [np.nan, 3], [1, 3]], (20, 1))
    booster = xgb.train({"eta": 1}, xgb.DMatrix(x, np.tile([0, 10, 5], 20)), 5)
    zero, missing, _ = booster.inplace_predict(x[:3])
    dense = np.array([[0.0, 3.0]])
    left_out, stored = convert(dense), convert(sparse.csr_matrix(([0.0, 3.0], [0, 1], [0, 2])))

    assert missing - zero > 9
    for row, expected in ((dense, zero), (left_out, missing), (stored, zero)):
        assert booster.predict(xgb.DMatrix(row)) == booster.inplace_predict(row) == expected
        assert booster.predict(xgb.DMatrix(xgb.DMatrix(row).get_data())) == expected
        assert booster.predict(xgb.DMatrix(row, missing=0)) == missing
        assert booster.inplace_predict(row, missing=0) == missing


def test_resuming_equals_one_run(tmp_path):
    x, y = noisy()
    params = {"subsample": 0.6, "colsample_bynode": 0.6, "seed": 7}
    whole = xgb.train(params, xgb.DMatrix(x, y), 6)
    half = xgb.train(params, xgb.DMatrix(x, y), 3)
    half.save_model(tmp_path / "half.json")
    half.save_model(tmp_path / "half.ubj")

    pickled = pickle.loads(pickle.dumps(half))
    for start in (half, pickled, tmp_path / "half.json", tmp_path / "half.ubj"):
        resumed = xgb.train(params, xgb.DMatrix(x, y), 3, xgb_model=start)
        assert resumed.save_raw("json") == whole.save_raw("json")
    shifted = xgb.train(params, xgb.DMatrix(x, y + 100), 1, xgb_model=tmp_path / "half.json")
    assert_array_equal(shifted.learner.base_score, half.learner.base_score)


def train_on_threads(threads):
    x, y = noisy(60_000, 8)
    data, history = xgb.DMatrix(x, y, nthread=threads), {}
    params = {"subsample": 0.5, "seed": 3, "nthread": threads, "eval_metric": ["rmse", "mae"]}
    evals = [(data, "train"), (xgb.DMatrix(x[::2], y[::2]), "valid")]
    booster = xgb.train(params, data, 3, evals=evals, evals_result=history, verbose_eval=False)
    return booster.save_raw(), history, booster.inplace_predict(x).tobytes()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_trains_and_predicts():
    expected = train_on_threads(4)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(train_on_threads(4) == expected))
    child.start()
    try:
        assert receiver.poll(120), "the child hangs"
        assert receiver.recv()
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize(
    ("objective", "label"), [("binary:logistic", 1), ("binary:logistic", 0), ("count:poisson", 0)]
)
def test_a_constant_label(objective, label):
    data = xgb.DMatrix(noisy(10)[0], np.full(10, label))
    booster = xgb.train({"objective": objective}, data, 5)

    for model in (booster, reloaded(booster), reloaded(booster, "ubj")):
        assert np.isfinite(model.predict(data, output_margin=True)).all()
        assert_allclose(model.predict(data), label, atol=1e-3)


@pytest.mark.parametrize("label", [0, 1, "spam"])
def test_a_constant_label_in_a_classifier(label):
    x = noisy(10)[0]
    model = xgb.XGBClassifier(n_estimators=3).fit(x, [label] * 10)

    assert model.predict(x).tolist() == [label] * 10
    assert_allclose(model.predict_proba(x)[:, model.classes_.tolist().index(label)], 1, atol=1e-3)


def test_a_class_absent_from_a_fold():
    y = np.tile([0, 1, 3], 30)
    x = y[:, None] + noisy(90, 3)[0][:, :1] / 100
    booster = xgb.train({"objective": "multi:softprob", "num_class": 4}, xgb.DMatrix(x, y), 5)
    model = xgb.XGBClassifier(n_estimators=5).fit(x, y)

    assert booster.inplace_predict(x).shape == (90, 4)
    assert booster.inplace_predict(x)[:, 2].max() < 1e-3
    assert model.classes_.tolist() == [0, 1, 3]
    assert model.predict_proba(x).shape == (90, 3)
    assert_array_equal(model.predict(x), y)


def test_auc_of_one_class_is_nan_with_a_warning():
    x, y = noisy()
    model = xgb.XGBClassifier(n_estimators=9, eval_metric="auc", early_stopping_rounds=2)
    with pytest.warns(UserWarning, match="(?i)auc"):
        model.fit(x, y > 0, eval_set=[(x[:9], np.ones(9, bool))], verbose=False)

    assert np.isnan(model.evals_result()["validation_0"]["auc"]).all()
    assert model.best_iteration == 0


def best_at_round_seven():
    scores = iter([9, 8, 7, 6, 5, 4, 3, 2, 2, 3, 0, 0])

    def scripted(labels, predictions):
        return next(scores)

    return scripted


def test_early_stopping_then_the_right_trees(tmp_path):
    x, y = noisy()
    y = y > 0
    model = xgb.XGBClassifier(eval_metric=best_at_round_seven(), early_stopping_rounds=2)
    model.fit(x, y, eval_set=[(x, y)], verbose=False).set_params(eval_metric=None)
    eight, ten = (xgb.XGBClassifier(n_estimators=n).fit(x, y) for n in (8, 10))
    model.save_model(tmp_path / "model.json")
    loaded = xgb.XGBClassifier()
    loaded.load_model(tmp_path / "model.json")

    for each in (model, loaded, pickle.loads(pickle.dumps(model))):
        booster = each.get_booster()
        assert (each.best_iteration, each.best_score, booster.num_boosted_rounds()) == (7, 2, 10)
        for method in ("predict", "predict_proba", "apply"):
            assert_array_equal(getattr(each, method)(x), getattr(eight, method)(x))
        assert_array_equal(booster.predict(xgb.DMatrix(x)), ten.predict_proba(x)[:, 1])
        trimmed = booster.predict(xgb.DMatrix(x), iteration_range=(0, 8))
        assert_array_equal(trimmed, eight.predict_proba(x)[:, 1])

    keep_best = xgb.callback.EarlyStopping(rounds=2, save_best=True)
    model = xgb.XGBClassifier(eval_metric=best_at_round_seven(), callbacks=[keep_best])
    model.fit(x, y, eval_set=[(x, y)], verbose=False)
    assert (model.best_iteration, model.get_booster().num_boosted_rounds()) == (7, 8)
    assert model.get_booster().get_dump() == eight.get_booster().get_dump()


def test_results_do_not_depend_on_threads():
    first, *others = (train_on_threads(threads) for threads in (1, 1, 2, 2, 4, 4))

    assert all(other == first for other in others)
