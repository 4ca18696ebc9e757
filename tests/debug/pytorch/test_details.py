"""A blame's iteration, examples and lines in libraries and NumPy; and aligning runs by module."""

import math
import runpy

import numpy as np
import pytest
from click.testing import CliRunner

from gradwood.cli import main
from gradwood.debug import Always, first_divergence, trace

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("fault", ["data", "forward", "backward", "tokens"])
def test_the_iteration_and_the_examples(fault):
    net = torch.nn.Linear(3, 2)
    with trace() as t:
        for iteration in range(4):
            x, scale = torch.ones(5, 7, 3), torch.ones(5, 1, 1)
            if iteration == 2:
                bad = x if fault == "data" else scale
                bad[[1, 4], 0, 0] = {"data": math.nan, "backward": 0}.get(fault, -1)
            h = net(x).exp() * scale
            (h.flatten(0, 1) if fault == "tokens" else h).sqrt().sum().backward()
    assert (t.blame.iteration, t.blame.examples) == (2, (1, 4))
    assert "iteration 2" in str(t.blame) and "examples of the batch: 1, 4" in str(t.blame)


@pytest.mark.parametrize("value", [-1.0, 0.0], ids=["forward", "backward"])
def test_a_librarys_line_comes_with_the_users(value, tmp_path):
    (library := tmp_path / "site-packages" / "roots.py").parent.mkdir()
    library.write_text("def root(x):\n    return x.sqrt()\n")
    root = runpy.run_path(str(library))["root"]
    with trace() as t:
        root(torch.tensor(value, requires_grad=True)).backward()
    assert t.blame.source.startswith("root(torch")
    assert (t.blame.library_filename, t.blame.library_lineno) == (str(library), 2)
    assert "return x.sqrt()" in str(t.blame)


@pytest.mark.parametrize(("value", "operation"), [(-1, "log"), (0, "divide"), (math.nan, None)])
def test_a_nan_from_numpy_is_blamed_on_its_line_and_still_warned_of(value, operation):
    weight = torch.ones(2, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="encountered in"), trace() as t:
        for iteration in range(3):
            raw = np.array([1.0, value if iteration == 2 else 2.0])
            features = np.log(1 / raw)  # culprit
            np.nan_to_num(np.sqrt(-np.ones(2)))  # harmless, in every iteration
            (weight * torch.from_numpy(features)).sum().backward()
    assert t.blame.source.endswith("# culprit") == bool(operation)
    assert t.blame.phase == ("forward" if operation else "input")
    assert np.geterr()["invalid"] == "warn" and np.geterrcall() is None


def test_numpys_error_settings_are_kept():
    with np.errstate(invalid="raise"), trace(), pytest.raises(FloatingPointError):
        np.sqrt(-np.ones(1))


class Cancels(torch.nn.Module):
    def forward(self, x):
        return (x + 3000) - 3000


@pytest.mark.parametrize("middle", [torch.nn.Tanh, Cancels])
def test_float32_is_compared_with_autocast_by_module(middle):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), middle(), torch.nn.Linear(8, 2))
    x, logs = torch.randn(16, 4), []
    for enabled in (False, True):
        with trace(Always()) as t, torch.autocast("cpu", enabled=enabled):
            net(x).float().square().mean()
        logs.append(t.log)
    assert first_divergence(*logs, rtol=0.05, by="step").field == "operation"
    found = first_divergence(*logs, rtol=0.05)
    assert (found and (found.a.module, found.b.module)) == (
        ("1", "1") if middle is Cancels else None
    )
    assert first_divergence(*logs).a.module == "0"


def test_the_command_runs_a_module(tmp_path, monkeypatch):
    (package := tmp_path / "some_project").mkdir()
    (package / "__init__.py").write_text("import torch\nx = torch.ones(1, requires_grad=True)\n")
    (package / "train.py").write_text(
        "import sys, torch\nfrom . import x\nf = torch.compile(lambda x: x.log())\n"
        "f(x * int(sys.argv[2])).backward()\n"
    )
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["debug", "-m", "some_project.train", "--factor", "-1"])
    assert result.exit_code == 1 and 'train.py", line 3' in result.output
    result = CliRunner().invoke(main, ["debug", "-m", "some_project.train", "-m", "1"])
    assert result.exit_code == 0 and "torch.compile was off" in result.output
    result = CliRunner().invoke(main, ["debug", "-m", "some_project.absent"])
    assert result.exit_code == 1 and "No module named" in result.output
