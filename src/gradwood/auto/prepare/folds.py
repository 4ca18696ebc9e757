"""Splits the labelled rows into folds, each with training rows and held-out rows."""

from dataclasses import dataclass, replace

import numpy as np

from gradwood.auto.data import exact_sums
from gradwood.auto.data.dataset import ByRow, Rows, join
from gradwood.auto.options.settings import TrainSettings
from gradwood.auto.prepare import splits
from gradwood.auto.prepare.load import TrainingData
from gradwood.matrix.forms import is_sparse, stored_values, to_host
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.tables import Label
from gradwood.tables.values.wording import counted

_FOLDS, _MAX_FOLDED_ROWS, _MAX_FOLDED_CELLS = 5, 150_000, 30_000_000
_HIGH_EFFORT_FOLDS = 10
_FORWARD_FOLDS, _MIN_FORWARD_ROWS = 4, 25  # they share the later half of the rows
_MAX_SCORED_CELLS, _MIN_SCORED_ROWS = 10_000_000, 5000


@dataclass(frozen=True)
class Fold:
    """`positions` are those of its held-out rows among the held-out rows of all folds."""

    training: Rows
    held_out: Rows
    positions: Array


@dataclass(frozen=True)
class Validation:
    """One split; or random folds, which hold out each row in turn; or forward folds, latest first.

    training  the rows that any fold learns from
    held_out  the rows that any fold is scored on. Every worker has them all, in memory, so of a
              large table they may be a sample of those that are held out.
    fold_ids  for random folds, the one that holds out each row of `training`, or -1 for none
    """

    folds: list[Fold]
    training: Rows
    held_out: Rows
    description: str
    fold_ids: Array | None = None

    @property
    def is_averaged(self) -> bool:
        """Whether the model is the average of the folds' own."""
        return self.fold_ids is not None


def fold_count(settings: TrainSettings, label: Label, rows: Rows) -> int:
    """Return the number of folds to ask for. A large table gains little from more than one."""
    if settings.folds is not None:
        return settings.folds
    if rows.large or settings.effort == "fast" or len(rows) > _MAX_FOLDED_ROWS:
        return 1
    n_outputs = len(label.classes) if label.task == "multiclass" else 1
    if stored_values(to_host(rows.x)).size * n_outputs > _MAX_FOLDED_CELLS:
        return 1
    if rows.times is None:
        return _HIGH_EFFORT_FOLDS if settings.effort == "high" else _FOLDS
    is_forward = rows.groups is None and settings.version > 2
    return min(_FORWARD_FOLDS, len(rows) // (2 * _MIN_FORWARD_ROWS)) if is_forward else 1


def make_folds(data: TrainingData, n_folds: int, seed: int) -> Validation:
    """Return up to `n_folds` folds, or one split where the rows allow no more."""
    if data.rows.times is None:
        folds = n_folds > 1 and _k_fold(data, n_folds, seed)
    else:
        folds = n_folds > 1 and _forward_folds(data, n_folds)
    return folds or _hold_out(data, seed)


def one_split(training: Rows, held_out: Rows, how: str) -> Validation:
    scored = held_out.sample(_max_scored(held_out)) if held_out.large else held_out
    fold = Fold(training, scored, np.arange(len(scored)))
    description = f"The held-out rows are {how}.{_sampling_note(len(scored), held_out.total)}"
    return Validation([fold], training, scored, description)


def _k_fold(data: TrainingData, n_folds: int, seed: int) -> Validation | None:
    rows, label = data.rows, data.encoding.label
    how = "drawn at random" if rows.groups is None else f"of whole groups of {data.group_column!r}"
    if rows.large:
        ids = splits.random_folds(rows, n_folds, seed, len(label.classes))
    elif rows.groups is not None:
        ids = splits.group_folds(rows.groups, rows.labels, n_folds, seed)
    else:
        ids = splits.stratified_folds(rows.labels, n_folds, seed, classes=bool(label.classes))
        how += f", stratified by {label.name!r}"
    sizes = exact_sums.sums(rows, lambda span: ids[span] + 1, n_folds + 1)[1:]
    count = int(np.count_nonzero(sizes))
    if count < 2 or not all(_can_train(rows, ids, k, len(label.classes)) for k in range(count)):
        return None

    def split(k: int) -> tuple[Rows, Rows]:
        return rows.where(lambda span: ids[span] != k), rows.where(lambda span: ids[span] == k)

    training, scored = zip(*map(split, range(count)), strict=True)
    if not rows.large:
        held = np.flatnonzero(ids >= 0)
        held_out, owners = rows if len(held) == len(rows) else rows.take(held), ids[held]
    else:
        scored = tuple(part.sample(_max_scored(rows) // count) for part in scored)
        held_out, owners = join(scored), np.repeat(np.arange(count), list(map(len, scored)))
    folds = [Fold(training[k], scored[k], np.flatnonzero(owners == k)) for k in range(count)]
    description = (
        f"The score is out of fold: the rows were held out in turn, in {count} folds {how}, and "
        f"the model is the average of the folds' own.{_sampling_note(len(held_out), sizes.sum())}"
    )
    return Validation(folds, rows, held_out, description, ids)


def _forward_folds(data: TrainingData, n_folds: int) -> Validation | None:
    """Cut the later half of the rows into periods. Each is scored by a model of all before it."""
    rows, n_classes, parts = data.rows, len(data.encoding.label.classes), []
    for remaining in range(n_folds, 0, -1):
        assert rows.times is not None
        count = (rows.total - data.rows.total / 2) / remaining
        held = splits.latest(rows, rows.times, max(count, 1))
        if not _has_weight_on_both_sides(rows, held.__getitem__):
            break
        period, rows = rows.where(held.__getitem__), rows.where(lambda span: ~held[span])  # noqa: B023
        if 3 * rows.total < data.rows.total:
            break
        if n_classes and np.count_nonzero(exact_sums.class_counts(rows, n_classes)) < 2:
            break
        parts.append((rows, period.sample(_max_scored(rows) // n_folds) if rows.large else period))
    if len(parts) < 2:
        return None
    ends = np.cumsum([len(period) for _, period in parts])
    folds = [
        Fold(*part, np.arange(end - len(part[1]), end))
        for part, end in zip(parts, ends, strict=True)
    ]
    description = (
        f"The held-out rows are the latest by {data.time_column!r}, in {len(folds)} periods. Each "
        "is scored by a model of the rows before it."
    )
    return Validation(folds, folds[0].training, join([period for _, period in parts]), description)


def _can_train(rows: Rows, fold_ids: Array, fold: int, n_classes: int) -> bool:
    """Return whether the fold has weight on both sides, and two classes to learn."""
    if not _has_weight_on_both_sides(rows, lambda span: fold_ids[span] == fold):
        return False
    return not n_classes or _has_two_classes(rows, n_classes, lambda span: fold_ids[span] != fold)


def _has_two_classes(rows: Rows, n_classes: int, chosen: ByRow) -> bool:
    counts = exact_sums.sums(rows, rows.labels.__getitem__, n_classes, chosen)
    return bool(np.count_nonzero(counts) > 1)


def _has_weight_on_both_sides(rows: Rows, is_held_out: ByRow) -> bool:
    weights = rows.weights
    has_weight = None if weights is None else lambda span: weights[span] > 0
    return bool(exact_sums.sums(rows, is_held_out, 2, has_weight).all())


def _hold_out(data: TrainingData, seed: int) -> Validation:
    rows, times, label = data.rows, data.rows.times, data.encoding.label
    share, n_classes = splits.held_out_share(rows.total), len(label.classes)
    count = share * rows.total
    if rows.large:
        count = min(round(count) or 1, _max_scored(rows))
    how = "drawn at random"
    obstacle = f"in {counted(rows.total, 'row')}, no value of {label.name!r} occurs twice"
    if rows.groups is not None:
        how = f"whole groups of {data.group_column!r}, drawn at random"
        obstacle = f"column {data.group_column!r} makes just one group"
    if times is not None:
        held = splits.latest(rows, times, count)
        how = f"the latest by {data.time_column!r}"
        obstacle = f"column {data.time_column!r} does not set any rows later than the rest"
        if rows.groups is not None and not exact_sums.count(rows, held.__getitem__):
            _refuse_long_groups(data, times, count)
    elif rows.large:
        held = splits.at_random(rows, count, seed, n_classes)
    elif rows.groups is not None:
        held = splits.by_group(rows.groups, rows.labels, share, seed)
    else:
        held = splits.stratified(rows.labels, share, seed, classes=bool(n_classes))
        how += f", stratified by {label.name!r}"
    training = rows.where(lambda span: ~held[span])
    if training.total in (0, rows.total):
        cause = f"No rows can be held out: {obstacle}."
        raise GradwoodError(cause, " Give more rows, or ", Option("valid"), ".")
    if n_classes and not _has_two_classes(rows, n_classes, lambda span: ~held[span]):
        raise GradwoodError(
            f"Once rows are held out ({how}), those left have just one value of {label.name!r}. "
            "Split them another way."
        )
    if rows.weights is not None and not _has_weight_on_both_sides(rows, held.__getitem__):
        raise GradwoodError(
            f"Once rows are held out ({how}), all those on one side have a weight of 0. Give "
            "more rows a weight, or split them another way."
        )
    return one_split(training, rows.where(held.__getitem__), how)


def _refuse_long_groups(data: TrainingData, times: Array, count: float) -> None:
    """Blame the groups, if the times alone would have made a split."""
    ungrouped = replace(data.rows, groups=None)
    if exact_sums.count(ungrouped, splits.latest(ungrouped, times, count).__getitem__):
        raise GradwoodError(
            f"No rows can be held out: every group of {data.group_column!r} goes on to the "
            f"latest {data.time_column!r}, and groups are kept whole. Use ",
            Option("time"),
            " alone to score on later dates, or the groups alone to score on new ones.",
        )


def _max_scored(rows: Rows) -> int:
    """Return how many held-out rows of a large table are kept in memory."""
    width = 1 if is_sparse(rows.x) else rows.x.shape[1]
    return min(splits.MAX_HELD_OUT, max(_MIN_SCORED_ROWS, _MAX_SCORED_CELLS // width))


def _sampling_note(scored: int, held_out: int) -> str:
    sentence = f" The score is that of {scored:,} of those {held_out:,} rows, drawn at random."
    return "" if scored == held_out else sentence
