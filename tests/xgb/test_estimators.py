"""The scikit-learn estimators."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from gradwood import xgb

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated in XGBoost")

ESTIMATORS = ["XGBRegressor", "XGBClassifier", "XGBRFRegressor", "XGBRFClassifier", "XGBRanker"]
RNG = np.random.default_rng(0)
X = RNG.integers(6, size=(150, 4)).astype(float)
Y = X[:, 0] - X[:, 1] + RNG.normal(size=150)
CODES = np.digitize(Y, [-1, 1])
QID = np.arange(150) // 15


def failed_checks(estimator):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    return {each["check_name"] for each in results if each["status"] == "failed"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_scikit_learns_checks_pass_wherever_xgboosts_do(name, xgboost):
    ours, theirs = (getattr(each, name)(n_estimators=5, n_jobs=1) for each in (xgb, xgboost))

    assert failed_checks(ours) <= failed_checks(theirs)


def test_a_parallel_grid_search_over_a_pipeline():
    labels = np.array(["low", "middle", "high"])[CODES]
    pipeline = make_pipeline(StandardScaler(), xgb.XGBClassifier(n_estimators=5))
    grid = {"xgbclassifier__max_depth": [1, 3], "xgbclassifier__eta": [0, 0.5]}
    side_by_side, alone = (
        GridSearchCV(pipeline, grid, cv=2, n_jobs=n).fit(X, labels) for n in (2, 1)
    )

    scores = [each.cv_results_["mean_test_score"] for each in (side_by_side, alone)]
    assert_array_equal(*scores)
    assert side_by_side.best_params_["xgbclassifier__eta"] == 0.5
    assert side_by_side.score(X, labels) > 0.7


@pytest.mark.filterwarnings("ignore:(?s).*gblinear")
@pytest.mark.parametrize(
    ("name", "y", "params"),
    [
        ("XGBRegressor", Y, {}),
        ("XGBRegressor", np.c_[Y, CODES], {"importance_type": "cover"}),
        ("XGBRegressor", Y, {"booster": "gblinear"}),
        ("XGBClassifier", (Y > 0) * 1.0, {}),
        ("XGBClassifier", CODES, {}),
        ("XGBClassifier", CODES, {"objective": "multi:softmax"}),
        ("XGBClassifier", CODES, {"booster": "gblinear"}),
        ("XGBClassifier", np.c_[Y > 0, Y > 1] * 1, {}),
        ("XGBRFClassifier", CODES, {}),
    ],
)
def test_xgboosts_estimator_reads_our_file_and_answers_alike(name, y, params, xgboost, tmp_path):
    ours = getattr(xgb, name)(n_estimators=3, **params).fit(X, y)
    ours.save_model(tmp_path / "ours.json")
    theirs, back = getattr(xgboost, name)(**params), getattr(xgb, name)(**params)
    theirs.load_model(tmp_path / "ours.json")
    theirs.save_model(tmp_path / "theirs.ubj")
    back.load_model(tmp_path / "theirs.ubj")

    linear = "booster" in params
    for model in (ours, back):
        for method in ("predict", "predict_proba", *(() if linear else ("apply",))):
            if hasattr(theirs, method):
                assert_allclose(getattr(model, method)(X), getattr(theirs, method)(X), atol=1e-5)
        for fact in ("feature_importances_", "intercept_", "coef_", "classes_", "n_features_in_"):
            assert hasattr(model, fact) == hasattr(theirs, fact)
            if fact == "coef_" and y is CODES:  # XGBoost reshapes what it should transpose
                continue
            assert_allclose(getattr(model, fact, 0), getattr(theirs, fact, 0), rtol=1e-4, atol=1e-6)
        assert model.objective == theirs.objective


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["b", "c", "a"])[CODES],
        pd.Series(np.array(["b", "猫", "a"])[CODES], dtype="category"),
        np.array([-1, 1, 1])[CODES],
        np.array([10.0, 30.0, 20.0])[CODES].tolist(),
        CODES > 0,
    ],
)
def test_any_labels_come_back_as_they_were(labels, tmp_path):
    classes, codes = np.unique(np.asarray(labels), return_inverse=True)
    model = xgb.XGBClassifier(n_estimators=3)
    model.fit(X, labels, eval_set=[(X[:50], labels[:50])], verbose=False)
    plain = xgb.XGBClassifier(n_estimators=3)
    plain.fit(X, codes, eval_set=[(X[:50], codes[:50])], verbose=False)
    model.save_model(tmp_path / "model.json")
    loaded = xgb.XGBClassifier()
    loaded.load_model(tmp_path / "model.json")

    assert model.evals_result() == plain.evals_result()
    for each in (model, loaded, pickle.loads(pickle.dumps(model))):
        assert repr(each.classes_.tolist()) == repr(classes.tolist())
        assert_array_equal(each.predict(X), classes[plain.predict(X)])
        assert each.get_booster().attributes() == {}


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (Y, "continuous"),
        (np.where(Y > 0, np.nan, 1), "NaN"),
        (["a", None] * 75, "None"),
        (pd.Series(["a", None] * 75, dtype="string"), "None"),
        (None, "y is None"),
        (np.where(Y > 0, "yes", "no"), "row 0 of an evaluation set has the label 'maybe'"),
    ],
)
def test_unusable_labels_are_refused_and_leave_the_model_as_it_was(y, message):
    model = xgb.XGBClassifier(n_estimators=1).fit(X, CODES)
    before = model.predict(X)
    with pytest.raises(ValueError, match=message):
        model.fit(X, y, eval_set=[(X[:1], ["maybe"])])

    assert_array_equal(model.predict(X), before)


def test_training_on_keeps_classes_that_the_new_rows_lack(tmp_path):
    labels = np.array(["a", "b", "c"])[CODES]
    first = xgb.XGBClassifier(n_estimators=2).fit(X, labels)
    first.save_model(tmp_path / "first.ubj")

    for start in (first, tmp_path / "first.ubj"):
        later = clone(first).fit(X[CODES > 0], labels[CODES > 0], xgb_model=start)
        assert later.classes_.tolist() == ["a", "b", "c"]
        assert later.get_booster().num_boosted_rounds() == 4


def test_a_damaged_list_of_classes_is_refused():
    booster = xgb.XGBClassifier(n_estimators=1).fit(X, CODES).get_booster()
    for text in ('{"classes": ["a", "b"]}', '{"classes": [[], [], []]}', "[1]", "{"):
        booster.set_attr(scikit_learn=text)
        with pytest.raises(xgb.core.XGBoostError, match="damaged"):
            xgb.XGBClassifier().load_model(booster.save_raw())


def test_a_refit_on_two_classes_is_binary_again():
    model = xgb.XGBClassifier(n_estimators=2)
    expected = clone(model).fit(X, Y > 0).predict_proba(X)

    assert model.fit(X, CODES).objective == "multi:softprob"
    for each in (pickle.loads(pickle.dumps(model)), model):
        assert_array_equal(each.fit(X, Y > 0).predict_proba(X), expected)
    assert model.objective == "binary:logistic"


def test_linear_coefficients_give_the_margins():
    model = xgb.XGBClassifier(n_estimators=3, booster="gblinear", base_score=0).fit(X, CODES)
    margins = model.predict(X, output_margin=True)

    assert_allclose(X @ model.coef_.T + model.intercept_, margins, atol=1e-5)


def test_raw_logits_still_give_probabilities():
    model = xgb.XGBClassifier(n_estimators=3, objective="binary:logitraw").fit(X, Y > 0)
    margins = model.predict(X, output_margin=True)

    assert_allclose(model.predict_proba(X)[:, 1], 1 / (1 + np.exp(-margins)), rtol=1e-5)


def test_custom_functions_get_labels_first_and_the_weights():
    def logistic(labels, margins, sample_weight):
        chances = 1 / (1 + np.exp(-margins))
        return (chances - labels) * sample_weight, chances * (1 - chances) * sample_weight

    weights = RNG.random(150)
    fitting = {"sample_weight": weights, "sample_weight_eval_set": [weights], "verbose": False}
    common = {"n_estimators": 3, "base_score": 0.5, "max_depth": 2}
    built_in = xgb.XGBClassifier(eval_metric=["logloss", log_loss], **common)
    scores = built_in.fit(X, Y > 0, eval_set=[(X, Y > 0)], **fitting).evals_result()["validation_0"]
    custom = xgb.XGBClassifier(objective=logistic, **common).fit(X, Y > 0, sample_weight=weights)

    assert_allclose(scores["log_loss"], scores["logloss"], rtol=1e-5)
    assert_allclose(custom.predict_proba(X), built_in.predict_proba(X), atol=1e-5)
    with pytest.raises(ValueError, match="sample_weight"):
        xgb.XGBRegressor(objective=lambda y, margins: 0).fit(X, Y, sample_weight=weights)


def test_set_params_reaches_the_fitted_booster_and_the_next_fit():
    model = xgb.XGBRegressor(n_estimators=2, n_jobs=2).fit(X, Y)
    before = model.predict(X)
    config = json.loads(model.set_params(n_jobs=1).get_booster().save_config())

    assert config["learner"]["generic_param"]["nthread"] == "1"
    model.set_params(booster="gblinear", objective="reg:pseudohubererror", huber_slope=9)
    assert_array_equal(model.predict(X), before)
    assert clone(model).get_params()["huber_slope"] == 9
    assert model.fit(X, Y).coef_.shape == (4,)


def test_a_subclass_has_its_parents_parameters():
    class Shallow(xgb.XGBRegressor):
        def __init__(self, max_depth=1, **kwargs):
            super().__init__(max_depth=max_depth, **kwargs)

    model = clone(Shallow(n_estimators=2, random_state=np.random.RandomState(0))).fit(X, Y)

    assert [len(tree.splitlines()) for tree in model.get_booster().get_dump()] == [3, 3]


def test_the_ranker_takes_queries_in_three_ways():
    frame = pd.DataFrame(X).assign(qid=QID)
    ranker = xgb.XGBRanker(n_estimators=3)
    expected = xgb.train({"objective": "rank:ndcg"}, xgb.DMatrix(X, CODES, qid=QID), 3)

    for x, queries in ((X, {"qid": QID}), (X, {"group": [15] * 10}), (frame, {})):
        assert_array_equal(ranker.fit(x, CODES, **queries).predict(x), expected.inplace_predict(X))
    with pytest.raises(ValueError, match="Either `group` or `qid`"):
        ranker.fit(X, CODES)


@pytest.mark.parametrize("metric", ["ndcg@3", roc_auc_score])
def test_the_rankers_score_is_its_metric_at_the_best_round(metric):
    frame, relevant = pd.DataFrame(X).assign(qid=QID), (Y > 0) * 1
    stopping = xgb.callback.EarlyStopping(rounds=2, maximize=True)
    ranker = xgb.XGBRanker(eval_metric=metric, callbacks=[stopping])
    ranker.fit(frame[:90], relevant[:90], eval_set=[(frame[90:], relevant[90:])], verbose=False)

    assert ranker.score(frame[90:], relevant[90:]) == pytest.approx(ranker.best_score)


def test_a_random_forest_is_one_round():
    booster = xgb.XGBRFRegressor(n_estimators=7).fit(X, Y).get_booster()

    assert (booster.num_boosted_rounds(), len(set(booster.get_dump()))) == (1, 7)
    with pytest.raises(NotImplementedError):
        xgb.XGBRFRegressor().set_params(early_stopping_rounds=2).fit(X, Y)


def test_another_kind_of_estimators_file_is_refused(tmp_path):
    xgb.XGBClassifier(n_estimators=1).fit(X, CODES).save_model(tmp_path / "model.json")
    with pytest.raises(TypeError, match="Expecting: regressor, got: classifier"):
        xgb.XGBRegressor().load_model(tmp_path / "model.json")


@pytest.mark.parametrize("rounds", [None, (0, 0), (1, 0), (0, 20)])
def test_shap_values_add_up_to_predict_after_early_stopping(rounds):
    model = xgb.XGBRegressor(learning_rate=0.6, early_stopping_rounds=20)
    model.fit(X[:100], Y[:100], eval_set=[(X[100:], Y[100:])], verbose=False)
    values, bias = xgb.interpret.shap_values(model, X, iteration_range=rounds)
    assert_allclose(values.sum(1) + bias, model.predict(X, iteration_range=rounds), atol=1e-4)
