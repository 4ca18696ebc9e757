"""Training and scoring on a real Ray and a real Spark, each with two tasks on this machine."""

import pytest
from integrations.isolation import cases_in, check_case, run_cases


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_cases("cluster_cases.py", tmp_path_factory.mktemp("clusters"))


@pytest.mark.parametrize("name", cases_in("cluster_cases.py"))
def test_cluster(results, name):
    check_case(results[name])
