import numpy as np
import pytest

import gradwood as gw

checks = pytest.importorskip("sklearn.utils.estimator_checks")
model_selection = pytest.importorskip("sklearn.model_selection")

pytestmark = pytest.mark.filterwarnings("ignore::gradwood.auto.DataWarning")

QUICK = {"rounds": 12, "eta": 0.3}


@pytest.mark.parametrize("kind", ["GradwoodClassifier", "GradwoodRegressor"])
def test_scikit_learns_checks_pass(kind):
    checks.check_estimator(getattr(gw, kind)(set=QUICK, threads=1), on_skip=None)


def test_a_raw_frame_gives_the_model_that_fit_does(shop, models):
    table = shop["binary"]
    x, changes = table.drop(columns="y"), {"rounds": 25, "eta": 0.3}
    classifier = gw.GradwoodClassifier(set=changes).fit(x, table.y)
    assert classifier.classes_.tolist() == ["no", "yes"]
    np.testing.assert_allclose(
        classifier.predict_proba(x), models["binary"].predict_proba(x), atol=1e-6
    )
    assert classifier.feature_names_in_[classifier.feature_importances_.argmax()] == "size"
    polars = pytest.importorskip("polars")
    np.testing.assert_array_equal(classifier.predict(polars.from_pandas(x)), classifier.predict(x))


@pytest.mark.parametrize("names", [("NA", ""), (True, False), ("1", "01"), (-7, 2**40)])
def test_any_labels_come_back_as_they_were(names):
    x = np.random.default_rng(0).normal(size=(200, 2))
    y = np.where(x[:, 0] > 0, *names)
    predicted = gw.GradwoodClassifier(set=QUICK).fit(x, y).predict(x)
    assert predicted.dtype == y.dtype
    assert (predicted == y).mean() > 0.95


def test_roles_are_names_or_values_and_reach_through_a_search(shop):
    table = shop["regression"].rename(columns={"size": "Target"})
    x, weights = table.drop(columns="y"), np.arange(800) % 3 + 1.0
    by_values = gw.GradwoodRegressor(set=QUICK).fit(x, table.y, weight=weights)
    by_name = gw.GradwoodRegressor(set=QUICK).fit(x.assign(w=weights), table.y, weight="w")
    np.testing.assert_array_equal(by_values.predict(x), by_name.predict(x.assign(w=0)))
    assert by_values.predict_interval(x).shape == (800, 2)
    search = model_selection.GridSearchCV(by_values, {"effort": ["fast", "normal"]}, cv=2)
    assert search.fit(x, table.y, weight=weights).best_score_ > 0.5
