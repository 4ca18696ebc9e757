"""What only numba-cuda's real host code can show. test_cuda.py runs these through emulated.py."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from device_cases import TYPES, same, same_predictions, table, train
from numba import cuda

import gradwood as gw
from gradwood.trees.cuda import require_gpu


@pytest.mark.parametrize(  # in the order of start-up, since Numba keeps what has once succeeded
    ("setting", "value", "words"),
    [
        ("MOCK_VERSION", "11080", "driver is for CUDA 11"),
        ("MOCK_CONTEXT_ERROR", "2", "no memory free"),
        ("MOCK_CONTEXT_ERROR", "46", "could not start the GPU"),
        ("MOCK_MEMORY", "64", "too little memory: 1 MB more"),
        ("MOCK_LOAD_ERROR", "2", "too little memory: room for a kernel"),
    ],
)
def test_a_failing_driver_is_explained(monkeypatch, setting, value, words):
    monkeypatch.setenv(setting, value)
    with pytest.raises(gw.GradwoodError, match=f"{words}.*device='cpu'"):
        train("cuda", {}, *table())


def test_a_gpu_too_old_for_the_compiler(monkeypatch):
    device = cuda.gpus[0]._device
    monkeypatch.setattr(device, "compute_capability", (3, 7))
    require_gpu.cache_clear()
    with pytest.raises(gw.GradwoodError, match=r"compute capability 3\.7"):
        train("cuda", {}, *table())


def test_a_kernel_that_fuses_is_refused_every_time(monkeypatch):
    from gradwood.trees.cuda import compiling

    @compiling.Kernel
    def fill(out):
        out[0] = 1

    monkeypatch.setattr(compiling, "_FUSED", re.compile("ret"))
    for _ in range(2):
        with pytest.raises(gw.GradwoodError, match="fuses"):
            fill.over(1, cuda.device_array(1))


def test_full_blocks_and_machine_integers():
    """Nodes span several blocks, and uneven weights make sums carry out of their low words."""
    x, y = table(10_000)
    weights = np.random.default_rng(1).lognormal(0, 4, len(y))
    parameters = {"objective": "binary:logistic", "max_depth": 3, "max_bin": 256, "subsample": 0.9}
    cpu, gpu = same(parameters, x, y > 0, weight=weights, feature_types=TYPES)
    same_predictions(cpu, gpu, x)


def test_a_round_on_a_thread_with_no_context():
    x, y = table()
    parameters = {"objective": "binary:logistic"}
    gpu, data = train("cuda", parameters, x, y > 0, rounds=1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gpu.update_one_iter, 1, data).result()
    assert gpu.save_raw() == train("cpu", parameters, x, y > 0)[0].save_raw()


class Foreign:
    """Another library's array. The mock's device memory is the host's."""

    def __init__(self, values):
        self.values = values
        self.__cuda_array_interface__ = {**values.__array_interface__, "version": 3, "stream": 1}


def test_foreign_arrays_of_any_type_and_strides():
    x, y = table()
    x = np.nan_to_num(x).round()
    learner, _ = train("cuda", {"objective": "binary:logistic"}, x, y > 0)
    views = np.float64(x)[::2], np.int8(x).T.copy().T, np.broadcast_to(x[0], (3, 5)), x[:0]
    for view in views:
        predicted = learner.inplace_predict(Foreign(view)).copy_to_host()
        assert predicted.tobytes() == learner.inplace_predict(view).tobytes()
    assert np.array_equal(gw.DMatrix(x, Foreign(x[:, 1])).get_label(), x[:, 1])
    with pytest.raises(gw.GradwoodError, match="reversed"):
        learner.inplace_predict(Foreign(x[::-1]))
