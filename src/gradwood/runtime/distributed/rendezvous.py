"""How workers find each other. Those that are all on one machine listen on loopback alone."""

import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

from gradwood.runtime.polling import wait_until

#: Names the file through which the workers of `--workers` find each other.
STORE_FILE = "GRADWOOD_STORE_FILE"

#: Takes this task's message, and returns every task's.
Gather = Callable[[str], list[str]]

_LOOPBACK = "127.0.0.1"
_LOOPBACK_INTERFACES = {"linux": "lo", "win32": "Loopback Pseudo-Interface 1"}  # else BSD's lo0


def keep_to_loopback(size: int) -> None:
    """If all `size` workers are on this machine, have the groups made from now on use loopback."""
    if _on_one_machine(size):
        interface = _LOOPBACK_INTERFACES.get(sys.platform, "lo0")
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)


def _on_one_machine(size: int) -> bool:
    if "LOCAL_WORLD_SIZE" in os.environ:
        return os.environ["LOCAL_WORLD_SIZE"] == str(size)
    return os.environ.get("MASTER_ADDR") in ("localhost", _LOOPBACK, "::1")


def rendezvous(dist: Any, wait: timedelta) -> tuple[Any, int, int]:
    """Wait for all the workers. Return a store for a new group, this one's rank, and their number.

    `dist` is torch.distributed.
    """
    store, rank, size = _shared_store(dist, wait)
    prefix = _fresh_prefix(store, rank, size, wait.total_seconds())
    return dist.PrefixStore(prefix, store), rank, size


@cache  # where rank 0 hosts the store, it must outlast one block for the next to find it
def _shared_store(dist: Any, wait: timedelta) -> tuple[Any, int, int]:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if path := os.environ.get(STORE_FILE):
        store = dist.FileStore(path)
        store.set_timeout(wait)
        return store, rank, size
    uses_agent_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if uses_agent_store or not (_on_one_machine(size) and "MASTER_PORT" in os.environ):
        return next(dist.rendezvous("env://", timeout=wait))
    port = int(os.environ["MASTER_PORT"])
    if not rank:
        _host_store(dist, port)
    return dist.TCPStore(_LOOPBACK, port, timeout=wait), rank, size


@contextmanager
def group_of_tasks(dist: Any, rank: int, hosts: list[str], gather: Gather) -> Iterator[None]:
    """Make the default group of a scheduler's tasks, which run on `hosts` in the order of rank.

    Their processes go on to other jobs, so nothing of it outlasts the block.
    """
    size, before = len(hosts), dict(os.environ)
    address = _LOOPBACK if len(set(hosts)) == 1 else hosts[0]
    os.environ["LOCAL_WORLD_SIZE"] = str(hosts.count(hosts[rank]))
    try:
        keep_to_loopback(size)
        store = None if rank else _serve_store(dist, address, 0)
        port = int(gather(str(store.port) if store else "")[0])
        store = store or dist.TCPStore(address, port)
        dist.init_process_group("gloo", world_size=size, rank=rank, store=store)
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
        os.environ.clear()
        os.environ.update(before)


@cache
def _host_store(dist: Any, port: int) -> Any:
    return _serve_store(dist, _LOOPBACK, port)


def _serve_store(dist: Any, address: str, port: int) -> Any:
    """PyTorch would listen on every interface, whatever address it is given."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family)
    return dist.TCPStore(
        address,
        listener.getsockname()[1],
        is_master=True,
        multi_tenant=True,  # for a group that the user makes later
        master_listen_fd=listener.detach(),
        use_libuv=sys.platform != "win32",  # PyTorch is built without it there
    )


def _fresh_prefix(store: Any, rank: int, size: int, timeout: float) -> str:
    """Agree on keys that no earlier group has used.

    torchrun's store keeps the addresses of workers from before a restart, and its machines count
    restarts differently. So each worker draws a ticket, and rank 0 answers all with its own.
    """
    ticket = store.add("gradwood/tickets", 1)
    answered = 0

    def all_arrived() -> bool:
        nonlocal answered
        while answered < store.add("gradwood/tickets", 0):
            answered += 1
            store.compare_set(f"gradwood/answer/{answered}", "", str(ticket))
        return store.add(f"gradwood/{ticket}/here", 0) == size - 1

    answer = f"gradwood/answer/{ticket}"
    if not wait_until((lambda: store.check([answer])) if rank else all_arrived, timeout):
        raise TimeoutError("some never joined. Check that each machine has started its workers.")
    prefix = f"gradwood/{store.get(answer).decode()}"
    if rank:
        store.add(f"{prefix}/here", 1)
    return prefix
