"""Tensor operations behind one interface, and the wrapper that steps through them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, Protocol, runtime_checkable

import numpy as np

from gradwood.debug.record.conditions import Predicate
from gradwood.debug.record.entries import IntermediateValue
from gradwood.debug.record.recorder import MAX_ENTRIES, Action, Hit, Recorder
from gradwood.runtime.errors import GradwoodError, import_extra


class ElemOp(Enum):
    """Element-wise operations. The first three take one operand, and the rest two."""

    RELU = "Relu"
    SIGMOID = "Sigmoid"
    ONE_MINUS = "OneMinus"
    ADD = "Add"
    SUBTRACT = "Subtract"
    MULTIPLY = "Multiply"
    DIVIDE = "Divide"
    MIN = "Min"
    MAX = "Max"
    EQ = "Eq"
    LT = "Lt"
    GT = "Gt"
    LTE = "Lte"
    GTE = "Gte"
    OR_MAX = "OrMax"
    OR_PROB_SUM = "OrProbSum"
    NAND = "Nand"
    NOR = "Nor"
    XOR = "Xor"


class ReduceOp(Enum):
    """Reductions over axes."""

    SUM = "Sum"
    MAX = "Max"
    MIN = "Min"
    MEAN = "Mean"
    PRODUCT = "Product"


@runtime_checkable
class Executor(Protocol):
    """Anything that runs these four kinds of operation."""

    def einsum(self, spec: str, inputs: Sequence[Any]) -> Any: ...

    def elem_op(self, op: ElemOp, x: Any) -> Any: ...

    def elem_op_binary(self, op: ElemOp, x: Any, y: Any) -> Any: ...

    def reduce(self, op: ReduceOp, x: Any, axes: Sequence[int]) -> Any: ...


# Each formula takes NumPy or PyTorch as `xp`, so that the two executors can't drift apart.
_UNARY: dict[ElemOp, Callable[..., Any]] = {
    ElemOp.RELU: lambda xp, x: np.maximum(x, 0) if xp is np else xp.relu(x),
    ElemOp.SIGMOID: lambda xp, x: 1 / (1 + np.exp(-x)) if xp is np else xp.sigmoid(x),
    ElemOp.ONE_MINUS: lambda xp, x: 1 - x,
}
_BINARY: dict[ElemOp, Callable[..., Any]] = {
    ElemOp.ADD: lambda xp, x, y: x + y,
    ElemOp.SUBTRACT: lambda xp, x, y: x - y,
    ElemOp.MULTIPLY: lambda xp, x, y: x * y,
    ElemOp.DIVIDE: lambda xp, x, y: x / y,
    ElemOp.MIN: lambda xp, x, y: xp.minimum(x, y),
    ElemOp.MAX: lambda xp, x, y: xp.maximum(x, y),
    ElemOp.EQ: lambda xp, x, y: (x == y) | (abs(x - y) < 1e-10),
    ElemOp.LT: lambda xp, x, y: x < y,
    ElemOp.GT: lambda xp, x, y: x > y,
    ElemOp.LTE: lambda xp, x, y: x <= y,
    ElemOp.GTE: lambda xp, x, y: x >= y,
    ElemOp.OR_MAX: lambda xp, x, y: xp.maximum(x, y),
    ElemOp.OR_PROB_SUM: lambda xp, x, y: x + y - x * y,
    ElemOp.NAND: lambda xp, x, y: 1 - x * y,
    ElemOp.NOR: lambda xp, x, y: 1 - xp.maximum(x, y),
    ElemOp.XOR: lambda xp, x, y: x + y - 2 * x * y,
}
_REDUCTIONS = {
    ReduceOp.SUM: "sum",
    ReduceOp.MAX: "amax",
    ReduceOp.MIN: "amin",
    ReduceOp.MEAN: "mean",
    ReduceOp.PRODUCT: "prod",
}


class _ArrayExecutor(ABC):
    _xp: Any

    @abstractmethod
    def _floats(self, x: Any, like: Any = None) -> Any:
        """`x` as a floating-point tensor; if it is not one yet, of the type of `like`."""

    def einsum(self, spec: str, inputs: Sequence[Any]) -> Any:
        operands = [self._floats(x) for x in inputs]
        try:
            with np.errstate(all="ignore"):
                return self._floats(self._xp.einsum(spec, *operands))
        except (RuntimeError, ValueError) as error:
            shapes = [tuple(x.shape) for x in operands]
            raise GradwoodError(f"einsum({spec}) can't take shapes {shapes}: {error}") from error

    def elem_op(self, op: ElemOp, x: Any) -> Any:
        if op not in _UNARY:
            raise GradwoodError(
                f"{op} is not a unary ElemOp. For two operands, use elem_op_binary."
            )
        with np.errstate(all="ignore"):
            return self._floats(_UNARY[op](self._xp, self._floats(x)))

    def elem_op_binary(self, op: ElemOp, x: Any, y: Any) -> Any:
        if op not in _BINARY:
            raise GradwoodError(f"{op} is not a binary ElemOp. For one operand, use elem_op.")
        x, y = self._floats(x, y), self._floats(y, x)
        if x.ndim and y.ndim and x.shape != y.shape:
            raise GradwoodError(
                f"{op} needs equal shapes or a scalar, not {tuple(x.shape)} and {tuple(y.shape)}."
            )
        with np.errstate(all="ignore"):
            return self._floats(_BINARY[op](self._xp, x, y), x if x.ndim else y)

    def reduce(self, op: ReduceOp, x: Any, axes: Sequence[int]) -> Any:
        if op not in _REDUCTIONS:
            raise GradwoodError(f"{op} is not a ReduceOp.")
        x = self._floats(x)
        dropped = {axis % x.ndim for axis in axes if -x.ndim <= axis < x.ndim}
        if len(dropped) != len(axes):
            raise GradwoodError(
                f"Axes {list(axes)} must be distinct axes of a tensor of shape {tuple(x.shape)}."
            )
        with np.errstate(all="ignore"):
            for axis in sorted(dropped, reverse=True):  # torch.prod takes one axis at a time
                x = getattr(self._xp, _REDUCTIONS[op])(x, axis)
        return self._floats(x)


class NumpyExecutor(_ArrayExecutor):
    """Runs the operations on NumPy arrays."""

    _xp = np

    def _floats(self, x: Any, like: Any = None) -> Any:
        if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fc":
            return np.asarray(x)
        floating = isinstance(like, np.ndarray) and like.dtype.kind == "f"
        return np.asarray(x, like.dtype if floating else np.float64)


class TorchExecutor(_ArrayExecutor):
    """Runs the operations on PyTorch tensors, with autograd."""

    def __init__(self) -> None:
        self._xp = import_extra("torch", "torch", "TorchExecutor")

    def _floats(self, x: Any, like: Any = None) -> Any:
        torch = self._xp
        if isinstance(x, torch.Tensor | np.ndarray):
            x = torch.as_tensor(x)
            if x.is_floating_point() or x.is_complex():
                return x
        if isinstance(like, torch.Tensor) and like.is_floating_point():
            return torch.as_tensor(x, dtype=like.dtype, device=like.device)
        return torch.as_tensor(x, dtype=torch.get_default_dtype())


class StepExecutor(Recorder):
    """Wraps an executor, returns its results unchanged, and logs those that meet a condition."""

    def __init__(
        self,
        inner: Executor,
        *conditions: Predicate,
        action: Action = "log",
        max_entries: int = MAX_ENTRIES,
    ) -> None:
        super().__init__(*conditions, action=action, max_entries=max_entries)
        self.inner = inner

    def einsum(self, spec: str, inputs: Sequence[Any]) -> Any:
        step = self._next_step()
        return self._record(step, f"einsum({spec})", inputs, self.inner.einsum(spec, inputs))

    def elem_op(self, op: ElemOp, x: Any) -> Any:
        step = self._next_step()
        output = self.inner.elem_op(op, x)
        return self._record(step, f"elem_op({op.value})", (x,), output)

    def elem_op_binary(self, op: ElemOp, x: Any, y: Any) -> Any:
        step = self._next_step()
        output = self.inner.elem_op_binary(op, x, y)
        return self._record(step, f"elem_op_binary({op.value})", (x, y), output)

    def reduce(self, op: ReduceOp, x: Any, axes: Sequence[int]) -> Any:
        step = self._next_step()
        output = self.inner.reduce(op, x, axes)
        return self._record(step, f"reduce({op.value})", (x,), output)

    def _record(self, step: int, operation: str, inputs: Sequence[Any], output: Any) -> Any:
        if self._should_record(step, operation):
            entry = IntermediateValue.from_tensor(step, operation, output)
            self._record_hits([Hit(entry, tuple(inputs), output)])
        return output
