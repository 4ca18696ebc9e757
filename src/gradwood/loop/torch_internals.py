"""Every private name of PyTorch that training uses. Importing this does not import PyTorch."""

import sys
from operator import attrgetter
from typing import Any

# A module's direct members by name, without the name building of `named_modules()` and the like.
children_of = attrgetter("_modules")
parameters_of = attrgetter("_parameters")
buffers_of = attrgetter("_buffers")
#: A tensor's count of in-place writes.
version_of = attrgetter("_version")

COMPILED_CHILD = "_orig_mod"  # the module that `torch.compile` wraps
CHAINED_SCHEDULERS = "_schedulers"  # of a SequentialLR or a ChainedScheduler
STEP_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"  # of an Optimizer
LBFGS_SIZE_CACHE = "_numel_cache"


def foreach_norm(tensors: list[Any]) -> Any:
    return sys.modules["torch"]._foreach_norm(tensors)


def foreach_multiply(tensors: list[Any], factor: float) -> None:
    sys.modules["torch"]._foreach_mul_(tensors, factor)


def sparse_parts(tensor: Any) -> tuple[Any, Any]:
    """Return a COO tensor's indices and values, without coalescing it."""
    return tensor._indices(), tensor._values()


def count_dispatch_modes() -> int:
    return sys.modules["torch"]._C._len_torch_dispatch_stack()


def broadcast_coalesced(tensors: list[Any], source: int) -> None:
    distributed = sys.modules["torch.distributed"]
    distributed._broadcast_coalesced(distributed.group.WORLD, tensors, 2**26, source)


def fix_buckets(ddp: Any) -> None:
    """Make DistributedDataParallel rebuild its gradient buckets now, and so never again."""
    ddp.reducer._push_all_rebuilt_params()
    ddp.reducer._rebuild_buckets()
