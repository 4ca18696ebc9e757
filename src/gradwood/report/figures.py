"""The three kinds of figure on a page.

The template draws them. matplotlib would add over a second, a third of a small table's whole run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gradwood.runtime.arrays import Array

# A chart's drawing is 210 high. Within it are the plotting area's left side, bottom and top.
_NARROW, _WIDE = 300, 800
_LEFT, _Y_RANGE = 52, (176, 8)
_DATE_STEPS = (
    *(("s", step) for step in (1, 5, 15)),
    *(("m", step) for step in (1, 5, 15, 60, 180, 360)),
    *(("D", step) for step in (1, 2, 7, 14)),
    *(("M", step) for step in (1, 3, 6)),
    *(("Y", step) for step in (1, 2, 5, 10, 20, 50, 100, 1000, 10**6)),
)


class Series(NamedTuple):
    x: ArrayLike
    y: ArrayLike
    stroke: Literal["line", "marked", "dots", "guide"]
    name: str = ""


class PlottedSeries(NamedTuple):
    series: Series
    colour: str
    points: list[tuple[float, float]]


class ChartLayout(NamedTuple):
    """A chart in the drawing's own units. A tick is a place and its label."""

    width: int
    across: tuple[int, int]
    up: tuple[int, int]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[PlottedSeries]


class _Scale:
    """Maps the range of some values, with a small margin, onto one side of the plotting area."""

    def __init__(self, values: Array, start: int, end: int) -> None:
        low, high = (values.min(), values.max()) if values.size else (0, 1)
        margin = max(0.04 * (high - low), 1e-9 * abs(low)) or 1
        self._range, self._side = (low - margin, high + margin), (start, end)

    def place(self, values: ArrayLike) -> list[float]:
        return np.interp(np.asarray(values, float), self._range, self._side).round(1).tolist()

    def ticks(self) -> list[tuple[float, str]]:
        """Return up to six round numbers."""
        low, high = self._range
        unit = 10.0 ** math.floor(math.log10((high - low) / 5.5))
        step = next(unit * m for m in (1, 2, 5, 10, 20) if (high - low) / (unit * m) <= 5.5)
        values = [step * i for i in range(math.ceil(low / step), math.floor(high / step) + 1)]
        return list(zip(self.place(values), map(_tick, values), strict=True))

    def date_ticks(self) -> list[tuple[float, str]]:
        """Return up to seven round dates, on a scale of seconds since 1970."""
        ends = np.array(self._range).astype("datetime64[s]")
        for unit, step in _DATE_STEPS:
            first, last = ends.astype(f"datetime64[{unit}]").astype(np.int64)
            if last // step - first // step <= 7:
                break
        dates = (np.arange(first // step + 1, last // step + 1) * step).astype(
            f"datetime64[{unit}]"
        )
        labels = [str(date).replace("T", " ") for date in dates]
        places = self.place(dates.astype("datetime64[s]").astype(np.int64))
        return list(zip(places, labels, strict=True))


class _LogScale(_Scale):
    def __init__(self, values: Array, start: int, end: int) -> None:
        super().__init__(np.log10(values), start, end)

    def place(self, values: ArrayLike) -> list[float]:
        return super().place(np.log10(np.asarray(values, float)))

    def ticks(self) -> list[tuple[float, str]]:
        """Return powers of ten, and their multiples if there is room."""
        low, high = self._range
        multiples = (1,) if high - low > 3 else (1, 3) if high - low > 2 else (1, 2, 5)
        powers = range(math.floor(low), math.ceil(high), math.ceil((high - low) / 6))
        values = [m * 10.0**power for power in powers for m in multiples]
        values = [value for value in values if low <= math.log10(value) <= high]
        return list(zip(self.place(values), map(_tick, values), strict=True))


@dataclass(frozen=True)
class Chart:
    kind: ClassVar[str] = "chart"
    colours: ClassVar[int] = 6
    title: str
    caption: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    has_dates: bool = False  # whether x is seconds since 1970
    is_wide: bool = False
    is_log: bool = False  # on both axes

    def layout(self) -> ChartLayout:
        lines = [np.array([series.x, series.y], float) for series in self.series]
        lines = [line[:, np.isfinite(line).all(axis=0)] for line in lines]
        every_x, every_y = np.concatenate(lines, axis=1)
        width = _WIDE if self.is_wide else _NARROW
        sides = _LEFT, width - 10
        scale = _LogScale if self.is_log else _Scale
        across, up = scale(every_x, *sides), scale(every_y, *_Y_RANGE)
        marks = [
            PlottedSeries(
                series,
                "muted" if series.stroke == "guide" else f"c{index % self.colours}",
                list(zip(across.place(x), up.place(y), strict=True)),
            )
            for index, (series, (x, y)) in enumerate(zip(self.series, lines, strict=True))
        ]
        x_ticks = across.date_ticks() if self.has_dates else across.ticks()
        return ChartLayout(width, sides, _Y_RANGE, x_ticks, up.ticks(), marks)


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

    def written(self, value: float) -> str:
        """Return a bar's value to the same decimal place as the longest's, so that they line up."""
        longest = max(abs(length) for _, length in self.bars)
        if not 1e-4 <= longest < 1e15:
            return format_number(value)
        return f"{value:z,.{max(0, 2 - math.floor(math.log10(longest)))}f}"


@dataclass(frozen=True)
class Heatmap:
    """Counts of each true label (rows) and predicted label (columns)."""

    kind: ClassVar[str] = "grid"
    title: str
    caption: str
    labels: Sequence[str]
    counts: Sequence[Sequence[int]]


Figure = Chart | Bars | Heatmap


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
