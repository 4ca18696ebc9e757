"""Scores of predictions, for trees and nets alike."""

from gradwood.metrics.labels import Labels
from gradwood.metrics.table import METRICS, Metric, get_metric

__all__ = ["METRICS", "Labels", "Metric", "get_metric"]
