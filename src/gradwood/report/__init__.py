"""Plain data in, one HTML file out."""

from gradwood.report.content import (
    ColumnReading,
    Effect,
    Lift,
    Predictions,
    Report,
    Score,
    Segment,
    Times,
    TrialLine,
    Word,
)
from gradwood.report.figures import format_number
from gradwood.report.page import render_card, render_page

__all__ = [
    "ColumnReading",
    "Effect",
    "Lift",
    "Predictions",
    "Report",
    "Score",
    "Segment",
    "Times",
    "TrialLine",
    "Word",
    "format_number",
    "render_card",
    "render_page",
]
