"""The health page's charts and text."""

import re
from collections.abc import Sequence

import numpy as np
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from gradwood.debug.health.span import Span
from gradwood.debug.record.blame import Blame
from gradwood.report.figures import Chart, Series, format_number
from gradwood.runtime.arrays import Array

_MAX_LAYERS = 24
_LINES_PER_CHART = 6
_POINTS_PER_LAYER = 60  # or else several noisy lines hide one another
_X = "iteration"


def render(
    spans: Sequence[Span],
    names: Sequence[str],
    resting: Sequence[tuple[int, int]],
    unmoved: Sequence[str],
    failure: str | None,
    blame: Blame | None,
) -> str:
    """`names` are those of the parameters in each span's norms."""
    updated = [span for span in spans if span.updates]
    squares = np.zeros((len(updated), len(names)))
    for row, span in zip(squares, updated, strict=True):
        row[: len(span.norms)] = np.square(span.norms)
    starts = [span.start for span in updated]
    counts = {
        name: sum(getattr(span, name) for span in spans)
        for name in ("updates", "clipped", "skipped")
    }
    charts = [_loss(spans), _total_norm(starts, squares), _resting(resting)]
    if counts["clipped"] or counts["skipped"]:
        charts.insert(2, _shares(spans))
    loaders = [PackageLoader("gradwood.debug.health", "."), PackageLoader("gradwood.report")]
    environment = Environment(
        loader=ChoiceLoader(loaders), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    losses = [span.loss_sum / span.losses for span in spans if span.losses]
    return environment.get_template("health.html").render(
        counts=counts,
        last_loss=format_number(losses[-1]) if losses else None,
        charts=[chart for chart in charts if any(np.size(series.x) for series in chart.series)],
        layers=_by_layer(starts, squares, names),
        unmoved=unmoved,
        failure=failure,
        blame=blame and blame.report(),
    )


def _line(x: Sequence[int], y: Sequence[float] | Array, name: str = "") -> Series:
    return Series(x, y, "line" if len(x) > 1 else "dots", name)


def _log_norm(squares: Array) -> Array:
    with np.errstate(divide="ignore"):  # a zero leaves no point
        return np.log10(squares.sum(axis=1)) / 2


def _loss(spans: Sequence[Span]) -> Chart:
    known = [span for span in spans if span.losses]
    line = _line([span.start for span in known], [span.loss_sum / span.losses for span in known])
    return Chart("Loss", "The mean of the finite losses near each iteration.", _X, "loss", [line])


def _total_norm(starts: Sequence[int], squares: Array) -> Chart:
    caption = "Before clipping, from each parameter's largest near that iteration."
    return Chart("Gradient norm", caption, _X, "log₁₀ norm", [_line(starts, _log_norm(squares))])


def _shares(spans: Sequence[Span]) -> Chart:
    tried = [span for span in spans if span.updates or span.skipped]
    size = max(len(tried) // 40, 1)  # single updates would give a comb of 0s and 100s
    groups = [tried[first : first + size] for first in range(0, len(tried), size)]
    totals = np.array([sum(span.updates + span.skipped for span in group) for group in groups])
    lines = []
    for name in ("clipped", "skipped"):
        counts = np.array([sum(getattr(span, name) for span in group) for group in groups])
        lines.append(_line([group[0].start for group in groups], 100 * counts / totals, name))
    caption = "An update is skipped if float16 overflows, or under on_nonfinite='skip'."
    return Chart("Clipped and skipped updates", caption, _X, "% of updates", lines)


def _resting(resting: Sequence[tuple[int, int]]) -> Chart:
    x, y = [x for x, _ in resting], [y for _, y in resting]
    series = [Series(x, y, "marked"), Series(x, [0] * len(x), "guide")]
    caption = "Of those that require a gradient, how many still had their first values."
    return Chart("Parameters that have not moved", caption, _X, "parameters", series)


def _by_layer(starts: Sequence[int], squares: Array, names: Sequence[str]) -> list[Chart]:
    layers = [name.rpartition(".")[0] or name for name in names]
    if len(set(layers)) > _MAX_LAYERS:  # take each numbered block as one
        layers = [re.sub(r"(\.\d+)\..*", r"\1", layer) for layer in layers]
    if (size := len(starts) // _POINTS_PER_LAYER) > 1:
        starts, squares = starts[::size], np.maximum.reduceat(squares, range(0, len(starts), size))
    lines = [
        _line(starts, _log_norm(squares[:, np.equal(layers, layer)]), layer)
        for layer in dict.fromkeys(layers)
    ]
    groups = [lines[at : at + _LINES_PER_CHART] for at in range(0, len(lines), _LINES_PER_CHART)]
    caption = "A layer with no line had a gradient of zero."
    return [
        Chart(
            " to ".join(dict.fromkeys((group[0].name, group[-1].name))),
            caption,
            _X,
            "log₁₀ norm",
            group,
        )
        for group in groups
    ]
