"""Out-of-fold target and count encoding of features, and of pairs of them.

No row's label ever reaches its own features. The saved tables come from all training rows, but a
fold sees only means of its training rows, and each of those only means from other inner folds.

A level of fewer than `min_level_rows` rows is not saved, and gets zeros. So does a training row
whose level has too few other rows, which is what a new row like it would find. So do a few rows
at random for exact values: trees would otherwise forget the number itself, and fail on a new one.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gradwood.auto.data import exact_sums
from gradwood.auto.data.dataset import ByRow, Rows
from gradwood.auto.model.derived.features import widened
from gradwood.auto.model.derived.target_encoding import TargetEncoding, ValueEncoding
from gradwood.auto.prepare.folds import Fold, Validation
from gradwood.auto.train.job import TrainingJob
from gradwood.matrix.forms import Matrix, blocks, to_dense
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for
from gradwood.runtime.threads import run_parallel

FEW_LEVELS = 8  # up to this many, trees split a feature's levels well enough by themselves
MAX_MEANS = 8  # of several classes, the commonest have a mean each
_PAIRED_LEVELS = 50
_MAX_PAIR_FEATURES, _MAX_PAIR_CELLS = 100, 20_000_000
PRIOR_ROWS = 5.0  # each level is given this many more rows, at the overall mean
_INNER_FOLDS = 10
# Rows of the first lots find no exact value, and those of each later lot miss one encoding's.
_LOTS, _ALL_UNSEEN = 40, 2

#: One feature or two, by their indices.
Encoded = tuple[int, ...]


def choose_encoded(job: TrainingJob, few_levels: int = FEW_LEVELS) -> list[Encoded]:
    """Return the features with over `few_levels`, then as many pairs as the rows allow."""
    if not job.settings.target_means:
        return []
    sizes = [len(feature.categories) for feature in job.encoding.schema.features]
    singles = [index for index, size in enumerate(sizes) if size > few_levels]
    paired = sorted((i for i in singles if sizes[i] > _PAIRED_LEVELS), key=lambda i: sizes[i])
    limit = affordable_encodings(job)
    # Pairs with the fewest levels come first, since theirs repeat the most.
    pairs = sorted(combinations(paired[: limit + 1], 2), key=lambda ij: sizes[ij[0]] * sizes[ij[1]])
    return [*((index,) for index in singles), *pairs[:limit]]


def affordable_encodings(job: TrainingJob) -> int:
    """Return how many encodings the rows allow, of a kind whose levels may grow with the rows."""
    n_columns = min(_MAX_PAIR_FEATURES, _MAX_PAIR_CELLS // job.validation.training.total)
    return n_columns // (_n_means(job) + 1)


def encode_folds(
    job: TrainingJob, validation: Validation, chosen: Sequence[Encoded]
) -> tuple[list[TargetEncoding], list[Fold]]:
    """Return a table to save for each chosen feature or pair, and the folds with their columns."""
    if not chosen:
        return [], validation.folds
    if len(validation.folds) > 1 and not validation.is_averaged:  # no fold may see a later row
        alone = (replace(validation, folds=[it], training=it.training) for it in validation.folds)
        encoded = [encode_folds(job, each, chosen) for each in alone]
        return encoded[0][0], [fold for _, (fold,) in encoded]
    rows, fold_of, seed = validation.training, validation.fold_ids, job.settings.seed
    features, min_rows = job.encoding.schema.features, job.settings.min_level_rows
    width, codes = _n_means(job) + 1, _codes(rows, sorted({i for each in chosen for i in each}))
    inner, amounts = _inner_folds(rows, seed), _amounts(job, rows)
    training = [_with_room(fold.training, width * len(chosen)) for fold in validation.folds]
    scored = [_with_room(fold.held_out, width * len(chosen)) for fold in validation.folds]
    tables: dict[int, TargetEncoding] = {}
    by_value = [not all(features[i].categorical for i in sources) for sources in chosen]
    lots = _lots(rows, seed) if any(by_value) else np.empty(0, np.int8)

    def encode(index: int) -> None:
        sources, columns = chosen[index], slice(index * width, (index + 1) * width)
        kind = ValueEncoding if by_value[index] else TargetEncoding
        size = len(features[sources[0]].categories)
        keys, ids = _levels_of(rows, kind, [codes[i] for i in sources], size)
        levels = _Levels(rows, inner, keys, ids, min_rows)
        means, saved = levels.means(amounts), levels.support.by_level >= min_rows
        values = np.column_stack([*means.overall(saved), levels.counts.by_level[saved]])
        tables[index] = kind(sources, levels.keys[saved], values.astype(np.float32))
        for k, ((_, room), (held_out, held_room)) in enumerate(zip(training, scored, strict=True)):
            if fold_of is None:
                held_room[:, columns] = tables[index].compute(to_dense(held_out.x))
            else:
                means = levels.means(amounts, fold_of, k)
                if not rows.large:
                    cells, ids = levels.of(np.flatnonzero(fold_of == k))
                else:  # they have been gathered from all workers
                    keys = kind.keys_of([to_dense(held_out.x)[:, i] for i in sources])
                    cells, ids = levels.find(keys, _inner_folds(held_out, seed))
                held_room[:, columns] = levels.features(means.overall(ids), cells, ids)
            start = 0
            for span in rows.spans():
                kept = span if fold_of is None else np.flatnonzero(fold_of[span] != k) + span.start
                cells, ids = levels.of(kept)
                encoded = levels.features(means.out_of_fold(cells, ids), cells, ids)
                if kind is ValueEncoding:
                    own_lot = _ALL_UNSEEN + index % (_LOTS - _ALL_UNSEEN)
                    encoded[(lots[kept] < _ALL_UNSEEN) | (lots[kept] == own_lot)] = 0
                room[start : start + len(encoded), columns] = encoded
                start += len(encoded)

    threads = min(job.threads, len(chosen)) if rows.workers.size == 1 else 1
    run_parallel(lambda thread: list(map(encode, range(thread, len(chosen), threads))), threads)
    parts = zip(training, scored, validation.folds, strict=True)
    folds = [Fold(train[0], held_out[0], fold.positions) for train, held_out, fold in parts]
    return [tables[index] for index in range(len(chosen))], folds


def _n_means(job: TrainingJob) -> int:
    n_classes = len(job.encoding.label.classes)
    return min(n_classes, MAX_MEANS) if n_classes > 2 else 1


def _codes(rows: Rows, features: list[int]) -> dict[int, Array]:
    """Return the features' columns, from one pass over the rows."""
    columns = rows.allocate((len(features), len(rows)), np.float32)
    for span, block in blocks(rows.x):
        columns[:, span] = to_dense(block).T[features]
    return dict(zip(features, columns, strict=True))


def _inner_folds(rows: Rows, seed: int) -> Array:
    draws = rows.draws(key_for(seed, "means"), rows.groups)
    return rows.column(lambda span: draws(span) * _INNER_FOLDS, np.int8)


def _lots(rows: Rows, seed: int) -> Array:
    draws = rows.draws(key_for(seed, "unseen"), None)
    return rows.column(lambda span: draws(span) * _LOTS, np.int8)


def _amounts(job: TrainingJob, rows: Rows) -> list[exact_sums.FixedPoint]:
    """Return the rows' weights, and then each outcome that is averaged, times the weights."""
    if (n_classes := len(job.encoding.label.classes)) <= 2:
        return [exact_sums.weighted(rows), exact_sums.weighted(rows, rows.labels.__getitem__)]

    def of_class(label: int) -> exact_sums.FixedPoint:
        return exact_sums.weighted(rows, lambda span: rows.labels[span] == label)

    commonest = np.argsort(-exact_sums.class_counts(rows, n_classes), kind="stable")[:MAX_MEANS]
    return [exact_sums.weighted(rows), *map(of_class, np.sort(commonest))]


def _with_room(rows: Rows, width: int) -> tuple[Rows, Array]:
    """Return the rows with `width` more features, and the array to write those into."""
    n_features = rows.x.shape[1]
    if not rows.large:
        wide = widened(to_dense(rows.x), width)
        return replace(rows, x=wide), wide[:, n_features:]
    added = rows.allocate((width, len(rows)), np.float32)

    def widen(x: Matrix, positions: Array | slice) -> Array:
        wide = widened(x, width)
        wide[:, n_features:] = added[:, positions].T
        return wide

    return rows.map_features(widen, n_features + width), added.T


class _Sums(NamedTuple):
    """Integer sums for each level, and for each cell: a level within one of the inner folds."""

    by_level: Array
    by_cell: Array

    def out_of_fold(self, cells: Array, ids: Array) -> Array:
        return self.by_level[ids] - self.by_cell[cells]


class _Means(NamedTuple):
    """Smoothed means of each outcome, less its mean over all levels."""

    sums: list[_Sums]  # of the weights, and then of each outcome
    units: list[float]
    priors: list[float]

    def overall(self, ids: Array) -> list[Array]:
        return self._smoothed([sums.by_level[ids] for sums in self.sums])

    def out_of_fold(self, cells: Array, ids: Array) -> list[Array]:
        return self._smoothed([sums.out_of_fold(cells, ids) for sums in self.sums])

    def _smoothed(self, sums: list[Array]) -> list[Array]:
        weight, *outcomes = (total * unit for total, unit in zip(sums, self.units, strict=True))
        pairs = zip(outcomes, self.priors, strict=True)
        return [(outcome - weight * prior) / (weight + PRIOR_ROWS) for outcome, prior in pairs]


class _Levels:
    """The levels of a feature or a pair. Their `keys` ascend, and are the same on every worker.

    Rows are given by their `cells`, and by their `ids`: their levels' positions among the keys.
    """

    def __init__(self, rows: Rows, inner: Array, keys: Array, ids: Array, min_rows: int) -> None:
        self._rows, self.keys, self._ids, self._min_rows = rows, keys, ids, min_rows
        self._cells = rows.column(lambda span: self._cell(self._ids[span], inner[span]), np.intp)
        self.counts = self.support = self._sums(None)
        if (weights := rows.weights) is not None and min_rows > 1:
            self.support = self._sums(lambda span: weights[span] > 0)  # a mean rests only on these

    def of(self, positions: Array | slice) -> tuple[Array, Array]:
        return self._cells[positions], self._ids[positions]

    def find(self, keys: Array, inner: Array) -> tuple[Array, Array]:
        ids = np.searchsorted(self.keys, keys)
        return self._cell(ids, inner), ids

    def features(self, means: list[Array], cells: Array, ids: Array) -> Array:
        """Add rows' counts, without themselves or their groups, as a new row would find them."""

        def others(counts: _Sums) -> Array:
            if self._rows.groups is None:
                return counts.by_level[ids] - 1
            return counts.out_of_fold(cells, ids) * (_INNER_FOLDS / (_INNER_FOLDS - 1))

        columns = np.array([*means, others(self.counts)], np.float32)
        if self._min_rows > 1:
            support = columns[-1] if self.support is self.counts else others(self.support)
            columns *= support >= self._min_rows
            columns += np.float32(0)  # no -0.0, so that equal rows have equal bits
        return columns.T

    def means(
        self, amounts: list[exact_sums.FixedPoint], fold_ids: Array | None = None, fold: int = 0
    ) -> _Means:
        """Return the means in all the rows, or in those that a fold learns from."""

        def summed(values: Array) -> _Sums:
            if fold_ids is None:
                return self._sums(values.__getitem__)
            return self._sums(lambda span: values[span] * (fold_ids[span] != fold))

        sums, units = [summed(values) for values, _ in amounts], [unit for _, unit in amounts]
        weight, *outcomes = (s.by_level.sum() * unit for s, unit in zip(sums, units, strict=True))
        return _Means(sums, units, [outcome / weight for outcome in outcomes])

    def _cell(self, ids: Array, inner: Array) -> Array:
        return inner.astype(np.intp) * len(self.keys) + ids

    def _sums(self, amounts: ByRow | None) -> _Sums:
        size = _INNER_FOLDS * len(self.keys)
        by_cell = exact_sums.sums(self._rows, self._cells.__getitem__, size, amounts)
        return _Sums(by_cell.reshape(_INNER_FOLDS, -1).sum(axis=0), by_cell)


def factorize(keys: Array) -> tuple[Array, Array]:
    """Return the distinct keys, in no order, and each one's position among them."""
    encoded = pa.array(keys).dictionary_encode()  # hashing is several times as quick as sorting
    return encoded.dictionary.to_numpy(), encoded.indices.to_numpy().astype(np.intp)


def _levels_of(
    rows: Rows, kind: type[TargetEncoding], codes: list[Array], n_categories: int
) -> tuple[Array, Array]:
    """Return the distinct keys, and each row's position among them."""

    def keys_of(span: slice) -> Array:
        return kind.keys_of([column[span] for column in codes])

    if kind is TargetEncoding and len(codes) == 1:
        return np.arange(n_categories + 1), rows.column(keys_of, np.intp)
    ids, by_span = rows.allocate(len(rows), np.intp), []
    for span in rows.spans():
        keys, ids[span] = factorize(keys_of(span))
        by_span.append(keys)
    keys = _sorted_distinct(rows.workers.gather(_sorted_distinct(by_span)))
    for span, in_span in zip(rows.spans(), by_span, strict=True):
        order, positions = np.argsort(in_span), np.empty(len(in_span), np.intp)
        positions[order] = np.searchsorted(keys, in_span[order])
        ids[span] = positions[ids[span]]
    return keys, ids


def _sorted_distinct(parts: Sequence[Array]) -> Array:
    """`np.unique` hashes integers, which takes many times as long as this sort."""
    keys = np.sort(np.concatenate(parts))
    return keys[np.diff(keys, prepend=~keys[:1]) != 0]
