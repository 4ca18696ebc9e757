"""Each library loads the other's files, and they agree on margins, leaves and SHAP values."""

import json
import warnings
import zlib

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import gradwood as gw
from gradwood.boost.learner import model_of
from gradwood.boost.objectives.table import OBJECTIVES

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

Kind = gw.PredictionType
ROWS, ROUNDS = 120, 3

BOOSTERS = {
    "gbtree": {},
    "forest": {"num_parallel_tree": 2, "subsample": 0.7, "colsample_bynode": 0.7},
    "dart": {"booster": "dart", "rate_drop": 0.4, "one_drop": True},
    "gblinear": {"booster": "gblinear", "updater": "coord_descent", "eta": 0.1},
    "vector": {"multi_strategy": "multi_output_tree"},
}
SETTINGS = {
    "multi:softprob": {"num_class": 3},
    "multi:softmax": {"num_class": 3},
    "reg:quantileerror": {"quantile_alpha": [0.2, 0.8]},
    "reg:expectileerror": {"expectile_alpha": [0.3, 0.6]},
    "reg:tweedie": {"tweedie_variance_power": 1.3},
    "survival:aft": {"aft_loss_distribution": "logistic"},
}
SEVERAL_TARGETS = ["reg:squarederror*2", "binary:logistic*2"]
SEVERAL_OUTPUTS = [*SEVERAL_TARGETS, "multi:softprob", "multi:softmax"]
CASES = [
    (objective, booster)
    for objective in [*OBJECTIVES, *SEVERAL_TARGETS]
    for booster in BOOSTERS
    if booster != "vector" or objective in SEVERAL_OUTPUTS
]


def make_features(kind, x, rng):
    if kind == "dense":
        return x
    holes = np.where(rng.random(x.shape) < 0.25, np.nan, x)
    if kind == "missing":
        return np.asfortranarray(holes)
    if kind == "sparse":
        return sparse.csr_matrix(np.nan_to_num(holes))
    frame = pd.DataFrame(holes[:, 2:], columns=["length", "weight"])
    animals = np.array(["owl", "ant", "elk", "bee", "yak", "cat", None])
    frame["animal"] = pd.Categorical(animals[np.clip(2 * x[:, 0] + 3, 0, 6).astype(int)])
    frame["legs"] = pd.Categorical(np.clip(x[:, 1] + 1, 0, 2).astype(int) * 2 + 2)
    return frame


def make_fields(objective, x, rng):
    signal = x[:, 0] - x[:, 1] * x[:, 2] + 0.3 * rng.normal(size=ROWS)
    positive = np.exp(signal / 3)
    name = objective.removesuffix("*2")
    if name.startswith("rank:"):
        return {"label": signal > 0, "group": [ROWS // 4] * 4}
    if name == "survival:aft":
        upper = np.where(rng.random(ROWS) < 0.3, np.inf, positive)
        return {"label_lower_bound": positive, "label_upper_bound": upper}
    if name == "survival:cox":
        return {"label": positive * rng.choice([1, 1, -1], ROWS)}
    if name.startswith("multi:"):
        label = np.digitize(signal, [-0.5, 0.5])
    else:
        label = signal > 0 if name.startswith("binary:") or name == "reg:logistic" else positive
    if objective in SEVERAL_TARGETS:
        label = np.column_stack([label, label[::-1]])
    return {"label": label, "weight": rng.uniform(0.5, 2, ROWS)}


def assert_agree(xgboost, ours, theirs, table, booster):
    our_data, their_data = gw.DMatrix(table), xgboost.DMatrix(table, enable_categorical=True)
    asked = {Kind.VALUE: {}, Kind.MARGIN: {"output_margin": True}}
    if booster != "gblinear":
        asked[Kind.LEAF] = {"pred_leaf": True}
    if booster != "vector" or xgboost.__version__ >= "3.4":
        asked[Kind.CONTRIBUTION] = {"pred_contribs": True}
    for kind, options in asked.items():
        expected = theirs.predict(their_data, **options)
        if kind == Kind.VALUE and "quantile_loss_param" in model_of(ours).objective_state:
            expected = np.sort(expected)  # XGBoost does so itself from 3.4
        found = ours.predict(our_data, kind)
        np.testing.assert_allclose(found, expected, 1e-5, 1e-5, err_msg=kind.name, strict=True)
    np.testing.assert_array_equal(ours.inplace_predict(table), ours.predict(our_data))


@pytest.mark.parametrize(("objective", "booster"), CASES)
def test_each_library_reads_the_others_models(xgboost, objective, booster):
    name = objective.removesuffix("*2")
    if name == "reg:expectileerror" and xgboost.__version__ < "3.4":
        pytest.skip("needs XGBoost 3.4")
    params = {"objective": name, "nthread": 1, **SETTINGS.get(name, {}), **BOOSTERS[booster]}
    if booster != "gblinear":
        params |= {"max_depth": 3, "min_child_weight": 0.1}
    rng = np.random.default_rng(zlib.crc32(f"{objective} {booster}".encode()))
    for kind in ("dense", "missing", "sparse", "frame"):
        if kind == "frame" and booster == "gblinear":
            continue
        x = rng.normal(size=(ROWS, 4)).astype(np.float32)
        table, fields = make_features(kind, x, rng), make_fields(objective, x, rng)

        ours, data = gw.Learner(params), gw.DMatrix(table, **fields)
        for i in range(ROUNDS):
            ours.update_one_iter(i, data)
        for format in ("json", "ubj"):
            loaded = xgboost.Booster({"nthread": 1}, model_file=bytearray(ours.save_raw(format)))
            assert_agree(xgboost, ours, loaded, table, booster)

        if xgboost.__version__ < "3.4" and (
            (booster, kind) == ("vector", "frame")
            or (booster == "forest" and name in ("reg:absoluteerror", "reg:quantileerror"))
        ):
            continue  # XGBoost 3.2 can't train these
        their_data = xgboost.DMatrix(table, **fields, enable_categorical=True)
        with warnings.catch_warnings(action="ignore"):
            theirs = xgboost.train(params, their_data, ROUNDS)
        for format in ("json", "ubj"):
            loaded = gw.Learner()
            loaded.load_model(theirs.save_raw(format))
            assert_agree(xgboost, loaded, theirs, table, booster)


def test_files_of_older_releases_give_their_stored_margins(shared):
    folder = shared / "cases" / "xgboost-models"
    paths = [path for path in folder.glob("v*") if path.suffix != ".npz"]
    assert len(paths) > 40
    for path in paths:
        stored, learner = np.load(path.with_suffix(".npz")), gw.Learner()
        learner.load_model(path)
        margin = learner.predict(gw.DMatrix(stored["X"]), Kind.MARGIN, validate_features=False)
        expected = stored["margin"].reshape(margin.shape)
        np.testing.assert_allclose(margin, expected, 1e-5, 1e-5, err_msg=path.name)


@pytest.fixture(scope="module")
def few_values():
    """With a bin for each value, both libraries should find the same trees."""
    rng = np.random.default_rng(5)
    x = rng.integers(8, size=(400, 5)).astype(np.float32)
    return x, x[:, 0] * x[:, 1] / 10 - x[:, 2] + rng.normal(size=400)


def train_both(xgboost, params, x, y, rounds=4, start=(None, None), **fields):
    ours, data = gw.Learner(), gw.DMatrix(x, y, **fields)
    if start[0] is not None:
        ours.load_model(start[0].save_raw())
    ours.set_params(params)
    for i in range(rounds):
        ours.update_one_iter(i, data)
    their_data = xgboost.DMatrix(x, y, **fields)
    with warnings.catch_warnings(action="ignore"):
        theirs = xgboost.train({"nthread": 1, **params}, their_data, rounds, xgb_model=start[1])
    return ours, theirs


def assert_same_margins(xgboost, ours, theirs, x):
    expected = theirs.predict(xgboost.DMatrix(x), output_margin=True)
    np.testing.assert_allclose(ours.inplace_predict(x, Kind.MARGIN), expected, atol=1e-4)


@pytest.mark.parametrize(
    "params",
    [
        {"eta": 0.1, "learning_rate": 0.6, "reg_lambda": 3, "alpha": 2, "gamma": 5},
        {"num_parallel_tree": 3},
        {"base_score": 2.5, "min_child_weight": 30},
        {"grow_policy": "lossguide", "max_leaves": 7},
        {"monotone_constraints": "(1,-1)"},
        {"interaction_constraints": "[[0, 2], [1, 3, 4]]"},
        {"booster": "dart", "rate_drop": 1.0},
        {"booster": "dart", "rate_drop": 1.0, "normalize_type": "forest"},
        {"booster": "dart", "rate_drop": 1.0, "num_parallel_tree": 2},
        {"booster": "dart", "rate_drop": 1.0, "objective": "multi:softprob", "num_class": 3},
        {"booster": "dart", "rate_drop": 1.0, "skip_drop": 1.0},
        {"booster": "gblinear", "updater": "coord_descent", "lambda": 0.1, "alpha": 0.01},
        {"objective": "count:poisson"},
    ],
    ids=str,
)
def test_parameters_mean_what_they_do_in_xgboost(xgboost34, few_values, params):
    x, y = few_values
    y = np.digitize(y, [-4, 0]) if "objective" in params else y
    depth = {} if params.get("booster") == "gblinear" else {"max_depth": 3}
    assert_same_margins(xgboost34, *train_both(xgboost34, depth | params, x, y), x)


def test_hinge_gives_xgboosts_margins(xgboost34, few_values):
    x, y = few_values
    weight = np.random.default_rng(0).random(len(y))  # or many splits would tie
    both = train_both(xgboost34, {"objective": "binary:hinge"}, x, y > -2, 10, weight=weight)
    assert_same_margins(xgboost34, *both, x)


def test_a_base_margin_takes_the_place_of_the_base_score(xgboost, few_values):
    x, y = few_values
    ours, theirs = train_both(xgboost, {"max_depth": 3}, x, y, base_margin=x[:, 3])
    assert_same_margins(xgboost, ours, theirs, x)
    np.testing.assert_allclose(
        ours.inplace_predict(x, base_margin=x[:, 4]),
        theirs.inplace_predict(x, base_margin=x[:, 4].copy()),
        atol=1e-4,
    )


@pytest.mark.parametrize(
    "params",
    [
        {"updater": "refresh"},
        {"updater": "refresh", "refresh_leaf": False},
        {"updater": "prune", "gamma": 60},
        {"updater": "prune", "max_depth": 2},
        {"updater": "refresh,prune", "gamma": 20, "eta": 0.5},
    ],
    ids=str,
)
def test_updating_a_model_on_new_rows(xgboost, few_values, params):
    x, y = few_values
    start = train_both(xgboost, {"max_depth": 3}, x[:200], y[:200])
    params = {"process_type": "update", **params}
    ours, theirs = train_both(xgboost, params, x[200:], y[200:], 3, start)
    assert ours.boosted_rounds == theirs.num_boosted_rounds() == 3
    assert_same_margins(xgboost, ours, theirs, x)
    for kind in ("weight", "total_gain", "total_cover"):
        found = {f"f{index}": score for index, score in ours.calc_feature_score(kind).items()}
        assert found == pytest.approx(theirs.get_score(importance_type=kind), rel=1e-4)
    reloaded = xgboost.Booster(model_file=bytearray(ours.save_raw()))
    assert_same_margins(xgboost, ours, reloaded, x)


@pytest.mark.parametrize("params", [{}, {"objective": "multi:softmax", "num_class": 3}], ids=str)
def test_shapes_ranges_importance_and_scores_of_one_model(xgboost, few_values, params):
    x, y = few_values[0][:60], np.digitize(few_values[1][:60], [-4, 0])
    ours, _ = train_both(xgboost, params | {"max_depth": 3, "num_parallel_tree": 2}, x, y)
    theirs = xgboost.Booster({"nthread": 1}, model_file=bytearray(ours.save_raw()))
    our_data, their_data = gw.DMatrix(x, y), xgboost.DMatrix(x, y)
    options = [
        {},
        {"output_margin": True},
        {"pred_contribs": True},
        {"pred_contribs": True, "approx_contribs": True},
        {"pred_interactions": True},
        {"pred_interactions": True, "approx_contribs": True},
        {"pred_leaf": True},
    ]
    for kind, option in zip(Kind, options, strict=True):
        for strict, rounds in [(False, (0, 0)), (True, (0, 3)), (False, (int(kind < 2), 2))]:
            expected = theirs.predict(
                their_data, strict_shape=strict, iteration_range=rounds, **option
            )
            found = ours.predict(our_data, kind, *rounds, strict_shape=strict)
            np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=kind.name, strict=True)
    for kind in ("weight", "gain", "cover", "total_gain", "total_cover"):
        found = {f"f{index}": score for index, score in ours.calc_feature_score(kind).items()}
        assert found == pytest.approx(theirs.get_score(importance_type=kind), rel=1e-5)
    assert_same_margins(xgboost, ours.slice(0, 4, 2), theirs[0:4:2], x)

    head, value = ours.eval_one_iter(7, [our_data], ["a"]).split(":")
    their_head, their_value = theirs.eval_set([(their_data, "a")], 7).split(":")
    assert (head, len(value)) == (their_head, len(their_value))
    assert float(value) == pytest.approx(float(their_value), rel=1e-6)


@pytest.mark.parametrize(
    "params",
    [
        {"eta": 0.125, "max_depth": 2, "objective": "reg:pseudohubererror", "huber_slope": 2},
        {"grow_policy": "lossguide", "monotone_constraints": (1, 0, 0, 0, -1)},
        {"booster": "gblinear", "updater": "coord_descent", "tolerance": 2, "eval_metric": "mae"},
    ],
    ids=str,
)
def test_xgboosts_configuration_loads(xgboost, few_values, params):
    ours, theirs = train_both(xgboost, params, *few_values, rounds=1)
    fresh = gw.Learner()
    fresh.load_config(theirs.save_config())
    assert {name: fresh.parameters[name] for name in params} == {
        name: ours.parameters[name] for name in params
    }
    saved, expected = (json.loads(each.save_config())["learner"] for each in (ours, theirs))
    assert saved["objective"] == expected["objective"]
    assert [it["name"] for it in saved["metrics"]] == [it["name"] for it in expected["metrics"]]
