"""A Trainer's optimizers: checking them, and stepping several as one."""

import inspect
from collections.abc import Mapping
from typing import Any

from gradwood.runtime.errors import GradwoodError


class OptimizerGroup:
    """Optimizers over disjoint parameters, which all step on the same gradients."""

    def __init__(self, members: list[Any]) -> None:
        self.members = members

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.param_groups]

    def step(self) -> None:
        if any(map(needs_closure, self.members)):
            raise GradwoodError(
                "An optimizer that needs a closure, such as LBFGS, can't share a loss with "
                "others. Give each its own, with set_loss(fn, optimizer=...)."
            )
        for member in self.members:
            member.step()

    def state_dict(self) -> list[Any]:
        return [member.state_dict() for member in self.members]

    def load_state_dict(self, states: list[Any]) -> None:
        for member, state in zip(self.members, states, strict=True):
            member.load_state_dict(state)


def by_name(given: Any) -> dict[str, Any]:
    """Check one optimizer, or a list or mapping of them."""
    if not isinstance(given, Mapping):
        listed = given if isinstance(given, list | tuple) and given else [given]
        given = {f"optimizer_{index}": each for index, each in enumerate(listed)}
    holders: dict[int, str] = {}
    for name, optimizer in given.items() or [("", given)]:
        if not isinstance(getattr(optimizer, "param_groups", None), list):
            raise GradwoodError(
                f"The optimizer is a {type(optimizer).__name__}. Pass a gw.optim.SGD or a "
                "torch.optim optimizer, built on the same parameters, or a list of them."
            )
        for tensor in (tensor for group in optimizer.param_groups for tensor in group["params"]):
            if (holder := holders.setdefault(id(tensor), name)) != name:
                raise GradwoodError(
                    f"{holder} and {name} both hold a parameter of shape {list(tensor.shape)}. "
                    "Give each parameter to one optimizer."
                )
    return dict(given)


def as_one(members: list[Any]) -> Any:
    return OptimizerGroup(members) if members[1:] else members[0]


def members_of(optimizer: Any) -> list[Any]:
    return optimizer.members if isinstance(optimizer, OptimizerGroup) else [optimizer]


def needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def kind_of(optimizer: Any) -> str:
    kinds = map(type, members_of(optimizer))
    return " with ".join(f"{kind.__module__.partition('.')[0]}'s {kind.__name__}" for kind in kinds)
