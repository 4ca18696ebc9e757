"""Look for NaN and Inf in any kind of PyTorch tensor, without disturbing the program."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradwood.debug import torch_internals as internals
from gradwood.debug.torch_internals import is_zero_tensor, no_dispatch

NEGATIVE_INF, POSITIVE_INF, NAN = 1, 2, 4

_SCANNABLE = frozenset({torch.float32, torch.float64, torch.float16, torch.bfloat16})
PLAIN = (Tensor, torch.nn.Parameter)


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide the debugger's own operations from tracers, autograd and torch.func."""
    with no_dispatch(), internals.no_functorch(), internals.no_torch_function(), torch.no_grad():
        yield


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor inside torch.func's wrappers."""
    while internals.is_functorch_wrapper(tensor):
        tensor = internals.functorch_unwrap(tensor)
    return tensor


def stored(tensor: Tensor) -> Tensor | None:
    """The strided tensor that holds this one's values, or None if there is none to read."""
    if type(tensor) not in PLAIN and internals.dispatch_keys(tensor).has(internals.PYTHON_KEY):
        # A wrapper, such as a jagged or a distributed tensor, lists the tensors inside it.
        inner = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
        return stored(getattr(tensor, inner[0])) if inner else None
    if tensor.is_nested:
        return tensor.values()
    if tensor.is_meta or tensor.is_mkldnn or tensor.is_quantized or is_zero_tensor(tensor):
        return None
    if tensor.layout is torch.strided:
        return tensor if internals.has_storage(tensor) else None
    return internals.sparse_values(tensor) if tensor.is_sparse else tensor.values()


def floats(tensor: Tensor) -> Tensor | None:
    """The stored values as real floats, or None if they can't be NaN."""
    values = stored(tensor) if tensor.is_floating_point() or tensor.is_complex() else None
    if values is not None and values.is_complex():
        return torch.view_as_real(values.conj() if values.is_conj() else values)
    return values


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    values = floats(tensor)
    return None if values is None else values.untyped_storage()


def has_finite_sum(value: Any) -> bool:
    """The fastest check. False proves nothing: finite values can add up to Inf."""
    if type(value) not in PLAIN or value.dtype not in _SCANNABLE:
        return False
    try:
        # A zero tensor, which forward-mode autograd makes, has no memory to read.
        return not is_zero_tensor(value) and math.isfinite(value.sum().item())
    except RuntimeError:  # a nested tensor, a layout with no sum, or no data
        return False


def scan(tensor: Tensor) -> int:
    """Return 0 for a finite tensor; otherwise NAN, or else the flags of its infinities."""
    if has_finite_sum(tensor):
        return 0
    values = floats(tensor)
    if values is None or values.numel() == 0:
        return 0
    if values.dtype not in _SCANNABLE:
        if "float8" not in str(values.dtype):
            return 0
        values = values.float()
    low, high = torch.aminmax(values)
    return scan_number(low.item()) | scan_number(high.item())


def scan_number(number: float) -> int:
    if math.isfinite(number):
        return 0
    return NAN if math.isnan(number) else POSITIVE_INF if number > 0 else NEGATIVE_INF


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """The shape; a nested tensor has only its length."""
    return (tensor.size(0),) if tensor.is_nested else tuple(tensor.shape)


def blocks_of(tensor: Tensor, size: int) -> Iterator[Tensor]:
    """The stored values in flat float64 blocks; complex ones by their magnitude."""
    values = stored(unwrapped(tensor))
    if values is not None and values.numel():
        flat = values.detach().reshape(-1)
        for block in flat.split(size if flat.is_cpu else len(flat)):
            block = block.abs() if block.is_complex() else block
            yield (block.cpu() if block.is_mps else block).double()


def count_examples(nest: Any) -> int | None:
    """The length of the first array in a batch."""
    if getattr(nest, "ndim", 0):
        return nest.size(0) if isinstance(nest, Tensor) else len(nest)
    parts = nest.values() if isinstance(nest, Mapping) else nest
    is_nest = isinstance(nest, Mapping | list | tuple)
    return next(filter(None, map(count_examples, parts)), None) if is_nest else None


def bad_examples(tensor: Tensor, count: int, may_be_flat: bool) -> tuple[int, ...]:
    """Which of `count` examples along the first axis hold NaN or Inf, if that axis is theirs."""
    tensor = unwrapped(tensor)
    if floats(tensor) is not tensor or tensor.element_size() == 1 or not tensor.ndim:
        return ()
    is_flat = may_be_flat and tensor.ndim <= 2 and len(tensor) % count == 0  # such as tokens
    if len(tensor) != count and not is_flat:
        return ()
    values = tensor.detach().reshape(count, -1)
    bad = values.isnan()  # first, since infinities beside it may be a mask's
    return tuple((bad if bad.any() else values.isinf()).any(1).nonzero()[:, 0].tolist())


def state_tensors(optimizer: Any) -> Iterator[tuple[Tensor, str, Tensor]]:
    """Each parameter with the name and value of each tensor like it in an optimizer's state."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, Tensor) and isinstance(state, Mapping):
            for name, value in state.items():
                if isinstance(value, Tensor) and value.ndim == parameter.ndim:
                    yield parameter, name, value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor)]


def leaves_of(value: Any) -> list[Any]:
    """The items of nested lists and tuples."""
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves_of(item)]
    return [value]
