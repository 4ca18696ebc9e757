"""Run a file of cases in a process of its own, on a network that has only loopback.

The alias changes a whole process. Ray and PyTorch listen on every interface that they can find.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

_NAMESPACE = [
    *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
]
_PRIVATE = {
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray to loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "SPARK_LOCAL_HOSTNAME": "localhost",
    "SPARK_LOCAL_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def cases_in(file, prefix="test_"):
    return re.findall(
        rf"^def ({prefix}\w+)", Path(__file__).with_name(file).read_text(), re.MULTILINE
    )


def run_cases(file, home, python_options=(), prefix="test_"):
    """Return the element of the JUnit report for each case whose name begins so, by name."""
    if not shutil.which("unshare") or subprocess.run([*_NAMESPACE, "true"]).returncode:
        pytest.skip("needs a network namespace, made with unshare and ip")
    # Without this file, Ray asks the clouds' metadata services even with usage reporting off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    path = [str(Path(sys.executable).parent), os.environ["PATH"]]
    settings = {"HOME": str(home), "PATH": os.pathsep.join(path), "PYSPARK_PYTHON": sys.executable}
    report = home / "report.xml"
    cases = [f"{Path(__file__).with_name(file)}::{it}" for it in cases_in(file, prefix)]
    # Capturing only Python's streams leaves native code's last words in the output.
    arguments = ["-m", "pytest", *cases, "--capture=sys", f"--junit-xml={report}"]
    done = subprocess.run(
        [*_NAMESPACE, sys.executable, *python_options, *arguments, f"--basetemp={home / 'tmp'}"],
        env=os.environ | _PRIVATE | settings,
        cwd=home,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert report.exists(), done.stdout + done.stderr
    return {case.get("name"): case for case in ElementTree.parse(report).iter("testcase")}


def check_case(case):
    if (skipped := case.find("skipped")) is not None:
        pytest.skip(skipped.get("message"))
    assert not (faults := [each.text for each in case if each.tag in ("failure", "error")]), faults[
        0
    ]
