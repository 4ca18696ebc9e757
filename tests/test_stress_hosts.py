"""Threads, forks, quotas and Ctrl-C."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradwood as gw
from gradwood import loop, xgb
from gradwood.loop import signals
from gradwood.runtime import quotas, scratch, threads, workers

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

X = np.random.default_rng(0).standard_normal((1200, 4), np.float32)
Y = X[:, 0] * X[:, 1] + X[:, 2]
TABLE = {"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "d": [f"k{i % 20}" for i in range(1200)], "y": Y}


def train_and_predict(seed, data=None):
    data = xgb.DMatrix(X, Y) if data is None else data
    booster = xgb.train({"seed": seed, "subsample": 0.7, "nthread": 3}, data, 5)
    model = gw.fit(TABLE, "y", seed=seed, threads=3, set={"rounds": 3, "folds": 2})
    return booster.predict(data, pred_contribs=True).tobytes(), model.predict(TABLE).tobytes()


@pytest.fixture(scope="module")
def expected():
    return [train_and_predict(seed) for seed in range(2)]


def test_threads_that_share_a_matrix_get_the_models_of_one(expected):
    data = xgb.DMatrix(X, Y)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(train_and_predict, [0, 1] * 3, [data] * 6)) == expected * 3
    assert workers.current() is workers.UNJOINED


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_after_training_trains(expected):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(train_and_predict, [0, 1]).get(120) == expected


def pinned_thread_count():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    return threads.thread_count()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_a_forked_child_keeps_to_its_own_cores():
    threads.thread_count()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(pinned_thread_count) == 1


def test_overlapping_callers_keep_their_own_limit_and_group(tmp_path):
    entered, left = threading.Event(), threading.Event()

    def limits():
        return threads.run_parallel(lambda _: (time.sleep(0.01), scratch.limit())[1], 2)

    def second():
        with scratch.limited(2000), workers.alone() as own:
            entered.set()
            assert left.wait(60) and workers.current() is own
            return limits()

    with ThreadPoolExecutor(1) as pool:
        with scratch.limited(1000), workers.alone():
            later = pool.submit(second)
            assert entered.wait(60)
            first = limits()
        left.set()
        assert (first, later.result()) == ([1000] * 2, [2000] * 2)
    assert workers.current() is workers.UNJOINED and scratch.limit() == scratch.default_limit()


def test_nested_jobs_finish_when_the_pool_is_full(monkeypatch):
    def outer(index):
        time.sleep(0.02)
        return threads.run_parallel(lambda inner: 2 * index + inner, 2)

    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(threads, "_pool", pool)
        assert threads.run_parallel(outer, 3) == [[0, 1], [2, 3], [4, 5]]


@pytest.fixture
def control_groups(monkeypatch, tmp_path):
    def make(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(quotas, "_MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(quotas, "_MOUNT", tmp_path)

    return make


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/jobs/7", {"jobs/7/cpu.max": "500000 100000", "jobs/8/cpu.max": "1 100000"}, 5),
        ("0::/jobs/7", {"jobs/7/cpu.max": "max 100000", "jobs/cpu.max": "400000 100000"}, 4),
        ("2:cpu,cpuacct:/docker/unseen\n0::/", version_1("cpu", 300000), 3),
        ("3:cpuset:/b\n2:cpu:/a", version_1("cpu/a", 600000) | version_1("cpu/b", 100000), 6),
        ("2:cpu:/", version_1("cpu", -1), 64),
    ],
)
def test_a_quota_limits_the_threads(monkeypatch, control_groups, membership, files, cores):
    control_groups(membership, files)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert threads._available_cores.__wrapped__() == cores


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 10**9}),
        ("0::/jobs/7", {"jobs/7/memory.max": "max", "jobs/memory.max": 10**9}),
        ("4:memory:/jobs/7", {"memory/jobs/7/memory.limit_in_bytes": 10**9}),
    ],
)
def test_a_quota_sets_the_default_memory_limit(control_groups, membership, files):
    control_groups(membership, files)
    assert scratch.default_limit.__wrapped__() == 800_000_000


class Slow(loop.Trainable):
    lr = 0.1

    def __init__(self, act):
        self.act, self.finished = act, 0

    def step(self, batch):
        self.act(batch)
        self.finished += 1

    def do_nothing(self, *_):
        pass

    set_lr = end_epoch = maximizes = snapshot = restore = load_state_dict = do_nothing

    def state_dict(self):
        return {"finished": self.finished}


def test_ctrl_c_stops_the_loops_on_other_threads():
    began = threading.Event()
    other = Slow(lambda _: (began.set(), time.sleep(0.01)))

    def job(index):
        if index:
            loop.run(other, 3000)
        began.wait(60)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        threads.run_parallel(job, 2)
    assert other.finished < 3000


@pytest.mark.parametrize(
    ("is_atomic", "pressed_in", "saves", "finished"),
    [
        (True, 0, True, 0),
        (True, 1, False, 1),
        (True, 1, True, 2),
        (loop.Trainable.step_is_atomic, 1, True, 2),
        (loop.Trainable.step_is_atomic, 1, False, 2),  # nothing says that its step can be cut
    ],
)
def test_ctrl_c_cuts_a_slow_round_unless_something_is_at_stake(
    monkeypatch, caplog, tmp_path, is_atomic, pressed_in, saves, finished
):
    def act(round_number):
        if round_number == pressed_in:
            signal.raise_signal(signal.SIGINT)
            for _ in range(3000):
                if "Ctrl-C again" not in caplog.text:
                    time.sleep(0.01)

    monkeypatch.setattr(signals, "_PATIENCE", 0.01)
    model = Slow(act)
    model.step_is_atomic = is_atomic
    with pytest.raises(KeyboardInterrupt):
        loop.run(model, 5, [loop.Checkpoint(tmp_path, every_epochs=9)] if saves else [])
    assert model.finished == finished
    assert ("Ctrl-C again" in caplog.text) == (finished == 2)
    assert any(tmp_path.glob("last*")) == (saves and finished == 2)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


COMPILING = """
signal.signal(signal.SIGINT, lambda *_: None)  # as deaf as LLVM
with compiling.watch_compiling(), jit.compiling():
    signal.raise_signal(signal.SIGINT)
    time.sleep(60)
"""
IMPORTING = """
with compiling.watch_compiling(), contextlib.suppress(BaseException):
    import pressing
"""


@pytest.mark.skipif(os.name == "nt", reason="sends a signal")
@pytest.mark.parametrize("work", [COMPILING, IMPORTING], ids=["compiling", "importing"])
def test_ctrl_c_ends_a_command_where_python_would_not_hear_it(tmp_path, work):
    (tmp_path / "pressing.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    imports = "import contextlib, signal, time; from gradwood.cli import compiling"
    command = [sys.executable, "-c", f"{imports}; from gradwood.runtime.kernels import jit{work}"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (1, "\nAborted!\n")
