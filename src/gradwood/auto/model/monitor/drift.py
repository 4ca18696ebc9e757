"""Compares new rows with a model's profile of training."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from gradwood.auto.data.encoder import Encoding
from gradwood.auto.model.monitor.profile import GAPS, OTHERS, USUAL, Histogram, Profile
from gradwood.matrix.forms import Matrix, is_sparse, take_rows
from gradwood.runtime.arrays import Array
from gradwood.tables import Column

DEFAULT_LIMIT = 0.25  # of the population stability index
_GLANCE_CELLS, _MIN_GLANCE_ROWS, _MAX_GLANCE_ROWS = 20_000, 50, 500
_GROSS_SHARE, _GROSS_FACTOR = 0.8, 8


class _Shift(NamedTuple):
    """`psi` is 0 unless chance can't explain the difference."""

    psi: float
    finding: str
    is_total: bool = False  # a part of the values has vanished, however small it was


class Comparison:
    """Counts batches of encoded rows in the bins of a profile."""

    def __init__(self, profile: Profile, encoding: Encoding) -> None:
        self._profile, self._columns = profile, {column.name: column for column in encoding.inputs}
        self._counts: dict[str | int, Any] = defaultdict(int)
        self._glances: dict[str, list[Array]] = defaultdict(list)
        self.rows = 0

    def add(self, x: Matrix, exposures: Array | None, predictions: Array) -> None:
        self.rows += len(predictions)
        for name, histogram in self._profile.columns.items():
            self._counts[name] += histogram.count(histogram.values_in(x, exposures))
        for index, histogram in enumerate(self._profile.predictions):
            self._counts[index] += histogram.count(predictions)

    def findings(self, limit: float) -> dict[str, Any]:
        """Return what `Model.drift` does."""

        def record(shifts: list[_Shift]) -> dict[str, Any]:
            worst = max(shifts, key=lambda shift: (shift.is_total, shift.psi))
            moved = worst.is_total or worst.psi > limit
            return {
                "psi": round(worst.psi, 4),
                "moved": moved,
                "finding": worst.finding if moved else None,
            }

        columns = {
            name: record(_shifts(histogram, self._counts[name], self._columns[name]))
            for name, histogram in self._profile.columns.items()
        }
        references = enumerate(self._profile.predictions)
        records = (record(_shifts(it, self._counts[index], None)) for index, it in references)
        predictions = min(records, key=lambda each: each["psi"])
        moved = sorted(
            (name for name in columns if columns[name]["moved"]),
            key=lambda name: -columns[name]["psi"],
        )
        facts = {"rows": self.rows, "limit": limit, "drifted": bool(moved) or predictions["moved"]}
        return facts | {"moved": moved, "columns": columns, "predictions": predictions}

    def glance(self, x: Matrix, exposures: Array | None) -> None:
        """Keep a few of a batch's rows, for `gross_changes`."""
        histograms = self._profile.columns
        size = np.clip(_GLANCE_CELLS // max(1, len(histograms)), _MIN_GLANCE_ROWS, _MAX_GLANCE_ROWS)
        if x.shape[0] < _MIN_GLANCE_ROWS or is_sparse(x) or self.rows > 20 * size:
            return
        rows = np.linspace(0, x.shape[0] - 1, min(size, x.shape[0])).astype(np.intp)
        x, exposures = take_rows(x, rows), None if exposures is None else exposures[rows]
        self.rows += x.shape[0]
        for name, histogram in histograms.items():
            self._glances[name].append(histogram.values_in(x, exposures))

    def gross_changes(self) -> dict[str, str]:
        """Return a warning for each column that looks broken. A segment of the rows gets none."""
        warnings = {}
        for name, parts in self._glances.items():
            if problem := _gross_change(
                self._profile.columns[name], np.concatenate(parts), self._columns[name]
            ):
                warnings[name] = f"Column {name!r} {problem}. Check how it was made."
        return warnings


def _gross_change(histogram: Histogram, values: Array, column: Column) -> str | None:
    total, gaps = sum(histogram.counts), np.isnan(values)
    share, before = gaps.mean(), histogram.counts[GAPS] / total
    if share >= _GROSS_SHARE > 2 * before:
        return _gap_finding(histogram, before, share)
    if gaps.all() or not column.is_numeric or column.axis(column.features[0]).offset:
        return None
    inner = histogram.edges[1:-1]
    if not (others := values[~gaps & (values != 0)]).size:
        # Whole segments may well have 0 for a flag or a small count.
        is_varied = len(inner) >= 4 and (
            histogram.usual != 0 or histogram.counts[USUAL] < 0.8 * total
        )
        return "is 0 throughout, and varied in training" if is_varied else None
    if len(inner) >= 4 and inner[0] > 0:
        low, middle, high = np.quantile(others, [0.05, 0.5, 0.95])
        usual = inner[len(inner) // 2]
        is_smaller = high < inner[0] and _GROSS_FACTOR * middle < usual
        if is_smaller or (low > inner[-1] and middle > _GROSS_FACTOR * usual):
            return (
                f"is typically {middle:.3g}, against {usual:.3g} in training, as if in other units"
            )
    return None


def _gap_finding(histogram: Histogram, before: float, now: float) -> str:
    state = "empty or unknown" if histogram.is_categorical else "empty"
    return f"is {state} in {now:.0%} of the rows, against {before:.0%} in training"


def _shifts(histogram: Histogram, counts: Array, column: Column | None) -> list[_Shift]:
    """Compare the gaps, the usual value and the others apart, so that none hides another."""
    both = np.array([histogram.counts, counts], np.float64)
    shifts = []
    for place in (GAPS, USUAL):
        parts = np.column_stack([both[:, place], both[:, place + 1 :].sum(axis=1)])
        before, now = parts[:, 0] / np.maximum(parts.sum(axis=1), 1)
        finding = _gap_finding(histogram, before, now)
        if place == USUAL and histogram.usual is not None and column is not None:
            value = _value_name(column, histogram, histogram.usual)
            finding = f"is {value} in {now:.0%} of its values, against {before:.0%} in training"
        shifts.append(_Shift(psi := _stability(parts), finding, bool(psi and now == 1)))
    bins = both[:, OTHERS:]
    before, now = bins / np.maximum(bins.sum(axis=1, keepdims=True), 1)
    top = int((now - before).argmax())
    where = _bin_name(column, histogram, top)
    finding = f"is {where} in {now[top]:.0%} of its values, against {before[top]:.0%} in training"
    return [*shifts, _Shift(psi := _stability(bins), finding, bool(psi and now[top] == 1))]


def _stability(counts: Array) -> float:
    """Return the PSI of two rows of counts, or 0 if a G-test finds that chance explains it.

    Chance passes the test about once in 100,000 times, so that a wide table raises no false alarm.
    """
    counts = counts[:, counts.any(axis=0)]
    if counts.shape[1] < 2 or not counts.any(axis=1).all():
        return 0.0
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    statistic = 2 * (counts * np.log(np.maximum(counts, 1) / expected)).sum()
    spread = 2 / (9 * (freedom := counts.shape[1] - 1))
    if statistic < freedom * (1 - spread + 4.3 * math.sqrt(spread)) ** 3:  # Wilson and Hilferty's
        return 0.0
    before, now = (counts + 0.5) / (counts + 0.5).sum(axis=1, keepdims=True)
    return float(((now - before) * np.log(now / before)).sum())


def _value_name(column: Column, histogram: Histogram, value: float) -> str:
    axis = column.axis(column.features[0])
    if histogram.is_categorical and value < len(axis.levels):
        return repr(axis.levels[int(value)])
    return f"{value + axis.offset:.6g}" + " characters long" * bool(column.features[0].text_part)


def _bin_name(column: Column | None, histogram: Histogram, index: int) -> str:
    if column is None:
        return "one class" if histogram.is_categorical else "in one range"
    names = [_value_name(column, histogram, edge) for edge in histogram.edges]
    if histogram.is_categorical or not names:
        return [*names, "another category"][index]
    if index >= max(2, len(names) - 1):  # the outermost edges are no values of training's
        return f"above {names[index - 1]}"
    return (
        f"below {names[index]}" if index < 2 else f"between {names[index - 1]} and {names[index]}"
    )
