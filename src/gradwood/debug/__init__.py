"""Find the operation where a NaN was born."""

from gradwood.debug.executors import (
    ElemOp,
    Executor,
    NumpyExecutor,
    ReduceOp,
    StepExecutor,
    TorchExecutor,
)
from gradwood.debug.record.blame import Blame, NonFiniteError
from gradwood.debug.record.conditions import (
    Always,
    BreakpointCondition,
    MagnitudeAbove,
    NodeIndex,
    OnInf,
    OnNaN,
    OnOperation,
)
from gradwood.debug.record.entries import IntermediateValue
from gradwood.debug.record.log import Divergence, Log, first_divergence
from gradwood.debug.record.recorder import BreakpointError, Hit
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
