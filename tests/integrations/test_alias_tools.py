"""The tools around XGBoost, unchanged, under `python -m gradwood.xgb`."""

import pytest
from integrations.isolation import cases_in, check_case, run_cases


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_cases("alias_cases.py", tmp_path_factory.mktemp("alias"), ["-m", "gradwood.xgb"])


@pytest.mark.parametrize("name", cases_in("alias_cases.py"))
def test_tool(results, name):
    check_case(results[name])
