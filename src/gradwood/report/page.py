"""Fills the templates."""

from functools import cache
from typing import TYPE_CHECKING

from gradwood.report import diagnostics
from gradwood.report.content import Report
from gradwood.report.figures import format_number

if TYPE_CHECKING:
    from jinja2 import Environment


def render_page(report: Report) -> str:
    """Return a complete HTML page that needs no script, font, image or network."""
    checks = diagnostics.prediction_figures(report.predictions) if report.predictions else []
    if report.survival:
        checks.append(diagnostics.survival_curves(report.survival))
    if report.curves:
        checks.append(diagnostics.learning_curves(report))
    importance = diagnostics.importance_bars(report) if report.importance else None
    effects = [diagnostics.effect_figure(effect) for effect in report.effects]
    page = _templates().get_template("page.html")
    words = [diagnostics.word_bars(column, words) for column, words in report.words.items()]
    predictions = report.predictions
    timeline = (
        predictions and predictions.times and diagnostics.over_time(predictions, predictions.times)
    )
    figures: dict[str, object] = {"checks": checks, "timeline": timeline, "importance": importance}
    figures["catching"] = report.lift and diagnostics.precision_recall(report.lift)
    return page.render(report=report, effects=effects, words=words, **figures)


def render_card(report: Report) -> str:
    """Return a short fragment for a notebook, which takes the notebook's own colours."""
    importance = diagnostics.importance_bars(report)
    return _templates().get_template("card.html").render(report=report, importance=importance)


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("gradwood.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = format_number
    return environment
