"""Workers that talk through torch.distributed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from gradwood.runtime.arrays import Array
from gradwood.runtime.workers import T, Workers, current, joined


class _TorchWorkers(Workers):
    def __init__(self) -> None:
        import torch

        self._torch = torch
        self.rank, self.size = torch.distributed.get_rank(), torch.distributed.get_world_size()

    def add_up(self, integers: Array) -> None:
        self._torch.distributed.all_reduce(self._torch.from_numpy(integers))

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        self._torch.distributed.all_gather_object(values, value)
        return values

    def from_first(self, value: T) -> T:
        values = [value]
        self._torch.distributed.broadcast_object_list(values)
        return values[0]


@contextmanager
def distributed(timeout: float = 600) -> Iterator[Workers]:
    """Train with the other processes that torchrun started. Without torchrun, train alone."""
    if current().size > 1 or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield current()
        return
    import torch.distributed

    torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=timeout))
    try:
        with joined(_TorchWorkers()) as workers:
            yield workers
    finally:
        torch.distributed.destroy_process_group()
