"""Random mixes of extreme parameters and odd data: caches, fresh predictions and XGBoost agree."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import gradwood as gw
from gradwood import xgb

MARGIN, HUGE = gw.PredictionType.MARGIN, 2**31 - 1
CHOICES = {
    "eta": [0, 1],
    "lambda": [0, 1e30],
    "max_depth": [0, 1, HUGE],
    "max_leaves": [1, 3, HUGE],
    "min_child_weight": [0],
    "subsample": [0.5, 1e-9],
    "sampling_method": ["gradient_based"],
    "colsample_bynode": [0.5, 1e-9],
    "grow_policy": ["lossguide"],
    "max_bin": [2, 257, HUGE],
    "num_parallel_tree": [2],
    "max_cat_to_onehot": [1, HUGE],
    "max_cat_threshold": [1, HUGE],
    "rate_drop": [0.5, 1],
    "nthread": [1, 7],
}


def odd_table(rng, n_rows, types):
    pools = [rng.normal(size=999), [0, 1, 2], [1], [np.nan], [-3e38, 3e38, -0.0, 1e-44]]
    columns = [
        rng.choice([0, 1, 5, 300] if kind == "c" else pools[rng.integers(5)], n_rows)
        for kind in types
    ]
    x = np.column_stack(columns).astype(np.float32)
    x[rng.random(x.shape) < rng.choice([0, 0.1, 0.9], len(types))] = np.nan
    return x


def stored(x):
    rows, columns = np.nonzero(~np.isnan(x))
    return sparse.csr_matrix((x[rows, columns], (rows, columns)), x.shape)


@pytest.mark.parametrize("seed", range(60))
def test_every_route_to_a_margin_agrees(xgboost, seed):
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    params = {name: pick(options) for name, options in CHOICES.items() if rng.random() < 0.2}
    types = [pick("qqqqqqc") for _ in range(pick([1, 4]))]
    n_rows, form = pick([1, 3, 40, 400]), pick([np.asarray, np.asfortranarray, stored])
    x, unseen = odd_table(rng, n_rows, types), odd_table(rng, 40, types)
    options = {"feature_types": types, "max_bin": params.get("max_bin")}
    data = xgb.QuantileDMatrix(
        form(x),
        rng.normal(size=(n_rows, pick([1, 2]))),
        weight=pick([None, np.r_[1, rng.choice([0, 1e-6, 50], n_rows - 1)]]),
        ref=pick([None, xgb.QuantileDMatrix(unseen, **options)]),
        **options,
    )
    learner = gw.Learner(params)
    for i in range(3):
        learner.update_one_iter(i, data)
    assert_array_equal(learner.predict(data, MARGIN), learner.inplace_predict(x, MARGIN))
    theirs = xgboost.Booster({"nthread": 1}, model_file=bytearray(learner.save_raw()))
    matrix = xgboost.DMatrix(unseen, feature_types=types, enable_categorical=True)
    expected = theirs.predict(matrix, output_margin=True)
    assert_allclose(learner.inplace_predict(form(unseen), MARGIN), expected, atol=1e-5)
