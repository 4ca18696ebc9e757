"""The defaults' accuracy on real tables, scored on rows that training never saw."""

import numpy as np
import pytest

import gradwood as gw

pd = pytest.importorskip("pandas")
datasets = pytest.importorskip("sklearn.datasets")
metrics = pytest.importorskip("sklearn.metrics")

pytestmark = pytest.mark.filterwarnings("ignore::gradwood.DataWarning")


def loss_of_the_defaults(table):
    """Return the log loss or the RMSE on every fourth row, after training on the others."""
    is_test = np.arange(len(table)) % 4 == 0
    model, test = gw.fit(table[~is_test], "target"), table[is_test]
    if model.classes:
        return metrics.log_loss(test.target, model.predict_proba(test))
    return metrics.root_mean_squared_error(test.target, model.predict(test))


# The measured losses are 0.068 and 62.0 here, and 0.417 and 25,230 below.
@pytest.mark.parametrize(("name", "limit"), [("breast_cancer", 0.075), ("diabetes", 63.5)])
def test_the_loss_on_a_table_that_scikit_learn_bundles(name, limit):
    table = getattr(datasets, f"load_{name}")(as_frame=True).frame
    assert loss_of_the_defaults(table) < limit


@pytest.mark.parametrize(("name", "limit"), [("telco_churn", 0.422), ("ames", 26_000)])
def test_the_loss_on_a_public_table(shared, name, limit):
    table = pd.read_parquet(shared / "data" / "tables" / f"{name}.parquet")
    assert loss_of_the_defaults(table) < limit
