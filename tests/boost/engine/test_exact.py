"""tree_method="exact" puts each threshold halfway between the rows of its node."""

import numpy as np
import pytest
from scipy.sparse import csr_matrix

from gradwood import xgb

EXACT = {"tree_method": "exact", "max_depth": 3}


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, csr_matrix])
def test_rows_between_the_training_values_go_as_in_xgboost(xgboost, form):
    rng = np.random.default_rng(0)
    x, between = rng.uniform(1, 9, size=(2, 200, 3)).astype(np.float32)
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 20
    parameters = EXACT | {"min_child_weight": 15}  # in small nodes, features tie
    ours, theirs = (it.train(parameters, it.DMatrix(form(x), y), 3) for it in (xgb, xgboost))
    found, expected = ours.inplace_predict(between), theirs.inplace_predict(between)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("low", "high", "threshold"),
    [(0, 10, 5), (-3e38, -2e38, -2.5e38), (1, 1 + 2**-23, 1 + 2**-23), (-1e-45, 0, 0)],
)
def test_the_middle_never_moves_a_training_row(low, high, threshold):
    data = xgb.DMatrix(np.float32([[low], [high]]), [0, 1])
    table = xgb.train(EXACT, data, 1).trees_to_dataframe()
    assert np.float32(table["Split"][0]) == pytest.approx(np.float32(threshold), rel=1e-7, abs=0)


@pytest.mark.parametrize("sparse", [False, True])
def test_training_rows_go_as_under_hist_with_gaps_categories_and_many_values(sparse):
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=(2000, 2)), rng.integers(1, 7, size=2000)]
    y = x[:, 0] + x[:, 2] % 2 + 3 * (gaps := rng.random(2000) < 0.3)
    x[gaps, 1] = 0
    data = xgb.DMatrix(csr_matrix(x) if sparse else x, y, missing=0, feature_types=["q", "q", "c"])
    sampled = EXACT | {"subsample": 0.5}
    exact, hist = (xgb.train(sampled | {"tree_method": it}, data, 3) for it in ("exact", "hist"))
    assert exact.get_dump() != hist.get_dump()
    assert np.array_equal(exact.predict(data, pred_leaf=True), hist.predict(data, pred_leaf=True))
