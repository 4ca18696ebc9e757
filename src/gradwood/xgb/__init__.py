"""XGBoost's Python names: `from gradwood import xgb` in place of `import xgboost as xgb`."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from gradwood.xgb import callback, collective, interpret, objective
from gradwood.xgb.config import config_context, get_config, set_config
from gradwood.xgb.core import (
    Booster,
    DataIter,
    DMatrix,
    ExtMemQuantileDMatrix,
    QuantileDMatrix,
    build_info,
)
from gradwood.xgb.plotting import plot_importance, plot_tree, to_graphviz
from gradwood.xgb.training import cv, train

if TYPE_CHECKING:
    from gradwood.xgb.sklearn import (
        XGBClassifier,
        XGBModel,
        XGBRanker,
        XGBRegressor,
        XGBRFClassifier,
        XGBRFRegressor,
    )

#: The XGBoost release whose interface this is, for code that branches on it.
__version__ = "3.4.1"

__all__ = [
    "Booster",
    "DMatrix",
    "DataIter",
    "ExtMemQuantileDMatrix",
    "QuantileDMatrix",
    "XGBClassifier",
    "XGBModel",
    "XGBRFClassifier",
    "XGBRFRegressor",
    "XGBRanker",
    "XGBRegressor",
    "build_info",
    "callback",
    "collective",
    "config_context",
    "cv",
    "get_config",
    "interpret",
    "objective",
    "plot_importance",
    "plot_tree",
    "set_config",
    "to_graphviz",
    "train",
]


def __getattr__(name: str) -> Any:
    """Import scikit-learn, which is slow and optional, only when an estimator is asked for."""
    if name != "sklearn" and name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    estimators = import_module(f"{__name__}.sklearn")
    return estimators if name == "sklearn" else getattr(estimators, name)


def __dir__() -> list[str]:
    """Leave out the estimators without scikit-learn, or `help(xgb)` would fail on them."""
    return sorted({*globals(), *(__all__ if find_spec("sklearn") else ())})
