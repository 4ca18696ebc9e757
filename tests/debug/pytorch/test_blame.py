import inspect
import runpy

import pytest

torch = pytest.importorskip("torch")

from debug import failing_runs, healthy_runs  # noqa: E402

from gradwood.debug import Always, trace  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def marked_line(run):
    if "_checkpointed" in run.__code__.co_names:
        run = failing_runs._checkpointed
    lines, first = inspect.getsourcelines(run)
    return next(number for number, text in enumerate(lines, first) if "# culprit" in text)


@pytest.mark.parametrize("name", failing_runs.RUNS)
def test_a_failing_run_is_blamed_on_its_marked_line(name):
    run, phase, hint = failing_runs.RUNS[name]
    with trace() as t:
        run()
    blame = t.blame
    assert blame is not None
    assert (blame.filename, blame.lineno) == (failing_runs.__file__, marked_line(run)), str(blame)
    assert blame.phase == phase
    assert hint in (blame.hint or "")
    assert "# culprit" in blame.report()


@pytest.mark.parametrize("conditions", [(), (Always(),)], ids=["quiet", "logged"])
@pytest.mark.parametrize("name", healthy_runs.RUNS)
def test_a_healthy_run_is_blamed_on_nothing(name, conditions):
    with trace(*conditions) as t:
        healthy_runs.RUNS[name]()
    assert t.blame is None, str(t.blame)
    assert t.step_count > 0


def test_the_public_cases(shared):
    cases = runpy.run_path(str(shared / "cases" / "nan_cases.py"))
    for name, case in cases["CASES"].items():
        with trace() as t:
            case.run()
        actual = t.blame and (t.blame.phase, t.blame.lineno)
        assert actual == (case.phase and (case.phase, marked_line(case.run))), name


def test_a_mask_that_reaches_the_loss_is_not_called_nan():
    with trace() as t:
        torch.ones(2, requires_grad=True).masked_fill(torch.eye(2) > 0, -torch.inf).sum().backward()
    assert str(t.blame).startswith("NaN or Inf was born in aten.masked_fill")


def test_a_nan_left_in_grad_by_an_earlier_run_asks_for_zero_grad():
    layer, x = torch.nn.Linear(2, 1), torch.ones(3, 2)
    (layer(x) * float("nan")).sum().backward()
    with trace() as t:
        layer(x).mean().backward()
    assert "zero_grad" in t.blame.hint
