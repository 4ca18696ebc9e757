"""A text's scores: ridge regressions of the label on its terms.

No row's label reaches its own score, and no held-out row's label reaches any score in its fold.
Each set of training rows gets eight regressions, solved side by side: one leaves out each of seven
inner folds and scores that, and one has them all and scores any other row.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from gradwood.auto.data import exact_sums
from gradwood.auto.data.dataset import Rows
from gradwood.auto.data.encoder import Encoding
from gradwood.auto.options.settings import TrainSettings
from gradwood.auto.prepare.folds import Fold, Validation
from gradwood.auto.prepare.load import TrainingData
from gradwood.matrix.forms import Matrix, to_dense
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for
from gradwood.runtime.threads import run_queue, thread_count
from gradwood.runtime.workers import current
from gradwood.tables.schema.kinds.text import TextColumn
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.text.linear import MAX_STEPS, ridge
from gradwood.tables.text.sample import TextSample, sample_texts
from gradwood.tables.text.terms import cleaned, words_of
from gradwood.tables.text.vocabulary import LANES, padded
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import texts

_ALL = LANES - 1  # the regression on all the training rows
_PENALTY = 1.0
_SHARE_OF_TIME, _BYTES_A_SECOND, _MIN_STEPS = 0.2, 300e6, 6  # the rate is of one step
_WORDS, _WORD_BYTES = 12, 1_000_000  # to name, and of the texts that they are sought in


def with_text_scores(
    data: TrainingData, validation: Validation, refit: Validation | None, settings: TrainSettings
) -> tuple[Encoding, Validation, Validation | None]:
    """Return the encoding to save, and the splits with each fold's own scores."""
    trainings = [fold.training for fold in validation.folds]
    if refit is not None or validation.is_averaged:
        trainings.append((refit or validation).training)
    saved = len(trainings) - 1 if len(trainings) > len(validation.folds) else 0
    scores = TextScores(data, trainings, saved, settings)
    folds = [
        Fold(scores.applied(k, fold.training), scores.applied(k, fold.held_out), fold.positions)
        for k, fold in enumerate(validation.folds)
    ]
    x = np.array(to_dense(validation.held_out.x))
    for fold in folds:
        x[fold.positions] = to_dense(fold.held_out.x)
    training = folds[0].training
    if validation.is_averaged:
        training = scores.applied(saved, validation.training)
    held_out = replace(validation.held_out, x=x)
    validation = replace(validation, folds=folds, training=training, held_out=held_out)
    if refit is not None:
        fold = replace(folds[0], training=scores.applied(saved, refit.training))
        refit = replace(refit, folds=[fold], training=fold.training, held_out=fold.held_out)
    return scores.encoding, validation, refit


class TextScores:
    """Every row's scores under each set of training rows. `encoding` has those of set `saved`."""

    def __init__(
        self, data: TrainingData, trainings: Sequence[Rows], saved: int, settings: TrainSettings
    ) -> None:
        self._all = data.rows if data.table_rows is None else data.table_rows
        schema = data.encoding.schema
        self._features = [index for index, it in enumerate(schema.features) if it.is_score]
        shape = len(trainings), len(self._features), len(self._all)
        self._scores = data.rows.allocate(shape, np.float32)
        lanes = [self._lanes(rows, settings.seed) for rows in trainings]
        n_classes, columns = (
            len(data.encoding.label.classes),
            {it.name: it for it in schema.columns},
        )
        counts = exact_sums.class_counts(data.rows, n_classes) if n_classes > 2 else np.empty(0)
        commonest, start = np.argsort(-counts, kind="stable"), 0
        for scan in data.texts:
            column, sample = columns[scan.name], sample_texts(scan)
            assert isinstance(column, TextColumn)
            steps = MAX_STEPS
            if settings.time_limit is not None:
                seconds = _SHARE_OF_TIME * settings.time_limit / len(data.texts)
                sample, steps = _affordable(scan, sample, seconds / len(lanes) / column.n_scores)
            classes = np.sort(commonest[: column.n_scores])
            weights = self._fit(
                column, sample, lanes, classes, steps, thread_count(settings.threads)
            )
            own = self._scores[:, start : (start := start + column.n_scores)]
            _score_rows(scan, column, weights, lanes, own)
            final = weights[:, saved, :, _ALL]
            words = _leading_words(column, sample, final, settings.min_level_rows)
            named = tuple(
                (word, int(classes[k]) if len(classes) else 0, it) for word, k, it in words
            )
            columns[scan.name] = replace(column.with_scores(final), words=named)
        self.encoding = replace(data.encoding, schema=replace(schema, columns=(*columns.values(),)))

    def applied(self, training: int, rows: Rows) -> Rows:
        """Return some of the table's rows with the scores that a set of training rows gives."""
        assert rows.origins is not None
        origins, scores, first = rows.origins, self._scores[training], self._all.shard.first
        if self._all.large and not rows.large:  # they have been gathered from all workers
            scores, origins, first = self._gathered(scores, origins), np.arange(len(rows)), 0

        def scored(x: Matrix, positions: Array | slice) -> Array:
            x = np.array(to_dense(x))
            x[:, self._features] = scores[:, origins[positions] - first].T
            return x

        return rows.map_features(scored, rows.x.shape[1])

    def _lanes(self, rows: Rows, seed: int) -> Array:
        """Return each of the table's rows' inner fold, or _ALL if it is not among these."""
        assert rows.origins is not None
        draws = rows.draws(
            key_for(seed, "text"), rows.origins if rows.groups is None else rows.groups
        )
        lanes = self._all.allocate(len(self._all), np.int8)
        lanes[:] = _ALL
        for span in rows.spans():
            lanes[rows.origins[span] - self._all.shard.first] = draws(span) * _ALL
        return lanes

    def _gathered(self, values: Array, origins: Array) -> Array:
        """Return values[..., origins], on every worker, though each has only its own rows'."""
        local = origins - self._all.shard.first
        is_here = (local >= 0) & (local < len(self._all))
        found = np.zeros((*values.shape[:-1], len(origins)))
        found[..., is_here] = values[..., local[is_here]]
        self._all.workers.add_up(found.view(np.int64))  # the others add zeros
        return found

    def _in_table_order(self, values: Array) -> Array:
        assert self._all.origins is not None
        return values if self._all.queries is None else values[np.argsort(self._all.origins)]

    def _fit(
        self,
        column: TextColumn,
        sample: TextSample,
        lanes: list[Array],
        classes: Array,
        steps: int,
        threads: int,
    ) -> Array:
        """Return the weights, as (terms, sets of training rows, scores, LANES)."""
        rows, matrix = self._all, column.vocabulary.matrix(sample.texts)
        labels = self._gathered(self._in_table_order(rows.labels), sample.origins)
        weights = np.ones(len(labels))
        if rows.weights is not None:
            weights = self._gathered(self._in_table_order(rows.weights), sample.origins)
        folds = [self._gathered(each, sample.origins) for each in lanes]
        solved = np.empty((len(matrix.scales), len(lanes), column.n_scores, LANES), np.float32)

        def solve(task: tuple[int, int]) -> None:
            fold, outcomes = folds[task[0]], labels == classes[task[1]] if len(classes) else labels
            sizes, sums = np.zeros((2, len(sample.texts), LANES), np.float32)
            for lane in range(LANES):
                shares = weights * ((fold != _ALL) & (fold != lane))
                if total := shares.sum():
                    centred = outcomes - (shares * outcomes).sum() / total
                    spread = np.sqrt((shares * centred**2).sum() / total) or 1
                    sizes[:, lane] = np.bincount(sample.ids, shares)
                    sums[:, lane] = np.bincount(sample.ids, shares * centred / spread)
            solved[:, task[0], task[1]] = ridge(matrix, sizes, sums, _PENALTY, steps)

        tasks = deque(product(range(len(lanes)), range(column.n_scores)))
        run_queue([solve] * min(threads, len(tasks)), tasks)
        return current().from_first(solved)


def _affordable(scan: ColumnScan, sample: TextSample, seconds: float) -> tuple[TextSample, int]:
    """Return the sample and the steps with which one set of regressions takes about this long."""
    steps = seconds * _BYTES_A_SECOND / (1 + pc.sum(pc.binary_length(sample.texts)).as_py())
    if steps >= _MIN_STEPS:
        return sample, min(int(steps), MAX_STEPS)
    return sample_texts(scan, max(200, int(len(sample.ids) * steps / _MIN_STEPS))), _MIN_STEPS


def _score_rows(
    scan: ColumnScan, column: TextColumn, weights: Array, lanes: list[Array], out: Array
) -> None:
    """Fill (sets of training rows, scores, rows), each row from the regression that lacks it."""
    scaled, start = weights.reshape(len(weights), -1) * column.vocabulary.scales, 0
    for piece in scan.table.pieces(scan.name):
        distinct = piece.cells(scan.name).distinct
        order, present = np.argsort(distinct.rows, kind="stable"), distinct.present()
        ids = distinct.rows[order]
        for span, block in column.vocabulary.blocks(cleaned(distinct.text)):
            sums = block.summed(scaled).reshape(-1, *weights.shape[1:])
            sums[~present[span]] = np.nan
            within = slice(*np.searchsorted(ids, [span.start, span.stop]))
            rows = start + order[within]
            for k, lane in enumerate(lanes):
                out[k][:, rows] = sums[ids[within] - span.start, k, :, lane[rows]].T
        start += len(piece)


def _leading_words(
    column: TextColumn, sample: TextSample, weights: Array, min_rows: int
) -> list[tuple[str, int, float]]:
    """Return the words that most move a score in all the rows, with that score, and their pull."""
    step = 1 + int(pc.sum(pc.binary_length(sample.texts)).as_py()) // _WORD_BYTES
    rows: Counter[str] = Counter()
    for text, count in zip(sample.texts[::step].to_pylist(), sample.counts()[::step], strict=True):
        rows.update(dict.fromkeys(words_of(text), int(count)))
    words = sorted(word for word, count in rows.items() if count >= max(2, min_rows))
    matrix = column.vocabulary.matrix(texts(words))
    pulls = (matrix.times(padded(weights)) / matrix.lengths)[:, : weights.shape[1]]
    shares = np.array([rows[word] for word in words]) / sample.counts()[::step].sum()
    pulls = pulls * np.sqrt(shares * (1 - shares))[:, None]
    # Of several classes, what favours one says more than what counts against another.
    scores = (pulls if weights.shape[1] > 1 else np.abs(pulls)).argmax(axis=1)
    pulls = pulls[np.arange(len(words)), scores]
    leading = [at for at in np.argsort(-np.abs(pulls), kind="stable")[:_WORDS] if pulls[at]]
    return [(words[at], int(scores[at]), float(f"{pulls[at]:.3g}")) for at in leading]
