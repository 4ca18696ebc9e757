"""`gradwood train` on several processes."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from distributed.launching import launch, listening_addresses

import gradwood as gw

pytest.importorskip("torch")

PENGUINS = Path(__file__).parents[2] / "examples" / "penguins.csv"
SETTINGS = {"rounds": 60, "patience": 60}
TRAIN = ["-m", "gradwood", "train", PENGUINS, "--target", "body_mass_g", "--no-report"]
TRAIN += [word for name, value in SETTINGS.items() for word in ("--set", f"{name}={value}")]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def start(folder, *more, **keywords):
    (folder / "temporary").mkdir()
    return subprocess.Popen(
        [sys.executable, *TRAIN, "--workers", "2", *more],
        cwd=folder,
        env={**os.environ, "TMPDIR": str(folder / "temporary")},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **keywords,
    )


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()
        time.sleep(0.005)
    return found


def children(process):
    return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()


@on_linux
@pytest.mark.slow
def test_ctrl_c_on_two_workers_then_a_resume_on_three_gives_one_processs_bytes(tmp_path):
    gw.fit(PENGUINS, "body_mass_g", set=SETTINGS, out=tmp_path / "alone.gw")
    with start(tmp_path, "--checkpoint-every", "0") as process:
        try:
            wait_for((tmp_path / "penguins.gw.ckpt").exists, process)
            workers = children(process)
            addresses = [listening_addresses(pid) for pid in workers]
            process.send_signal(signal.SIGINT)
            _, said = process.communicate(timeout=100)
        finally:
            process.kill()
    assert addresses == [{"0100007F"}] * 2
    assert process.returncode and "Wrote the checkpoint" in said and "Traceback" not in said
    assert not any(Path("/proc", pid).exists() for pid in workers)
    assert not list((tmp_path / "temporary").glob("gradwood*"))

    first, *others = launch(3, *TRAIN, "--resume", "--json", cwd=tmp_path)
    assert "Resuming from penguins.gw.ckpt" in first.stderr
    assert json.loads(first.stdout)["model"] == "penguins.gw"
    assert others == [(0, "", "")] * 2
    assert (tmp_path / "penguins.gw").read_bytes() == (tmp_path / "alone.gw").read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["alone.gw", "penguins.gw", "temporary"]


@on_linux
@pytest.mark.parametrize("victim", ["launcher", "worker"])
def test_a_kill_leaves_no_process_or_file(tmp_path, victim):
    with start(tmp_path) as process:
        workers = wait_for(lambda: len(found := children(process)) == 2 and found, process)
        os.kill(process.pid if victim == "launcher" else int(workers[1]), signal.SIGKILL)
        _, said = process.communicate(timeout=100)  # the pipes close once rank 0 has gone too
        assert said == ("" if victim == "launcher" else "Error: Worker 1 was ended by signal 9.\n")
    assert not list((tmp_path / "temporary").glob("gradwood*"))


@pytest.mark.slow
def test_a_refusal_takes_one_line(tmp_path):
    with start(tmp_path, "--drop", "beak") as process:
        printed, said = process.communicate(timeout=300)
    assert (process.returncode, printed, said.count("\n")) == (1, "", 1)
    assert said.startswith("Error: ") and "'beak'" in said


@pytest.mark.slow
def test_a_pipe_from_the_shell_is_refused(tmp_path):
    reading, writing = os.pipe()
    os.close(writing)
    with start(tmp_path, "--valid", f"/dev/fd/{reading}", pass_fds=[reading]) as process:
        os.close(reading)
        _, said = process.communicate(timeout=300)
    assert process.returncode == 1 and f"cannot share the pipe /dev/fd/{reading}" in said


@on_linux
@pytest.mark.slow
def test_the_manuals_torchrun_command_listens_on_loopback_alone(tmp_path):
    page = (PENGUINS.parents[1] / "docs" / "guide" / "workers.md").read_text(encoding="utf-8")
    ((variable, flags),) = re.findall(r"\$ (\w+)=1 torchrun \\\n(.*) 4 train\.py", page)
    (tmp_path / "train.py").write_text(
        "import os, gradwood\n"
        "from distributed.launching import listening_addresses as of\n"
        "with gradwood.distributed() as workers:\n"
        "    found = workers.gather(of(os.getpid()) | of(os.getppid()))\n"
        "if not workers.rank: print(found)\n"
    )
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    ended = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *flags.split(), "2", "train.py"],
        cwd=tmp_path,
        env={**os.environ, variable: "1", "PYTHONPATH": paths, "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert ended.stdout == f"{[{'0100007F'}] * 2}\n", ended.stderr
