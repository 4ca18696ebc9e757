"""Runs a script on several real processes that talk over loopback.

    from distributed.launching import launch
    first, second = launch(2, Path(__file__).with_name("cases.py"), tmp_path)

The workers get the variables and the store that torchrun would give them. They are forked from one
process that has done the imports, which would otherwise be half of each worker's time.
"""

import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import pytest

TREES = ("gradwood.auto.fit", "gradwood.xgb", "pandas")


class Outcome(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


def launch(size, *arguments, imports=TREES, timeout=300, check=True, cwd=None):
    """Run `python ARGUMENTS` (a script, or -m and a module) on each rank; return their outcomes.

    Unlike torchrun, this leaves the others running when a worker fails.
    """
    pytest.importorskip("torch")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, folder, str(size), " ".join(imports)]
        parent = subprocess.Popen([*command, *map(str, arguments)], env=variables, cwd=cwd)
        try:
            parent.wait(timeout)
        except subprocess.TimeoutExpired:
            pass
        finally:
            parent.terminate()
            parent.wait()
        outcomes = [_outcome(Path(folder), rank) for rank in range(size)]
    report = "\n".join(f"--- rank {rank}: exit {o.returncode}\n{o.stdout}{o.stderr}"
                       for rank, o in enumerate(outcomes))  # fmt: skip
    assert parent.returncode == 0, f"The workers did not end within {timeout} s.\n{report}"
    assert not check or not any(outcome.returncode for outcome in outcomes), report
    return outcomes


def _outcome(folder, rank):
    paths = [folder / f"{rank}.{name}" for name in Outcome._fields]
    code, out, err = (path.read_text() if path.exists() else "" for path in paths)
    return Outcome(int(code or -signal.SIGKILL), out, err)


def listening_addresses(pid):
    """Return the addresses, in Linux's hexadecimal, at which a process accepts connections."""
    sockets = {path.resolve().name for path in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [path for name in ("tcp", "tcp6") if (path := Path("/proc/net", name)).exists()]
    rows = [line.split() for path in tables for line in path.read_text().splitlines()]
    return {it[1].split(":")[0] for it in rows if it[3] == "0A" and f"socket:[{it[9]}]" in sockets}


def _work(folder, rank, size, port, arguments):
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(folder / f"{rank}.{name}", os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(LOCAL_WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0")
    sys.modules["torch.distributed.distributed_c10d"]._tensor_to_object = None  # it unpickles
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, str(Path(arguments[0]).parent)
        runpy.run_path(arguments[0], run_name="__main__")


def _main(folder, size, imports, arguments):
    import torch.distributed

    for name in imports:
        import_module(name)

    listener = socket.create_server(("127.0.0.1", 0))
    port, ranks = listener.getsockname()[1], {}
    for rank in range(size):
        if not (process := os.fork()):
            listener.close()
            return _work(folder, rank, size, port, arguments)
        ranks[process] = rank
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        _store = torch.distributed.TCPStore(
            "127.0.0.1", port, None, True, master_listen_fd=listener.detach()
        )
        while ranks:
            process, status = os.wait()
            code = os.waitstatus_to_exitcode(status)
            (folder / f"{ranks.pop(process)}.returncode").write_text(str(code))
    finally:
        for process in ranks:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3].split(), sys.argv[4:])
