from . import debug, loop, mlflow, optim, xgb
from .auto.fit import fit
from .auto.model.model import Model, load
from .auto.sklearn import GradwoodClassifier, GradwoodRegressor
from .boost.data.dmatrix import DMatrix
from .boost.engine.predict import PredictionType
from .boost.formats.xgboost.dump import FeatureMap
from .boost.learner import Learner
from .boost.objectives.autograd import autograd_objective
from .loop import MetricsTracker, TrainResult
from .nets import Batch, TrainConfig, Trainer
from .runtime.distributed.cluster import distributed
from .runtime.errors import DataWarning, GradwoodError, MissingExtraError

__version__: str

__all__ = [
    "Batch",
    "DMatrix",
    "DataWarning",
    "FeatureMap",
    "GradwoodClassifier",
    "GradwoodError",
    "GradwoodRegressor",
    "Learner",
    "MetricsTracker",
    "MissingExtraError",
    "Model",
    "PredictionType",
    "TrainConfig",
    "TrainResult",
    "Trainer",
    "autograd_objective",
    "debug",
    "distributed",
    "fit",
    "load",
    "loop",
    "mlflow",
    "optim",
    "xgb",
]
