"""XGBoost's live objects, and programs that were written for a GPU."""

import pickle

import numpy as np
import pytest

import gradwood as gw
from gradwood import xgb

X = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
Y = X[:, 0] + X[:, 1] ** 2


def test_a_live_booster_is_taken_wherever_a_model_is(xgboost):
    theirs = xgboost.train({"eta": 0.125, "max_depth": 2}, xgboost.DMatrix(X, Y), 4)
    booster, estimator, learner = xgb.Booster(), xgb.XGBRegressor(), gw.Learner()
    for each in booster, estimator, learner:
        each.load_model(theirs)
    for each in xgb.Booster(model_file=theirs), booster, estimator.get_booster(), learner:
        np.testing.assert_allclose(each.inplace_predict(X), theirs.inplace_predict(X), atol=1e-6)

    longer = xgb.train({"max_depth": 3}, xgb.DMatrix(X, Y), 2, xgb_model=theirs)
    parameters = longer.learner.parameters
    assert (longer.num_boosted_rounds(), parameters["eta"], parameters["max_depth"]) == (
        6,
        0.125,
        3,
    )
    assert theirs.num_boosted_rounds() == 4
    contributions = theirs.predict(xgboost.DMatrix(X), pred_contribs=True)
    np.testing.assert_allclose(
        xgb.interpret.shap_values(theirs, X)[0], contributions[:, :-1], 0, 1e-5
    )
    assert len(xgb.plot_importance(theirs).patches) == len(theirs.get_score())


def test_so_is_a_live_estimator(xgboost):
    theirs = xgboost.XGBRegressor(early_stopping_rounds=2)
    theirs.fit(X, Y, eval_set=[(X, Y[::-1])], verbose=False)
    values, bias = xgb.interpret.shap_values(theirs, X)
    longer = xgb.XGBRegressor(n_estimators=2).fit(X, Y, xgb_model=theirs).get_booster()

    np.testing.assert_allclose(values.sum(1) + bias, theirs.predict(X), atol=1e-5)
    assert longer.num_boosted_rounds() == theirs.get_booster().num_boosted_rounds() + 2


@pytest.fixture
def no_gpu(monkeypatch):
    def refuse():
        raise gw.GradwoodError("There is no GPU.")

    for module in "xgb._core.booster", "boost.engine.backend":
        monkeypatch.setattr(f"gradwood.{module}.require_gpu", refuse)


@pytest.mark.usefixtures("no_gpu")
def test_with_no_gpu_the_cpu_is_used_after_a_warning():
    expected = xgb.XGBRegressor(n_estimators=3).fit(X, Y).predict(X)
    with pytest.warns(UserWarning, match="changed from GPU to CPU. There is no GPU") as caught:
        model = xgb.XGBRegressor(n_estimators=3, device="cuda").fit(X, Y)
        np.testing.assert_array_equal(model.predict(X), expected)
        np.testing.assert_array_equal(model.set_params(device="cuda:0").predict(X), expected)
        model.get_booster().learner.set_param("device", "cuda")  # as on a machine that has one
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), expected)
    assert len(caught) == 3


@pytest.mark.usefixtures("no_gpu")
def test_a_gpu_can_be_insisted_on_and_a_learner_always_does():
    with pytest.raises(gw.GradwoodError, match="no GPU"):
        xgb.train({"device": "cuda", "fail_on_invalid_gpu_id": True}, xgb.DMatrix(X, Y), 1)
    with pytest.raises(gw.GradwoodError, match="no GPU"):
        gw.Learner({"device": "cuda"}).train(gw.DMatrix(X, Y), 1)
