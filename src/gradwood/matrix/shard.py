"""Which of a table's rows this worker holds, for raw tables and encoded rows alike."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from gradwood.runtime.workers import Workers

_SPAN_ROWS = 2**18
_ONE_WORKER = Workers()


class RowShard(NamedTuple):
    """One worker's consecutive rows of a large table, which are kept in scratch files.

    `first` is the global index of the first of them, and `total` counts every worker's rows.
    """

    workers: Workers | None
    first: int
    total: int

    @staticmethod
    def among(workers: Workers, n_rows: int) -> "RowShard":
        """Return the shard of a worker that has `n_rows`. A collective call."""
        return RowShard(workers, *workers.place(n_rows))


#: A small table is not divided: every worker has all of its rows, in memory.
UNSHARDED = RowShard(None, 0, 0)


class Sharded(ABC):
    """Rows that may be one worker's shard. The length is that of this worker's rows."""

    shard: RowShard

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    def large(self) -> bool:
        """Whether the rows are in scratch files, and others may be on other workers."""
        return self.shard.workers is not None

    @property
    def workers(self) -> Workers:
        """The group that the rows are divided among."""
        return self.shard.workers or _ONE_WORKER

    @property
    def total(self) -> int:
        """The number of rows on all workers."""
        return self.shard.total if self.large else len(self)

    def spans(self) -> list[slice]:
        """Return slices of the rows, short enough that temporaries for one are small."""
        n_rows = len(self)
        return [slice(at, min(at + _SPAN_ROWS, n_rows)) for at in range(0, n_rows, _SPAN_ROWS)]
