"""SHAP values against background data, checked by going through every coalition."""

from itertools import product
from math import comb

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from gradwood import xgb
from gradwood.xgb.interpret import shap_values

TYPES = ["q", "q", "q", "c", "q"]


def by_coalitions(margins, x, background):
    """Return (rows, outputs, features) and the margins with no feature known."""
    n, worth = x.shape[1], {}
    for known in product([False, True], repeat=n):
        mixed = np.where(known, x[:, None], background).reshape(-1, n)
        worth[known] = margins(mixed).reshape(len(x), len(background), -1).mean(1, dtype=float)
    values = np.zeros((*worth[known].shape, n))
    for known, feature in product(worth, range(n)):
        if not known[feature]:
            gain = worth[(*known[:feature], True, *known[feature + 1 :])] - worth[known]
            values[..., feature] += gain / (n * comb(n - 1, sum(known)))
    return values, worth[(False,) * n]


@pytest.mark.parametrize(
    ("seed", "params"),
    list(
        enumerate(
            [
                {"max_depth": 8},
                {"booster": "dart", "rate_drop": 0.5},
                {"objective": "multi:softprob", "num_class": 3},
                {
                    "objective": "multi:softprob",
                    "num_class": 3,
                    "multi_strategy": "multi_output_tree",
                },
                {"gamma": 1e9},
                {"booster": "gblinear"},
            ]
        )
    ),
)
def test_the_values_are_shapleys(seed, params):
    rng, is_linear = np.random.default_rng(seed), params.get("booster") == "gblinear"
    x = rng.normal(size=(300, 5)).astype(np.float32)
    x[:, 3] = rng.integers(7, size=300)
    y = np.digitize(x[:, 0] * x[:, 1] + x[:, 2] + x[:, 3] % 2, [0, 1])
    x[rng.random(x.shape) < 0.1] = np.nan
    booster = xgb.train(params, xgb.DMatrix(x, y, feature_types=None if is_linear else TYPES), 6)
    rows, background, rounds = x[:19], x[100:121], (0, 0) if is_linear else (1, 5)

    values, bias = shap_values(booster, rows, X_background=background, iteration_range=rounds)

    def margins(mixed):
        return booster.inplace_predict(mixed, predict_type="margin", iteration_range=rounds)

    expected, expected_bias = by_coalitions(margins, rows, background)
    np.testing.assert_allclose(values, expected.squeeze(), atol=2e-6)
    np.testing.assert_allclose(bias, expected_bias.squeeze(), atol=2e-6)


def test_sparse_rows_base_margins_and_threads():
    x = sparse.random(200, 6, 0.5, "csr", np.float32, 0)
    dense = np.where(x.toarray() == 0, np.nan, x.toarray())
    booster = xgb.train({"nthread": 1}, xgb.DMatrix(x, x.toarray().sum(1)), 70)
    expected, _ = shap_values(booster, dense, X_background=dense[:9])
    booster.set_param("nthread", 3)
    data = xgb.DMatrix(x, base_margin=np.arange(200))
    values, bias = shap_values(booster, data, X_background=xgb.DMatrix(x[:9]))

    np.testing.assert_array_equal(values, expected)
    np.testing.assert_allclose(values.sum(1) + bias, booster.predict(data), 1e-5)


def test_the_background_is_matched_to_the_model_as_the_rows_are():
    frame = pd.DataFrame({"c": pd.Categorical(list("abc") * 20), "x": np.arange(60.0)})
    model = xgb.XGBRegressor(n_estimators=5).fit(frame, frame.c.cat.codes * 9 + frame.x)
    recoded = frame.assign(c=frame.c.cat.reorder_categories(list("cab")))[:2]

    _, bias = shap_values(model, frame, X_background=recoded)
    np.testing.assert_allclose(bias, model.predict(frame[:2]).mean(), 1e-6)
    for wrong, words in (frame[:0], "0 rows"), (frame[["x", "c"]], "another order"):
        with pytest.raises(ValueError, match=words):
            shap_values(model, frame, X_background=wrong)
