"""Where version 0.1.0's pickles of an estimator look for the CSVLogger among its callbacks."""

from gradwood.loop.csv_logger import CSVLogger

__all__ = ["CSVLogger"]
