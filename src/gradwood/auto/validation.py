"""Divides the labelled rows into folds: each learns from some, and is judged on the others."""

from dataclasses import dataclass

import numpy as np

from gradwood.auto import splits
from gradwood.auto.preparing import Prepared
from gradwood.auto.rows import Rows
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables.names import counted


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
    held_out  the rows that any fold holds out
    parts     for several folds, the one that holds out each row of `training`, or -1 for none
    """

    folds: list[Fold]
    training: Rows
    held_out: Rows
    description: str
    parts: Array | None = None


def one_split(training: Rows, held_out: Rows, how: str) -> Validation:
    fold = Fold(training, held_out, np.arange(len(held_out)))
    return Validation([fold], training, held_out, f"The held-out rows are {how}.")


def divide(prepared: Prepared, n_folds: int, seed: int) -> Validation:
    """Return up to `n_folds` folds; one split for --time, or where the rows allow no more."""
    crossed = n_folds > 1 and prepared.times is None and _cross(prepared, n_folds, seed)
    return crossed or _hold_out(prepared, seed)


def _cross(prepared: Prepared, n_folds: int, seed: int) -> Validation | None:
    rows, label = prepared.rows, prepared.encoding.label
    if rows.groups is None:
        parts = splits.stratified_folds(rows.labels, n_folds, seed, classes=bool(label.classes))
        how = f"drawn at random, stratified by {label.name!r}"
    else:
        parts = splits.group_folds(rows.groups, rows.labels, n_folds, seed)
        how = f"of whole groups of {prepared.group_column!r}"
    count = int(parts.max()) + 1
    if count < 2 or not all(_can_train(rows, parts == k, label.classes) for k in range(count)):
        return None
    held = np.flatnonzero(parts >= 0)
    folds = [
        Fold(
            rows.take(np.flatnonzero(parts != k)),
            rows.take(np.flatnonzero(parts == k)),
            np.flatnonzero(parts[held] == k),
        )
        for k in range(count)
    ]
    description = (
        f"The score is out of fold: the rows were held out in turn, in {count} folds {how}, and "
        "the model is the average of the folds' own."
    )
    held_out = rows if len(held) == len(rows) else rows.take(held)
    return Validation(folds, rows, held_out, description, parts)


def _can_train(rows: Rows, held: Array, classes: object) -> bool:
    if rows.weights is not None and not (rows.weights[held].any() and rows.weights[~held].any()):
        return False
    return not classes or bool(np.ptp(rows.labels[~held]) > 0)


def _hold_out(prepared: Prepared, seed: int) -> Validation:
    rows, label, groups = prepared.rows, prepared.encoding.label, prepared.rows.groups
    share = splits.held_out_share(len(rows))
    if prepared.times is not None:
        held = splits.latest(prepared.times, share, groups)
        how = f"the latest by {prepared.time_column!r}"
        lack = f"--time {prepared.time_column!r} does not set any rows later than the rest"
    elif groups is not None:
        held = splits.by_group(groups, rows.labels, share, seed)
        how = f"whole groups of {prepared.group_column!r}, drawn at random"
        lack = f"column {prepared.group_column!r} makes just one group"
    else:
        held = splits.stratified(rows.labels, share, seed, classes=bool(label.classes))
        how = f"drawn at random, stratified by {label.name!r}"
        lack = f"in {counted(len(rows), 'row')}, no value of {label.name!r} occurs twice"
    if held.all() or not held.any():
        raise GradwoodError(f"No rows can be held out: {lack}. Give more rows, or --valid.")
    training = rows.take(np.flatnonzero(~held))
    if label.classes and np.ptp(training.labels) == 0:
        raise GradwoodError(
            f"Once rows are held out ({how}), those left have just one value of {label.name!r}. "
            "Split them another way."
        )
    return one_split(training, rows.take(np.flatnonzero(held)), how)
