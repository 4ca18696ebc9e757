"""An objective needs only its file and an entry in the table."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


def test_its_link_and_parameters_come_from_its_entry():
    # In a new process, because the table of parameters is built from the objectives on import.
    command = [
        sys.executable,
        "-W",
        "error::UserWarning",
        Path(__file__).with_name("toy_objective.py"),
    ]
    report = json.loads(subprocess.check_output(command))

    assert report == {
        "saved": {"name": "count:toy", "toy_param": {"toy_exposure": "4"}},
        "loaded": 4,
        "link": "exp",
        "outputs": pytest.approx([2, 3], 1e-3),
    }
