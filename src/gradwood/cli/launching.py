"""`--workers N`: the processes that torchrun would start, on this machine and on loopback.

torchrun itself would listen on every interface, and its workers outlive it when it is killed.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, NoReturn

import click

from gradwood.runtime.distributed.rendezvous import STORE_FILE

# Once a worker has failed: how long the others have to report it, and then to write a checkpoint.
_REPORT_SECONDS, _CHECKPOINT_SECONDS = 3, 20


def start_workers(count: int, arguments: Sequence[str]) -> None:
    """Return only in a process that should train: a worker, or the sole process."""
    if STORE_FILE in os.environ:
        _end_with_launcher()
    elif count > 1:
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            raise click.ClickException("torchrun has started the workers. Leave out --workers.")
        _launch(count, arguments)


def _launch(count: int, arguments: Sequence[str]) -> NoReturn:
    """Run gradwood with these arguments on `count` workers, and end as they end."""
    signals: list[int] = []
    with ExitStack() as cleanup:
        cleanup.callback(lambda: signal.raise_signal(signals[0]) if signals else None)
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                previous = signal.signal(number, lambda number, _: signals.append(number))
                cleanup.callback(signal.signal, number, previous)
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gradwood-")))
        workers, logs = [], {}
        for rank in range(count):
            if rank:
                logs[rank] = cleanup.enter_context(tempfile.TemporaryFile(dir=folder))
            worker = cleanup.enter_context(_start(rank, count, arguments, folder, logs.get(rank)))
            cleanup.callback(worker.kill)
            workers.append(worker)
        failed = _watch(workers, signals)
        if failed is None or signals:
            sys.exit(0)
        if (code := workers[failed].returncode) < 0:
            raise click.ClickException(f"Worker {failed} was ended by signal {-code}.")
        if failed and workers[0].returncode != 1:  # rank 0 was too busy to pass the message on
            logs[failed].seek(0)
            click.echo(logs[failed].read(), nl=False, err=True)
        sys.exit(code)


def _start(
    rank: int, count: int, arguments: Sequence[str], folder: Path, log: IO[bytes] | None
) -> subprocess.Popen[bytes]:
    variables = {
        **os.environ,
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)),
        STORE_FILE: str(folder / "store"),
        "PYTHONPATH": os.pathsep.join(sys.path),  # with -P, the same modules as this process
    }
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "gradwood", *arguments],
        env=variables,
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        close_fds=False,  # so that a shell's /dev/fd/63 is refused as a pipe, not as absent
        start_new_session=True,  # or Ctrl-C would arrive twice, and the second doesn't wait
    )


def _watch(workers: list[subprocess.Popen[bytes]], signals: list[int]) -> int | None:
    """Wait for the workers to end. Return the rank of the first that failed."""

    def failures() -> list[int]:
        return [rank for rank, worker in enumerate(workers) if worker.poll()]

    def wait(seconds: float, until: Callable[[], object]) -> None:
        deadline = time.monotonic() + seconds
        while any(worker.poll() is None for worker in workers):
            if until() or time.monotonic() > deadline:
                return
            time.sleep(0.02)

    wait(float("inf"), lambda: signals or failures())
    failed = min(failures(), key=lambda rank: workers[rank].returncode, default=None)
    wait(_REPORT_SECONDS, lambda: signals)
    # On Windows the console has passed Ctrl-C on, and `terminate` would leave no time to save.
    if not (signals and sys.platform == "win32"):
        for worker in workers:
            worker.terminate()
    if signals:  # a round may be long, and a second signal ends the wait
        wait(float("inf"), lambda: len(signals) > 1 or failures())
    wait(_CHECKPOINT_SECONDS, lambda: len(signals) > 1)
    return failed


def _end_with_launcher() -> None:
    """Exit as soon as the launcher's end of standard input closes, however it has died."""
    pipe, folder = os.dup(0), Path(os.environ[STORE_FILE]).parent
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def wait() -> None:
        os.read(pipe, 1)
        with suppress(OSError):  # only the launcher's own files, whatever the variable says
            (folder / "store").unlink(missing_ok=True)
            folder.rmdir()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
