"""Fast boosted trees and neural nets for tables, under one training loop."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

__version__ = "0.2.0"

# Names load on first use, so that `import gradwood` costs nothing and needs no extra.
# __init__.pyi lists them again, for editors and type checkers.
_HOMES = {
    "fit": "auto",
    "load": "auto",
    "Model": "auto",
    "GradwoodClassifier": "auto.estimators",
    "GradwoodRegressor": "auto.estimators",
    "DMatrix": "boost",
    "FeatureMap": "boost",
    "Learner": "boost",
    "PredictionType": "boost",
    "autograd_objective": "boost",
    "Batch": "nets",
    "MetricsTracker": "loop",
    "TrainConfig": "nets",
    "Trainer": "nets",
    "TrainResult": "loop",
    "DataWarning": "auto",
    "GradwoodError": "runtime.errors",
    "MissingExtraError": "runtime.errors",
    "distributed": "runtime.cluster",
}
_PACKAGES = ("debug", "loop", "optim", "xgb")
_EXTRAS = {"auto.estimators": "sklearn", "nets": "torch"}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    """Leave out what needs an absent extra, or `help(gradwood)` would fail on it."""
    absent = [home for home, module in _EXTRAS.items() if find_spec(module) is None]
    usable = [name for name, home in _HOMES.items() if home not in absent]
    return sorted([*usable, *_PACKAGES, "__version__"])
