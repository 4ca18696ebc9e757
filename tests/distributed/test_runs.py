"""The group itself, and the loop within one."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from distributed.launching import launch

import gradwood as gw
from gradwood.loop.files.state_file import read_state
from gradwood.runtime import threads
from gradwood.runtime.distributed import rendezvous


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def seen(folder):
    """For each case, what each of three workers saw."""
    script = Path(__file__).with_name("runs_cases.py")
    outcomes = launch(3, script, folder, imports=["gradwood.loop"], check=False)
    assert [run.returncode for run in outcomes] == [0, -signal.SIGKILL, 0], outcomes
    results = {}
    for outcome in outcomes:
        for name, value in map(json.loads, outcome.stdout.splitlines()):
            results.setdefault(name, []).append(value)
    return results


def test_exchanges_and_nesting(seen):
    assert seen["exchanges"] == [[[3, 2**63], [0, 1, 2], 0, [3, 1]]] * 3


def test_workers_never_unpickle(seen):
    assert seen["messages"] == [[[0, 1000, 2000], True, "absent"]] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_machines_workers_listen_on_loopback(seen):
    assert seen["addresses"] == [["0100007F"]] * 3


@pytest.mark.parametrize(
    ("platform", "variables", "interface"),
    [
        ("linux", {"LOCAL_WORLD_SIZE": "4", "MASTER_ADDR": "node7"}, "lo"),
        ("darwin", {"MASTER_ADDR": "localhost"}, "lo0"),
        ("win32", {"LOCAL_WORLD_SIZE": "4"}, "Loopback Pseudo-Interface 1"),
        ("linux", {"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}, "eth1"),
        ("linux", {"MASTER_ADDR": "node7"}, "eth1"),
    ],
)
def test_loopback_is_the_platforms_and_only_for_one_machine(
    monkeypatch, platform, variables, interface
):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(os, "environ", chosen := {"GLOO_SOCKET_IFNAME": "eth1", **variables})
        rendezvous.keep_to_loopback(4)
    assert chosen["GLOO_SOCKET_IFNAME"] == interface


def test_a_group_that_the_user_made_is_joined(seen):
    assert seen["own_group"] == [[[0, 1, 2], True]] * 3


def test_one_workers_stop_or_skip_holds_for_all(seen):
    assert seen["stops"] == [[4, 5, 6, 9, 1]] * 3


def test_only_rank_0_prints_and_writes_and_all_resume_from_its_disk(seen):
    assert seen["writing"] == [[True, True, 36], [False, False, 36], [False, False, 36]]
    assert all("There is no checkpoint at" in message for message in seen["no_checkpoint"])


def test_a_signal_to_one_worker_leaves_a_checkpoint_and_ends_all(seen, folder):
    assert seen["interrupt"] == ["KeyboardInterrupt: "] * 3
    assert read_state(folder / "interrupted" / "last.ckpt")["history"]["steps"] == 5


def test_an_error_ends_all_with_its_message(seen):
    told = "WorkerError: Worker 1 failed: KeyError: 'a bad row'"
    assert seen["error"] == [told, "KeyError: 'a bad row'", told]
    for case, text in (("late_error", "Too late."), ("error_beside_torch", "No gradients.")):
        told = f"WorkerError: Worker 2 failed: {text}"
        assert seen[case] == [told, told, f"GradwoodError: {text}"]


def test_a_hung_or_killed_worker_ends_the_others(seen):
    assert all("has not answered for 2 s" in message for message in seen["hang"])
    assert len(seen["kill"]) == 2 and all("A worker is gone" in text for text in seen["kill"])


def test_without_a_launcher_it_is_a_group_of_one(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with gw.distributed() as group:
        assert (group.rank, group.size) == (0, 1)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ImportError, match="several workers needs torch"), gw.distributed():
        pass


@pytest.mark.parametrize(
    ("workers", "omp", "expected"), [(1, "", 8), (1, "1", 1), (4, "1", 2), (2, "3", 3), (9, "", 1)]
)
def test_a_machines_workers_share_its_cores(monkeypatch, workers, omp, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(threads, "core_quotas", list)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(workers))
    monkeypatch.setenv("OMP_NUM_THREADS", omp)
    assert threads._available_cores.__wrapped__() == expected
