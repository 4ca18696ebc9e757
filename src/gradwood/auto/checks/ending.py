"""Leaves out a last time whose target breaks from those before it, as an incomplete month's does.

One time can't show whether the level has moved for good, and trees would take it that it has.
"""

from dataclasses import replace

import numpy as np

from gradwood.auto.data import exact_sums
from gradwood.auto.data.dataset import Rows
from gradwood.auto.data.times import is_plausible
from gradwood.auto.model.derived.trend import series_keys
from gradwood.auto.model.scores.conformal import LevelChange
from gradwood.auto.options.settings import TrainSettings
from gradwood.auto.options.tasks import QUANTITY_TASKS
from gradwood.auto.prepare.load import TrainingData
from gradwood.auto.prepare.timeline import Timeline
from gradwood.boost.data.dmatrix import BorrowedMatrix
from gradwood.boost.learner import Learner
from gradwood.boost.trainable import Boosting
from gradwood.matrix.forms import to_dense
from gradwood.runtime.arrays import Array
from gradwood.runtime.threads import thread_count
from gradwood.runtime.workers import alone, current
from gradwood.tables import Schema
from gradwood.tables.values.wording import counted

_SAMPLE_ROWS, _SAMPLE_CELLS, _TRAINING_ROWS = 50_000, 2_000_000, 12_000
_MIN_TIMES, _RECENT_TIMES = 12, 48
_LEVEL_TIMES = 3  # a time's level is the median of so many before it
_FOLDS = 5  # of times; it divides no season's length
_QUICK, _ROUNDS = {"eta": 0.3, "max_depth": 6, "min_child_weight": 0}, 20
_SMALL = 0.05  # of the recent mean: it is added to levels, which may be 0
_MIN_CHANGE = 0.1  # of the level
# A surprise is sudden at this many times a high quantile of the others, or more if they are few.
_QUANTILE, _SUDDEN, _FEW_TIMES = 0.8, 3.2, 20
_SUDDEN_FALL = 2.4  # less, since incomplete periods are common


def without_sudden_ending(
    data: TrainingData, settings: TrainSettings
) -> tuple[TrainingData, LevelChange | None]:
    rows, timeline, encoding = data.rows, data.timeline, data.encoding
    if timeline is None or encoding.label.task not in QUANTITY_TASKS:
        return data, None
    if settings.keep_last_time or settings.version < 3:
        return data, None
    times, sample = rows.columns["times"], _comparable_rows(rows, timeline)
    if len(distinct := np.unique(sample.columns["times"])) < _MIN_TIMES:
        return data, None
    last, far = distinct[-1], 2 * distinct[-1] - distinct[0]

    def is_later(span: slice) -> Array:
        has_weight = True if rows.weights is None else rows.weights[span] > 0
        return (last < times[span]) & (times[span] < far) & has_weight

    if exact_sums.count(rows, is_later):
        return data, None  # the last time has too few rows to be sampled, or to matter
    with alone():
        sample = replace(sample, labels=sample.labels + encoding.offset)
        change = _Surprises(sample, encoding.schema, thread_count(settings.threads)).last_change()
    if (change := current().from_first(change)) is None:
        return data, None
    kept = rows.where(lambda span: times[span] != last)
    warnings = [*data.summary.warnings, _warning(timeline, last, change, rows.total - kept.total)]
    summary = replace(data.summary, n_rows=kept.total, warnings=warnings)
    table_rows = rows if data.texts else None
    return replace(data, rows=kept, summary=summary, table_rows=table_rows), change


def _warning(timeline: Timeline, time: float, change: LevelChange, n_rows: int) -> str:
    when = f"{time:.15g}"
    if timeline.has_dates:
        when = str(np.datetime64(int(time), "s")).removesuffix("T00:00:00").replace("T", " ")
    falls = change.share + change.shift < 0
    way, cause = ("falls", "an incomplete period") if falls else ("rises", "a one-off or a mistake")
    return (
        f"The target {way} suddenly at the last {timeline.column!r}, {when}. That is taken for "
        f"{cause}, and training leaves out its {counted(n_rows, 'row')}. If the new level will "
        "last, give --set keep_last_time=true. Any intervals reach both levels, until you do that "
        "or remove the period."
    )


def _comparable_rows(rows: Rows, timeline: Timeline) -> Rows:
    """Return a sample without stray times or brand-new series, and with the time blanked."""
    sample = rows.sample(int(np.clip(_SAMPLE_CELLS // rows.x.shape[1], 2000, _SAMPLE_ROWS)))
    times = sample.columns["times"]
    is_kept = is_plausible(times) & (True if sample.weights is None else sample.weights > 0)
    if timeline.series and is_kept.any():
        keys = series_keys(to_dense(sample.x), timeline.series)
        is_kept &= np.isin(keys, keys[times < times[is_kept].max()])
    sample = sample.take(np.flatnonzero(is_kept))
    if timeline.feature is not None:  # trees would fill in a time from its neighbours
        to_dense(sample.x)[:, timeline.feature] = np.nan
    return sample


class _Surprises:
    """How far each time's mean is from what the times just before it, and its features, suggest.

    Quick trees learn each row's target relative to its time's level, so that a seasonal peak
    grows with the series. They predict times that they have not seen.
    """

    def __init__(self, rows: Rows, schema: Schema, threads: int) -> None:
        self._rows, self._threads = rows, threads
        self._types = ["c" if feature.categorical else "q" for feature in schema.features]
        self._ids = np.unique(rows.columns["times"], return_inverse=True)[1]
        self._weights = np.ones(len(rows)) if rows.weights is None else rows.weights
        self._sizes = np.bincount(self._ids, self._weights)
        self._actual = self._means(rows.labels)
        padded = np.append(np.full(_LEVEL_TIMES, self._actual[0]), self._actual[:-1])
        self._levels = np.median(np.lib.stride_tricks.sliding_window_view(padded, _LEVEL_TIMES), 1)
        self._first = max(1, len(self._actual) - _RECENT_TIMES)
        self._usual = float(np.abs(self._actual[self._first - 1 : -1]).mean())
        self._is_relative = bool(rows.labels.min() >= 0)
        self._units = self._levels * self._is_relative + _SMALL * self._usual

    def last_change(self) -> LevelChange | None:
        """Return the change at the last time, if it is large and sudden."""
        if not self._usual or (self._is_relative and not self._levels[-1]):
            return None  # an event among zeros is no surprise
        numbers, actual = np.arange(len(self._actual)), self._actual
        expected = self._expected(numbers == numbers[-1])
        change, level = float(actual[-1] - expected[-1]), float(expected[-1])
        least = _MIN_CHANGE * (max(level, self._levels[-1]) if self._is_relative else self._usual)
        # The target itself must move, since the trees may expect an earlier one-off again.
        if abs(change) < least or np.sign(change) * (actual[-1] - self._levels[-1]) < least / 2:
            return None
        for fold in range(_FOLDS):
            is_held = (numbers % _FOLDS == fold) & (numbers >= self._first)
            expected[:-1][is_held[:-1]] = self._expected(is_held)[:-1][is_held[:-1]]
        # A time with little weight has a rough mean.
        shares = np.fmin(self._sizes / np.median(self._sizes[self._first :]), 1)
        surprises = (actual - expected) * np.sqrt(shares)
        if self._is_relative:  # within 1, so that a heavy tail is not sudden
            surprises /= np.fmax(2 * expected + surprises, abs(surprises)) + _SMALL * self._usual
        *earlier, last = surprises[self._first :]
        factor = (_SUDDEN_FALL if change < 0 else _SUDDEN) + _FEW_TIMES / len(earlier)
        limit = factor * np.quantile(np.abs(earlier), _QUANTILE)
        if min(abs(last), abs(last - earlier[-1])) <= limit:  # it may only confirm the one before
            return None
        if self._is_relative and level > _SMALL * self._usual:
            return LevelChange(share=change / level)
        return LevelChange(shift=change)

    def _expected(self, is_held: Array) -> Array:
        """Return the means of the times that are held out. The last is never learnt."""
        ids, rows = self._ids, self._rows
        relative = (rows.labels - self._levels[ids]) / self._units[ids]
        is_learnt = ~is_held[ids] & (ids > 0) & (ids < len(is_held) - 1)
        learnt = replace(rows, labels=relative).take(np.flatnonzero(is_learnt))
        held = np.flatnonzero(is_held[ids])
        training, later = (
            BorrowedMatrix(it.x, it.labels, weight=it.weights, feature_types=self._types)
            for it in (learnt.sample(_TRAINING_ROWS), rows.take(held))
        )
        boosting = Boosting(Learner({**_QUICK, "nthread": self._threads}), training)
        for number in range(_ROUNDS):
            boosting.step(number)
        relative[held] = boosting.learner.predict(later)
        return self._levels + self._units * self._means(relative)

    def _means(self, values: Array) -> Array:
        return np.bincount(self._ids, values * self._weights) / self._sizes
