import csv

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gradwood as gw
from gradwood import loop
from gradwood.boost.model.tree_ensemble import TreeEnsemble

BOOSTERS = {
    "gbtree": {"subsample": 0.6},
    "dart": {"booster": "dart", "rate_drop": 0.3},
    "gblinear": {"booster": "gblinear", "feature_selector": "shuffle"},
}
each_booster = pytest.mark.parametrize("booster", BOOSTERS)


def make(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(150, 20)).astype(np.float32)
    return gw.DMatrix(x, x[:, 0] + rng.normal(size=150) > 0)


def run(booster, rounds, *callbacks, params=(), data=None, **options):
    learner = gw.Learner({"objective": "binary:logistic", **BOOSTERS[booster], **dict(params)})
    data, history = data or make(0), loop.MetricsTracker()
    evals = [(data, "train"), (make(1), "valid")]
    learner.train(data, rounds, evals=evals, callbacks=callbacks, history=history, **options)
    return learner, history


class StopAfter(loop.Callback):
    def __init__(self, rounds):
        self.rounds = rounds

    def on_epoch_end(self, context):
        return loop.CallbackAction.STOP if context.epoch + 1 == self.rounds else None


@each_booster
@pytest.mark.parametrize(("metric", "best"), [("logloss", np.argmin), ("auc", np.argmax)])
def test_early_stopping_brings_back_the_best_round(booster, metric, best):
    stopping, params = loop.EarlyStopping(3, restore_best=True), {"eval_metric": ["error", metric]}
    learner, history = run(booster, 200, stopping, params=params)
    scores = history.metrics[f"valid-{metric}"]
    assert (stopping.best_epoch, len(scores)) == (best(scores), best(scores) + 4)
    assert learner.save_raw() == run(booster, best(scores) + 1)[0].save_raw()
    assert history.val_losses == scores and history.losses == history.metrics[f"train-{metric}"]


@each_booster
def test_a_checkpoint_resumes_exactly(booster, tmp_path):
    def callbacks():
        schedule = loop.Schedule(lambda epoch: 0.5 * 0.9**epoch)
        return schedule, loop.EarlyStopping(50, restore_best=True)

    whole, whole_history = run(booster, 12, *callbacks())
    run(booster, 12, *callbacks(), loop.Checkpoint(tmp_path, every_epochs=50), StopAfter(7))
    resumed, history = run(booster, 12, *callbacks(), params={"nthread": 3}, resume=tmp_path)
    assert resumed.save_raw() == whole.save_raw()
    assert history.metrics == whole_history.metrics
    assert history.learning_rates == pytest.approx([0.5 * 0.9**epoch for epoch in range(12)])
    assert resumed.context.threads == 3


def test_updating_a_model_resumes_exactly(tmp_path):
    saved = run("gbtree", 6)[0].save_raw()

    def refresh(rounds, **options):
        learner = gw.Learner({"process_type": "update", "updater": "refresh"})
        learner.load_model(saved)
        learner.train(make(2), rounds, **options)
        return learner.save_raw()

    refresh(3, callbacks=[loop.Checkpoint(tmp_path)])
    assert refresh(6, resume=tmp_path) == refresh(6) != saved


def test_a_checkpoint_of_another_run_is_refused(tmp_path):
    run("gbtree", 2, loop.Checkpoint(tmp_path))
    with pytest.raises(gw.GradwoodError, match="max_depth=6, and this run has max_depth=2"):
        run("gbtree", 4, params={"max_depth": 2}, resume=tmp_path)
    with pytest.raises(gw.GradwoodError, match="training set's features"):
        run("gbtree", 4, data=make(5), resume=tmp_path)
    relabelled = make(0)
    relabelled.set_label(1 - relabelled.get_label())
    with pytest.raises(gw.GradwoodError, match="training set's label"):
        run("gbtree", 4, data=relabelled, resume=tmp_path)


def test_a_custom_objective_and_metric_see_margins():
    rounds, seen = [], []

    def logistic(number, margin, data):
        rounds.append(number)
        chance = 1 / (1 + np.exp(-margin))
        return chance - data.get_label(), chance * (1 - chance)

    def spread(values, data):
        seen.append(values)
        return [("spread", values.std())]

    learner, history = run("gbtree", 3, objective=logistic, metric=spread)
    assert rounds == [0, 1, 2]
    assert_array_equal(seen[-1], learner.predict(make(1), gw.PredictionType.MARGIN))
    assert history.val_losses == history.metrics["valid-spread"]
    _, built_in = run("gbtree", 3, params={"base_score": 0.5})
    assert history.metrics["valid-logloss"] == pytest.approx(
        built_in.metrics["valid-logloss"], 1e-4
    )

    learner, _ = run("gbtree", 1, metric=spread)
    assert_array_equal(seen[-1], learner.predict(make(1)))


def test_a_round_never_goes_back_over_earlier_trees(monkeypatch):
    monkeypatch.delattr(TreeEnsemble, "scorer")
    learner, _ = run("gbtree", 20, metric=lambda values, data: ("mean", values.mean()))
    assert learner.boosted_rounds == 20


def test_a_custom_objective_that_returns_nan_is_blamed():
    def faulty(number, margin, data):
        return np.where((np.arange(150) == 9) & (number == 2), np.nan, margin), np.ones(150)

    with pytest.raises(gw.debug.NonFiniteError) as caught:
        run("gbtree", 5, objective=faulty)
    blame = caught.value.blame
    assert (blame.round, blame.rows, blame.filename) == (2, (9,), __file__)
    assert blame.operation == "gradients of faulty"


def test_loggers_progress_and_time_limits(tmp_path, capsys):
    _, history = run("gbtree", 3, loop.CSVLogger(tmp_path / "log.csv", 1), loop.Progress(1))
    with open(tmp_path / "log.csv") as stream:
        logged = [float(row["valid-logloss"]) for row in csv.DictReader(stream)]
    assert logged == pytest.approx(history.val_losses)
    assert "valid-logloss" in capsys.readouterr().err
    assert run("gbtree", 50, loop.TimeLimit(0))[0].boosted_rounds == 1
