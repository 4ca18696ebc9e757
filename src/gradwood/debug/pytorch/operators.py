"""What the tracer needs to know about each of PyTorch's operators."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gradwood.debug.torch_internals import SCHEMA, OpOverload, raw_operator


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ALLOCATIONS = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
# Their first argument gives only a shape or a destination.
_IGNORE_FIRST = _names(
    """copy fill zero normal uniform bernoulli random exponential cauchy log_normal geometric
    zeros_like ones_like full_like rand_like randn_like new_zeros new_ones new_full"""
)
_ALWAYS_FINITE = _names("bernoulli zero zeros zeros_like new_zeros ones ones_like new_ones rand")
_CASTS = _names("_to_copy to copy clone contiguous type_as _pin_memory lift_fresh_copy")
# They rearrange values and compute none, so they can be run again on labels in place of values.
_MOVES = _names(
    """cat stack index _unsafe_index index_select gather take masked_select embedding where
    masked_fill masked_scatter index_put _index_put_impl index_fill index_copy scatter
    select_scatter slice_scatter diagonal_scatter select_backward slice_backward flip roll repeat
    tril triu diag_embed constant_pad_nd reshape flatten"""
)
_CONSTANTS = _names("full full_like new_full fill scalar_tensor")
_ASSIGNMENTS = _names("copy fill index_put _index_put_impl")
_COMPARISONS = _names("equal allclose")
_SIGN_CHANGES = _names("neg sub rsub add mul div abs")
_BATCH_NORMS = _names("native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm")
_UNMARKED_VIEWS = _names("_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk")


@dataclass(frozen=True, slots=True)
class Operator:
    func: Any  # kept alive, so that its id is not reused
    run: Callable[..., Any]
    name: str  # as users read it: "aten.log_"
    base: str  # without namespace, in-place mark or foreach prefix: "log"
    is_step: bool = True  # it computes or writes values, and so takes an index
    may_copy: bool = False  # a view or a copy, as the strides decide
    allocates: bool = False
    carries: bool = False  # not a step, but it can start or pass on an origin
    compares: bool = False  # not a step, and it gives Python a truth value
    always_finite: bool = False
    copies: bool = False  # its result holds only zeros and its first argument's values
    scales: bool = False  # `x.mul_(y)`, which keeps a finite x finite if y is a fraction
    simple: bool = False  # if its result is finite, nothing else needs noting
    written: tuple[tuple[int, str], ...] = ()  # positions and names of the arguments it changes
    unread: frozenset[int | str] = frozenset()  # those of the arguments whose values it ignores
    listwise: bool = False  # foreach and fused: item i of each list belongs together
    pointwise: bool = False
    rearranges: bool = False
    computes: bool = True  # False for moves, casts and constants, which bad data passes unblamed
    constant: bool = False
    assigns: bool = False
    changes_sign: bool = False


def describe(func: Any) -> Operator:
    schema = getattr(func, SCHEMA, None)
    if schema is None:  # a higher-order operator, such as torch.cond
        return Operator(func, func, func.name(), func.name())
    namespace, _, short = schema.name.partition("::")
    name, base = f"{namespace}.{short}", short.removeprefix("_foreach_").removesuffix("_")
    if base in _ALLOCATIONS:
        return Operator(func, func, name, base, is_step=False, allocates=True, carries=True)

    arguments = list(enumerate(schema.arguments))
    written = [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]
    if base in _BATCH_NORMS:  # their schemas don't declare it
        written = [(i, a.name) for i, a in arguments if a.name.startswith("running_")]
    unread: set[int | str] = {a.name for _, a in arguments if a.is_out}
    if base in _IGNORE_FIRST and (written or base.endswith("_like") or base.startswith("new_")):
        unread.add(0)
    is_view = func.is_view or base in _UNMARKED_VIEWS or torch.Tag.inplace_view in func.tags
    gives_tensors = written or any("Tensor" in str(result.type) for result in schema.returns)
    rearranges = base in _MOVES and "reduce" not in schema.overload_name
    may_copy = func.is_view and base in ("to", "contiguous", "reshape", "flatten", "type_as")
    return Operator(
        func,
        raw_operator(func) if type(func) is OpOverload else func,
        name,
        base,
        is_step=bool(gives_tensors) and not is_view and namespace != "profiler",
        may_copy=may_copy,
        carries=may_copy or base in ("lift_fresh", "_local_scalar_dense", "item", *_COMPARISONS),
        compares=base in _COMPARISONS,
        always_finite=base in _ALWAYS_FINITE,
        copies=short in ("clone", "select_backward", "slice_backward"),
        scales=short == "mul_",
        simple=not unread and (not written or short.endswith("_")) and len(written) <= 1,
        written=tuple(written),
        unread=frozenset(unread),
        listwise=short.startswith(("_foreach_", "_fused_", "_amp_foreach_")),
        pointwise=not rearranges and (torch.Tag.pointwise in func.tags or base in _CASTS),
        rearranges=rearranges,
        computes=base == "embedding" or not (rearranges or base in _CASTS | _CONSTANTS),
        constant=base in _CONSTANTS or base in ("masked_fill", "index_fill", "constant_pad_nd"),
        assigns=base in _ASSIGNMENTS,
        changes_sign=base in _SIGN_CHANGES,
    )
