"""This process's place among the workers of `gradwood.distributed()`. Alone, it is rank 0 of 1."""

from gradwood.runtime.workers import current


def get_rank() -> int:
    """Return this worker's number."""
    return current().rank


def get_world_size() -> int:
    """Return the number of workers."""
    return current().size


def is_distributed() -> bool:
    """Return whether there are other workers."""
    return get_world_size() > 1


def communicator_print(msg: object) -> None:
    """Print a line at once."""
    print(str(msg).strip(), flush=True)
