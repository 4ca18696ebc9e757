from gradwood import debug, loop, optim, xgb
from gradwood.auto import DataWarning, Model, fit, load
from gradwood.auto.estimators import GradwoodClassifier, GradwoodRegressor
from gradwood.boost import DMatrix, FeatureMap, Learner, PredictionType, autograd_objective
from gradwood.loop import MetricsTracker, TrainResult
from gradwood.nets import Batch, TrainConfig, Trainer
from gradwood.runtime.cluster import distributed
from gradwood.runtime.errors import GradwoodError, MissingExtraError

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
    "optim",
    "xgb",
]
