"""The three kinds of figure on a page.

Only a `Chart` goes through matplotlib, and only its numbers and axis labels, which are ours.
Users' text stays in the HTML, where it is escaped, wraps on a phone and finds a font.
"""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

SERIES_COLOURS = 6

# matplotlib draws in these stand-ins, which then become the page's variables for light and dark.
_STAND_INS = {
    name: f"#0102{number:02x}"
    for number, name in enumerate(["muted", "rule", *(f"c{i}" for i in range(SERIES_COLOURS))])
}
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "font.size": 10,
    "text.usetex": False,
    "text.parse_math": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.labelcolor": _STAND_INS["muted"],
    "grid.color": _STAND_INS["rule"],
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
    **{f"{axis}tick.color": _STAND_INS["muted"] for axis in "xy"},
}
_STROKES: dict[str, dict[str, Any]] = {
    "line": {"linewidth": 1.8},
    "marked": {"linewidth": 1.8, "marker": "o", "markersize": 4},
    "dots": {"linestyle": "", "marker": "o", "markersize": 4, "markeredgewidth": 0, "alpha": 0.45},
    "guide": {"linewidth": 1, "linestyle": "--"},
}


class Series(NamedTuple):
    x: ArrayLike
    y: ArrayLike
    stroke: Literal["line", "marked", "dots", "guide"]
    name: str = ""


@dataclass(frozen=True)
class Chart:
    kind: ClassVar[str] = "chart"
    title: str
    caption: str
    x_label: str
    y_label: str
    series: Sequence[Series]

    def coloured(self) -> list[tuple[Series, str]]:
        """Return each series with the name of its colour."""
        return [
            (series, "muted" if series.stroke == "guide" else f"c{index % SERIES_COLOURS}")
            for index, series in enumerate(self.series)
        ]

    def svg(self, salt: str) -> str:
        """Draw the chart. A different salt for each keeps the ids on a page apart."""
        from matplotlib import rc_context
        from matplotlib.backends.backend_svg import FigureCanvasSVG
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        text = io.StringIO()
        with rc_context({**_STYLE, "svg.hashsalt": salt}):  # type: ignore[arg-type,unused-ignore]
            figure = Figure(figsize=(4.2, 2.9), frameon=False)
            # Fixed margins and labels, and few ticks: measuring text is most of a figure's time.
            axes = figure.add_axes((0.17, 0.16, 0.79, 0.81), frameon=False)
            for series, colour in self.coloured():
                axes.plot(series.x, series.y, color=_STAND_INS[colour], **_STROKES[series.stroke])
            for axis, label, place in (
                (axes.xaxis, self.x_label, (0.5, -0.12)),
                (axes.yaxis, self.y_label, (-0.16, 0.5)),
            ):
                axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
                axis.set_major_formatter(lambda value, _: _tick(value))
                axis.set_label_text(label)
                axis.set_label_coords(*place)
            FigureCanvasSVG(figure).print_svg(text)
        return _for_page(text.getvalue())


@dataclass(frozen=True)
class Bars:
    kind: ClassVar[str] = "bars"
    title: str
    caption: str
    bars: Sequence[tuple[str, float]]

    def spans(self) -> list[tuple[str, float, float, float]]:
        """Return each bar's label, value, start and length, the last two in percent."""
        values = [0.0, *(value for _, value in self.bars)]
        low, scale = min(values), 100 / (max(values) - min(values) or 1)
        return [
            (label, value, (min(value, 0) - low) * scale, abs(value) * scale)
            for label, value in self.bars
        ]


@dataclass(frozen=True)
class Grid:
    """Counts of each true label (rows) and predicted label (columns)."""

    kind: ClassVar[str] = "grid"
    title: str
    caption: str
    labels: Sequence[str]
    counts: Sequence[Sequence[int]]


Figure = Chart | Bars | Grid


def format_number(value: float) -> str:
    """Return about four significant digits, without an exponent at everyday sizes."""
    if not np.isfinite(value):
        return "undefined"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _tick(value: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e12:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}"


def _for_page(document: str) -> str:
    drawing = document[document.index("<svg") :]
    drawing = re.sub(r"<metadata>.*?</metadata>|<style.*?</style>", "", drawing, flags=re.S)
    drawing = re.sub(r' xmlns(:\w+)?="[^"]*"|(?<=<g) id="[^"]*"|font-family: [^;"]*;?', "", drawing)
    drawing = re.sub(r"(\.\d\d)\d+(?=[ \"\n)])", r"\1", drawing)  # a hundredth of a point will do
    for name, stand_in in _STAND_INS.items():
        drawing = drawing.replace(stand_in, f"var(--{name})")
    return re.sub(r">\s+<", "><", drawing.replace("xlink:href", "href"))
