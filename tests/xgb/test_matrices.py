"""QuantileDMatrix and DataIter give the model that one plain DMatrix does."""

import pickle

import numpy as np
import pandas as pd
import pytest
from boost.divided_tables import Feed
from numpy.testing import assert_array_equal
from scipy import sparse

import gradwood as gw
from gradwood import xgb

RNG = np.random.default_rng(0)
X = RNG.normal(size=(90, 4)).astype(np.float32)
Y, WEIGHT = X[:, 0] * X[:, 1], RNG.random(90)
PARTS = [slice(0, 20), slice(20, 20), slice(20, 75), slice(75, 90)]


def model_of(data, **params):
    return xgb.train(params, data, 3).save_raw()


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("kind", [xgb.DMatrix, xgb.QuantileDMatrix, xgb.ExtMemQuantileDMatrix])
@pytest.mark.parametrize("forms", ["dddd", "ssss", "dsds"])
def test_batches_equal_the_whole(kind, forms, on_disk, tmp_path):
    convert = {"d": np.asarray, "s": sparse.csr_matrix}
    batches = [
        {"data": convert[form](X[part]), "label": Y[part], "weight": WEIGHT[part]}
        for form, part in zip(forms, PARTS, strict=True)
    ]
    data = kind(Feed(batches, cache_prefix=tmp_path / "cache" if on_disk else None))

    assert_array_equal(data.get_data().toarray(), X)
    whole = X if forms == "dddd" else sparse.csr_matrix(X)
    assert model_of(data) == model_of(xgb.DMatrix(whole, Y, weight=WEIGHT))
    assert not list(tmp_path.iterdir())


def test_batches_match_categories_by_value_and_keep_their_queries():
    names = [["bee", "cat", "bee"], ["ant", "cat"]]
    data = xgb.QuantileDMatrix(
        Feed(
            [
                {"data": pd.DataFrame({"a": pd.Categorical(names[0])}), "qid": [0, 0, 1]},
                {"data": pd.DataFrame({"a": pd.Categorical(names[1])}), "qid": [0, 0]},
            ]
        )
    )

    categories = data.get_categories(True).to_arrow()[0][1].to_pylist()
    assert [categories[int(code)] for code in data.get_data().data] == names[0] + names[1]
    assert data.get_group().tolist() == [2, 1, 2]


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "1 batch"),
        ([{"data": X}, {"data": X[:, :2]}], "number of features"),
        ([{"data": X}, {"data": X, "feature_types": list("qqqc")}], "feature types"),
        ([{"data": X, "label": Y}, {"data": X}], "`label`"),
    ],
)
def test_batches_that_disagree_are_refused(batches, message):
    with pytest.raises(xgb.core.XGBoostError, match=message):
        xgb.QuantileDMatrix(Feed(batches))


def test_a_label_beside_an_iterator_is_refused():
    with pytest.raises(ValueError, match="input_data"):
        xgb.DMatrix(Feed([{"data": X}]), Y)


@pytest.mark.parametrize("convert", [np.array, sparse.csr_matrix])
def test_a_dmatrix_is_unmoved_by_later_changes_to_its_input(convert):
    x = convert(X)
    data = xgb.DMatrix(x)
    x *= 2

    assert_array_equal(data.get_data().toarray(), X)


def test_a_quantile_matrix_trains_the_same_model_and_lends_its_cuts():
    data = xgb.QuantileDMatrix(X, Y, max_bin=8)
    valid = xgb.QuantileDMatrix(X[:30] * 3, Y[:30], ref=data)

    assert model_of(data, max_bin=8) == model_of(xgb.DMatrix(X, Y), max_bin=8)
    for ours, reference in zip(valid.get_quantile_cut(), data.get_quantile_cut(), strict=True):
        assert_array_equal(ours, reference)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: xgb.train({"max_bin": 9}, data), "Inconsistent `max_bin`"),
        (lambda data: xgb.train({"tree_method": "exact"}, data), "Only the `hist`"),
        (lambda data: xgb.train({}, data, evals=[(xgb.QuantileDMatrix(X, Y), "a")]), "reference"),
        (lambda data: xgb.QuantileDMatrix(X, ref=data, max_bin=9), "Inconsistent `max_bin`"),
        (lambda data: xgb.QuantileDMatrix(X[:, :2], ref=data), "number of features"),
        (lambda data: xgb.cv({}, data), "QuantileDMatrix"),
    ],
)
def test_a_quantile_matrix_has_xgboosts_limits(call, message):
    with pytest.raises(ValueError, match=message):
        call(xgb.QuantileDMatrix(X, Y))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_values_beyond_the_reference_are_trained_as_they_are_predicted(form):
    x = np.tile([-50, 1, 2, 50, np.nan], 9)[:, None]
    ref = xgb.QuantileDMatrix(np.array([[1.0], [2.0]]))
    data, history = xgb.QuantileDMatrix(form(x), np.isnan(x), ref=ref), {}
    evals = [(xgb.DMatrix(x, np.isnan(x)), "fresh")]
    xgb.train({"eta": 1}, data, 5, evals=evals, evals_result=history, verbose_eval=False)
    assert history["fresh"]["rmse"][-1] < 1e-3


def test_a_pickled_matrix_keeps_its_number_of_bins_and_its_reference():
    data = xgb.QuantileDMatrix(X, Y, max_bin=4)
    for each in data, xgb.QuantileDMatrix(X * 3, Y, ref=data):
        again = pickle.loads(pickle.dumps(each))
        assert_array_equal(again.get_quantile_cut()[1], data.get_quantile_cut()[1])


def test_shap_values_take_the_engines_matrix_as_predict_does():
    data = gw.DMatrix(X, Y)
    booster = xgb.train({}, data, 2)
    values, _ = xgb.interpret.shap_values(booster, data)
    assert_array_equal(values, booster.predict(data, pred_contribs=True)[:, :-1])
