"""Training and scoring on a real Ray and a real Spark, each with two tasks on this machine.

Each has a process of its own: Ray has hung, or aborted its driver, in one that also ran Spark.
"""

import pytest
from integrations.isolation import cases_in, check_case, run_cases

CASES = "cluster_cases.py"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return {
        name: case
        for prefix in ("test_ray", "test_spark")
        for name, case in run_cases(CASES, tmp_path_factory.mktemp(prefix), prefix=prefix).items()
    }


@pytest.mark.parametrize("name", cases_in(CASES))
def test_cluster(results, name):
    check_case(results[name])
