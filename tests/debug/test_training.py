"""The debugger as the Trainer, the Learner and the command use it."""

import math
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import gradwood as gw
from gradwood.cli import main
from gradwood.debug import Always, NonFiniteError, trace

torch = pytest.importorskip("torch")
nn = torch.nn


class Fragile(nn.Module):
    """Goes wrong only if dropout drops everything, so the replay needs the same random draws."""

    def __init__(self, function):
        super().__init__()
        self.norm, self.linear, self.function = nn.BatchNorm1d(2), nn.Linear(2, 1), function

    def forward(self, x):
        kept = nn.functional.dropout(torch.ones(2), 0.4).sum()
        return self.function(self.linear(self.norm(x)).exp() * kept)


def trainer_for(model, **config):
    trainer = gw.Trainer(
        model, gw.optim.SGD(model.named_parameters(), lr=0.01), gw.TrainConfig(seed=0, **config)
    )
    trainer.set_loss(nn.MSELoss())
    return trainer


def batches():
    return [(torch.arange(8.0).reshape(4, 2), torch.ones(4, 1))] * 40


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize(("function", "phase"), [(torch.log, "forward"), (torch.sqrt, "backward")])
def test_the_trainer_replays_a_bad_window_and_keeps_its_weights(function, phase, window):
    model = Fragile(function)
    with pytest.raises(NonFiniteError) as caught:
        trainer_for(model, gradient_accumulation_steps=window).train(1, batches, model)
    blame = caught.value.blame
    assert (blame.phase, blame.filename, blame.module) == (phase, __file__, "Fragile")
    assert function.__name__ in blame.operation
    assert blame.source.startswith("return self.function") and blame.source in str(caught.value)
    assert all(value.isfinite().all() for value in model.state_dict().values())


def test_a_step_that_the_trainers_loss_scaling_skips_is_no_fault():
    model = nn.Linear(2, 1)
    trainer, before = trainer_for(model, precision="float16"), model.weight.clone()
    with trace() as t:
        trainer.train(1, lambda: [(torch.full((4, 2), 9.0), torch.full((4, 1), 50.0))] * 2, model)
    assert t.blame is None
    assert torch.equal(model.weight, before)


def test_an_update_of_our_sgd_that_overflows_is_blamed():
    weight = nn.Parameter(torch.ones(3))
    with trace() as t:
        (weight * 1e30).sum().backward()
        gw.optim.SGD([("weight", weight)], lr=1e30).step()
    assert (t.blame.phase, t.blame.source.endswith(".step()")) == ("optimizer", True)


def spoiled_in_round_two():
    rounds = iter(range(9))

    def objective(margin, data):
        gradient = margin - data.get_label()
        if next(rounds) == 2:
            gradient[[7, 11]] = math.nan
        return gradient, np.ones_like(gradient)

    return objective


@pytest.fixture
def table():
    x = np.random.default_rng(0).normal(size=(40, 3))
    return x, x[:, 0]


def test_boosting_stages_are_logged_and_change_nothing(table):
    data, models = gw.DMatrix(*table), [gw.Learner({"max_depth": 2}) for _ in range(2)]
    for number in range(2):
        models[0].update_one_iter(number, data)
    with trace(Always()) as t:
        for number in range(2):
            models[1].update_one_iter(number, data)
    stages = ["gradients", "hessians", "leaf_values", "margins"]
    assert [(e.round, e.operation) for e in t.log] == [(r, s) for r in (0, 1) for s in stages]
    assert t.log[-1].max == models[0].predict(data).max()
    assert models[0].save_raw() == models[1].save_raw()
    assert t.blame is None


def test_a_custom_objective_is_blamed_with_its_round_and_rows(table):
    objective = spoiled_in_round_two()
    with trace() as t, pytest.raises(NonFiniteError, match="first rows: 7, 11") as caught:
        gw.xgb.train({}, gw.xgb.DMatrix(*table), 5, obj=objective)
    for blame in (t.blame, caught.value.blame):
        assert (blame.round, blame.rows, blame.operation) == (2, (7, 11), "gradients of objective")
        assert (blame.filename, blame.source) == (__file__, "def objective(margin, data):")


def test_an_estimators_objective_is_blamed_by_its_own_name(table):
    pytest.importorskip("sklearn")

    def flat(labels, margin):
        return margin - labels, np.where(np.arange(40) == 3, math.inf, 1)

    with pytest.raises(NonFiniteError) as caught:
        gw.xgb.XGBRegressor(objective=flat).fit(*table)
    assert (caught.value.blame.operation, caught.value.blame.rows) == ("hessians of flat", (3,))


def run_command(tmp_path, text, *args):
    script = tmp_path / f"{tmp_path.name}.py"
    script.write_text("import sys, torch\n" + text)
    argv = sys.argv
    result = CliRunner().invoke(main, ["debug", str(script), *args], catch_exceptions=False)
    assert sys.argv is argv
    return result


def test_the_command_stops_at_the_first_blame(tmp_path):
    text = """
w = torch.ones(2, requires_grad=True)
for shift in (0, 5):
    try:
        h = w - shift
        loss = h.log().sum()
        loss.backward()
    except Exception:
        pass
    print("finished", shift)
"""
    result = run_command(tmp_path, text)
    assert (result.exit_code, result.stdout) == (1, "finished 0\n")
    for part in ("line 7", "loss = h.log().sum()", "Steps leading to it", "aten.sub", ".py:6"):
        assert part in result.stderr


def test_the_command_runs_a_script_as_python_would(tmp_path):
    (tmp_path / "beside_the_script.py").write_text("STATUS = 3")
    text = "from beside_the_script import STATUS\nprint(__name__, sys.argv[1:])\nsys.exit(STATUS)"
    result = run_command(tmp_path, text, "--help", "-x", "1")
    assert (result.exit_code, result.stdout) == (3, "__main__ ['--help', '-x', '1']\n")
    assert "No NaN or Inf" in result.stderr


def test_the_command_points_at_a_nan_that_made_the_script_raise(tmp_path):
    result = run_command(tmp_path, "p = torch.zeros(3) / 0\ntorch.multinomial(p, 1)")
    assert result.exit_code == 1
    assert "RuntimeError" in result.stderr and "runpy" not in result.stderr
    assert "p = torch.zeros(3) / 0" in result.stderr.partition("This may be why")[2]


GUARDED = """
import os
w = torch.ones(2, requires_grad=True)
for shift in (0, 5, 0):
    loss = (w - shift).log().sum()
    if not loss.isfinite():
        {}
    loss.backward()
"""


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        ("sys.exit(3)", 3),
        ("sys.exit()", 1),
        ("os._exit(0)", 1),
        ("assert False", 1),
        ("break", 1),
        ("continue", 0),
    ],
)
def test_the_command_gives_no_all_clear_after_a_nan_loss(tmp_path, monkeypatch, answer, status):
    monkeypatch.setattr("os._exit", pytest.fail)
    result = run_command(tmp_path, GUARDED.format(answer))
    assert result.exit_code == status and "No NaN" not in result.stderr
    assert "loss = (w - shift).log().sum()" in result.stderr


def test_the_command_does_not_blame_a_mask_for_another_error(tmp_path):
    text = "x = torch.zeros(2).masked_fill(torch.eye(2) > 0, -torch.inf)\nassert x.max() > 1"
    result = run_command(tmp_path, text)
    assert result.exit_code == 1 and "No NaN or Inf" in result.stderr
