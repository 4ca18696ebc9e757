"""The labels, weights and groups that predictions are scored against."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from gradwood.metrics.sums import ALONE, UNWEIGHTED, block_sum, ratio
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import Workers

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Labels:
    """The labels of a set of rows. Any part may be None.

    values        (n_rows, n_targets) float32; a vector counts as one target
    weights       one for each row or, with groups, one for each group
    groups        (n_groups + 1,) row bounds of the queries, ascending from 0 to n_rows
    lower, upper  (n_rows,) bounds on a survival time

    Derived values are cached for later rounds, so make a new record when they change.
    Sums cover these rows alone, unless the record came from `among`.
    """

    values: Array | None = None
    weights: Array | None = None
    groups: Array | None = None
    lower: Array | None = None
    upper: Array | None = None
    workers: Workers = field(default=ALONE, kw_only=True, repr=False)
    _derived: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Labels, (self.values, self.weights, self.groups, self.lower, self.upper)

    @cached_property
    def n_rows(self) -> int:
        return next((len(part) for part in (self.values, self.lower) if part is not None), 0)

    def among(self, workers: Workers) -> "Labels":
        """Return these as one worker's part of the rows, so that sums cover every worker's.

        All workers must have the same parts set, and go on to ask the same of the result.
        """
        return self if workers.size == 1 else self.derive(_among, workers)

    @cached_property
    def _position(self) -> tuple[int, int]:
        return self.workers.place(self.n_rows)

    @property
    def first_row(self) -> int:
        """The overall index of the first row here."""
        return self._position[0]

    @property
    def all_rows(self) -> int:
        """The number of rows on all workers."""
        return self._position[1]

    def gathered(self, per_row: Array) -> Array:
        """Return every worker's array, joined along the rows on the last axis."""
        return read_only(np.concatenate(self.workers.gather(per_row), axis=-1), per_row.dtype)

    @cached_property
    def all_labels(self) -> "Labels":
        """Every worker's rows in one record, for what cannot be put together from parts."""
        sizes = None if self.groups is None else np.diff(self.query_bounds)
        everyone = self.workers.gather((self.values, self.weights, sizes, self.lower, self.upper))
        fields = ([a for a in part if a is not None] for part in zip(*everyone, strict=True))
        values, weights, sizes, *bounds = (np.concatenate(f) if f else None for f in fields)
        groups = None if sizes is None else np.append(0, sizes.cumsum())
        return Labels(values, weights, groups, *bounds)

    @property
    def n_targets(self) -> int:
        return 1 if self.values is None or np.ndim(self.values) < 2 else np.shape(self.values)[1]

    @cached_property
    def columns(self) -> Array:
        """The values as (n_targets, n_rows), ready for a kernel."""
        if self.values is None:
            raise GradwoodError("The data has no labels. Pass label=... when you build it.")
        return read_only(np.reshape(self.values, (self.n_rows, self.n_targets)).T, np.float32)

    @cached_property
    def row_weights(self) -> Array:
        """A float32 weight for each row, or an empty array if the rows are not weighted."""
        if self.weights is None or len(self.weights) == 0:
            return UNWEIGHTED
        if self.groups is not None and len(self.weights) == len(self.groups) - 1:
            return read_only(np.repeat(self.weights, np.diff(self.query_bounds)), np.float32)
        if np.shape(self.weights) != (self.n_rows,):
            raise GradwoodError(
                f"There are {np.size(self.weights)} weights for {self.n_rows} rows. "
                "Give a sample weight for each row or, with query groups, one for each group."
            )
        return read_only(self.weights, np.float32)

    @cached_property
    def weighted(self) -> bool:
        return any(self.workers.gather(self.row_weights.size))

    @cached_property
    def total_weight(self) -> float:
        return block_sum(self.row_weights, self.workers) if self.weighted else float(self.all_rows)

    @cached_property
    def query_bounds(self) -> Array:
        """The groups' int64 bounds. Without groups, all rows are one query."""
        bounds = read_only([0, self.n_rows] if self.groups is None else self.groups, np.int64)
        if bounds[:1].tolist() != [0] or bounds[-1] != self.n_rows or (np.diff(bounds) < 0).any():
            raise GradwoodError(
                f"The query groups do not divide the {self.n_rows} rows. "
                "Give group sizes that add up to the number of rows."
            )
        return bounds

    @cached_property
    def query_weights(self) -> Array:
        """A float64 weight for each query."""
        count = len(self.query_bounds) - 1
        if self.weights is None or len(self.weights) == 0:
            return read_only(np.ones(count), np.float64)
        if np.shape(self.weights) != (count,):
            raise GradwoodError(
                f"There are {np.size(self.weights)} weights for {count} query groups. "
                "Ranking takes one weight for each group, not for each row: their number must be "
                "equal to the number of query groups."
            )
        return read_only(self.weights, np.float64)

    @cached_property
    def intervals(self) -> tuple[Array, Array]:
        """The survival bounds, checked and ready for a kernel."""
        if self.lower is None or self.upper is None:
            raise GradwoodError(
                "Survival intervals are missing. Set both label_lower_bound and "
                "label_upper_bound on the data: equal for an event, upper inf for a censored row."
            )
        lower, upper = read_only(self.lower, np.float32), read_only(self.upper, np.float32)
        if not lower.shape == upper.shape == (self.n_rows,):
            raise GradwoodError(
                f"label_lower_bound has shape {lower.shape} and label_upper_bound {upper.shape}. "
                f"Give one of each for all {self.n_rows} rows."
            )
        bad = np.flatnonzero(~((lower <= upper) & (lower < np.inf) & (upper >= 0)))
        if bad.size:
            raise GradwoodError(
                f"Row {bad[0]} has the survival interval [{lower[bad[0]]:g}, {upper[bad[0]]:g}], "
                f"and {bad.size} rows in all are not valid. The lower bound must be finite, and "
                "the upper one no less than it or than 0."
            )
        return read_only(np.maximum(lower, 0), np.float32), upper

    def derive(self, compute: Callable[..., T], *arguments: Any) -> T:
        """Return compute(self, *arguments), cached after the first call."""
        key = (compute, *arguments)
        if key not in self._derived:
            self._derived[key] = compute(self, *arguments)
        return self._derived[key]

    def mean(self, per_row: Array) -> float:
        """Return the weighted mean of one value for each row."""
        return ratio(block_sum(per_row, self.workers, self.row_weights), self.total_weight)

    def require(self, valid: Array, needed_by: str, rule: str) -> None:
        """Raise, naming the first row at fault, unless `valid` is true all over `columns`."""
        if not valid.all():
            rows = np.flatnonzero(~valid.all(axis=0))
            value = self.columns[valid[:, rows[0]].argmin(), rows[0]]
            raise GradwoodError(
                f"{needed_by} needs labels that are {rule}, but row {rows[0]} has {value:g} "
                f"({rows.size} of {self.n_rows} rows are at fault)."
            )


def _among(labels: Labels, workers: Workers) -> Labels:
    return replace(labels, workers=workers)


def one_target(labels: Labels, needed_by: str) -> Array:
    """Return the only column of labels."""
    if labels.n_targets != 1:
        raise GradwoodError(
            f"{needed_by} takes one label for each row, and the data has {labels.n_targets}. "
            "Pass a single column."
        )
    return labels.columns[0]


def class_numbers(labels: Labels, n_classes: int, needed_by: str) -> Array:
    """Return the labels as int32, each of them below `n_classes`."""
    column, values = one_target(labels, needed_by), labels.columns
    classes = scratch.zeros(len(column), np.int32)
    with np.errstate(invalid="ignore"):
        classes[:] = column
    valid = (values == classes) & (classes >= 0) & (classes < n_classes)
    labels.require(valid, needed_by, f"whole numbers from 0 to num_class - 1 = {n_classes - 1}")
    return read_only(classes, np.int32)
