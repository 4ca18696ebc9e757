"""Target means and counts for the levels of categorical features, and of pairs of them.

No row's label ever reaches its own features. The saved tables come from all training rows, but a
fold sees only means of its own training rows, and each of those only means from other parts.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from gradwood.auto import totals
from gradwood.auto.derived import LevelTable, level_keys, widened
from gradwood.auto.rows import ByRow, Rows, dense
from gradwood.auto.validation import Fold, Validation
from gradwood.runtime.arrays import Array
from gradwood.runtime.keyed import key_for
from gradwood.runtime.threads import run_parallel, thread_count
from gradwood.tables import Feature
from gradwood.trees.matrix import Matrix, blocks

FEW_LEVELS = 8  # up to this many, trees split a feature's levels well enough by themselves
MOST_MEANS = 8  # of several classes, the commonest have a mean each
_PAIRED_LEVELS = 50
_MOST_PAIR_FEATURES, _MOST_PAIR_CELLS = 100, 20_000_000
_PRIOR_ROWS = 5.0  # each level is given this many more rows, at the overall mean
_PARTS = 10


def encode_folds(
    validation: Validation,
    features: Sequence[Feature],
    n_classes: int,
    seed: int,
    threads: int | None = None,
) -> tuple[list[LevelTable], list[Fold]]:
    """Return the tables to save, and the folds with the tables' features after their own."""
    rows, parts = validation.training, validation.parts
    n_means = min(n_classes, MOST_MEANS) if n_classes > 2 else 1
    chosen = _choose(features, rows.total, n_means)
    if not chosen:
        return [], validation.folds
    width, codes = n_means + 1, _codes(rows, [own[0] for own in chosen if len(own) == 1])
    draws = rows.draws(key_for(seed, "means"), rows.groups)
    inner = rows.column(lambda span: draws(span) * _PARTS, np.int8)
    amounts = _amounts(rows, n_classes, n_means)
    learnt = [_with_room(fold.training, width * len(chosen)) for fold in validation.folds]
    judged = [_with_room(fold.held_out, width * len(chosen)) for fold in validation.folds]
    tables: dict[int, LevelTable] = {}

    def encode(index: int) -> None:
        own, columns = chosen[index], slice(index * width, (index + 1) * width)
        levels = _Levels(rows, inner, [codes[i] for i in own], len(features[own[0]].categories))
        means, seen = levels.means(amounts), levels.counts.whole > 0
        values = np.column_stack([means.overall(seen), levels.counts.whole[seen]])
        table = tables[index] = LevelTable(own, levels.keys[seen], values.astype(np.float32))
        for k, ((_, training), (held_out, held)) in enumerate(zip(learnt, judged, strict=True)):
            if parts is None:
                held[:, columns] = table.look_up(dense(held_out.x))
            else:
                means = levels.means(amounts, parts, k)
                places = levels.find([dense(held_out.x)[:, i] for i in own])
                groups = held_out.draws(key_for(seed, "means"), held_out.groups)
                cells = levels.cells(places, groups(slice(0, len(held_out))) * _PARTS)
                others = levels.others(places, cells)
                held[:, columns] = np.column_stack([means.overall(places), others])
            at = 0
            for span in rows.spans():
                kept = slice(None) if parts is None else np.flatnonzero(parts[span] != k)
                places = levels.places[span][kept]
                cells = levels.cells(places, inner[span][kept])
                found = np.column_stack([means.apart(places, cells), levels.others(places, cells)])
                training[at : at + len(found), columns] = found
                at += len(found)

    shares = min(thread_count(threads), len(chosen)) if rows.workers.size == 1 else 1
    run_parallel(lambda share: list(map(encode, range(share, len(chosen), shares))), shares)
    folds = [
        Fold(training, held_out, fold.places)
        for fold, (training, _), (held_out, _) in zip(validation.folds, learnt, judged, strict=True)
    ]
    return [tables[index] for index in range(len(chosen))], folds


def _choose(features: Sequence[Feature], n_rows: int, n_means: int) -> list[tuple[int, ...]]:
    """Return the features that get a table, then as many pairs as the table's size allows."""
    sizes = [len(feature.categories) for feature in features]
    singles = [index for index, size in enumerate(sizes) if size > FEW_LEVELS]
    many = sorted((i for i in singles if sizes[i] > _PAIRED_LEVELS), key=lambda i: sizes[i])
    most = min(_MOST_PAIR_FEATURES, _MOST_PAIR_CELLS // n_rows) // (n_means + 1)
    # Pairs with the fewest levels come first, since theirs repeat the most.
    pairs = sorted(combinations(many[: most + 1], 2), key=lambda it: sizes[it[0]] * sizes[it[1]])
    return [*((index,) for index in singles), *pairs[:most]]


def _codes(rows: Rows, features: list[int]) -> dict[int, Array]:
    """Return the features' columns, from one pass over the rows."""
    columns = rows.room((len(features), len(rows)), np.float32)
    for span, block in blocks(rows.x):
        columns[:, span] = dense(block).T[features]
    return dict(zip(features, columns, strict=True))


def _amounts(rows: Rows, n_classes: int, n_means: int) -> list[totals.Amounts]:
    """Return the rows' weights, and then each outcome that is averaged, times the weights."""
    if n_classes <= 2:
        return [totals.weighted(rows), totals.weighted(rows, rows.labels.__getitem__)]

    def of_class(label: int) -> totals.Amounts:
        return totals.weighted(rows, lambda span: rows.labels[span] == label)

    commonest = np.argsort(-totals.class_counts(rows, n_classes), kind="stable")[:n_means]
    return [totals.weighted(rows), *map(of_class, np.sort(commonest))]


def _with_room(rows: Rows, width: int) -> tuple[Rows, Array]:
    """Return the rows with `width` more features, and the array to write those into."""
    n_own = rows.x.shape[1]
    if rows.place is None:
        wide = widened(dense(rows.x), width)
        return replace(rows, x=wide), wide[:, n_own:]
    added = rows.room((width, len(rows)), np.float32)

    def widen(x: Matrix, positions: Array | slice) -> Array:
        wide = widened(x, width)
        wide[:, n_own:] = added[:, positions].T
        return wide

    return rows.changed(widen, n_own + width), added.T


class _Sums(NamedTuple):
    """Integer sums for each level, and for each cell: a level within one of the inner parts."""

    whole: Array
    by_cell: Array

    @classmethod
    def of(cls, by_cell: Array) -> "_Sums":
        return cls(by_cell.reshape(_PARTS, -1).sum(axis=0), by_cell)

    def apart(self, places: Array, cells: Array) -> Array:
        return self.whole[places] - self.by_cell[cells]


class _Means(NamedTuple):
    """The sums of the weights, and then of each outcome, with the units that they count."""

    sums: list[_Sums]
    units: list[float]

    def overall(self, places: Array) -> Array:
        return self._smoothed([it.whole[places] for it in self.sums])

    def apart(self, places: Array, cells: Array) -> Array:
        """Return rows' means as the other inner parts give them."""
        return self._smoothed([it.apart(places, cells) for it in self.sums])

    def _smoothed(self, found: list[Array]) -> Array:
        mass, *outcomes = (it * unit for it, unit in zip(found, self.units, strict=True))
        all_mass, *all_outcomes = (
            int(it.whole.sum()) * unit for it, unit in zip(self.sums, self.units, strict=True)
        )
        excess = [
            it - mass * (of / all_mass) for it, of in zip(outcomes, all_outcomes, strict=True)
        ]
        return np.column_stack(excess) / (mass + _PRIOR_ROWS)[:, None]


class _Levels:
    """The levels of a feature or a pair.

    keys    ascending, and the same on every worker
    places  each row's, among the keys
    """

    def __init__(self, rows: Rows, inner: Array, codes: list[Array], n_categories: int) -> None:
        self._rows, self._inner, self._single = rows, inner, len(codes) == 1
        if self._single:
            self.keys = np.arange(n_categories + 1)
            self.places = rows.column(lambda span: level_keys([codes[0][span]]), np.intp)
        else:
            self.places, found = rows.room(len(rows), np.intp), []
            for span in rows.spans():
                keys = level_keys([column[span] for column in codes])
                self.keys, self.places[span] = np.unique(keys, return_inverse=True)
                found.append(self.keys)
            if rows.place is not None:
                own = np.unique(np.concatenate(found))
                self.keys = np.unique(np.concatenate(rows.workers.gather(own)))
                for span, keys in zip(rows.spans(), found, strict=True):
                    self.places[span] = np.searchsorted(self.keys, keys)[self.places[span]]
        self.counts = self._sums(None)

    def find(self, codes: list[Array]) -> Array:
        """Return the places of levels that are among the rows'."""
        keys = level_keys(codes)
        return keys if self._single else np.searchsorted(self.keys, keys)

    def cells(self, places: Array, inner: Array) -> Array:
        return inner.astype(np.intp) * len(self.keys) + places

    def others(self, places: Array, cells: Array) -> Array:
        """Return rows' counts without themselves or their groups, as a new row would find them."""
        if self._rows.groups is None:
            return self.counts.whole[places] - 1
        return self.counts.apart(places, cells) * (_PARTS / (_PARTS - 1))

    def means(
        self, amounts: list[totals.Amounts], parts: Array | None = None, fold: int = 0
    ) -> _Means:
        """Return the means in all the rows, or in those that a fold learns from."""

        def summed(values: Array) -> _Sums:
            if parts is None:
                return self._sums(values.__getitem__)
            return self._sums(lambda span: values[span] * (parts[span] != fold))

        return _Means([summed(it.multiples) for it in amounts], [it.unit for it in amounts])

    def _sums(self, amounts: ByRow | None) -> _Sums:
        def cells(span: slice) -> Array:
            return self.cells(self.places[span], self._inner[span])

        return _Sums.of(totals.sums(self._rows, cells, _PARTS * len(self.keys), amounts))
