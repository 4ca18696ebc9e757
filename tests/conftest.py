import os
import signal
from functools import partialmethod
from pathlib import Path

# Before Numba is imported: kernels check bounds in the tests, and cache apart from unchecked ones.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
# The oracles' idle threads would spin, and starve the tests that run beside them.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
from click import testing


@pytest.fixture(scope="session", autouse=True)
def answer_ctrl_c():
    """A shell starts background jobs with SIGINT ignored, and some tests send it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def separate_stderr():
    """Click 8.1's test runner keeps standard error apart only when told, as later ones do."""
    if "mix_stderr" in vars(testing.CliRunner()):
        testing.CliRunner.__init__ = partialmethod(testing.CliRunner.__init__, mix_stderr=False)
        testing.Result.output = property(lambda result: result.stderr + result.stdout)


@pytest.fixture(scope="session")
def shared():
    """The folder of public data and cases, which lives beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the public data in ../shared is not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def xgboost():
    return pytest.importorskip("xgboost")


@pytest.fixture(scope="session")
def xgboost34():
    return pytest.importorskip("xgboost", minversion="3.4", reason="needs XGBoost 3.4")
