"""What a table that is split by time has for a clock, and which series it holds."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from gradwood.auto.data.dataset import Rows
from gradwood.matrix.forms import feature_values, is_sparse
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import mix
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.tables import Schema

MAX_SERIES_COLUMNS = 2
_SAMPLE_CELLS, _MAX_CANDIDATES = 2_000_000, 8
_MIN_LENGTH = 4  # of a series, on average


class Timeline(NamedTuple):
    """
    feature  the one that holds the time, if that column is used
    series   the features that tell one series from another
    """

    column: str
    has_dates: bool
    feature: int | None
    series: tuple[int, ...]


def find_timeline(
    schema: Schema, rows: Rows, column: str, has_dates: bool, series: Sequence[str]
) -> tuple[Timeline, list[str]]:
    """Return the timeline, and notes on it."""
    first = {feature.column: index for index, feature in reversed(list(enumerate(schema.features)))}
    if len(series) > MAX_SERIES_COLUMNS:
        raise GradwoodError(Option("series"), f" takes at most {MAX_SERIES_COLUMNS} columns.")
    for name in series:
        if name not in first or name == column:
            cause = " must name a column that is used, and is not the time. It needs two or more"
            raise GradwoodError(Option("series", name), f"{cause} values, with several rows each.")
    clock = first.get(column)
    if clock is not None:
        feature = schema.features[clock]
        is_clock = feature.date_part == "elapsed" if has_dates else not feature.categorical
        clock = clock if is_clock and not is_sparse(rows.x) else None
    notes = [f"{column!r} is not a feature of numbers or dates, so there can be no trend."]
    notes *= clock is None
    if series or is_sparse(rows.x):
        return Timeline(column, has_dates, clock, tuple(first[name] for name in series)), notes
    found = _find_series(schema, rows, [index for name, index in first.items() if name != column])
    names = " and ".join(repr(schema.features[index].column) for index in found)
    note = f"The rows are series, one for each {names}. --series names other columns."
    return Timeline(column, has_dates, clock, found), notes + [note] * bool(found)


def _find_series(schema: Schema, rows: Rows, features: list[int]) -> tuple[int, ...]:
    """Return the one or two features that no two rows of one time share, if times repeat."""
    sample = rows.sample(max(1000, _SAMPLE_CELLS // rows.x.shape[1]))
    assert sample.times is not None
    times = sample.times.view(np.uint64)
    if 3 * _n_distinct(times) > 2 * len(sample):
        return ()
    plain = [
        i for i in features if not (schema.features[i].date_part or schema.features[i].text_part)
    ]
    bits = {i: feature_values(sample.x, i).view(np.uint32).astype(np.uint64) for i in plain}
    sizes = {index: _n_distinct(values) for index, values in bits.items()}
    # A measurement may differ within each time by chance, but its values don't keep recurring.
    few = [index for index in plain if _MIN_LENGTH * sizes[index] <= len(sample)]
    few = sorted(few, key=lambda index: (not schema.features[index].categorical, sizes[index]))
    at_once = np.unique(times, return_counts=True)[1].max() * rows.total / len(sample)
    for chosen in (*combinations(few, 1), *combinations(few[:_MAX_CANDIDATES], 2)):
        keys = bits[chosen[0]] << np.uint64(32) | bits[chosen[-1]]
        if _n_distinct(keys) <= min(2 * at_once, len(sample) / _MIN_LENGTH) and _n_distinct(
            mix(mix(np.uint64(0), keys), times)
        ) >= 0.99 * len(sample):
            return tuple(sorted(chosen))
    return ()


def _n_distinct(values: Array) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(values))))
