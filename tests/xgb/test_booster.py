"""Booster's methods, against XGBoost's on the same model file."""

import copy
import io
import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gradwood import xgb

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "size": np.where(RNG.random(120) < 0.1, np.nan, RNG.normal(size=120)),
        "count": RNG.integers(9, size=120),
        "flag": RNG.random(120) < 0.5,
        "kind": pd.Categorical(RNG.choice(list("uvwxyz"), 120)),
    }
)
Y = (
    FRAME["size"].fillna(1)
    + FRAME["count"] / 3
    + 2 * FRAME["flag"]
    + FRAME["kind"].cat.codes % 2 * 2
)
CLASSES = Y.rank(pct=True).mul(2.99).astype(int)
MODELS = {
    "regression": ({}, Y),
    "softprob": ({"objective": "multi:softprob", "num_class": 3, "num_parallel_tree": 2}, CLASSES),
    "softmax": ({"objective": "multi:softmax", "num_class": 3}, CLASSES),
    "vector": ({"multi_strategy": "multi_output_tree"}, np.c_[Y, CLASSES]),
}


def trained(kind="regression", rounds=3):
    params, y = MODELS[kind]
    return xgb.train({"max_depth": 3, **params}, xgb.DMatrix(FRAME, y), rounds)


@pytest.mark.parametrize("strict_shape", [False, True])
@pytest.mark.parametrize("kind", ["regression", "softprob", "softmax"])
def test_predictions_have_xgboosts_shapes_and_values(kind, strict_shape, xgboost):
    ours = trained(kind)
    theirs = xgboost.Booster(model_file=ours.save_raw())
    data, their_data = xgb.DMatrix(FRAME), xgboost.DMatrix(FRAME, enable_categorical=True)

    for wish in (
        "",
        "output_margin",
        "pred_leaf",
        "pred_contribs",
        "pred_contribs approx_contribs",
    ):
        options = dict.fromkeys(wish.split(), True)
        options |= {"strict_shape": strict_shape, "iteration_range": (0, 2)}
        expected = theirs.predict(their_data, **options)
        assert_allclose(ours.predict(data, **options), expected, atol=1e-5, strict=True)
    for predict_type in ("value", "margin"):
        options = {"predict_type": predict_type, "strict_shape": strict_shape}
        expected = theirs.inplace_predict(FRAME, iteration_range=(1, 3), **options)
        got = ours.inplace_predict(FRAME, iteration_range=(1, 3), **options)
        assert_allclose(got, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("kind", ["regression", "softprob", "vector"])
def test_node_table_is_xgboosts(kind, xgboost34):
    ours = trained(kind)
    theirs = xgboost34.Booster(model_file=ours.save_raw())

    pd.testing.assert_frame_equal(ours.trees_to_dataframe(), theirs.trees_to_dataframe())


@pytest.mark.filterwarnings("ignore:No feature is named")
def test_scores_histograms_and_dumps_are_xgboosts(xgboost, tmp_path):
    ours = trained(rounds=6)
    theirs = xgboost.Booster(model_file=ours.save_raw())

    for kind in ("weight", "gain", "cover", "total_gain", "total_cover"):
        assert ours.get_score("", kind) == pytest.approx(theirs.get_score("", kind), rel=1e-5)
    for feature, bins in (("size", None), ("size", 2), ("size", 0), ("absent", None)):
        expected = theirs.get_split_value_histogram(feature, bins=bins, as_pandas=False)
        assert_allclose(ours.get_split_value_histogram(feature, bins=bins), expected, atol=1e-6)
    for dump_format in ("text", "json"):
        theirs.dump_model(expected := io.StringIO(), dump_format=dump_format)
        ours.dump_model(tmp_path / "dump", dump_format=dump_format)
        assert (tmp_path / "dump").read_text().split() == expected.getvalue().split()


def test_a_feature_map_names_the_scores(tmp_path):
    (tmp_path / "map").write_text("0\tleft\tq\n1\tright\tq\n")
    booster = xgb.train({}, xgb.DMatrix(np.c_[np.zeros(9), np.arange(9)], np.arange(9)), 1)

    assert list(booster.get_fscore()) == ["f1"]
    assert list(booster.get_fscore(tmp_path / "map")) == ["right"]
    assert set(booster.trees_to_dataframe(tmp_path / "map").Feature) == {"right", "Leaf"}


def test_slices_and_iteration_give_rounds():
    booster = trained("softprob", 5)
    booster.set_attr(best_iteration=2, note="kept")
    trees = booster.get_dump()

    assert [tree for each in booster for tree in each.get_dump()] == trees
    assert booster[np.int32(1) :: 2].get_dump() == trees[6:12] + trees[18:24]
    assert booster[...].attributes() == {"note": "kept"}
    for bad, error in ((5, IndexError), (slice(9), IndexError), ("a", TypeError), (-1, ValueError)):
        with pytest.raises(error):
            booster[bad]


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, xgb.Booster.copy, lambda each: pickle.loads(pickle.dumps(each))],
)
def test_a_copy_keeps_its_parameters_and_trains_apart(duplicate):
    booster = trained(rounds=2)
    other = duplicate(booster)

    assert json.loads(other.save_config()) == json.loads(booster.save_config())
    other.update(xgb.DMatrix(FRAME, Y), 2)
    assert booster.num_boosted_rounds() == 2
    assert other.save_raw() == trained(rounds=3).save_raw()


def test_rounds_by_hand_equal_train():
    class SquaredError(xgb.objective.TreeObjective):
        def __call__(self, iteration, y_pred, dtrain):
            return y_pred - dtrain.get_label(), np.ones(120)

    data, objective = xgb.DMatrix(FRAME, Y), SquaredError()
    booster = xgb.Booster({"base_score": 1}, [data])
    booster.update(data, 0)
    booster.update(data, 1, objective)
    booster.update(data, 2, lambda margins, dtrain: objective(2, margins, dtrain))
    grad, hess = objective(3, booster.predict(data), data)
    booster.boost(data, 3, grad=grad, hess=hess)

    assert booster.get_dump() == xgb.train({"base_score": 1}, data, 4).get_dump()
    objective.split_grad = lambda iteration, grad, hess: (grad / 2, hess)
    with pytest.raises(ValueError, match="split_grad, set multi_strategy"):
        booster.update(data, 4, objective)


def test_the_evaluation_line():
    data, booster = xgb.DMatrix(FRAME, Y), trained()
    line = booster.eval_set([(data, "a")], 4, lambda predictions, data: [("u", 1), ("v", 2.5)])
    number, rmse, *custom = line.split("\t")

    assert (number, custom) == ("[4]", ["a-u:1.000000", "a-v:2.500000"])
    expected = np.sqrt(np.mean((booster.predict(data) - Y) ** 2))
    assert float(rmse.removeprefix("a-rmse:")) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b: b.predict(FRAME), TypeError, "DMatrix"),
        (lambda b: b.update(FRAME, 0), TypeError, "DMatrix"),
        (lambda b: b.eval(FRAME), TypeError, "DMatrix"),
        (lambda b: b.boost(xgb.DMatrix(FRAME), 0, grad=Y), ValueError, "hess"),
        (
            lambda b: b.predict(xgb.DMatrix(FRAME), pred_leaf=True, output_margin=True),
            ValueError,
            "One type",
        ),
        (lambda b: b.inplace_predict(FRAME, predict_type="leaf"), ValueError, "margin"),
        (lambda b: b.best_iteration, AttributeError, "early stopping"),
        (lambda b: b.save_model(3), TypeError, "path"),
        (lambda b: b.save_model(None), TypeError, "path"),
        (lambda b: b.load_model(3), TypeError, "int"),
        (lambda b: b.load_model("absent.json"), xgb.core.XGBoostError, "absent.json"),
        (lambda b: b.get_dump("absent.txt"), xgb.core.XGBoostError, "absent.txt"),
        (lambda b: b.get_split_value_histogram("kind"), ValueError, "categorical"),
    ],
)
def test_misuse_raises_xgboosts_type_of_error(call, error, message):
    with pytest.raises(error, match=message):
        call(trained())


def test_shap_values_add_up_to_an_estimators_margin():
    model = xgb.XGBClassifier(n_estimators=4, max_depth=2).fit(FRAME, CLASSES)
    model.get_booster().best_iteration = 1
    values, bias = xgb.interpret.shap_values(model, FRAME)

    assert (values.shape, bias.shape) == ((120, 3, 4), (120, 3))
    assert_allclose(values.sum(axis=2) + bias, model.predict(FRAME, output_margin=True), atol=1e-5)


def test_importance_bars_ascend():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    scores = {"a": 2.0, "$b^$": 7.0, "c": 1.0}
    ax = xgb.plot_importance(scores, ax=figure.subplots(), max_num_features=2, title=None)
    figure.savefig(io.BytesIO(), format="svg")

    assert [label.get_text() for label in ax.get_yticklabels()] == ["a", "$b^$"]
    assert_array_equal([bar.get_width() for bar in ax.patches], [2, 7])
    assert (ax.get_title(), ax.get_xlabel()) == ("", "Importance score")


def test_the_graph_is_xgboosts(xgboost34):
    pytest.importorskip("graphviz")
    ours = trained()
    theirs = xgboost34.Booster(model_file=ours.save_raw())
    style = {"tree_idx": 1, "yes_color": "green", "leaf_node_params": {"shape": "box"}}

    assert xgb.to_graphviz(ours, **style).source == xgboost34.to_graphviz(theirs, **style).source


@pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz's dot")
def test_a_tree_is_drawn_on_the_axes():
    ax = pytest.importorskip("matplotlib.figure").Figure().subplots()

    assert len(xgb.plot_tree(trained(), ax=ax).images) == 1


def test_a_model_with_names_wants_them_in_a_matrix():
    x = np.eye(3)
    booster = xgb.train({}, xgb.DMatrix(x, x[0], feature_names=["a", "b", "c"]), 1)
    with pytest.raises(ValueError, match="did not contain feature names"):
        booster.predict(xgb.DMatrix(x))
    assert booster.predict(xgb.DMatrix(x), validate_features=False).shape == (3,)


def test_a_slice_that_ends_before_it_begins_is_refused():
    booster = xgb.train({}, xgb.DMatrix(np.eye(4), range(4)), 5)
    assert [booster[part].num_boosted_rounds() for part in np.s_[3:, :0, 0:0]] == [2, 5, 5]
    for part in np.s_[3:0, 3:2]:
        with pytest.raises(ValueError, match="Invalid slice"):
            booster[part]


@pytest.mark.parametrize("gamma", [0, 1e9])
def test_base_weights_are_xgboosts(xgboost, gamma):
    x = np.random.default_rng(0).integers(6, size=(200, 2))
    found = []
    for library in xgb, xgboost:
        booster = library.train({"max_depth": 2, "gamma": gamma}, library.DMatrix(x, x.prod(1)), 1)
        model = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]
        found.append(model["trees"][0]["base_weights"])
    assert_allclose(*found, atol=1e-5)


def test_a_metrics_parameters_are_in_the_configuration(xgboost):
    params = {"objective": "survival:aft", "aft_loss_distribution": "logistic"}
    ours, theirs = (
        json.loads(library.train(params, data, 1).save_config())["learner"]["metrics"]
        for library in (xgb, xgboost)
        for data in [library.DMatrix(np.eye(2), label_lower_bound=[1, 2], label_upper_bound=[1, 3])]
    )
    assert ours == theirs and "aft_loss_param" in ours[0]


def test_a_metrics_cutoff_in_xgboosts_configuration_is_not_the_objectives(xgboost):
    params = {
        "objective": "rank:ndcg",
        "eval_metric": "ndcg@2",
        "lambdarank_num_pair_per_sample": 7,
    }
    booster = xgb.Booster()
    booster.load_config(xgboost.train(params, xgboost.DMatrix(np.eye(2), [0, 1]), 1).save_config())
    assert booster.learner.parameters["lambdarank_num_pair_per_sample"] == 7
