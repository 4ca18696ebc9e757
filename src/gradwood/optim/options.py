"""The records that describe SGD."""

from dataclasses import dataclass
from typing import Any


@dataclass
class SGDOptions:
    """The options of `torch.optim.SGD`. A plain record: `SGD` checks the values."""

    lr: float
    momentum: float = 0
    dampening: float = 0
    weight_decay: float = 0
    nesterov: bool = False


@dataclass
class SGDParamGroup:
    """Parameters with options of their own, or with the optimizer's if `options` is None."""

    named_parameters: Any
    options: SGDOptions | None = None


@dataclass
class SGDParamState:
    """What is remembered about a parameter from its first step with momentum on."""

    momentum_buffer: Any
