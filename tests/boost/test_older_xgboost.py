"""Whichever XGBoost is installed predicts from our files what we do, or refuses to load them.

`make test-older` runs this on XGBoost 2.1 and 3.0.
"""

import json

import numpy as np
import pandas as pd
import pytest

from gradwood import xgb
from gradwood.boost.formats.table import encode_model
from gradwood.boost.formats.xgboost.compatibility import with_one_base_score
from gradwood.boost.learner import learner_of, model_of
from gradwood.boost.objectives.table import OBJECTIVES

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(200, 3)), columns=list("abc")).mask(RNG.random((200, 3)) < 0.1)
CODES = RNG.integers(6, size=200)
TOWNS = X.assign(c=pd.Categorical.from_codes(CODES, list("uvwxyz")))
Y = 1000 + 50 * (X.a.fillna(0).to_numpy() + CODES % 2 + RNG.normal(size=200))
FLAGS, CLASSES, PAIRS = Y > 1080, np.digitize(Y, [950, 1100]), np.c_[Y, Y / 10]
MULTI = {"objective": "multi:softprob", "num_class": 3}
VECTORS, EVEN = {"multi_strategy": "multi_output_tree"}, {"base_score": 0.25}
DART, LINEAR = {"booster": "dart", "rate_drop": 0.5}, {"booster": "gblinear"}
QUANTILES = {"objective": "reg:quantileerror", "quantile_alpha": [0.2, 0.8]}
OWN = {"reg:quantileerror": {"quantile_alpha": 0.2}, "reg:expectileerror": {"expectile_alpha": 0.2}}

#: The oldest release that loads it, the parameters, the features and the labels.
CASES = {
    name: ("3.3" if "expectile" in name else "2.1", {"objective": name, **OWN.get(name, {})}, X, y)
    for name in OBJECTIVES
    for y in [FLAGS if name.startswith(("binary", "rank", "reg:logistic")) else Y]
} | {
    "multi:softprob": ("3.1", MULTI, X, CLASSES),
    "multi:softmax": ("3.1", MULTI | {"objective": "multi:softmax"}, X, CLASSES),
    "classes from one score": ("2.1", MULTI | EVEN, X, CLASSES),
    "targets": ("3.1", {}, X, PAIRS),
    "labels": ("3.1", {"objective": "binary:logistic"}, X, np.c_[FLAGS, Y > 1000]),
    "quantiles": ("3.1", QUANTILES, X, Y),
    "quantiles from one score": ("3.1", QUANTILES | {"base_score": 1000}, X, Y),
    "one class": ("2.1", {"objective": "binary:logistic"}, X, Y < 0),
    "a rare class": ("2.1", {"objective": "binary:logistic", "base_score": 1e-8}, X, FLAGS),
    "forest": ("2.1", {"num_parallel_tree": 2, "subsample": 0.5}, X, Y),
    "pruned": ("2.1", {"updater": "grow_colmaker,prune", "gamma": 9000}, X, Y),
    "dart": ("2.1", DART, X, Y),
    "dart classes": ("3.1", DART | MULTI, X, CLASSES),
    "linear": ("2.1", LINEAR, X, Y),
    "linear classes": ("2.1", LINEAR | MULTI, X, CLASSES),
    "linear targets": ("2.1", LINEAR, X, PAIRS),
    "categories": ("2.1", {}, TOWNS, Y),
    "vectors": ("3.1", VECTORS, X, PAIRS),
    "vectors from one score": ("2.1", VECTORS | EVEN, X, PAIRS),
    "vectors of classes": ("2.1", VECTORS | EVEN | MULTI, X, CLASSES),
    "vectors on categories": ("2.1", VECTORS | EVEN, TOWNS, PAIRS),
    "vectors with dart": ("3.3", VECTORS | EVEN | DART, X, PAIRS),
}


def trained(name):
    _, parameters, x, y = CASES[name]
    bounds = {"label_lower_bound": y, "label_upper_bound": y} if "aft" in name else {}
    shape = {} if "linear" in name else {"max_depth": 3}
    return xgb.train(parameters | shape, xgb.DMatrix(x, y, **bounds), 3)


def their_matrix(xgboost, x, *label, **fields):
    """From an array, since not every release takes today's pandas."""
    types = ["q", "q", "c" if x is TOWNS else "q"]
    cells = (x.assign(c=CODES) if x is TOWNS else x).to_numpy()
    named = {"feature_names": list(x), "feature_types": types, "enable_categorical": True}
    return xgboost.DMatrix(cells, *label, **named, **fields)


def assert_alike(ours, theirs, xgboost, x, **options):
    data = their_matrix(xgboost, x)
    is_unsorted = "quantile" in ours.learner.parameters["objective"] and xgboost.__version__ < "3.4"
    for margin in False, True:
        expected = ours.predict(xgb.DMatrix(x), output_margin=margin, **options)
        found = theirs.predict(data, output_margin=margin, **options)
        if is_unsorted and found.ndim == 2 and not margin:
            found.sort()
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_a_file_is_predicted_rightly_or_refused(xgboost, name):
    ours, (oldest, _, x, _) = trained(name), CASES[name]
    for format in "json", "ubj":
        content = ours.save_raw(format)
        again = xgb.Booster(model_file=content)
        assert again.inplace_predict(x).tobytes() == ours.inplace_predict(x).tobytes()
        assert again.save_raw(format) == content
        has_signed_bytes = format == "ubj" and x is TOWNS  # in the categories' names
        if xgboost.__version__ < max(oldest, "3.0" * has_signed_bytes):
            with pytest.raises(ValueError, match=r"needs XGBoost 3|Unknown objective|typed array"):
                xgboost.Booster(model_file=content)
            continue
        theirs = xgboost.Booster(model_file=content)
        assert_alike(ours, theirs, xgboost, x)
        if "linear" not in name:
            assert_alike(ours, theirs, xgboost, x, iteration_range=(1, 3))
        theirs.load_config(ours.save_config())
        assert_alike(ours, theirs, xgboost, x)


@pytest.mark.parametrize("name", ["dart", "dart classes", "linear targets", "vectors", "forest"])
def test_its_files_are_predicted_rightly_here(xgboost, name):
    _, parameters, x, y = CASES[name]
    theirs = xgboost.train(parameters, their_matrix(xgboost, x, y), 3)
    assert_alike(xgb.Booster(model_file=theirs.save_raw()), theirs, xgboost, x)


@pytest.mark.parametrize("name", CASES)
def test_a_list_of_base_scores_comes_with_a_count_that_older_releases_refuse(name):
    learner = json.loads(trained(name).save_raw("json"))["learner"]
    is_list = learner["learner_model_param"]["base_score"].startswith("[")
    is_refused = "needs XGBoost 3.1" in str(learner["gradient_booster"])
    assert is_refused == (CASES[name][0] == "3.1") and is_list <= is_refused


@pytest.mark.parametrize("name", ["multi:softprob", "dart classes"])
def test_an_export_of_classes_loads_in_any_release(xgboost, name):
    ours = trained(name)
    model = with_one_base_score(model_of(ours.learner))
    assert not model.base_score.any()
    assert_alike(ours, xgboost.Booster(model_file=bytearray(encode_model(model))), xgboost, X)
    if "dart" not in name:
        found = learner_of(model, {}).inplace_predict(X)
        assert found.tobytes() == ours.inplace_predict(X).tobytes()
