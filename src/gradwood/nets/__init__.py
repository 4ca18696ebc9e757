"""Training for PyTorch models."""

from gradwood.runtime.errors import import_extra

import_extra("torch", "torch", "gradwood.Trainer")

from gradwood.loop import MetricsTracker, TrainResult  # noqa: E402
from gradwood.nets.config import TrainConfig  # noqa: E402
from gradwood.nets.data.batch import Batch  # noqa: E402
from gradwood.nets.trainer import Trainer  # noqa: E402

__all__ = ["Batch", "MetricsTracker", "TrainConfig", "TrainResult", "Trainer"]
