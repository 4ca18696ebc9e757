"""This process's place among the workers. Training runs in one process, which is rank 0."""

__all__ = ["communicator_print", "get_rank", "get_world_size", "is_distributed"]


def get_rank() -> int:
    """Return this worker's number."""
    return 0


def get_world_size() -> int:
    """Return the number of workers."""
    return 1


def is_distributed() -> bool:
    """Return whether there are other workers."""
    return get_world_size() > 1


def communicator_print(msg: object) -> None:
    """Print a line at once."""
    print(str(msg).strip(), flush=True)
