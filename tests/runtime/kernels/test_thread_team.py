import numpy as np
import pytest

from gradwood.runtime.kernels import thread_team as team
from gradwood.runtime.kernels.intrinsics import atomic_load, atomic_update, yield_thread
from gradwood.runtime.kernels.jit import kernel


@kernel
def count_runs(sizes, runs, failing, shared, thread):
    """Phase p has sizes[p] tasks, which count in runs[p]. Return how many phases were complete.

    With failing[0], helpers raise, and the leader holds its task until one of them has taken one.
    """
    phase_id = complete = 0
    while thread or complete < len(sizes) - 1:
        if thread == 0:
            sizes[-1] = complete
            phase_id = team.publish_phase(shared, sizes[complete])
        else:
            phase_id = team.wait_for_phase(shared, thread, phase_id)
            if phase_id == 0:
                break
        task = team.claim_task(shared, thread, phase_id)
        while task >= 0:
            if failing[0] and thread:
                atomic_update("add", failing[1:], 1)
                raise ValueError("a helper failed")
            while failing[0] and not atomic_load(failing[1:]):
                yield_thread()
            atomic_update("add", runs[sizes[-1], task:], 1)
            yield_thread()  # so that threads interleave even on one core
            team.finish_task(shared)
            task = team.claim_task(shared, thread, phase_id)
        if thread == 0:
            if not team.wait_for_tasks(shared, phase_id):
                break
            for task in range(sizes[complete]):
                if runs[complete, task] == 0:
                    return -1
            complete += 1
    return complete


def make_team(size, sizes, failing=False):
    runs = np.zeros((len(sizes), size), np.int64)
    return team.ThreadTeam(size, count_runs, np.r_[sizes, 0], runs, np.int64([failing, 0])), runs


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_every_task_runs_once_and_before_its_phase_ends(size):
    sizes = np.random.default_rng(size).integers(1, size + 1, 100)
    threads, runs = make_team(size, sizes)
    for keep_spinning in True, False, False:
        runs[:] = 0
        assert threads.run(keep_spinning) == len(sizes)
        np.testing.assert_array_equal(runs, np.arange(size) < sizes[:, None])


def test_helpers_leave_when_told_to_stop_spinning(monkeypatch):
    jobs, submit = [], team.submit
    monkeypatch.setattr(team, "submit", lambda *job: jobs.append(submit(*job)))
    monkeypatch.setattr(team, "_IDLE_SPINS", team._FOREVER)
    threads, _ = make_team(2, [2] * 10)
    threads.run(True)
    try:
        threads.stop_spinning()
        assert [job.result(timeout=60) for job in jobs] == [None]
    finally:
        threads.run(False)


def test_the_leader_does_every_task_if_no_helper_starts(monkeypatch):
    monkeypatch.setattr(team, "submit", lambda *_: None)
    threads, runs = make_team(4, [4] * 10)
    assert threads.run(False) == 10
    assert (runs == 1).all()


def test_a_helper_s_failure_is_raised_and_does_not_hang_the_leader():
    threads, runs = make_team(2, [2] * 10, failing=True)
    with pytest.raises(ValueError, match="a helper failed"):
        threads.run(False)
    assert not runs[1:].any()
