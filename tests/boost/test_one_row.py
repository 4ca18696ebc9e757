"""A single row takes a shorter way through Python, which must give the bits of a batch."""

import numpy as np
import pytest
from boost.divided_tables import TYPES, table

from gradwood import xgb

X, Y, _ = table(400)


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"objective": "binary:logistic"},
        {"objective": "binary:hinge"},
        {"objective": "count:poisson", "rate_drop": 0.5},
        {"objective": "reg:quantileerror", "quantile_alpha": 0.3},
        {"objective": "multi:softmax", "num_class": 2},
    ],
)
@pytest.mark.parametrize(
    "options",
    [{}, {"predict_type": "margin"}, {"iteration_range": (1, 2)}, {"strict_shape": True}],
)
def test_a_row_alone_is_predicted_as_in_a_batch(parameters, options):
    data = xgb.DMatrix(X, Y.mean() < Y, feature_types=TYPES)
    model = xgb.train(parameters, data, 2)
    for number in 2, 3:  # a new round must not find the old shortcut
        rows = [model.inplace_predict(row[None], **options) for row in X[:20]]
        batch = model.inplace_predict(X[:20], **options)
        np.testing.assert_array_equal(np.concatenate(rows), batch, strict=True)
        model.update(data, number)
