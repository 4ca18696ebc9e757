"""Every built-in callback, unchanged, on boosted trees."""

import csv
import signal

import numpy as np
import pytest

import gradwood as gw
from gradwood import loop

PARAMETERS = {
    "objective": "binary:logistic",
    "eta": 0.9,
    "subsample": 0.7,
    "colsample_bynode": 0.5,
    "nthread": 1,
}
X = np.random.default_rng(0).normal(size=(400, 5)).astype(np.float32)
Y = X[:, 0] + X[:, 1] + np.random.default_rng(1).normal(size=400) > 0


def boost(rounds, *callbacks, resume=None, **parameters):
    learner, history = gw.Learner(PARAMETERS | parameters), loop.MetricsTracker()
    data, evals = gw.DMatrix(X[:300], Y[:300]), [(gw.DMatrix(X[300:], Y[300:]), "valid")]
    learner.train(data, rounds, evals=evals, callbacks=callbacks, history=history, resume=resume)
    return learner.predict(gw.DMatrix(X)).tolist(), history


class At(loop.Callback):
    def __init__(self, epoch, act):
        self.epoch, self.act = epoch, act

    def on_step_begin(self, context):
        if context.epoch == self.epoch:
            self.act()


@pytest.mark.parametrize(("metric", "pick"), [("logloss", np.argmin), ("auc", np.argmax)])
def test_early_stopping_keeps_the_best_round(metric, pick):
    stopping = loop.EarlyStopping(4, restore_best=True)
    predictions, history = boost(200, stopping, eval_metric=metric)
    best = pick(history.metrics[f"valid-{metric}"])
    assert (stopping.best_epoch, history.epoch) == (best, best + 5)
    assert predictions == boost(best + 1)[0]


def test_the_best_checkpoint_holds_the_best_round(tmp_path):
    _, history = boost(8, loop.Checkpoint(tmp_path))
    rounds = np.argmin(history.val_losses) + 1
    assert rounds < 8 and boost(0, resume=tmp_path / "best.ckpt")[0] == boost(rounds)[0]


@pytest.mark.parametrize("parameters", [{}, {"booster": "dart", "rate_drop": 0.3}])
@pytest.mark.parametrize(
    ("act", "error"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
    ],
)
def test_resume_gives_the_same_bits(tmp_path, act, error, parameters):
    def attempt(*others, resume=None):
        schedule = loop.Schedule(lambda epoch: 0.9 * 0.9**epoch)
        stopping = loop.EarlyStopping(50, restore_best=True)
        return boost(12, schedule, stopping, *others, resume=resume, **parameters)

    with pytest.raises(error):
        attempt(loop.Checkpoint(tmp_path, every_steps=3, save_best=False), At(7, act))
    assert attempt(resume=tmp_path) == attempt()


def test_a_schedule_sets_eta():
    predictions, history = boost(3, loop.Schedule(lambda _: 0.25, "step"))
    assert predictions == boost(3, eta=0.25)[0] and history.learning_rates == [0.25] * 3


def test_time_limit_keeps_the_round_that_passed_it():
    assert boost(50, loop.TimeLimit(0)) == boost(1)


def test_progress_and_loggers_report_every_so_many_rounds(tmp_path, capsys):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    loggers = loop.CSVLogger(tmp_path / "log.csv"), loop.TensorBoardLogger(tmp_path)
    _, history = boost(12, loop.Progress(unit="round"), *loggers)
    expected = [history.val_losses[9], history.val_losses[11]]
    lines = capsys.readouterr().err.splitlines()
    assert [line.split("  ")[:2] for line in lines] == [
        [f"round {done}/12", f"valid-logloss {score:.5g}"]
        for done, score in zip((10, 12), expected, strict=True)
    ]
    with open(tmp_path / "log.csv", newline="") as stream:
        assert [float(row["valid-logloss"]) for row in csv.DictReader(stream)] == expected
    events = reader.EventAccumulator(str(tmp_path)).Reload().Scalars("valid-logloss")
    assert [event.value for event in events] == pytest.approx(expected)


def test_a_custom_metric_is_watched_in_its_own_direction():
    x = np.random.default_rng(0).normal(size=(200, 2))
    data = gw.DMatrix(x, x[:, 0])

    def closeness(predictions, matrix):
        return "closeness", -np.abs(predictions - matrix.get_label()).mean()

    def rounds():
        stopping = gw.loop.EarlyStopping(2)
        result = gw.Learner().train(
            data, 8, evals=[(data, "all")], metric=closeness, callbacks=[stopping]
        )
        return result.final_epoch

    with pytest.raises(gw.GradwoodError, match="higher or lower is better"):
        rounds()
    closeness.higher_is_better = True
    assert rounds() == 8
    closeness.higher_is_better = lambda: False
    assert rounds() == 3
