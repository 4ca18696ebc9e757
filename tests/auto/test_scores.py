"""Each metric is trained for, and stands beside its own best constant and the noise."""

import numpy as np
import pytest

import gradwood as gw
from gradwood.auto.data.baseline import Baseline, baseline_of
from gradwood.auto.data.dataset import Rows
from gradwood.auto.model.scores.evaluation import Evaluator
from gradwood.tables import Label

pytestmark = pytest.mark.filterwarnings("ignore::gradwood.DataWarning")

LOSSES = {
    "rmse": lambda y, p: (y - p) ** 2,
    "mae": lambda y, p: np.abs(y - p),
    "mape": lambda y, p: np.abs(y - p) / y,
    "rmsle": lambda y, p: (np.log1p(y) - np.log1p(p.clip(0))) ** 2,
    "mphe": lambda y, p: np.sqrt(1 + (y - p) ** 2),
    "gamma-deviance": lambda y, p: np.log(p.clip(1e-9) / y) + y / p.clip(1e-9),
}


def skewed(n_rows, seed=0, scale=1):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n_rows)
    return {"x": x, "y": scale * np.exp(x + rng.normal(size=n_rows))}


@pytest.mark.parametrize("metric", LOSSES)
def test_no_constant_does_better_than_the_baseline(metric):
    y, weights = skewed(300)["y"], np.random.default_rng(1).random(300)
    baseline = baseline_of(Label("y", "regression"), Rows(np.zeros((300, 1)), y, weights), {}, 0)
    tried = np.array([*baseline.guess(metric), *y, *np.linspace(0.1, 5, 500)])
    losses = LOSSES[metric](y, tried[:, None]) @ weights
    assert losses[0] <= losses.min() * (1 + 1e-6)


@pytest.mark.parametrize(
    ("metric", "scale"), [*((it, 1000) for it in list(LOSSES)[1:]), ("rmsle", 1e-3)]
)
def test_a_model_trained_for_a_metric_comes_near_the_best_possible(metric, scale):
    fresh = skewed(5000, 1, scale)
    model = gw.fit(skewed(3000, 0, scale), "y", metric=metric, effort="fast", set={"eta": 0.2})
    # The best predictions are the true signal times some factor.
    factors = np.geomspace(0.1, 3, 60)[:, None]
    best = LOSSES[metric](fresh["y"], factors * scale * np.exp(fresh["x"])).mean(axis=1).min()
    slack = 1.06 if scale > 1 else 1.3  # the second is a squared error with a long tail
    assert LOSSES[metric](fresh["y"], model.predict(fresh)).mean() < slack * best


@pytest.mark.parametrize("metric", ["mae", "mape", "mphe", "rmsle"])
def test_a_net_trains_for_the_metric_too(metric):
    pytest.importorskip("torch")
    table, fresh = skewed(1500, 0, 9), skewed(3000, 1, 9)
    changes = {"net_epochs": 12, "net_width": 16, "net_members": 1, "folds": 2}
    model = gw.fit(table, "y", model="net", metric=metric, set=changes)
    the_mean = 9 * np.exp(fresh["x"] + 0.5)  # which the squared error would aim at
    ours, of_mean = (
        LOSSES[metric](fresh["y"], it).mean() for it in (model.predict(fresh), the_mean)
    )
    assert ours < of_mean


def test_the_absolute_error_stands_beside_the_median(tmp_path):
    table, fresh = skewed(501), skewed(400, 1)
    gw.fit(table, "y", set={"rounds": 3}, out=tmp_path / "m.gw")
    facts = gw.load(tmp_path / "m.gw").evaluate(fresh, metric="mae")
    expected = np.abs(fresh["y"] - np.median(table["y"])).mean()
    assert facts["constant_score"] == pytest.approx(expected)
    assert "guessing the median" in facts["verdict"][1]


@pytest.mark.parametrize("metric", ["error", "error@0.7", "auc", "aucpr"])
@pytest.mark.parametrize("sharp", [False, True])
def test_a_step_like_metric_does_not_end_training_at_once(metric, sharp):
    rng = np.random.default_rng(0)
    x = rng.integers(10, size=3000)
    truth = np.where(x == 9, 1 if sharp else 0.4, 0 if sharp else 0.02)
    table = {"x": x, "y": rng.random(3000) < truth}
    model = gw.fit(table, "y", metric=metric, effort="fast", set={"eta": 0.2})
    assert model.inspect()["metric"] == metric
    assert model.predict_proba({"x": [9]})[0, 1] == pytest.approx(truth.max(), abs=0.1)


def test_the_noise_is_that_of_a_paired_test():
    rng = np.random.default_rng(0)
    ratios = []
    for _ in range(20):
        y, outputs = rng.normal(size=400), rng.normal(size=(400, 1)).astype(np.float32) / 3
        noise = Evaluator({}, Baseline([0.0])).noise("mae", Rows(np.zeros((400, 1)), y), outputs)
        ratios.append(noise / (np.abs(y) - np.abs(y - outputs[:, 0])).std() * np.sqrt(400))
    assert np.mean(ratios) == pytest.approx(2.54, rel=0.1)  # Student's 99%, of 19 degrees


def test_copies_of_a_row_in_one_group_are_as_noisy_as_the_row():
    rng, groups = np.random.default_rng(0), np.arange(2000) // 20
    y, outputs = rng.normal(size=100), rng.normal(size=(100, 1)).astype(np.float32)
    evaluator = Evaluator({}, Baseline([0.0]))
    once = evaluator.noise("rmse", Rows(np.zeros((100, 1)), y, groups=np.arange(100)), outputs)
    copied = Rows(np.zeros((2000, 1)), y[groups], groups=groups)
    assert evaluator.noise("rmse", copied, outputs[groups]) == pytest.approx(once, rel=1e-3)


def test_noise_is_not_said_to_beat_a_constant():
    verdicts = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        table = {name: rng.normal(size=80) for name in "abcde"} | {"y": rng.random(80) < 0.5}
        verdicts.append(gw.fit(table, "y", effort="fast").inspect()["verdict"][0])
    assert sum("can't tell" in it for it in verdicts) >= 9


@pytest.mark.parametrize("metric", ["gamma-nloglik", "tweedie-nloglik@1.5"])
def test_a_likelihood_that_is_large_at_its_best_does_not_stop_training(metric):
    x = np.random.default_rng(0).normal(size=500)
    table = {"x": x, "y": 2e5 * np.exp(x / 50)}
    model = gw.fit(table, "y", metric=metric, effort="fast", set={"eta": 0.2, "rounds": 40})
    assert np.std(model.predict(table) - table["y"]) < 0.2 * np.std(table["y"])
    assert "model beats" in model.inspect()["verdict"][0]


@pytest.mark.parametrize(
    ("metric", "label"), [("gamma-deviance", 0), ("gamma-nloglik", -1), ("tweedie-nloglik@1.5", -1)]
)
def test_a_likelihood_refuses_labels_that_it_cannot_give(metric, label):
    table = skewed(50)
    table["y"][7] = label
    with pytest.raises(gw.GradwoodError, match=f"metric='{metric}' needs labels"):
        gw.fit(table, "y", metric=metric)
