"""Kills `gradwood train` with SIGKILL at random moments, and checks what each resume writes.

    python benchmarks/faults.py               50 kills, half on one process and half on several
    python benchmarks/faults.py --namespaces  one run of torchrun across two network namespaces

Each run is forked from this process, which has done the imports, so the kills fall on the work and
not on Python's start. Four in five fall after the first checkpoint, since an earlier one leaves
nothing to resume. A checkpoint is written after every round, so that some fall in mid-write.
It needs Linux; the namespaces also need root and iproute2.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch.distributed  # noqa: F401

from gradwood.cli import main as gradwood
from gradwood.loop.files.state_file import read_state
from gradwood.runtime.distributed.rendezvous import STORE_FILE

MODEL, CHECKPOINT = "model.gw", "model.gw.ckpt"
PATIENCE_SECONDS = 600


def write_parts(folder, n_rows):
    """Three files with missing values and categories."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8, n_rows)).astype(np.float32)
    town = rng.integers(40, size=n_rows)
    y = x[0] * x[1] + np.sin(town) + x[2] + rng.normal(size=n_rows) > 0
    x[2, rng.random(n_rows) < 0.2] = np.nan
    columns = {f"x{index}": values for index, values in enumerate(x)}
    table = pa.table({**columns, "town": np.char.add("t", town.astype(str)), "y": y})
    folder.mkdir()
    size = -(-n_rows // 3)
    for part in range(3):
        pq.write_table(table.slice(part * size, size), folder / f"{part}.parquet")


def start(arguments, folder, size):
    """Fork `size` workers that run the command in `folder`, and return their ids."""
    meeting = tempfile.mkdtemp(dir=folder.parent)
    processes = []
    sys.stdout.flush()
    for rank in range(size):
        if process := os.fork():
            processes.append(process)
            continue
        code = 1
        try:
            os.chdir(folder)
            log = os.open(folder.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            for target, source in enumerate((os.pipe()[0], log, log)):
                os.dup2(source, target)
            if size > 1:
                os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
                os.environ[STORE_FILE] = f"{meeting}/store"
            gradwood(arguments)
        except SystemExit as end:
            code = end.code
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(code)
    return processes


def wait(processes, seconds=PATIENCE_SECONDS):
    """Return the exit codes, or None if time runs out first. It leaves the ids to `reap`."""
    deadline = time.monotonic() + seconds
    while True:
        ends = [os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) for pid in processes]
        if all(ends):
            return [end.si_status for end in ends]
        if (left := deadline - time.monotonic()) <= 0:
            return None
        time.sleep(min(left, 0.01))


def wait_for_checkpoint(processes, folder):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (folder / CHECKPOINT).exists() and wait(processes, 0.002) is None:
        assert time.monotonic() < deadline, "No checkpoint came."


def reap(processes):
    for process in processes:
        os.kill(process, signal.SIGKILL)
        os.waitpid(process, 0)


def finish(arguments, folder, size, expected):
    """Run to the end and check it. Return the seconds before and after the first checkpoint."""
    started, processes = time.monotonic(), start(arguments, folder, size)
    wait_for_checkpoint(processes, folder)
    first = time.monotonic()
    codes = wait(processes)
    reap(processes)
    log = folder.with_suffix(".log").read_text()
    assert codes == [0] * size, log
    assert os.listdir(folder) == [MODEL], os.listdir(folder)
    assert (folder / MODEL).read_bytes() == expected, f"The bytes differ.\n{log}"
    return first - started, time.monotonic() - first


def kill_at_random(arguments, root, expected, count, rng):
    seconds = {}
    for size in (1, 2, 3):
        seconds[size] = finish(arguments, Path(tempfile.mkdtemp(dir=root)), size, expected)
    landed = Counter()
    while landed.total() < count:
        size = 1 if landed.total() % 2 else rng.choice((2, 3))
        folder, (before, after) = Path(tempfile.mkdtemp(dir=root)), seconds[size]
        processes = start(arguments, folder, size)
        if is_late := rng.random() < 0.8:
            wait_for_checkpoint(processes, folder)
        codes = wait(processes, rng.uniform(0, after if is_late else before))
        if codes is not None:  # it finished first
            reap(processes)
            assert codes == [0] * size, folder.with_suffix(".log").read_text()
            continue
        victims = rng.choice((processes, [rng.choice(processes)]))
        for victim in victims:
            os.kill(victim, signal.SIGKILL)
        codes = wait(processes)
        reap(processes)
        assert codes is not None, "The other workers did not end."

        names = os.listdir(folder)
        moment = "after a checkpoint" if CHECKPOINT in names else "before the first checkpoint"
        if CHECKPOINT in names:
            read_state(folder / CHECKPOINT)
        if MODEL in names:
            moment = "after the model was written"
            assert (folder / MODEL).read_bytes() == expected
        if any(name.endswith(".partial") for name in names):
            moment = "in mid-write"
        others = 1 if size == 1 else rng.choice((1, 2, 3))
        finish([*arguments, "--resume"], folder, others, expected)
        assert ("Resuming from" in folder.with_suffix(".log").read_text()) == (CHECKPOINT in names)
        landed[moment, size > 1] += 1
        print(f"{landed.total():3}  killed {len(victims)} of {size} {moment}; {others} resumed")
    print(f"\nAll {count} resumed to the same bytes.\n{'':30}single  distributed")
    for moment in sorted({moment for moment, _ in landed}):
        print(f"{moment:30}{landed[moment, False]:6}{landed[moment, True]:13}")


def across_namespaces(arguments, root, expected):
    """Two machines with a folder each. A worker is killed, and torchrun restarts them."""

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True)

    names = [f"gradwood-{os.getpid()}-{node}" for node in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            ip(f"netns add {name}")
            cleanup.callback(ip, f"netns delete {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        agents = []
        for node, name in enumerate(names):
            ip(f"-n {name} address add 192.0.2.{node + 1}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
            (root / name).mkdir()
            launcher = "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --max-restarts 1"
            launcher += f" --node-rank {node} --master-addr 192.0.2.1 -m gradwood"
            agent = subprocess.Popen(
                ["ip", "netns", "exec", name, sys.executable, *launcher.split(), *arguments],
                cwd=root / name,
                env={**os.environ, "GLOO_SOCKET_IFNAME": "wire"},
                stdout=cleanup.enter_context(open(root / f"{name}.log", "w")),
                stderr=subprocess.STDOUT,
            )
            agents.append(cleanup.enter_context(agent))
            cleanup.callback(agent.terminate)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (root / names[0] / CHECKPOINT).exists():
            assert agents[0].poll() is None and time.monotonic() < deadline, "No checkpoint came."
            time.sleep(0.01)
        worker = Path(f"/proc/{agents[1].pid}/task/{agents[1].pid}/children").read_text()
        os.kill(int(worker), signal.SIGKILL)
        codes = [agent.wait(PATIENCE_SECONDS) for agent in agents]
    log = (root / f"{names[0]}.log").read_text()
    assert codes == [0, 0] and "Resuming from" in log, log
    assert [os.listdir(root / name) for name in names] == [[MODEL], []]
    assert (root / names[0] / MODEL).read_bytes() == expected
    print("Across two namespaces, a worker was killed and the run resumed to the same bytes.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--rows", type=int, default=3000)
    parser.add_argument("--model", default="trees")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--namespaces", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        write_parts(root / "parts", options.rows)
        arguments = ["train", str(root / "parts" / "*.parquet"), "--target", "y", "--no-report"]
        arguments += ["--model", options.model, "--threads", "1", "--worker-timeout", "120"]
        arguments += ["--set", "folds=2"]
        arguments += ["--set", "rounds=30"] * (options.model != "net")
        arguments += ["--set", "net_epochs=4"] * (options.model != "trees")
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
            gradwood([*arguments, "--out", str(root / MODEL)], standalone_mode=False)
        expected = (root / MODEL).read_bytes()
        arguments += ["--checkpoint-every", "0"]
        if options.namespaces:
            across_namespaces(arguments, root, expected)
        else:
            kill_at_random(arguments, root, expected, options.kills, random.Random(options.seed))


if __name__ == "__main__":
    main()
