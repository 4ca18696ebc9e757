"""Target means and counts for the levels of categorical features, and of pairs of them.

No row's label ever reaches its own features. The saved tables come from all training rows, but a
fold sees only means of its own training rows, and each of those only means from other parts.

A level of fewer than `min_level_rows` rows is not saved, and gets zeros. So does a training row
whose level has too few other rows, which is what a new row like it would find.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from gradwood.auto.data import exact_sums
from gradwood.auto.data.dataset import ByRow, Rows
from gradwood.auto.data.folds import Fold, Validation
from gradwood.auto.model.derived import LevelTable, level_keys, widened
from gradwood.auto.options.request import Request
from gradwood.matrix.forms import Matrix, blocks, to_dense
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for
from gradwood.runtime.threads import run_parallel, thread_count
from gradwood.tables import Feature

FEW_LEVELS = 8  # up to this many, trees split a feature's levels well enough by themselves
MAX_MEANS = 8  # of several classes, the commonest have a mean each
_PAIRED_LEVELS = 50
_MAX_PAIR_FEATURES, _MAX_PAIR_CELLS = 100, 20_000_000
_PRIOR_ROWS = 5.0  # each level is given this many more rows, at the overall mean
_PARTS = 10


def encode_folds(
    validation: Validation,
    features: Sequence[Feature],
    n_classes: int,
    request: Request,
    chosen: Sequence[tuple[int, ...]] | None = None,
) -> tuple[list[LevelTable], list[Fold]]:
    """Return the tables to save, and the folds with the tables' features after their own.

    `chosen` are the features and pairs that get a table; by default, as the rows allow.
    """
    rows, parts, seed = validation.training, validation.parts, request.seed
    n_means = min(n_classes, MAX_MEANS) if n_classes > 2 else 1
    chosen = _choose(features, rows.total, n_means) if chosen is None else chosen
    if not chosen:
        return [], validation.folds
    width, codes = n_means + 1, _codes(rows, [own[0] for own in chosen if len(own) == 1])
    inner = _inner_parts(rows, seed)
    amounts = _amounts(rows, n_classes, n_means)
    learnt = [_with_room(fold.training, width * len(chosen)) for fold in validation.folds]
    judged = [_with_room(fold.held_out, width * len(chosen)) for fold in validation.folds]
    tables: dict[int, LevelTable] = {}

    def encode(index: int) -> None:
        own, columns = chosen[index], slice(index * width, (index + 1) * width)
        size, least = len(features[own[0]].categories), request.min_level_rows
        levels = _Levels(rows, inner, [codes[i] for i in own], size, least)
        means, seen = levels.means(amounts), levels.support.whole >= least
        values = np.column_stack([*means.overall(seen), levels.counts.whole[seen]])
        table = tables[index] = LevelTable(own, levels.keys[seen], values.astype(np.float32))
        for k, ((_, training), (held_out, held)) in enumerate(zip(learnt, judged, strict=True)):
            if parts is None:
                held[:, columns] = table.look_up(to_dense(held_out.x))
            else:
                means = levels.means(amounts, parts, k)
                if not rows.large:
                    cells, places = levels.of(np.flatnonzero(parts == k))
                else:  # they have been gathered from all workers
                    keys = level_keys([to_dense(held_out.x)[:, i] for i in own])
                    cells, places = levels.find(keys, _inner_parts(held_out, seed))
                held[:, columns] = levels.features(means.overall(places), cells, places)
            at = 0
            for span in rows.spans():
                kept = span if parts is None else np.flatnonzero(parts[span] != k) + span.start
                cells, places = levels.of(kept)
                found = levels.features(means.apart(cells, places), cells, places)
                training[at : at + len(found), columns] = found
                at += len(found)

    shares = min(thread_count(request.threads), len(chosen)) if rows.workers.size == 1 else 1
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
    most = min(_MAX_PAIR_FEATURES, _MAX_PAIR_CELLS // n_rows) // (n_means + 1)
    # Pairs with the fewest levels come first, since theirs repeat the most.
    pairs = sorted(combinations(many[: most + 1], 2), key=lambda it: sizes[it[0]] * sizes[it[1]])
    return [*((index,) for index in singles), *pairs[:most]]


def _codes(rows: Rows, features: list[int]) -> dict[int, Array]:
    """Return the features' columns, from one pass over the rows."""
    columns = rows.allocate((len(features), len(rows)), np.float32)
    for span, block in blocks(rows.x):
        columns[:, span] = to_dense(block).T[features]
    return dict(zip(features, columns, strict=True))


def _inner_parts(rows: Rows, seed: int) -> Array:
    draws = rows.draws(key_for(seed, "means"), rows.groups)
    return rows.column(lambda span: draws(span) * _PARTS, np.int8)


def _amounts(rows: Rows, n_classes: int, n_means: int) -> list[exact_sums.Amounts]:
    """Return the rows' weights, and then each outcome that is averaged, times the weights."""
    if n_classes <= 2:
        return [exact_sums.weighted(rows), exact_sums.weighted(rows, rows.labels.__getitem__)]

    def of_class(label: int) -> exact_sums.Amounts:
        return exact_sums.weighted(rows, lambda span: rows.labels[span] == label)

    commonest = np.argsort(-exact_sums.class_counts(rows, n_classes), kind="stable")[:n_means]
    return [exact_sums.weighted(rows), *map(of_class, np.sort(commonest))]


def _with_room(rows: Rows, width: int) -> tuple[Rows, Array]:
    """Return the rows with `width` more features, and the array to write those into."""
    n_own = rows.x.shape[1]
    if not rows.large:
        wide = widened(to_dense(rows.x), width)
        return replace(rows, x=wide), wide[:, n_own:]
    added = rows.allocate((width, len(rows)), np.float32)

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

    def apart(self, cells: Array, places: Array) -> Array:
        return self.whole[places] - self.by_cell[cells]


class _Means:
    """Smoothed means of each outcome, less its mean over all levels."""

    def __init__(self, sums: list[_Sums], units: list[float]) -> None:
        """The sums are of the weights, and then of each outcome, in these units."""
        self._sums, self._units = sums, units
        mass, *outcomes = self._scaled([it.whole.sum() for it in sums])
        self._centres = [outcome / mass for outcome in outcomes]

    def overall(self, places: Array) -> list[Array]:
        return self._smoothed([it.whole[places] for it in self._sums])

    def apart(self, cells: Array, places: Array) -> list[Array]:
        """Return rows' means as the other inner parts give them."""
        return self._smoothed([it.apart(cells, places) for it in self._sums])

    def _scaled(self, sums: list[Array]) -> list[Array]:
        return [it * unit for it, unit in zip(sums, self._units, strict=True)]

    def _smoothed(self, sums: list[Array]) -> list[Array]:
        mass, *outcomes = self._scaled(sums)
        centred = zip(outcomes, self._centres, strict=True)
        return [(outcome - mass * centre) / (mass + _PRIOR_ROWS) for outcome, centre in centred]


class _Levels:
    """The levels of a feature or a pair. Their `keys` ascend, and are the same on every worker.

    Rows are given by their cells, and by their levels' places among the keys.
    """

    def __init__(
        self, rows: Rows, inner: Array, codes: list[Array], n_categories: int, least_rows: int
    ) -> None:
        self._rows, self._least_rows = rows, least_rows
        if len(codes) == 1:
            self.keys = np.arange(n_categories + 1)
            places = rows.column(lambda span: level_keys([codes[0][span]]), np.intp)
        else:
            self.keys, places = _number_pairs(rows, codes)
        self._places = places
        self._cells = rows.column(lambda span: self._cell(places[span], inner[span]), np.intp)
        self.counts = self.support = self._sums(None)
        if (weights := rows.weights) is not None and least_rows > 1:
            # A mean rests only on the rows that have weight.
            self.support = self._sums(lambda span: (weights[span] > 0).astype(np.int64))

    def of(self, positions: Array | slice) -> tuple[Array, Array]:
        return self._cells[positions], self._places[positions]

    def find(self, keys: Array, inner: Array) -> tuple[Array, Array]:
        places = np.searchsorted(self.keys, keys)
        return self._cell(places, inner), places

    def features(self, means: list[Array], cells: Array, places: Array) -> Array:
        """Add rows' counts, without themselves or their groups, as a new row would find them."""

        def others(counts: _Sums) -> Array:
            if self._rows.groups is None:
                return counts.whole[places] - 1
            return counts.apart(cells, places) * (_PARTS / (_PARTS - 1))

        found = np.array([*means, others(self.counts)], np.float32)
        if self._least_rows > 1:
            support = found[-1] if self.support is self.counts else others(self.support)
            found *= support >= self._least_rows
            found += np.float32(0)  # no -0.0, so that equal rows have equal bits
        return found.T

    def means(
        self, amounts: list[exact_sums.Amounts], parts: Array | None = None, fold: int = 0
    ) -> _Means:
        """Return the means in all the rows, or in those that a fold learns from."""

        def summed(values: Array) -> _Sums:
            if parts is None:
                return self._sums(values.__getitem__)
            return self._sums(lambda span: values[span] * (parts[span] != fold))

        return _Means([summed(it.multiples) for it in amounts], [it.unit for it in amounts])

    def _cell(self, places: Array, inner: Array) -> Array:
        return inner.astype(np.intp) * len(self.keys) + places

    def _sums(self, amounts: ByRow | None) -> _Sums:
        size = _PARTS * len(self.keys)
        return _Sums.of(exact_sums.sums(self._rows, self._cells.__getitem__, size, amounts))


def _number_pairs(rows: Rows, codes: list[Array]) -> tuple[Array, Array]:
    """Return the distinct keys, and each row's place among them."""
    places, found = rows.allocate(len(rows), np.intp), []
    for span in rows.spans():
        own, places[span] = np.unique(level_keys([it[span] for it in codes]), return_inverse=True)
        found.append(own)
    if not rows.large:
        return found[0], places
    keys = np.unique(np.concatenate(rows.workers.gather(np.unique(np.concatenate(found)))))
    for span, own in zip(rows.spans(), found, strict=True):
        places[span] = np.searchsorted(keys, own)[places[span]]
    return keys, places
