import math
import subprocess
import sys

import numpy as np
import pytest

from gradwood import GradwoodError
from gradwood.metrics import METRICS, Labels, get_metric

SIZES = [1, 2, 3, 40, 300, 7, 129, 128, *[10] * 90]
ROWS = sum(SIZES)

# name, kind of label, parameters
CASES = [
    *[(name, "real", {}) for name in ("rmse", "mae", "mape")],
    ("rmse", "targets", {}),
    ("mphe", "real", {"huber_slope": 0.3}),
    ("quantile", "real", {"quantile_alpha": 0.3}),
    ("quantile", "levels", {"quantile_alpha": [0.1, 0.5, 0.8]}),
    ("expectile", "levels", {"expectile_alpha": [0.1, 0.5, 0.8]}),
    *[(name, "positive", {}) for name in ("rmsle", "gamma-nloglik", "gamma-deviance")],
    *[(name, "count", {}) for name in ("poisson-nloglik", "tweedie-nloglik@1.3")],
    *[(name, "binary", {}) for name in ("logloss", "error", "error@0.5", "error@0.7")],
    *[(name, "binary", {}) for name in ("auc", "aucpr", "ams@0.15", "ams@0", "ndcg", "pre@9")],
    *[(name, "soft", {}) for name in ("logloss", "error", "auc", "aucpr")],
    *[(name, "tags", {}) for name in ("logloss", "error", "auc", "aucpr")],
    *[(name, "classes", {}) for name in ("mlogloss", "merror", "auc", "aucpr")],
    *[(name, "graded queries", {}) for name in ("ndcg", "ndcg@5", "ndcg@5-", "ndcg-", "auc")],
    ("ndcg@3", "graded queries", {"ndcg_exp_gain": False}),
    *[(name, "queries", {}) for name in ("map", "map@3", "map@3-", "map-", "pre", "pre@4")],
    *[(name, "queries", {}) for name in ("ndcg@2-", "auc", "aucpr")],
    ("cox-nloglik", "times", {}),
    ("interval-regression-accuracy", "intervals", {}),
    *[
        ("aft-nloglik", "intervals", {"aft_loss_distribution": d, "aft_loss_distribution_scale": s})
        for d, s in [("normal", 1.5), ("logistic", 0.7), ("extreme", 2)]
    ],
]
every_case = pytest.mark.parametrize(
    ("name", "kind", "parameters"), CASES, ids=[f"{name} {kind}" for name, kind, _ in CASES]
)


def sample(kind, weighted, repeats=1):
    """Return predictions, with many ties, and their labels."""
    rng, n = np.random.default_rng(0), ROWS * repeats
    width = 3 if kind in ("targets", "levels", "tags", "classes") else 1
    scores = rng.normal(size=(n, width)).round(1)
    noisy, chances = scores + rng.normal(size=scores.shape), 1 / (1 + np.exp(-scores))
    predictions, values = {
        "real": (scores, noisy),
        "targets": (scores, noisy),
        "levels": (scores, noisy[:, :1]),
        "positive": (np.exp(scores), np.exp(noisy)),
        "count": (np.exp(scores), rng.poisson(np.exp(scores))),
        "binary": (chances, noisy > 0.5),
        "tags": (chances, noisy > 0.5),
        "soft": (chances, 1 / (1 + np.exp(-noisy))),
        "classes": (chances / chances.sum(axis=1, keepdims=True), noisy.argmax(axis=1)[:, None]),
        "queries": (scores, noisy > 1),
        "graded queries": (scores, noisy.clip(0, 4).astype(int)),
        "times": (np.exp(scores), np.exp(-noisy).round(1) * rng.choice([1, 1, -1], (n, 1))),
        "intervals": (scores, noisy),
    }[kind]
    groups = np.cumsum([0, *SIZES * repeats]) if "queries" in kind else None
    weights = rng.uniform(0.2, 2, n if groups is None else len(groups) - 1).astype(np.float32)
    lower = upper = None
    if kind == "intervals":
        lower = np.exp(noisy[:, 0]) * rng.choice([0, 1, 1], n)
        upper = np.exp(noisy[:, 0]) * rng.choice([1, 3, np.inf], n)
    labels = Labels(values.astype(np.float32), weights if weighted else None, groups, lower, upper)
    return predictions.astype(np.float32), labels


def xgboost_score(xgboost, name, parameters, predictions, labels):
    """A model with no trees and no link predicts its base margin."""
    n, width = predictions.shape
    data = xgboost.DMatrix(np.zeros((n, 1)), labels.values, base_margin=predictions)
    data.set_info(label_lower_bound=labels.lower, label_upper_bound=labels.upper)
    if labels.groups is not None:
        data.set_group(np.diff(labels.groups))
    data.set_info(weight=labels.weights)
    settings = {"eval_metric": name, "base_score": 0.5, "nthread": 1, **parameters}
    settings["objective"] = "reg:squarederror"
    if width > labels.n_targets:
        settings["num_class"] = width
    printed, value = xgboost.Booster(settings, [data]).eval(data, "x").split("x-", 1)[1].split(":")
    return printed, float(value)


def test_every_metric_has_a_case():
    assert {name.rstrip("-").split("@")[0] for name, _, _ in CASES} == set(METRICS)


@every_case
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_agrees_with_xgboost(request, xgboost, name, kind, parameters, weighted):
    if name == "expectile" or (name.startswith("auc") and kind == "tags"):
        request.getfixturevalue("xgboost34")
    weighted &= kind != "binary" or name not in ("ndcg", "pre@9")  # these weigh queries
    predictions, labels = sample(kind, weighted)
    if name == "ams@0.15":  # which of the tied rows make the cut is anyone's choice
        predictions += np.linspace(0, 1e-3, ROWS)[:, None]
    metric = get_metric(name, parameters)

    printed, expected = xgboost_score(xgboost, name, parameters, predictions, labels)

    assert metric.name == printed
    assert metric(predictions, labels) == pytest.approx(expected, rel=1e-6)


@every_case
def test_a_nan_prediction_scores_nan(name, kind, parameters):
    predictions, labels = sample(kind, weighted=False)
    predictions[5] = np.nan
    assert math.isnan(get_metric(name, parameters)(predictions, labels))


@pytest.mark.parametrize(
    ("name", "kind"),
    [("logloss", "tags"), ("mlogloss", "classes"), ("auc", "classes"), ("ndcg", "queries")],
)
def test_threads_and_layout_change_no_bit(name, kind):
    predictions, labels = sample(kind, weighted=True, repeats=270)
    metric = get_metric(name)
    by_columns = np.asfortranarray(predictions)
    assert metric(predictions, labels, 1) == metric(by_columns, labels, 2)
    assert metric(predictions, labels, 1) == metric(predictions, labels, 7)


@pytest.mark.parametrize("n", [1, 2, 3, 1023, 1024, 1025, 5000])
def test_blocks_leave_out_no_row(n):
    predictions, values, weights = np.random.default_rng(n).random((3, n), np.float32)
    expected = np.average(abs(predictions.astype(float) - values), weights=weights.astype(float))
    assert get_metric("mae")(predictions, Labels(values, weights)) == pytest.approx(expected)


def test_auc_is_the_share_of_pairs_in_order():
    predictions, labels = sample("binary", weighted=False)
    gaps = predictions[labels.values == 1][:, None] - predictions[labels.values == 0]
    assert get_metric("auc")(predictions, labels) == pytest.approx((np.sign(gaps).mean() + 1) / 2)


@pytest.mark.parametrize("name", ["auc", "aucpr"])
def test_one_class_has_no_curve(name):
    with pytest.warns(UserWarning, match="a class is absent"):
        assert math.isnan(get_metric(name)([0.2, 0.7], Labels(np.ones(2))))


def test_edges():
    assert math.isnan(get_metric("rmse")(np.empty(0), Labels(np.empty(0))))
    assert math.isnan(get_metric("rmse")([1], Labels(np.ones(1), np.zeros(1))))
    assert get_metric("logloss")([0, 1], Labels(np.ones(2))) == pytest.approx(-math.log(1e-16) / 2)
    assert get_metric("mape")([1, 3], Labels(np.array([0, 2]), np.array([0, 1]))) == 0.5
    assert get_metric("merror")([[0.5, 0.5]] * 3, Labels(np.array([0, 0, 1]))) == 1 / 3
    empty_queries = Labels(np.array([0, 1]), groups=np.array([0, 0, 2, 2]))
    assert get_metric("map-")([0.0, -0.0], empty_queries) == 0.5 / 3


def test_which_metrics_are_maximised():
    assert {name for name, entry in METRICS.items() if entry.maximize} == {
        *("auc", "aucpr", "ams", "ndcg", "map", "pre", "interval-regression-accuracy")
    }


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("loglos", "Did you mean 'logloss'"),
        ("rmse@2", "takes nothing after"),
        ("rmse-", "Unknown metric"),
        ("error@x", "threshold must be a number"),
        ("ndcg@0", "cut-off"),
        ("map@2.5", "cut-off"),
        ("ams", "ams@0.15"),
        ("tweedie-nloglik@2", "variance power"),
        ("quantile", "quantile_alpha"),
    ],
)
def test_bad_names(name, message):
    with pytest.raises(GradwoodError, match=message):
        get_metric(name)


@pytest.mark.parametrize(
    ("name", "shape", "labels", "message"),
    [
        ("rmse", (3,), Labels(np.ones(2)), "labels for 2 rows"),
        ("rmse", (2,), Labels(), "needs a label"),
        ("logloss", (2, 3), Labels(np.ones(2)), "needs 1 prediction"),
        ("mlogloss", (2,), Labels(np.zeros(2)), "use logloss"),
        ("mlogloss", (2, 3), Labels(np.array([0, 3])), "row 1 has 3"),
        ("merror", (2, 3), Labels(np.array([-1, 0])), "row 0 has -1"),
        ("auc", (2,), Labels(np.array([1, 2])), "from 0 to 1"),
        ("rmse", (2,), Labels(np.ones(2), np.ones(3)), "3 weights for 2 rows"),
        ("ndcg", (2,), Labels(np.ones(2), np.ones(2), np.array([0, 2])), "for each group"),
        ("ndcg", (2,), Labels(np.ones(2), groups=np.array([0, 5])), "do not divide"),
        ("ndcg", (2,), Labels(np.array([1, 32])), "ndcg_exp_gain"),
        ("map", (2,), Labels(np.array([1, 2])), "0 or 1"),
        ("aft-nloglik", (2,), Labels(np.ones(2)), "label_lower_bound"),
        ("aft-nloglik", (1,), Labels(lower=np.array([2]), upper=np.array([1])), r"\[2, 1\]"),
    ],
)
def test_bad_data(name, shape, labels, message):
    with pytest.raises(GradwoodError, match=message):
        get_metric(name)(np.full(shape, 0.5), labels)


def test_importing_metrics_loads_no_numba():
    code = "import sys, gradwood.metrics; assert 'numba' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
