from pathlib import Path

import pytest
from distributed.launching import launch


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.slow
def test_workers_bin_their_shares_as_one_process_bins_all_the_rows(size):
    launch(size, Path(__file__).with_name("bins_cases.py"))
