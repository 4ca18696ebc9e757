"""Slips that ported scripts make get a message with the fix, and pickles name public classes."""

import io
import pickle

import numpy as np
import pytest

from gradwood import xgb

X = np.random.default_rng(0).normal(size=(40, 3))
Y = X[:, 0] > 0
DATA = xgb.DMatrix(X, Y)


def fit(**params):
    return xgb.XGBClassifier(**{"n_estimators": 3} | params).fit(X, Y, eval_set=[(X, Y)], verbose=0)


@pytest.mark.parametrize(
    ("slip", "error", "advice"),
    [
        (lambda: xgb.XGBClassifier().fit(X, Y, early_stopping_rounds=5), TypeError, "constructor"),
        (lambda: xgb.XGBRanker().fit(X, Y, eval_metric="map"), TypeError, "constructor"),
        (lambda: xgb.train({}, DATA, feval=print), TypeError, "custom_metric"),
        (lambda: xgb.cv({}, DATA, feval=print), TypeError, "custom_metric"),
        (lambda: fit().predict(X, ntree_limit=2), TypeError, "iteration_range"),
        (lambda: xgb.train({}, X), TypeError, "training matrix.*xgb.DMatrix"),
        (lambda: xgb.Booster("model.json"), TypeError, "model_file='model.json'"),
        (lambda: xgb.train({}, DATA, early_stopping_rounds=2), ValueError, "Give `evals`"),
        (lambda: fit(early_stopping_rounds=-1), ValueError, "0 or more rounds"),
        (lambda: fit(n_estimators=2.5), ValueError, "whole number, not 2.5"),
        (lambda: fit(callbacks=xgb.callback.EarlyStopping(rounds=2)), TypeError, "takes a list"),
        (lambda: fit(callbacks=[xgb.callback.LearningRateScheduler([1])]), IndexError, "1 rates"),
        (lambda: xgb.to_graphviz(fit(), tree_idx=3), IndexError, "has 3 trees"),
    ],
)
def test_a_slip_is_told_its_fix(slip, error, advice):
    with pytest.raises(error, match=advice):
        slip()


def test_whole_floats_from_a_search_count_rounds():
    assert fit(n_estimators=4.0).get_booster().num_boosted_rounds() == 4


def test_a_histogram_of_a_misspelt_feature_warns():
    with pytest.warns(UserWarning, match="Did you mean 'f0'"):
        assert fit().get_booster().get_split_value_histogram("ff0").empty


def test_pickles_name_only_public_classes():
    named = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    models = fit(callbacks=[xgb.callback.EarlyStopping(rounds=2)]), xgb.XGBModel()
    copy, _ = Watching(io.BytesIO(pickle.dumps(models))).load()

    assert np.array_equal(copy.predict_proba(X), models[0].predict_proba(X))
    assert {name for name in named if name.startswith("gradwood")} == {
        "gradwood.Learner",
        "gradwood.xgb.callback.EarlyStopping",
        "gradwood.xgb.core.Booster",
        "gradwood.xgb.sklearn.XGBClassifier",
        "gradwood.xgb.sklearn.XGBModel",
    }
