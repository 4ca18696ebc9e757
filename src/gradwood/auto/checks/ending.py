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
from gradwood.matrix.forms import is_sparse, to_dense
from gradwood.runtime.arrays import Array
from gradwood.runtime.threads import thread_count
from gradwood.runtime.workers import alone, current
from gradwood.tables import Schema
from gradwood.tables.schema.kinds.datetime import DatetimeColumn
from gradwood.tables.values.wording import counted

_SAMPLE_ROWS, _SAMPLE_CELLS, _TRAINING_ROWS = 50_000, 2_000_000, 12_000
_MAX_FEATURES = 50  # besides the seasons and series, so that a wide table takes no longer
_MIN_TIMES, _RECENT_TIMES = 12, 48
_LEVEL_TIMES = 3  # a time's level is the median of so many before it
_FOLDS = 5  # of times; it divides no season's length
_QUICK, _ROUNDS = {"eta": 0.3, "max_depth": 6, "min_child_weight": 0}, 20
_SMALL = 0.05  # of the recent mean: it is added to levels, which may be 0
_FEW_NEGATIVES = 0.05  # of the rows
_WILD = 1000  # times its level: one such time would swamp all that the trees learn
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
    if settings.keep_last_time or settings.version < 3 or is_sparse(rows.x):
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
        surprises = _Surprises(sample, encoding.schema, timeline, thread_count(settings.threads))
        change = surprises.last_change()
    if (change := current().from_first(change)) is None:
        return data, None
    kept = rows.where(lambda span: times[span] != last)
    when = _named(last, timeline, encoding.schema)
    warnings = [*data.summary.warnings, _warning(when, change, rows.total - kept.total)]
    summary = replace(data.summary, n_rows=kept.total, warnings=warnings)
    table_rows = rows if data.texts else None
    return replace(data, rows=kept, summary=summary, table_rows=table_rows), change


def _named(time: float, timeline: Timeline, schema: Schema) -> str:
    if not timeline.has_dates:
        return f"{timeline.column!r}, {time:.15g}"
    date = str(np.datetime64(int(time), "s")).removesuffix("T00:00:00").replace("T", " ")
    columns = (it for it in schema.columns if it.name == timeline.column)
    has_zone = any(isinstance(it, DatetimeColumn) and it.zone for it in columns)
    return f"{timeline.column!r}, {date}{' UTC' * has_zone}"


def _warning(when: str, change: LevelChange, n_rows: int) -> str:
    falls = change.share + change.shift < 0
    way, cause = ("falls", "an incomplete period") if falls else ("rises", "a one-off or a mistake")
    return (
        f"The target {way} suddenly at the last {when}. That is taken for {cause}, and training "
        f"leaves out its {counted(n_rows, 'row')}. If the new level will last, give --set "
        "keep_last_time=true. Until you do that or remove the period, any intervals reach both "
        "levels."
    )


def _comparable_rows(rows: Rows, timeline: Timeline) -> Rows:
    """Return a sample without stray times or brand-new series."""
    sample = rows.sample(int(np.clip(_SAMPLE_CELLS // rows.x.shape[1], 2000, _SAMPLE_ROWS)))
    times = sample.columns["times"]
    is_kept = is_plausible(times) & (True if sample.weights is None else sample.weights > 0)
    if timeline.series and is_kept.any():
        keys = series_keys(to_dense(sample.x), timeline.series)
        is_kept &= np.isin(keys, keys[times < times[is_kept].max()])
    return sample.take(np.flatnonzero(is_kept))


class _Surprises:
    """How far each time's mean is from what the times just before it, and its features, suggest.

    Quick trees learn each row's target relative to its time's level, so that a seasonal peak
    grows with the series. They predict times that they have not seen.
    """

    def __init__(self, rows: Rows, schema: Schema, timeline: Timeline, threads: int) -> None:
        features, self._threads = schema.features, threads
        seasons = [i for i, it in enumerate(features) if it.column == timeline.column]
        used = sorted({*seasons, *timeline.series, *range(len(features))[:_MAX_FEATURES]})
        self._types = ["c" if features[index].categorical else "q" for index in used]
        x = to_dense(rows.x)[:, used]
        # With the time itself, trees would fill in each from its neighbours.
        x[:, [index == timeline.feature for index in used]] = np.nan
        # An amount may have a few refunds.
        self._is_amount = bool(np.mean(rows.labels < 0) <= _FEW_NEGATIVES)
        labels = np.fmax(rows.labels, 0) if self._is_amount else rows.labels
        self._rows = Rows(x, labels, rows.weights)
        self._ids = np.unique(rows.columns["times"], return_inverse=True)[1]
        self._weights = np.ones(len(rows)) if rows.weights is None else rows.weights
        self._sizes = np.bincount(self._ids, self._weights)
        self._actual = self._means(labels)
        padded = np.append(np.full(_LEVEL_TIMES, self._actual[0]), self._actual[:-1])
        self._levels = np.median(np.lib.stride_tricks.sliding_window_view(padded, _LEVEL_TIMES), 1)
        self._first = max(1, len(self._actual) - _RECENT_TIMES)
        self._usual = float(np.abs(self._actual[self._first - 1 : -1]).mean())
        self._units = np.where(self._is_amount, self._levels, 0) + _SMALL * self._usual

    def last_change(self) -> LevelChange | None:
        """Return the change at the last time, if it is large and sudden."""
        actual, level = float(self._actual[-1]), float(self._levels[-1])
        if not self._usual or (self._is_amount and not level):
            return None  # an event among zeros is no surprise
        is_last = np.arange(len(self._actual)) == len(self._actual) - 1
        expected = float(self._expected(is_last)[-1])
        # The target itself must move too, since the trees may expect an earlier one-off again.
        change, moved = actual - expected, actual - level
        least = _MIN_CHANGE * (max(expected, level) if self._is_amount else self._usual)
        if abs(change) < least or np.sign(change) * moved < least / 2:
            return None
        if self._is_amount and expected > _SMALL * self._usual:
            return LevelChange(share=change / expected) if self._is_sudden(expected) else None
        shift = min(change, moved, key=abs)
        return LevelChange(shift=shift) if self._is_sudden(actual - shift) else None

    def _is_sudden(self, last_expected: float) -> bool:
        """Compare the last time's surprise with those of the recent ones."""
        numbers = np.arange(len(self._actual))
        expected = np.full(len(numbers), last_expected)
        for fold in range(_FOLDS):
            is_held = np.isin(numbers, numbers[self._first + fold : -1 : _FOLDS])
            expected[is_held] = self._expected(is_held)[is_held]
        # A time with little weight has a rough mean.
        shares = np.fmin(self._sizes / np.median(self._sizes[self._first :]), 1)
        errors = (self._actual - expected) * np.sqrt(shares)
        # An amount's surprises are within 1, so that a heavy tail is not sudden.
        sums = np.fmax(2 * expected + errors, np.abs(errors)) + _SMALL * self._usual
        *earlier, last = (errors / sums if self._is_amount else errors)[self._first :]
        factor = (_SUDDEN_FALL if last < 0 else _SUDDEN) + _FEW_TIMES / len(earlier)
        unconfirmed = min(abs(last), abs(last - earlier[-1]))  # by the time before
        return bool(unconfirmed > factor * np.quantile(np.abs(earlier), _QUANTILE))

    def _expected(self, is_held: Array) -> Array:
        """Return the means of the times that are held out. The last is never learnt."""
        ids, rows = self._ids, self._rows
        relative = (rows.labels - self._levels[ids]) / self._units[ids]
        is_learnt = ~is_held[ids] & (ids > 0) & (ids < len(is_held) - 1)
        is_learnt &= self._means(np.abs(relative))[ids] < _WILD
        if not is_learnt.any():
            return self._levels
        learnt = replace(rows, labels=relative).take(np.flatnonzero(is_learnt))
        held = np.flatnonzero(is_held[ids])
        training, later = (
            BorrowedMatrix(
                it.x, it.labels, weight=it.weights, feature_types=self._types, nthread=self._threads
            )
            for it in (learnt.sample(_TRAINING_ROWS), rows.take(held))
        )
        boosting = Boosting(Learner({**_QUICK, "nthread": self._threads}), training)
        for number in range(_ROUNDS):
            boosting.step(number)
        relative[held] = boosting.learner.predict(later)
        return self._levels + self._units * self._means(relative)

    def _means(self, values: Array) -> Array:
        return np.bincount(self._ids, values * self._weights) / self._sizes
