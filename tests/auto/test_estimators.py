import pickle

import numpy as np
import pytest

import gradwood as gw

checks = pytest.importorskip("sklearn.utils.estimator_checks")
model_selection = pytest.importorskip("sklearn.model_selection")
pd = pytest.importorskip("pandas")

pytestmark = pytest.mark.filterwarnings("ignore::gradwood.DataWarning")

QUICK = {"rounds": 12, "eta": 0.3}


@pytest.mark.parametrize("kind", ["GradwoodClassifier", "GradwoodRegressor"])
def test_scikit_learns_checks_pass(kind):
    changes = {**QUICK, "folds": 2, "max_depth": 4}  # a given depth spares each fit its trial runs
    unequal = {"check_sample_weight_equivalence_on_dense_data": "copies fall in different folds"}
    estimator = getattr(gw, kind)(set=changes, threads=1)
    checks.check_estimator(estimator, on_skip=None, expected_failed_checks=unequal)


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


@pytest.mark.parametrize("names", [("NA", ""), (True, False), ("1", "01"), (-7, 2**40), (0.5, 1.5)])
def test_any_labels_come_back_as_they_were(names, tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 2))
    y = np.where(x[:, 0] > 0, *names)
    classifier = gw.GradwoodClassifier(set=QUICK).fit(x, y)
    predicted = classifier.predict(x)
    assert predicted.dtype == y.dtype
    assert (predicted == y).mean() > 0.95
    classifier.model_.save(tmp_path / "saved.gw")
    saved = gw.load(tmp_path / "saved.gw").predict({"f0": x[:, 0], "f1": x[:, 1]})
    assert saved.tolist() == predicted.tolist()


@pytest.mark.parametrize("dtype", ["Int64", "boolean", "object", "category", "datetime64[s]"])
def test_labels_of_every_pandas_type_keep_their_values(dtype):
    x = np.random.default_rng(0).normal(size=(200, 2))
    y = pd.Series((x[:, 0] > 0).astype(int), name="Sold").astype(dtype)
    classifier = gw.GradwoodClassifier(set=QUICK).fit(x, y)
    assert classifier.classes_.dtype == np.asarray(y).dtype
    assert (classifier.predict(x) == np.asarray(y)).mean() > 0.95
    assert classifier.model_.inspect()["target"] == "Sold"


@pytest.mark.parametrize("odd", [None, np.nan, pd.NA, 3])
def test_a_missing_or_stray_label_is_refused(odd):
    y = np.array(["a", "b"] * 10 + [odd], object)
    with pytest.raises(gw.GradwoodError, match="Give every row a label"):
        gw.GradwoodClassifier().fit(np.arange(21.0)[:, None], y)


def test_a_regressor_refuses_an_objective_for_classes():
    regressor = gw.GradwoodRegressor(set={"objective": "binary:logistic"})
    with pytest.raises(gw.GradwoodError, match="GradwoodClassifier"):
        regressor.fit(np.arange(20.0)[:, None], np.arange(20) % 2)


def test_an_arrays_columns_are_named_by_position():
    x = np.random.default_rng(0).integers(5, size=(200, 3))
    regressor = gw.GradwoodRegressor(set=QUICK, categorical=[0], drop=2).fit(x, x[:, 0] * 1.5)
    kinds = regressor.model_.inspect()["columns"]
    assert kinds == {"f0": "categorical", "f1": "numeric", "f2": "ignored"}


@pytest.mark.parametrize("routing", [False, True])
def test_sample_weights_pass_through_a_pipeline_and_move_the_mean(routing):
    from sklearn import config_context
    from sklearn.pipeline import make_pipeline

    x, y = np.random.default_rng(0).normal(size=(600, 2)), np.arange(600) % 2 * 10.0
    with config_context(enable_metadata_routing=routing):
        regressor = gw.GradwoodRegressor(set=QUICK)
        name = "sample_weight" if routing else "gradwoodregressor__sample_weight"
        pipeline = make_pipeline(
            regressor.set_fit_request(sample_weight=True) if routing else regressor
        )
        pipeline.fit(x, y, **{name: np.where(y > 0, 4, 1)})
    copied = pickle.loads(pickle.dumps(pipeline))
    assert copied.predict(x).mean() == pytest.approx(8, abs=0.3)


@pytest.mark.parametrize("kind", ["GradwoodClassifier", "GradwoodRegressor"])
def test_wrappers_see_sample_weight(kind):
    from sklearn.utils.validation import has_fit_parameter

    assert has_fit_parameter(getattr(gw, kind)(), "sample_weight")
    x, y = np.arange(20.0)[:, None], np.arange(20) % 2
    with pytest.raises(gw.GradwoodError, match="above zero"):
        getattr(gw, kind)().fit(x, y, np.zeros(20))


@pytest.mark.parametrize(("asked", "expected"), [(None, "fraud"), ("legit", "legit")])
def test_a_classifier_has_the_positive_class_that_fit_would(asked, expected):
    x = np.arange(200.0)[:, None] / 7
    y = np.where(x[:, 0] < 5, "fraud", "legit")
    classifier = gw.GradwoodClassifier(positive=asked, set=QUICK).fit(x, y)
    assert classifier.model_.positive == expected
    assert classifier.score(x, y) > 0.97


def test_roles_are_names_or_values_and_reach_through_a_search(shop):
    table = shop["regression"].rename(columns={"size": "Target"})
    x, weights = table.drop(columns="y"), np.arange(800) % 3 + 1.0
    by_values = gw.GradwoodRegressor(set=QUICK).fit(x, table.y, sample_weight=weights)
    by_name = gw.GradwoodRegressor(set=QUICK).fit(x.assign(w=weights), table.y, sample_weight="w")
    np.testing.assert_array_equal(by_values.predict(x), by_name.predict(x.assign(w=0)))
    assert by_values.predict_interval(x).shape == (800, 2)
    search = model_selection.GridSearchCV(by_values, {"effort": ["fast", "normal"]}, cv=2)
    assert search.fit(x, table.y, sample_weight=weights).best_score_ > 0.5


@pytest.mark.parametrize("role", ["time", "split_by", "sample_weight"])
def test_what_fit_is_given_beside_x_is_not_needed_to_predict(role):
    x = np.random.default_rng(0).random((300, 3))
    estimator = gw.GradwoodRegressor(effort="fast", drop=2)
    estimator.fit(x, x[:, 0], **{role: 1 + np.arange(300) // 3})
    assert estimator.score(x, x[:, 0]) > 0.9 and estimator.drop == 2
