"""Epochs, steps and callbacks, for trees and nets alike."""

from gradwood.loop.callback import Callback, CallbackAction, CallbackContext
from gradwood.loop.callbacks.checkpoint import Checkpoint
from gradwood.loop.callbacks.csv_logger import CSVLogger
from gradwood.loop.callbacks.ema import EMA
from gradwood.loop.callbacks.logger import Logger
from gradwood.loop.callbacks.mlflow_logger import MLflowLogger
from gradwood.loop.callbacks.progress import Progress
from gradwood.loop.callbacks.schedule import Schedule
from gradwood.loop.callbacks.stopping import EarlyStopping, TimeLimit
from gradwood.loop.callbacks.tensorboard_logger import TensorBoardLogger
from gradwood.loop.history import MetricsTracker, TrainResult
from gradwood.loop.runner import run
from gradwood.loop.trainable import Evaluation, Trainable

__all__ = [
    "EMA",
    "CSVLogger",
    "Callback",
    "CallbackAction",
    "CallbackContext",
    "Checkpoint",
    "EarlyStopping",
    "Evaluation",
    "Logger",
    "MLflowLogger",
    "MetricsTracker",
    "Progress",
    "Schedule",
    "TensorBoardLogger",
    "TimeLimit",
    "TrainResult",
    "Trainable",
    "run",
]
