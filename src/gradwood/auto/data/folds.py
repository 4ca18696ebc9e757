"""Divides the labelled rows into folds: each learns from some, and is judged on the others."""

from dataclasses import dataclass, replace

import numpy as np

from gradwood.auto.data import exact_sums, splits
from gradwood.auto.data.dataset import ByRow, Rows, join
from gradwood.auto.data.load import Prepared
from gradwood.matrix.forms import is_sparse
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables.values.wording import counted

_MAX_JUDGED_CELLS, _MIN_JUDGED = 10_000_000, 5000


@dataclass(frozen=True)
class Fold:
    """`places` are the positions of its held-out rows among those of all folds."""

    training: Rows
    held_out: Rows
    places: Array


@dataclass(frozen=True)
class Validation:
    """One split, or several folds that hold out each row in turn.

    training  the rows that any fold learns from
    held_out  the rows that any fold is judged on. Every worker has them all, in memory, so of a
              large table they may be a sample of those that are held out.
    parts     for several folds, the one that holds out each row of `training`, or -1 for none
    """

    folds: list[Fold]
    training: Rows
    held_out: Rows
    description: str
    parts: Array | None = None


def all_rows(rows: Rows, split: Validation) -> Validation:
    """Return the one fold of a refit: it learns from the held-out rows too."""
    return replace(split, folds=[replace(split.folds[0], training=rows)], training=rows)


def one_split(training: Rows, held_out: Rows, how: str) -> Validation:
    judged = held_out.sample(_most_judged(held_out)) if held_out.large else held_out
    fold = Fold(training, judged, np.arange(len(judged)))
    description = f"The held-out rows are {how}.{_sampling(len(judged), held_out.total)}"
    return Validation([fold], training, judged, description)


def divide(prepared: Prepared, n_folds: int, seed: int) -> Validation:
    """Return up to `n_folds` folds; one split for --time, or where the rows allow no more."""
    crossed = n_folds > 1 and prepared.times is None and _cross(prepared, n_folds, seed)
    return crossed or _hold_out(prepared, seed)


def _cross(prepared: Prepared, n_folds: int, seed: int) -> Validation | None:
    rows, label = prepared.rows, prepared.encoding.label
    how = "drawn at random"
    if rows.large:
        parts = splits.drawn_folds(rows, n_folds, seed, len(label.classes))
    elif rows.groups is not None:
        parts = splits.group_folds(rows.groups, rows.labels, n_folds, seed)
    else:
        parts = splits.stratified_folds(rows.labels, n_folds, seed, classes=bool(label.classes))
        how += f", stratified by {label.name!r}"
    if rows.groups is not None:
        how = f"of whole groups of {prepared.group_column!r}"
    sizes = exact_sums.sums(rows, lambda span: parts[span] + 1, n_folds + 1)[1:]
    count = int(np.count_nonzero(sizes))
    if count < 2 or not all(_can_train(rows, parts, k, len(label.classes)) for k in range(count)):
        return None

    def divided(k: int) -> tuple[Rows, Rows]:
        return rows.where(lambda span: parts[span] != k), rows.where(lambda span: parts[span] == k)

    learnt, judged = zip(*map(divided, range(count)), strict=True)
    if not rows.large:
        held = np.flatnonzero(parts >= 0)
        held_out, owners = rows if len(held) == len(rows) else rows.take(held), parts[held]
    else:
        judged = tuple(part.sample(_most_judged(rows) // count) for part in judged)
        held_out, owners = join(judged), np.repeat(np.arange(count), list(map(len, judged)))
    folds = [Fold(learnt[k], judged[k], np.flatnonzero(owners == k)) for k in range(count)]
    description = (
        f"The score is out of fold: the rows were held out in turn, in {count} folds {how}, and "
        f"the model is the average of the folds' own.{_sampling(len(held_out), sizes.sum())}"
    )
    return Validation(folds, rows, held_out, description, parts)


def _can_train(rows: Rows, parts: Array, fold: int, n_classes: int) -> bool:
    """Return whether the fold has weight on both sides, and two classes to learn."""
    if not _has_weight_on_both_sides(rows, lambda span: parts[span] == fold):
        return False
    if not n_classes:
        return True
    learnt = exact_sums.sums(
        rows,
        rows.labels.__getitem__,
        n_classes,
        lambda span: (parts[span] != fold).astype(np.int64),
    )
    return bool(np.count_nonzero(learnt) > 1)


def _has_weight_on_both_sides(rows: Rows, is_held_out: ByRow) -> bool:
    weights = rows.weights
    amounts = None if weights is None else lambda span: (weights[span] > 0).astype(np.int64)
    return bool(exact_sums.sums(rows, is_held_out, 2, amounts).all())


def _hold_out(prepared: Prepared, seed: int) -> Validation:
    rows, label, groups = prepared.rows, prepared.encoding.label, prepared.rows.groups
    share, n_classes = splits.held_out_share(rows.total), len(label.classes)
    count = share * rows.total
    if rows.large:
        count = min(round(count) or 1, _most_judged(rows))
    how = "drawn at random"
    lack = f"in {counted(rows.total, 'row')}, no value of {label.name!r} occurs twice"
    if groups is not None:
        how = f"whole groups of {prepared.group_column!r}, drawn at random"
        lack = f"column {prepared.group_column!r} makes just one group"
    if prepared.times is not None:
        held = splits.latest(rows, prepared.times, count)
        how = f"the latest by {prepared.time_column!r}"
        lack = f"--time {prepared.time_column!r} does not set any rows later than the rest"
        if groups is not None and not exact_sums.count(rows, held.__getitem__):
            _blame_groups(prepared, count)
    elif rows.large:
        held = splits.drawn(rows, count, seed, n_classes)
    elif groups is not None:
        held = splits.by_group(groups, rows.labels, share, seed)
    else:
        held = splits.stratified(rows.labels, share, seed, classes=bool(n_classes))
        how += f", stratified by {label.name!r}"
    training = rows.where(lambda span: ~held[span])
    if training.total in (0, rows.total):
        raise GradwoodError(f"No rows can be held out: {lack}. Give more rows, or --valid.")
    if n_classes and np.count_nonzero(exact_sums.class_counts(training, n_classes)) < 2:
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


def _blame_groups(prepared: Prepared, count: float) -> None:
    """Refuse, if the times alone would have made a split."""
    assert prepared.times is not None
    apart = replace(prepared.rows, groups=None)
    if exact_sums.count(apart, splits.latest(apart, prepared.times, count).__getitem__):
        raise GradwoodError(
            f"No rows can be held out: every group of {prepared.group_column!r} goes on to the "
            f"latest {prepared.time_column!r}, and groups are kept whole. Use --time alone to "
            "score on later dates, or the groups alone to score on new ones."
        )


def _most_judged(rows: Rows) -> int:
    """Return how many held-out rows of a large table are kept in memory."""
    width = 1 if is_sparse(rows.x) else rows.x.shape[1]
    return min(splits.MAX_HELD_OUT, max(_MIN_JUDGED, _MAX_JUDGED_CELLS // width))


def _sampling(judged: int, held_out: int) -> str:
    if judged == held_out:
        return ""
    return f" The score is that of {judged:,} of those {held_out:,} rows, drawn at random."
