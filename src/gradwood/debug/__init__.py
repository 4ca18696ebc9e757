"""Find the operation where a NaN was born."""

from gradwood.debug.blame import Blame, NonFiniteError
from gradwood.debug.conditions import (
    Always,
    BreakpointCondition,
    MagnitudeAbove,
    NodeIndex,
    OnInf,
    OnNaN,
    OnOperation,
)
from gradwood.debug.entries import IntermediateValue
from gradwood.debug.executors import (
    ElemOp,
    Executor,
    NumpyExecutor,
    ReduceOp,
    StepExecutor,
    TorchExecutor,
)
from gradwood.debug.log import Divergence, Log, first_divergence
from gradwood.debug.recorder import BreakpointError, Hit
from gradwood.debug.tracing import Trace, find_blame, trace

__all__ = [
    "Always",
    "Blame",
    "BreakpointCondition",
    "BreakpointError",
    "Divergence",
    "ElemOp",
    "Executor",
    "Hit",
    "IntermediateValue",
    "Log",
    "MagnitudeAbove",
    "NodeIndex",
    "NonFiniteError",
    "NumpyExecutor",
    "OnInf",
    "OnNaN",
    "OnOperation",
    "ReduceOp",
    "StepExecutor",
    "TorchExecutor",
    "Trace",
    "find_blame",
    "first_divergence",
    "trace",
]
