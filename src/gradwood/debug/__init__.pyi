from .executors import (
    ElemOp,
    Executor,
    NumpyExecutor,
    ReduceOp,
    StepExecutor,
    TorchExecutor,
)
from .health.history import Health
from .integrations.hugging_face import HuggingFaceGuard
from .integrations.lightning import LightningGuard
from .record.blame import Blame, NonFiniteError
from .record.conditions import (
    Always,
    BreakpointCondition,
    MagnitudeAbove,
    NodeIndex,
    OnInf,
    OnNaN,
    OnOperation,
)
from .record.divergence import first_divergence
from .record.entries import IntermediateValue
from .record.log import Divergence, Log
from .record.recorder import BreakpointError, Hit
from .steps.guarding import Guard, guard
from .steps.replaying import replay
from .tracing import Trace, find_blame, trace

__all__ = [
    "Always",
    "Blame",
    "BreakpointCondition",
    "BreakpointError",
    "Divergence",
    "ElemOp",
    "Executor",
    "Guard",
    "Health",
    "Hit",
    "HuggingFaceGuard",
    "IntermediateValue",
    "LightningGuard",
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
    "guard",
    "replay",
    "trace",
]
