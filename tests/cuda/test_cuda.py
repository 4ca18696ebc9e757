"""The GPU path, checked without a GPU. Simulating and compiling each need their own process."""

import json
import platform
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import gradwood as gw
from gradwood.runtime import workers
from gradwood.trees import cuda

HERE = Path(__file__).parent
needs_extra = pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs the 'cuda' extra")


def run(script, *arguments):
    done = subprocess.run(
        [sys.executable, HERE / script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs_extra
def test_kernels_equal_the_cpu_in_simulation_and_compile_for_hopper(tmp_path):
    """One test, because kernels are compiled for the types that the simulation gave them."""
    run("simulated.py", tmp_path / "launches")
    compiled = json.loads(run("compiled.py", tmp_path / "launches"))
    assert compiled["left_out"] == []
    by_name = {kernel["name"]: kernel for kernel in compiled["kernels"]}
    for name, kernel in by_name.items():
        assert kernel["target"] == "sm_90" and kernel["machine_code"] > 0, name
        assert kernel["shared_bytes"] <= 48 * 1024, name
        # These would round otherwise than the CPU does, or let the assembler do so.
        inexact = r"(fma|mad)\..*f(32|64)|(mul|add|sub)\.f(32|64)|.*\.(approx|full|ftz)\b.*"
        assert not [each for each in kernel["instructions"] if re.fullmatch(inexact, each)], name
    assert "mul.rn.f64" in by_name["_search"]["instructions"]
    atomics = {each for each in by_name["_count"]["instructions"] if each.startswith("atom")}
    assert atomics == {"atom.shared.add.u32", "atom.global.add.u64"}


@needs_extra
def test_numba_cuda_has_the_private_names_that_are_used():
    from numba.cuda.cudadrv.devicearray import DeviceNDArray

    from gradwood.trees.cuda.internals import driver, lowest_capability, nvvm

    assert callable(driver.host_to_device) and callable(driver.device_to_host)
    assert callable(nvvm.compile_ir) and lowest_capability() >= (3, 0)
    assert {"_numba_type_", "device_ctypes_pointer"} <= set(dir(DeviceNDArray))


def train_on_gpu():
    gw.Learner({"device": "cuda"}).update_one_iter(0, gw.DMatrix(np.eye(2), [0, 1]))


def test_without_the_extra(monkeypatch):
    cuda.require_gpu.cache_clear()
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    with pytest.raises(ImportError, match=r"'cuda' extra.*device='cpu'"):
        train_on_gpu()
    with pytest.raises(ImportError, match=r"'cuda' extra.*device='cpu'"):
        gw.fit("never read.csv", "y", device="cuda")


@needs_extra
@pytest.mark.parametrize(
    ("cause", "words"),
    [
        ("CUDA driver library cannot be found.", "driver, which is not installed"),
        ("Call to cuInit results in CUDA_ERROR_NO_DEVICE (100)", "but no GPU"),
    ],
)
def test_without_a_usable_gpu(monkeypatch, cause, words):
    from numba.cuda.cudadrv import driver, error

    def fail(_):
        raise error.CudaSupportError(cause)

    cuda.require_gpu.cache_clear()
    monkeypatch.setattr(driver.Driver, "get_version", fail)
    data = gw.DMatrix(np.eye(2), [0, 1])
    booster = gw.xgb.train({}, data, 1)
    expected = booster.predict(data)
    with pytest.warns(UserWarning, match=f"from GPU to CPU.*{words}"):
        booster.set_param("device", "cuda")
    assert np.array_equal(booster.predict(data), expected)

    booster.learner.set_param("device", "cuda")
    insisting = {"device": "cuda", "fail_on_invalid_gpu_id": True}
    uses = (
        train_on_gpu,
        lambda: booster.learner.predict(data),
        lambda: gw.xgb.train(insisting, data),
    )
    for use in uses:
        with pytest.raises(gw.GradwoodError, match=f"{words}.*device='cpu'"):
            use()


@needs_extra
@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("cc"),
    reason="the mock driver needs x86-64 Linux and a C compiler",
)
@pytest.mark.slow
def test_compiled_kernels_and_failures_on_a_mock_driver():
    run("emulated.py", "-m", "pytest", "-q", HERE / "driver_cases.py")


def test_fit_refuses_several_workers_before_reading():
    class Twins(workers.Workers):
        size = 2

    with workers.joined(Twins()), pytest.raises(gw.GradwoodError, match="several workers"):
        gw.fit("never read.csv", "y", device="cuda")


@pytest.mark.parametrize("parameters", [{"booster": "gblinear"}, {"process_type": "update"}])
def test_what_has_no_kernels_is_refused_by_name(parameters):
    ((name, value),) = parameters.items()
    with pytest.raises(gw.GradwoodError, match=f"{name}='{value}' does not run on a GPU"):
        gw.Learner({**parameters, "device": "cuda"}).configure()
