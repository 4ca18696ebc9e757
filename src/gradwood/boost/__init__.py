"""The boosting engine: data, parameters, objectives and the model file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradwood.boost.dmatrix import DMatrix
    from gradwood.boost.dump import FeatureMap
    from gradwood.boost.learner import Learner
    from gradwood.boost.objectives import autograd_objective
    from gradwood.boost.prediction import PredictionType

__all__ = ["DMatrix", "FeatureMap", "Learner", "PredictionType", "autograd_objective"]

# Names load on first use, so that checking parameters doesn't import Numba.
_HOMES = {
    "DMatrix": "dmatrix",
    "FeatureMap": "dump",
    "Learner": "learner",
    "PredictionType": "prediction",
    "autograd_objective": "objectives",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
