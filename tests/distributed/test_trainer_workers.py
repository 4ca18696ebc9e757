"""The Trainer on real processes. The cases are in trainer_cases.py."""

from pathlib import Path

import pytest
from distributed.launching import TREES, launch

NETS = ("gradwood.nets.trainer", "torch._dynamo")  # which PyTorch's optimizers import


@pytest.mark.slow
def test_every_case_passes_and_then_one_workers_error_ends_all(tmp_path):
    script = Path(__file__).with_name("trainer_cases.py")
    outcomes = launch(3, script, tmp_path, imports=NETS, check=False)
    report = "\n".join(outcome.stdout + outcome.stderr for outcome in outcomes)
    for rank, outcome in enumerate(outcomes):
        assert outcome.stdout.endswith("all passed\n"), report
        assert outcome.returncode == 1
        told = "" if rank == 1 else "Worker 1 failed: "
        assert f"{told}KeyError: 'the last case'" in outcome.stderr, report


@pytest.mark.slow
def test_a_tables_net_on_workers_is_that_of_one_process_and_resumes(tmp_path):
    launch(2, Path(__file__).with_name("net_cases.py"), tmp_path, imports=TREES + NETS)
