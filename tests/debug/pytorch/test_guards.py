"""Runs that end because of a NaN before any backward pass meets it, and runs that only seem to."""

import contextlib
import math
import os
import sys

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from debug import healthy_runs  # noqa: E402
from torch.distributions import Categorical, Normal  # noqa: E402
from torch.nn import functional  # noqa: E402

from gradwood.debug import Always, Log, trace  # noqa: E402
from gradwood.debug.script import run_script  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def spoiled():
    return (torch.eye(3, requires_grad=True) - 2).log()


def require(holds, ending=AssertionError):
    if not holds:
        raise ending


def report_and_exit(x):
    if x.sum().isnan():
        str(x), x.abs().max().item(), torch.ones(3, requires_grad=True).norm().item()
        sys.exit(2)


def report_the_finite_part(x):
    if x.isnan().any():
        raise RuntimeError(x.nanmean(), x[x.isfinite()].sum())


def raise_another_in_a_handler(x):
    try:
        Normal(x, 1.0, validate_args=True)
    except ValueError:
        {}["trial"]


def raise_at_the_epochs_end(x):
    total = x.detach().sum().item()
    torch.ones(1, requires_grad=True).sum().backward()
    require(math.isfinite(total), ValueError("The mean is NaN."))


def exit_after_more_training(x):
    was_bad = math.isnan(x.sum().item())
    torch.ones(1, requires_grad=True).sum().backward()
    sys.exit(was_bad)


ENDINGS = {
    "normal": lambda x: Normal(x, 1.0, validate_args=True),
    "categorical": lambda x: Categorical(logits=x, validate_args=True),
    "multinomial": lambda x: torch.multinomial(x.softmax(-1), 1),
    "bernoulli": lambda x: torch.bernoulli(x.sigmoid()),
    "bce": lambda x: functional.binary_cross_entropy(x.sigmoid(), torch.ones(3, 3)),
    "cholesky": torch.linalg.cholesky,
    "svd": torch.linalg.svd,
    "eigh": torch.linalg.eigh,
    "histc": lambda x: x.detach().histc(),
    "index": lambda x: functional.embedding(x.long(), torch.ones(4, 2)),
    "int": lambda x: int(x.sum()),
    "round": lambda x: round(x.mean().item()),
    "isfinite": lambda x: require(x.isfinite().all()),
    "isnan": lambda x: require(not x.isnan().any(), SystemExit(1)),
    "count": lambda x: require(x.isnan().float().sum() == 0, FloatingPointError),
    "bound": lambda x: require(x.mean() < 100, RuntimeError("It has diverged.")),
    "equal": lambda x: require(torch.equal(x, x)),
    "allclose": lambda x: require(torch.allclose(x, x)),
    "assert_close": lambda x: torch.testing.assert_close(x, torch.ones(3, 3)),
    "item": lambda x: require(not math.isnan(x.sum().item()), SystemExit),
    "numpy": lambda x: require(np.isfinite(x.detach().numpy()).all(), Exception),
    "tolist": lambda x: require(math.isfinite(x.tolist()[0][0])),
    "report": report_and_exit,
    "finite part": report_the_finite_part,
    "handler": raise_another_in_a_handler,
    "epoch": raise_at_the_epochs_end,
    "any words": lambda x: require(x.isfinite().all(), ValueError(f"Bad rows of shape {x.shape}")),
    "any type": lambda x: require(x.isfinite().all(), OSError),
    "poisson": lambda x: torch.poisson(x.exp()),
    "none chosen": lambda x: (x > 0).nonzero()[0],
    "no maximum": lambda x: x[x > 0].max(),
    "later": exit_after_more_training,
}


@pytest.mark.parametrize("name", ENDINGS)
def test_an_ending_that_a_nan_causes_is_blamed_on_its_birth(name):
    with pytest.raises((Exception, SystemExit)), trace() as t:
        ENDINGS[name](spoiled())
    assert (t.blame.operation, t.blame.lineno) == ("aten.log", spoiled.__code__.co_firstlineno + 1)


@pytest.mark.parametrize("name", ["normal", "multinomial", "svd", "isnan", "item", "numpy"])
def test_no_gradient_is_needed_and_bad_data_is_called_that(name):
    data = torch.full((3, 3), math.nan)
    for make, phase in (spoiled, "forward"), (lambda: data, "input"):
        with pytest.raises((Exception, SystemExit)), trace() as t, torch.no_grad():
            ENDINGS[name](make())
        assert t.blame.phase == phase


@pytest.mark.parametrize("name", ["normal", "bce", "int", "isnan", "item"])
def test_a_loop_that_catches_the_error_and_stops_is_blamed(name):
    with trace() as t, contextlib.suppress(Exception, SystemExit):
        ENDINGS[name](spoiled())
    assert t.blame.operation == "aten.log"


@pytest.mark.parametrize("how", ["anomaly", "clip", "discard"])
def test_an_ending_that_a_gradient_causes_is_blamed(how):
    weight = torch.zeros(2, requires_grad=True)
    anomalies = torch.autograd.set_detect_anomaly(how == "anomaly")
    with pytest.raises((RuntimeError, SystemExit)), anomalies, trace() as t:
        (weight * 0).sqrt().sum().backward()
        if not torch.nn.utils.clip_grad_norm_(weight, 1, error_if_nonfinite=how == "clip") < 9:
            weight.grad = None
            sys.exit(1)
    assert (t.blame.phase, t.blame.operation) == ("backward", "the gradient of aten.sqrt")


def test_a_target_on_a_mask_that_trips_a_guard_is_blamed():
    with pytest.raises(AssertionError), trace() as t:
        logits = torch.zeros(2, 2).masked_fill(torch.eye(2) > 0, -math.inf)
        require(functional.cross_entropy(logits, torch.arange(2)).isfinite())
    assert t.blame.operation == "aten.nll_loss_forward"


def test_a_nan_that_no_tensor_held_is_blamed_on_the_line_that_raised():
    with pytest.raises(ValueError), trace() as t:
        int(np.array([math.nan]).sum())
    assert (t.blame.phase, t.blame.source) == ("input", "int(np.array([math.nan]).sum())")


def masked():
    logits = torch.ones(3, 3, requires_grad=True).masked_fill(torch.eye(3) > 0, -math.inf)
    Categorical(logits=logits, validate_args=True), logits.min().item(), logits.tolist()


def imputed():
    x = spoiled()
    return x.nan_to_num() if x.isnan().any() else x


def best_so_far():
    return bool(torch.ones(()) < torch.tensor(math.inf) - 0.1)


@pytest.mark.parametrize("ending", [AssertionError, SystemExit(1), RuntimeError("No server.")])
@pytest.mark.parametrize(
    "run",
    [
        masked,
        imputed,
        best_so_far,
        healthy_runs.mask_made_by_log,
        healthy_runs.empty_row_is_filled_afterwards,
        healthy_runs.inverse_degree_of_an_isolated_node,
        healthy_runs.metric_is_nan_but_only_logged,
        healthy_runs.scaler_skips_the_last_step,
    ],
)
def test_a_healthy_run_is_not_blamed_for_another_error(run, ending):
    with pytest.raises((Exception, SystemExit)), trace() as t:
        run()
        raise ending
    assert t.blame is None, str(t.blame)


@pytest.mark.parametrize("slip", [lambda x: x @ torch.ones(2), lambda x: x.nothing, lambda x: x[5]])
def test_a_slip_in_the_code_is_not_blamed_on_a_nan_at_hand(slip):
    with pytest.raises((AttributeError, IndexError, RuntimeError)), trace() as t:
        (x := spoiled()).isnan()
        slip(x)
    assert t.blame is None


@pytest.mark.parametrize(
    "ending",
    [
        "if x.isnan().any(): x.nanmean(); sys.exit()",
        "if x.isnan().any(): print('Stopped.')",
        "total = x.sum().item(); torch.ones(1, requires_grad=True).backward(); sys.exit(1)",
    ],
)
def test_a_script_that_may_have_ended_on_a_nan_gets_no_all_clear(tmp_path, ending):
    script = tmp_path / "script.py"
    script.write_text(f"import sys, torch\nx = torch.full((3,), -1.0).log()\n{ending}")
    assert run_script(str(script), []).suspect.lineno == 2


def test_a_trace_leaves_nothing_patched():
    def patched():
        return os._exit, torch.Tensor.numpy, torch.Tensor.tolist

    before = patched()
    with trace():
        assert patched() != before
    assert patched() == before


def test_writing_a_log_keeps_another_runs(tmp_path):
    path, logs = tmp_path / "log.jsonl", []
    for size in (1, 2):
        with trace(Always()) as t:
            for _ in range(2):  # the same run's log may grow
                torch.ones(size)
                t.log.write_jsonl(path)
        logs.append(t.log)
    assert [Log.read_jsonl(each) for each in sorted(tmp_path.iterdir())] == logs
    assert Log.read_jsonl(path) == logs[1]
