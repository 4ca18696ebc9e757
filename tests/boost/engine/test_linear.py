import json

import numpy as np
import pytest

from gradwood import GradwoodError
from gradwood.boost.engine.gblinear import LinearTrainer, check_parameters
from gradwood.boost.model.linear import LinearModel
from gradwood.boost.params.table import parse_parameters, with_defaults
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.counter_rng import key_for


def table(n=300):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, 6)).astype(np.float32)
    x[rng.random(x.shape) < 0.3] = np.nan
    x[:, 4] = np.nan
    y = np.nan_to_num(x) @ rng.normal(size=(6, 2)) + rng.normal(1, size=(n, 2))
    return x, y.astype(np.float32)


def sparse(x):
    rows, columns = np.nonzero(~np.isnan(x))
    starts = np.searchsorted(rows, np.arange(len(x) + 1))
    return SparseRows(starts, columns.astype(np.int32), x[rows, columns], x.shape)


def linear(**given):
    values = with_defaults(parse_parameters({"booster": "gblinear", **given}))
    check_parameters(values)
    return values


def fit(x, y, settings, rounds, threads=1):
    """Least squares."""
    trainer, weights = LinearTrainer(x), np.zeros((7, 2), np.float32)
    for i in range(rounds):
        margin = np.zeros_like(y)
        LinearModel(weights).add_margins(x, margin, threads=threads)
        pairs = np.stack([(margin - y).T, np.ones_like(y.T)], axis=-1)
        change = trainer.update(weights, pairs, len(y), settings, key_for(i), threads)
    return weights, change


@pytest.mark.parametrize("selector", ["cyclic", "shuffle", "random", "greedy", "thrifty"])
@pytest.mark.parametrize("form", [np.asarray, sparse])
def test_converges_to_the_ridge_solution(selector, form):
    x, y = table()
    settings = linear(reg_lambda=0.1, updater="coord_descent", feature_selector=selector)

    weights, change = fit(form(x), y, settings, 80)

    a = np.c_[np.nan_to_num(x), np.ones(len(x))]
    expected = np.linalg.solve(a.T @ a + np.diag([0.1 * len(x)] * 6 + [0]), a.T @ y)
    np.testing.assert_allclose(weights, expected, atol=1e-5)
    assert change < 1e-5


@pytest.mark.parametrize(
    ("updater", "selector", "top_k"),
    [
        ("shotgun", "cyclic", 0),
        ("coord_descent", "cyclic", 0),
        ("coord_descent", "greedy", 3),
        ("coord_descent", "thrifty", 2),
        ("coord_descent", "thrifty", 0),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_takes_the_steps_that_xgboost_takes(xgboost, updater, selector, top_k):
    x, y = table()
    chosen = {"eta": 0.4, "reg_lambda": 0.05, "reg_alpha": 0.1, "top_k": top_k}
    chosen |= {"updater": updater, "feature_selector": selector}

    weights, _ = fit(x, y, linear(**chosen), 3)

    settings = {"booster": "gblinear", "nthread": 1, "base_score": 0, **chosen}
    saved = json.loads(xgboost.train(settings, xgboost.DMatrix(x, y), 3).save_raw("json"))
    expected = saved["learner"]["gradient_booster"]["model"]["weights"]
    np.testing.assert_allclose(weights.ravel(), expected, atol=1e-5)


def test_threads_change_no_bit():
    x, y = table(50_000)
    settings = linear(feature_selector="shuffle")
    np.testing.assert_array_equal(fit(x, y, settings, 2)[0], fit(x, y, settings, 2, threads=3)[0])


@pytest.mark.parametrize("columns", [6, 3])
def test_every_form_predicts_the_same_bits(columns):
    x = table()[0][:, :columns].copy()
    weights = np.random.default_rng(1).normal(size=(7, 2)).astype(np.float32)
    found = np.ones((3, len(x), 2), np.float32)

    for form, out in zip((x, np.asfortranarray(x), sparse(x)), found, strict=True):
        LinearModel(weights).add_margins(form, out)
        np.testing.assert_allclose(
            LinearModel(weights).contributions(form).sum(axis=2), out - 1, atol=1e-5
        )

    assert (found == found[0]).all()
    expected = np.nan_to_num(x) @ weights[:columns] + weights[-1] + 1
    np.testing.assert_allclose(found[0], expected, atol=1e-5)


def test_refuses_what_it_cannot_do():
    x, y = table()
    with pytest.raises(GradwoodError, match="coord_descent takes them all"):
        linear(feature_selector="greedy")
    with pytest.raises(GradwoodError, match="'shotgun' or 'coord_descent'"):
        linear(updater="prune")
    with pytest.raises(GradwoodError, match="not finite"):
        fit(x, y * np.nan, linear(), 1)
