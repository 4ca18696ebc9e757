"""Splits that are chosen on other gradients than the leaves'."""

import numpy as np
import pytest

from gradwood import xgb

RNG = np.random.default_rng(0)
X = RNG.integers(20, size=(400, 4)).astype(np.float32)
Y = np.stack([np.sin(X[:, 0]), X[:, 1] / 9, X[:, 0] * X[:, 2] / 99], 1) + RNG.random((400, 3))
VECTORS = {"multi_strategy": "multi_output_tree", "max_depth": 3, "base_score": 0, "eta": 0.5}


def objective(reduce, library=xgb):
    class Reduced(library.objective.TreeObjective):
        def __call__(self, iteration, y_pred, dtrain):
            return y_pred - Y, np.ones_like(y_pred)

        def split_grad(self, iteration, grad, hess):
            return reduce(grad), reduce(hess)

    return Reduced()


def test_splits_follow_the_reduced_gradients_and_leaves_the_full_ones():
    data = xgb.DMatrix(X, Y)
    booster = xgb.train(VECTORS, data, 1, obj=objective(lambda each: each[:, 1]))
    of_one = xgb.train({"max_depth": 3, "base_score": 0}, xgb.DMatrix(X, Y[:, 1]), 1)

    leaves = booster.predict(data, pred_leaf=True)
    np.testing.assert_array_equal(leaves, of_one.predict(data, pred_leaf=True))
    expected = [0.5 * Y[leaves == leaf].sum(0) / (np.sum(leaves == leaf) + 1) for leaf in leaves]
    np.testing.assert_allclose(booster.inplace_predict(X), expected, 1e-5)


@pytest.mark.parametrize("columns", [[0], [2, 0], [0, 1, 1]])
def test_the_model_is_xgboosts(xgboost34, columns):
    pytest.importorskip("xgboost.objective")
    predictions = []
    for library in xgb, xgboost34:
        reduced = objective(lambda each: np.ascontiguousarray(each[:, columns]), library)
        booster = library.train(VECTORS, library.DMatrix(X, Y), 5, obj=reduced)
        predictions.append(booster.inplace_predict(X))
    np.testing.assert_allclose(*predictions, atol=1e-5)


def test_it_can_change_from_round_to_round():
    data = xgb.DMatrix(X, Y)
    booster, restarted = xgb.Booster(VECTORS, [data]), None
    steps = [objective(lambda each: each[:, :2]), None, objective(lambda each: each[:, 0])]
    for index, step in enumerate(steps):
        booster.update(data, index, step)
        restarted = xgb.train(VECTORS, xgb.DMatrix(X, Y), 1, obj=step, xgb_model=restarted)
    assert booster.get_dump() == restarted.get_dump()


@pytest.mark.parametrize(
    ("params", "reduce", "words"),
    [
        ({"multi_strategy": "one_output_per_tree"}, lambda g: g[:, 0], "multi_output_tree"),
        ({"monotone_constraints": (1,)}, lambda g: g[:, 0], "Monotonic constraints are not"),
        ({"split_projections": 1}, lambda g: g[:, 0], "split_projections"),
        ({}, lambda g: g[:7], r"shape \(7, 3\)"),
        ({}, lambda g: g.T, r"shape \(3, 400\)"),
        ({}, lambda g: g[:, 0] * np.nan, "not finite"),
    ],
)
def test_what_cannot_work_is_refused(params, reduce, words):
    with pytest.raises(ValueError, match=words):
        xgb.train(VECTORS | params, xgb.DMatrix(X, Y), 1, obj=objective(reduce))
