"""The Booster, the matrices and the error, under the module name that XGBoost gives them."""

from typing import Any

from gradwood import __version__
from gradwood.runtime.errors import GradwoodError
from gradwood.xgb._core.batches import DataIter
from gradwood.xgb._core.booster import Booster
from gradwood.xgb._core.matrices import DMatrix, ExtMemQuantileDMatrix, QuantileDMatrix

__all__ = [
    "Booster",
    "DMatrix",
    "DataIter",
    "ExtMemQuantileDMatrix",
    "QuantileDMatrix",
    "XGBoostError",
    "build_info",
]

XGBoostError = GradwoodError


def build_info() -> dict[str, Any]:
    """Return which of XGBoost's optional parts are present, and gradwood's version."""
    absent = ("DEBUG", "USE_CUDA", "USE_DLOPEN_NCCL", "USE_FEDERATED", "USE_NCCL", "USE_OPENMP")
    return {**dict.fromkeys((*absent, "USE_RMM"), False), "gradwood": __version__}
