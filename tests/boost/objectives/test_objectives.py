import json
import math

import numpy as np
import pytest

from gradwood import GradwoodError
from gradwood.boost.objectives.table import OBJECTIVES, get_objective
from gradwood.metrics import Labels, get_metric
from gradwood.runtime.counter_rng import key_for

SIZES = [1, 2, 9, 45, 3]
ROWS = sum(SIZES)

# name, kind of label, parameters
CASES = [
    ("reg:squarederror", "real", {}),
    ("reg:squarederror", "targets", {}),
    ("reg:squaredlogerror", "positive", {}),
    ("reg:pseudohubererror", "real", {"huber_slope": 2.5}),
    ("reg:logistic", "soft", {}),
    ("reg:gamma", "positive", {}),
    ("reg:tweedie", "count", {"tweedie_variance_power": 1.25}),
    ("count:poisson", "count", {}),
    ("count:poisson", "count", {"max_delta_step": 0}),
    ("binary:logistic", "binary", {}),
    ("binary:logistic", "tags", {"scale_pos_weight": 3}),
    ("binary:logitraw", "binary", {}),
    ("binary:hinge", "binary", {}),
    ("multi:softprob", "classes", {"num_class": 3}),
    ("multi:softmax", "classes", {"num_class": 4}),
    ("reg:absoluteerror", "real", {}),
    ("reg:absoluteerror", "targets", {}),
    ("reg:quantileerror", "real", {"quantile_alpha": [0.1, 0.5, 0.75]}),
    ("reg:expectileerror", "real", {"expectile_alpha": [0.1, 0.5, 0.75]}),
    ("survival:cox", "times", {}),
    ("survival:aft", "intervals", {}),
    ("survival:aft", "intervals", {"aft_loss_distribution": "logistic"}),
    (
        "survival:aft",
        "intervals",
        {"aft_loss_distribution": "extreme", "aft_loss_distribution_scale": 2},
    ),
    ("rank:ndcg", "graded queries", {}),
    ("rank:ndcg", "graded queries", {"ndcg_exp_gain": 0, "lambdarank_num_pair_per_sample": 3}),
    ("rank:ndcg", "graded queries", {"lambdarank_normalization": 0}),
    ("rank:ndcg", "queries", {"lambdarank_unbiased": 1, "lambdarank_num_pair_per_sample": 8}),
    ("rank:map", "queries", {}),
    ("rank:map", "queries", {"lambdarank_num_pair_per_sample": 40}),
    ("rank:pairwise", "graded queries", {}),
    ("rank:pairwise", "graded queries", {"lambdarank_score_normalization": 0}),
]
NEW_IN_34 = ("reg:absoluteerror", "reg:quantileerror", "reg:expectileerror")


def cases(keep=lambda name: True):
    kept = [case for case in CASES if keep(case[0])]
    ids = [" ".join([name, kind, *parameters]) for name, kind, parameters in kept]
    return pytest.mark.parametrize(("name", "kind", "parameters"), kept, ids=ids)


def sample(kind, weighted=True, repeats=1):
    rng, n = np.random.default_rng(0), ROWS * repeats
    z = rng.normal(size=(n, 2 if kind in ("targets", "tags") else 1))
    values = {
        "real": 3 * z + 1,
        "targets": z * [1, 5],
        "positive": np.exp(z),
        "count": rng.poisson(np.exp(z)),
        "binary": z > 0.3,
        "tags": z > 0.3,
        "soft": 1 / (1 + np.exp(z)),
        "classes": rng.integers(3, size=z.shape),
        "times": np.exp(z) * rng.choice([1, 1, -1], z.shape),
        "intervals": z,
        "queries": z > 0.3,
        "graded queries": rng.integers(4, size=z.shape),
    }[kind].astype(np.float32)
    groups = np.cumsum([0, *SIZES * repeats]) if "queries" in kind else None
    weights = rng.uniform(0.5, 2, n if groups is None else len(groups) - 1).astype(np.float32)
    weights = weights if weighted else None
    if kind != "intervals":
        return Labels(values, weights, groups)
    lower = np.exp(z[:, 0]) * rng.choice([0, 1, 1], n)
    upper = np.exp(z[:, 0]) * rng.choice([1, 3, np.inf], n)
    return Labels(None, weights, None, lower.astype(np.float32), upper.astype(np.float32))


def margins(objective, labels):
    shape = (objective.n_outputs(labels.n_targets), labels.n_rows)
    return np.random.default_rng(1).uniform(-0.9, 2, shape).astype(np.float32)


def gradients(objective, margin, labels, threads=1, seed=0):
    out = np.full((*margin.shape, 2), np.nan, np.float32)
    objective.gradients(margin, labels, out, key_for(seed), threads)
    return out[..., 0], out[..., 1]


def test_every_objective_has_a_case():
    assert {name for name, _, _ in CASES} == set(OBJECTIVES)


# Finite differences of losses that are written out here in NumPy.


def interval_losses(m, labels, parameters):
    scale = parameters.get("aft_loss_distribution_scale", 1)
    below, density = {
        "normal": (
            lambda z: np.vectorize(math.erfc)(-z / 2**0.5) / 2,
            lambda z: np.exp(-z * z / 2),
        ),
        "logistic": (lambda z: 1 / (1 + np.exp(-z)), lambda z: 1 / np.cosh(z / 2) ** 2),
        "extreme": (lambda z: -np.expm1(-np.exp(z)), lambda z: np.exp(z - np.exp(z))),
    }[parameters.get("aft_loss_distribution", "normal")]
    low, high = ((np.log(bound.astype(float)) - m) / scale for bound in labels.intervals)
    return -np.log(np.where(low == high, density(low), below(high) - below(low)))


def total_loss(name, parameters, labels, start):
    """Return the loss as a function of the margins. Smoothing widths are those at `start`."""
    y = labels.values.T.astype(float) if labels.values is not None else 0
    w = labels.weights.astype(float) if labels.weights is not None else np.ones(labels.n_rows)
    size = np.average(abs(start - y) ** 0.5, axis=1, weights=w)[:, None] ** 2
    alpha = np.array(parameters.get("quantile_alpha", parameters.get("expectile_alpha", [0])))
    alpha, slope = alpha[:, None], parameters.get("huber_slope")
    power = parameters.get("tweedie_variance_power")

    def logistic(m):
        return (np.logaddexp(0, m) - y * m) * parameters.get("scale_pos_weight", 1) ** (y == 1)

    def softmax(m):
        return np.log(np.exp(m).sum(axis=0)) - np.take_along_axis(m, y.astype(int), 0)

    def quantile(m):
        x = (m - y) / (0.04 * size)
        return size / 2 * (0.04 * size * np.logaddexp(x, -x) + (1 - 2 * alpha) * (m - y))

    def expectile(m):
        error = np.vstack([m[:1], np.logaddexp(0, m[1:])]).cumsum(axis=0) - y
        return np.where(error >= 0, 1 - alpha, alpha) * error**2 / 2

    def cox(m):
        return (y > 0) * (np.log((abs(y) >= abs(y).T) @ np.exp(m[0])) - m)

    per_row = {
        "reg:squarederror": lambda m: (m - y) ** 2 / 2,
        "reg:squaredlogerror": lambda m: (np.log1p(m) - np.log1p(y)) ** 2 / 2,
        "reg:pseudohubererror": lambda m: slope * np.hypot(slope, m - y),
        "reg:gamma": lambda m: m + y * np.exp(-m),
        "reg:tweedie": lambda m: (
            np.exp((2 - power) * m) / (2 - power) - y * np.exp((1 - power) * m) / (1 - power)
        ),
        "count:poisson": lambda m: np.exp(m) - y * m,
        "binary:hinge": lambda m: np.maximum(0, 1 - (2 * y - 1) * m),
        **dict.fromkeys(["reg:logistic", "binary:logistic", "binary:logitraw"], logistic),
        **dict.fromkeys(["multi:softprob", "multi:softmax"], softmax),
        "reg:absoluteerror": lambda m: size * np.hypot(size, m - y),
        "reg:quantileerror": quantile,
        "reg:expectileerror": expectile,
        "survival:cox": cox,
        "survival:aft": lambda m: interval_losses(m, labels, parameters),
    }[name]
    return lambda m: (per_row(m) * w).sum()


def differences(loss, margin, step=1e-4):
    first, second = np.empty((2, *margin.shape))
    with np.errstate(all="ignore"):
        here = loss(margin)
        for cell in np.ndindex(margin.shape):
            nudge = np.zeros(margin.shape)
            nudge[cell] = step
            above, below = loss(margin + nudge), loss(margin - nudge)
            first[cell], second[cell] = (above - below) / 2, above + below - 2 * here
    return first / step, second / step**2


@cases(lambda name: not name.startswith("rank"))
def test_gradients_agree_with_finite_differences(name, kind, parameters):
    labels, objective = sample(kind), get_objective(name, parameters)
    if name == "survival:cox":  # tied times; a weight scales its own row's gradient, not the loss
        labels = Labels(labels.values.round(1))
    margin = margins(objective, labels)

    g, h = gradients(objective, margin, labels)

    start = margin.astype(float)
    first, second = differences(total_loss(name, parameters, labels, start), start)
    np.testing.assert_allclose(g, first, rtol=1e-4, atol=1e-5)
    if name in ("reg:absoluteerror", "reg:quantileerror", "reg:squaredlogerror", "binary:hinge"):
        assert (h >= second - 1e-3 * (1 + abs(second))).all()  # bounds on the curvature
    elif name == "reg:expectileerror":  # Gauss-Newton, which is exact for the linear first output
        np.testing.assert_allclose(h[0], second[0], rtol=1e-3)
    else:
        factor = (
            2 if name.startswith("multi") else math.exp(objective.values.get("max_delta_step", 0))
        )
        np.testing.assert_allclose(h, factor * second, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["rank:ndcg", "rank:map", "rank:pairwise"])
def test_ranking_gradients_are_those_of_pairs_weighted_by_swapping_them(name):
    plain = {"lambdarank_normalization": 0, "lambdarank_score_normalization": 0}
    y = np.random.default_rng(2).integers(2 if name == "rank:map" else 4, size=20)
    objective, labels = get_objective(name, plain), Labels(y)
    margin = margins(objective, labels)

    def measure(scores):
        listed, ranks = y[np.argsort(-scores)], np.arange(1, 21)
        if name == "rank:map":
            return (listed * listed.cumsum() / ranks).sum() / y.sum()
        discounts = 1 / np.log2(ranks + 1)
        return (2**listed - 1) @ discounts / ((2 ** np.sort(y)[::-1] - 1) @ discounts)

    stakes = np.zeros((20, 20))
    for i, j in zip(*np.nonzero(y[:, None] > y), strict=True):
        swapped = margin[0].copy()
        swapped[[i, j]] = swapped[[j, i]]
        stakes[i, j] = 1 if name == "rank:pairwise" else abs(measure(swapped) - measure(margin[0]))

    g, h = gradients(objective, margin, labels)

    first, second = differences(
        lambda m: (stakes * np.logaddexp(0, m - m.T)).sum(), margin.astype(float)
    )
    np.testing.assert_allclose(g, first, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(h, 2 * second, rtol=1e-3, atol=1e-4)


# XGBoost as a black box.


def xgboost_data(xgboost, labels, margin=None):
    data = xgboost.DMatrix(np.arange(labels.n_rows)[:, None], labels.values)
    if labels.groups is not None:
        data.set_group(np.diff(labels.groups))
    data.set_info(weight=labels.weights, base_margin=None if margin is None else margin.T)
    data.set_info(label_lower_bound=labels.lower, label_upper_bound=labels.upper)
    return data


def xgboost_gradients(xgboost, name, parameters, labels, margin):
    """Refresh trees that have a leaf for each row: its cover is h, and its value -g / (h + 1)."""
    width, n = margin.shape
    settings = {"objective": name, "nthread": 1, "eta": 1, "max_delta_step": 0, **parameters}
    data = xgboost_data(xgboost, labels, margin)
    ramp = np.repeat(np.arange(n)[:, None], width, axis=1).astype(np.float32)
    grow = {**settings, "lambda": 0, "max_depth": 0, "max_delta_step": 0}
    model = xgboost.train(grow, data, 1, obj=lambda *_: (ramp, np.ones_like(ramp)))
    refresh = {**settings, "process_type": "update", "updater": "refresh", "min_child_weight": 0}
    model = xgboost.train({**refresh, "lambda": 1}, data, 1, xgb_model=model)
    leaves = model.predict(data, pred_leaf=True).reshape(n, width).astype(int).T
    trees = json.loads(model.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    values, h = (
        np.array([np.take(tree[field], rows) for tree, rows in zip(trees, leaves, strict=True)])
        for field in ("split_conditions", "sum_hessian")
    )
    return -values * (h + 1), h


@cases()
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_agrees_with_xgboost(request, xgboost, name, kind, parameters, weighted):
    if name in NEW_IN_34:
        request.getfixturevalue("xgboost34")
    labels, objective = sample(kind, weighted), get_objective(name, parameters)
    settings = {"objective": name, "nthread": 1, **parameters}
    data = xgboost_data(xgboost, labels)
    model = xgboost.train({**settings, "eta": 0}, data, 1)
    saved = json.loads(model.save_raw("json"))["learner"]

    base_score = json.loads(saved["learner_model_param"]["base_score"])
    np.testing.assert_allclose(objective.estimate_base_score(labels), base_score, 1e-5, 1e-6)
    start = model.predict(data, output_margin=True, strict_shape=True)[0]
    np.testing.assert_allclose(objective.to_margin(base_score), start, 1e-5, 1e-6)

    margin = margins(objective, labels)
    shifted = xgboost_data(xgboost, labels, margin)
    expected = model.predict(shifted, strict_shape=True)
    np.testing.assert_allclose(objective.transform(margin.T), expected, 1e-6, 1e-6)
    if name != "binary:logitraw":  # its log loss is of margins, which here pass 1
        if "aft_loss_distribution_scale" in parameters:  # which its trained models score without
            model = xgboost.Booster({**settings, "eval_metric": "aft-nloglik"}, [shifted])
        printed, value = model.eval(shifted, "x").split("x-", 1)[1].split(":")
        metric = get_metric(objective.default_metric, parameters)
        score = metric(objective.transform_for_metrics(margin.T), labels)
        assert (metric.name, score) == (printed, pytest.approx(float(value), rel=1e-5))

    blocks = objective.saved_state()
    assert {"name", *blocks} == set(saved["objective"])
    theirs = {
        k: v
        for block in saved["objective"].values()
        if type(block) is dict
        for k, v in block.items()
    }
    assert get_objective(name, theirs).saved_state() == blocks

    if objective.values.get("max_delta_step", 0) == 0:  # or else its leaves are clipped
        expected = xgboost_gradients(xgboost, name, parameters, labels, margin)
        np.testing.assert_allclose(gradients(objective, margin, labels), expected, 2e-4, 2e-6)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_position_bias_is_learned_as_xgboost_learns_it(xgboost):
    parameters = {
        "lambdarank_unbiased": 1,
        "lambdarank_num_pair_per_sample": 8,
        "lambdarank_bias_norm": 0.5,
    }
    labels, objective = sample("queries", repeats=10), get_objective("rank:ndcg", parameters)
    margin = margins(objective, labels)
    settings = {"objective": "rank:ndcg", "eta": 0, "nthread": 1, **parameters}
    model = xgboost.train(settings, xgboost_data(xgboost, labels, margin), 3)

    for _ in range(3):
        gradients(objective, margin, labels)

    saved = objective.saved_state()
    for key in ("ti+", "tj-"):
        expected = json.loads(model.save_raw("json"))["learner"]["objective"][key]
        np.testing.assert_allclose(saved[key], expected, rtol=1e-4)
    resumed = get_objective("rank:ndcg", saved["lambdarank_param"])
    resumed.restore(saved)
    np.testing.assert_array_equal(*(gradients(o, margin, labels) for o in (objective, resumed)))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sampled_pairs_agree_with_xgboost_on_average(xgboost):
    parameters = {"lambdarank_pair_method": "mean", "lambdarank_num_pair_per_sample": 4000}
    labels, objective = sample("graded queries"), get_objective("rank:ndcg", parameters)
    margin = margins(objective, labels)

    found = gradients(objective, margin, labels)

    expected = xgboost_gradients(xgboost, "rank:ndcg", parameters, labels, margin)
    assert np.linalg.norm(np.subtract(found, expected)) < 0.05 * np.linalg.norm(expected)
    assert not np.array_equal(found, gradients(objective, margin, labels, seed=1))


# Threads, extremes and bad input.


@pytest.mark.parametrize(
    ("name", "kind", "parameters", "repeats"),
    [
        ("binary:logistic", "tags", {}, 4000),
        ("multi:softprob", "classes", {"num_class": 3}, 3000),
        ("reg:absoluteerror", "real", {}, 5000),
        ("survival:aft", "intervals", {}, 500),
        ("rank:ndcg", "graded queries", {}, 500),
        ("rank:map", "queries", {"lambdarank_pair_method": "mean", "lambdarank_unbiased": 1}, 500),
    ],
)
def test_threads_change_no_bit(name, kind, parameters, repeats):
    labels = sample(kind, repeats=repeats)

    def run(threads):
        objective = get_objective(name, parameters)
        margin = margins(objective, labels)
        rounds = [gradients(objective, margin, labels, threads) for _ in range(2)]
        return np.array(rounds).tobytes() + objective.transform(margin.T, threads).tobytes()

    assert run(1) == run(2) == run(7)


@cases()
def test_a_margin_that_is_not_finite_never_gives_a_wrong_number(name, kind, parameters):
    labels, objective = sample(kind), get_objective(name, parameters)

    def at(value):
        margin = margins(objective, labels)
        margin[0, 5:9] = value
        return gradients(objective, margin, labels)[0][0, 5:9], objective.transform(margin.T)[5:9]

    gradient, predictions = at(np.nan)
    assert np.isnan(gradient).all() and np.isnan(predictions).any(axis=1).all()
    for sign in (1, -1):
        gradient, limit = at(sign * np.inf)[0], at(sign * 1e30)[0]
        finite = np.isfinite(gradient)
        np.testing.assert_allclose(gradient[finite], limit[finite], atol=1e-6)


@pytest.mark.parametrize("distribution", ["normal", "logistic", "extreme"])
@pytest.mark.parametrize("interval", [(1, 1), (1, 2), (0, 1), (1, np.inf), (0, 0), (0, np.inf)])
def test_aft_stays_convex_far_into_the_tails(distribution, interval):
    margin = np.sinh(np.linspace(-9, 9, 401, dtype=np.float32))[None]
    labels = Labels(lower=np.full(401, interval[0]), upper=np.full(401, interval[1]))
    objective = get_objective("survival:aft", {"aft_loss_distribution": distribution})

    g, h = gradients(objective, margin, labels)

    assert (abs(g) <= 15).all() and ((h > 0) & (h <= 15)).all()
    assert (np.diff(g) >= -1e-5).all()


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("binary:logistic", 0),
        ("binary:logistic", 1),
        ("count:poisson", 0),
        ("reg:tweedie", 0),
        ("reg:absoluteerror", 2),
        ("reg:quantileerror", 2),
        ("reg:expectileerror", 2),
    ],
)
def test_a_constant_label_starts_from_a_finite_margin(name, label):
    labels = Labels(np.full(10, label))
    objective = get_objective(name, {"quantile_alpha": 0.5, "expectile_alpha": [0.2, 0.8]})

    start = objective.to_margin(objective.estimate_base_score(labels))

    np.testing.assert_allclose(objective.transform(start[None]), label, atol=1e-5)
    margin = np.repeat(start[:, None], 10, axis=1)
    np.testing.assert_allclose(gradients(objective, margin, labels)[0], 0, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "labels", "message"),
    [
        ("reg:squarederror", Labels(), "no labels"),
        ("reg:squarederror", Labels(np.array([0, np.nan])), "finite, but row 1"),
        ("binary:logistic", Labels(np.array([[0, 1], [1, 2]])), "row 1 has 2"),
        ("binary:hinge", Labels(np.array([-1, 1])), "from 0 to 1"),
        ("count:poisson", Labels(np.array([-1])), "0 or more"),
        ("reg:gamma", Labels(np.array([0])), "above 0"),
        ("reg:squaredlogerror", Labels(np.array([-1])), "above -1"),
        ("multi:softprob", Labels(np.array([0, 3])), "num_class - 1 = 2"),
        ("multi:softprob", Labels(np.array([0.5])), "whole numbers"),
        ("multi:softprob", Labels(np.eye(3)), "one label for each row"),
        ("reg:quantileerror", Labels(np.ones(2)), "ascending"),
        ("survival:aft", Labels(np.ones(2)), "label_lower_bound"),
        ("rank:ndcg", Labels(np.array([0.5, 1])), "ndcg_exp_gain"),
        ("rank:map", Labels(np.array([0, 2])), "0 or 1"),
        ("rank:pairwise", Labels(np.ones(3), np.ones(3), np.array([0, 3])), "for each group"),
    ],
)
def test_bad_labels(name, labels, message):
    with pytest.raises(GradwoodError, match=message):
        get_objective(name, {"num_class": 3, "quantile_alpha": [0.9, 0.1]}).check(labels)


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("binary:logistc", {}, "Did you mean 'binary:logistic'"),
        ("multi:softmax", {}, "needs num_class"),
        ("reg:quantileerror", {}, "quantile_alpha"),
        ("reg:expectileerror", {"expectile_alpha": 2}, r"in \[0, 1\]"),
        ("reg:tweedie", {"tweedie_variance_power": 2}, r"in \[1, 2\)"),
        ("reg:pseudohubererror", {"huber_slope": "steep"}, "a number > 0"),
        ("survival:aft", {"aft_loss_distribution": "norml"}, "one of normal"),
    ],
)
def test_bad_parameters(name, parameters, message):
    with pytest.raises(GradwoodError, match=message):
        get_objective(name, parameters)


def test_shapes_and_base_scores_are_checked():
    with pytest.raises(GradwoodError, match="needs 2 output"):
        gradients(get_objective("reg:linear"), np.zeros((1, ROWS), np.float32), sample("targets"))
    with pytest.raises(GradwoodError, match="from 0 to 1"):
        get_objective("binary:logistic").to_margin(1.5)
    with pytest.raises(GradwoodError, match="above 0"):
        get_objective("count:poisson").to_margin(-1)
