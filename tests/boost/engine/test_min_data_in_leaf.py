"""`min_data_in_leaf` through every interface. A leaf's rows are counted by predicting leaves."""

import json
import pickle

import numpy as np
import pytest
from boost.divided_tables import TYPES, batched, in_form, table

import gradwood as gw
from gradwood import xgb
from gradwood.boost.learner import model_of
from gradwood.boost.params.identity import differences
from gradwood.runtime import scratch

X, Y, WEIGHTS = table()
CLASSES = np.digitize(Y, np.quantile(Y, [0.3, 0.7]))
DEEP = {"max_depth": 0, "min_child_weight": 0, "min_data_in_leaf": 11}
LABELS = {
    "reg:squarederror": Y,
    "reg:absoluteerror": Y,
    "binary:logistic": CLASSES > 0,
    "binary:hinge": CLASSES > 0,
    "count:poisson": CLASSES,
    "multi:softprob": CLASSES,
}
VARIANTS = [
    {"grow_policy": "lossguide", "max_leaves": 90},
    {"max_thresholds": 3},
    {"max_cat_to_onehot": 1000},
    {"monotone_constraints": (1, -1)},
    {"multi_strategy": "multi_output_tree"},
    {"max_bin": 600},
    {"num_parallel_tree": 2, "colsample_bynode": 0.6},
    {"subsample": 0.8},
    {"subsample": 0.8, "sampling_method": "gradient_based"},
    {"rate_drop": 0.5},
    {"tree_method": "exact"},
]


def train(parameters, data, rounds=3, **options):
    return xgb.train(parameters, data, rounds, **options)


def fewest_rows(model, data, counted=None):
    """Return the size of each tree's smallest leaf. A leaf that no row reaches has 0."""
    leaves = model.predict(data, pred_leaf=True).astype(int).reshape(data.num_row(), -1)
    booster = json.loads(model.save_raw("json"))["learner"]["gradient_booster"]
    trees = booster.get("gbtree", booster)["model"]["trees"]
    lefts = [np.array(tree["left_children"]) for tree in trees]
    pairs = zip(leaves.T, lefts, strict=True)
    return [np.bincount(at, counted, len(left))[left < 0].min() for at, left in pairs]


@pytest.mark.parametrize("seed", range(24))
def test_no_leaf_has_too_few_rows(seed):
    rng = np.random.default_rng(seed)
    objective, minimum = list(LABELS)[seed % len(LABELS)], int(rng.integers(2, 40))
    parameters = DEEP | {"objective": objective, "min_data_in_leaf": minimum, "seed": seed}
    parameters |= {"num_class": 3} if objective == "multi:softprob" else {}
    for variant in (seed % len(VARIANTS), *rng.choice(len(VARIANTS), 2)):
        parameters |= VARIANTS[variant]
    weights = WEIGHTS if rng.random() < 0.6 else None
    x = in_form(X, rng.random() < 0.5)
    data = xgb.DMatrix(x, LABELS[objective], weight=weights, feature_types=TYPES)
    counted = None if weights is None else weights > 0
    fewest = min(fewest_rows(train(parameters, data), data, counted))
    assert minimum <= fewest < 2 * minimum


@pytest.mark.parametrize("objective", ["reg:squarederror", "binary:logistic"])
def test_weights_decide_only_whether_a_row_counts(objective):
    data = xgb.DMatrix(X, LABELS[objective], weight=WEIGHTS * 100, feature_types=TYPES)
    model = train(DEEP | {"objective": objective}, data)
    assert fewest_rows(model, data, WEIGHTS > 0) == [11] * 3


def test_new_weights_and_a_new_minimum_take_effect():
    learner, data = gw.Learner(DEEP), gw.DMatrix(X, Y)
    for number, (minimum, weights) in enumerate([(11, WEIGHTS), (11, WEIGHTS[::-1]), (5, Y * Y)]):
        data.set_info(weight=weights)
        learner.set_params({"min_data_in_leaf": minimum})
        learner.update_one_iter(number, data)
        model = xgb.Booster(model_file=bytearray(learner.save_raw()))
        assert fewest_rows(model, xgb.DMatrix(X), weights > 0)[-1] == minimum


def test_the_rows_of_a_query_without_weight_do_not_count():
    weights = np.arange(100) % 3
    data = xgb.DMatrix(X, CLASSES, group=[30] * 100, weight=weights)
    model = train(DEEP | {"objective": "rank:pairwise"}, data)
    assert min(fewest_rows(model, data, np.repeat(weights, 30) > 0)) == 11


def test_a_custom_objective_needs_no_labels():
    data = xgb.DMatrix(X, weight=WEIGHTS)
    model = train(DEEP, data, obj=lambda margin, _: ((margin - Y) * WEIGHTS, WEIGHTS))
    assert fewest_rows(model, data, WEIGHTS > 0) == [11] * 3


@pytest.mark.parametrize("sampling", ["uniform", "gradient_based"])
def test_threads_and_disk_give_the_same_bytes(sampling):
    parameters = DEEP | {"num_class": 4, "subsample": 0.7, "sampling_method": sampling}

    def model(x, threads):
        data = xgb.DMatrix(x, CLASSES, weight=WEIGHTS, feature_types=TYPES)
        return train(parameters | {"nthread": threads}, data).save_raw()

    expected = model(X, 1)
    assert model(X, 2) == model(X, 3) == expected
    with scratch.limited(0):
        assert model(batched(X, 700), 2) == expected


def test_estimators_take_the_alias():
    pytest.importorskip("sklearn")
    estimator = xgb.XGBRegressor(n_estimators=3, max_depth=0, min_child_samples=11).fit(X, Y)
    assert fewest_rows(estimator.get_booster(), xgb.DMatrix(X)) == [11] * 3


def test_fit_takes_it(tmp_path):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"a": X[:, 1], "b": X[:, 6], "y": Y})
    model = gw.fit(frame, "y", set={"min_data_in_leaf": 400, "rounds": 3, "folds": 1})
    learner = gw.Learner()
    learner.load_model(model.export(tmp_path / "model.json")[0])
    for tree in model_of(learner).body.trees:
        assert len(tree.nodes) > 1 and tree.nodes["cover"].min() >= 400


def test_configs_and_pickles_keep_it():
    learner, other = gw.Learner({"min_child_samples": 7}), gw.Learner()
    default = other.save_config()
    other.load_config(learner.save_config())
    for copy in other, pickle.loads(pickle.dumps(learner)):
        assert copy.parameters["min_data_in_leaf"] == 7
    other.load_config(default)
    assert other.parameters["min_data_in_leaf"] == 0


def test_a_checkpoint_that_lacks_it_was_trained_without_it():
    assert differences({"min_data_in_leaf": "0"}, {}) == []
    assert differences({"min_data_in_leaf": "5"}, {}) == ["min_data_in_leaf"]


def test_a_linear_model_warns_of_it():
    with pytest.warns(UserWarning, match="'min_data_in_leaf' is not used"):
        train({"booster": "gblinear", "min_data_in_leaf": 5}, xgb.DMatrix(X, Y), 1)
