"""`refit_leaves` and `split_projections` through the engine."""

import pickle

import numpy as np
import pytest
from boost.divided_tables import TYPES, batched, in_form, table

import gradwood as gw
from gradwood import xgb
from gradwood.runtime import scratch

X, Y, WEIGHTS = table()
CLASSES = np.digitize(Y, np.quantile(Y, [0.2, 0.4, 0.6, 0.8]))
SOFTMAX = {"objective": "multi:softprob", "num_class": 5, "eval_metric": "mlogloss"}
CASES = [
    {"split_projections": 1},
    {"split_projections": 2, "num_parallel_tree": 2, "subsample": 0.6, "min_data_in_leaf": 5},
    {"split_projections": 1, "rate_drop": 0.3},
    {"refit_leaves": True, "subsample": 0.3, "sampling_method": "gradient_based"},
]


def matrix(x):
    return xgb.DMatrix(x, CLASSES, weight=WEIGHTS, feature_types=TYPES)


@pytest.mark.parametrize("parameters", CASES)
def test_threads_disk_form_and_a_restart_give_the_same_bytes(parameters):
    def train(x, threads, rounds=4, start=None):
        given = SOFTMAX | parameters | {"nthread": threads}
        return xgb.train(given, matrix(x), rounds, xgb_model=start)

    expected = train(X, 1).save_raw()
    assert train(X, 3).save_raw() == train(in_form(X, True), 2).save_raw() == expected
    assert train(X, 2, 2, pickle.loads(pickle.dumps(train(X, 1, 2)))).save_raw() == expected
    with scratch.limited(0):
        assert train(batched(X, 700), 2).save_raw() == expected


@pytest.mark.parametrize("parameters", CASES)
def test_kept_margins_and_contributions_are_the_predictions(parameters):
    data = matrix(X)
    model = xgb.train(SOFTMAX | parameters, data, 20)
    margins = model.predict(data, output_margin=True)
    np.testing.assert_allclose(model.predict(matrix(X), output_margin=True), margins, atol=1e-5)
    np.testing.assert_allclose(model.predict(data, pred_contribs=True).sum(-1), margins, atol=1e-4)
    assert np.average(margins.argmax(axis=1) == CLASSES, weights=WEIGHTS) > 0.7


def test_a_projection_grows_one_tree_a_round_which_xgboost_reads(xgboost34):
    model = xgb.train(SOFTMAX | CASES[0], matrix(X), 6)
    assert model.predict(matrix(X), pred_leaf=True).shape == (len(X), 6)
    theirs = xgboost34.Booster(model_file=model.save_raw())
    np.testing.assert_allclose(theirs.inplace_predict(X), model.inplace_predict(X), atol=1e-6)


def test_refitting_can_begin_and_end_between_rounds():
    learner, data = gw.Learner({"subsample": 0.3}), gw.DMatrix(X, Y)
    for number in range(4):
        learner.set_param("refit_leaves", number % 2)
        learner.update_one_iter(number, data)
    np.testing.assert_allclose(learner.predict(data), learner.predict(gw.DMatrix(X)), atol=1e-6)


def test_a_projection_refuses_a_monotone_constraint():
    with pytest.raises(gw.GradwoodError, match="split_projections cannot keep to monotone_const"):
        xgb.train(SOFTMAX | CASES[0] | {"monotone_constraints": (1,)}, matrix(X), 1)


@pytest.mark.parametrize(
    "given", [{"refit_leaves": False}, {"multi_strategy": "one_output_per_tree"}]
)
def test_projections_refuse_to_override_what_was_given(given):
    with pytest.raises(gw.GradwoodError, match=f"split_projections needs {next(iter(given))}="):
        learner = gw.Learner({"split_projections": 1, **given})
        learner.update_one_iter(0, gw.DMatrix(np.eye(4), np.eye(4)))
