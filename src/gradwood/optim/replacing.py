"""Replacing some of an optimizer's parameters."""

from collections.abc import Mapping
from typing import Any

from gradwood.loop.torch_internals import LBFGS_SIZE_CACHE
from gradwood.optim.sgd import SGD


def replace_parameters(optimizer: Any, replacements: Mapping[Any, Any]) -> None:
    """A new parameter keeps the old one's group and name, and starts with no momentum."""
    for group in optimizer.param_groups:
        group["params"][:] = [replacements.get(p, p) for p in group["params"]]
    if isinstance(optimizer, SGD):
        for name, parameter in optimizer._parameters.items():
            if parameter in replacements:
                optimizer._parameters[name] = replacements[parameter]
                optimizer.state.pop(name, None)
    elif hasattr(optimizer, LBFGS_SIZE_CACHE):  # LBFGS has one state for all parameters
        setattr(optimizer, LBFGS_SIZE_CACHE, None)
        optimizer.state.clear()
    else:
        for old in replacements.keys() - set(replacements.values()):
            getattr(optimizer, "state", {}).pop(old, None)
