"""Runs the checks on a finished run, and has those for duplicates and rare classes."""

from collections.abc import Iterable, Sequence

import numpy as np

from gradwood.auto.checks.leaks import likely_leaks
from gradwood.auto.checks.time_leak import time_leak
from gradwood.auto.data import exact_sums
from gradwood.auto.data.dataset import Rows
from gradwood.auto.model.members.blend import Blend
from gradwood.auto.prepare.folds import Fold, Validation
from gradwood.auto.train.job import TrainingJob
from gradwood.matrix.forms import Matrix, blocks, is_sparse, to_dense, to_host
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for, mix
from gradwood.tables import Schema
from gradwood.tables.values.wording import counted, listed

_FEW_HELD_OUT = 30
_FILTER_BITS = 21


def check_run(job: TrainingJob, blend: Blend, is_random: bool) -> list[str]:
    """`is_random` says that the split was drawn at random, of rows or of groups."""
    validation, encoding = job.validation, job.encoding
    first, gains = validation.folds[0], blend.first.importance(encoding.schema.features)
    duplicates = shared_duplicates(_without_scores(validation.folds, encoding.schema))
    warnings = [
        *likely_leaks(first.training, first.held_out, encoding, gains),
        *duplicates,
        *(time_leak(job) if is_random and not duplicates else ()),  # copies would fool it
        *rare_classes(validation, encoding.learnt_classes, job.refit is not None),
    ]
    if (n := len(validation.held_out)) < _FEW_HELD_OUT:
        warnings.append(f"The score rests on only {counted(n, 'held-out row')}, so it is rough.")
    return warnings


def _without_scores(folds: list[Fold], schema: Schema) -> list[Fold]:
    """A text's scores are out of fold, and so differ between copies of a row."""
    kept = [index for index, feature in enumerate(schema.features) if not feature.is_score]
    if len(kept) == len(schema.features):
        return folds
    return [
        Fold(fold.training.with_features(kept), fold.held_out.with_features(kept), fold.positions)
        for fold in folds
    ]


def shared_duplicates(folds: Sequence[Fold]) -> list[str]:
    """Warn if held-out rows repeat training rows more often than chance would have them do."""
    held_out = [fold.held_out for fold in folds]
    if held_out[0].groups is not None:  # rows of different groups are not copies
        return []

    def repeats(parts: Iterable[Rows]) -> int:
        pairs = zip(folds, parts, strict=True)
        return sum(int(np.count_nonzero(_copies(fold.training, part))) for fold, part in pairs)

    count, total = repeats(held_out), sum(map(len, held_out))
    if count < max(2, 0.03 * total):
        return []
    # A table of a few coarse columns repeats itself even when its columns are shuffled apart.
    if not is_sparse(held_out[0].x) and count < 2 * repeats(map(_shuffled, held_out)):
        return []
    # Coarse columns that go together pass that test, but their equal rows differ in their labels.
    first = folds[0].training, held_out[0]
    copies, alike = _copies(*first), _copies(*first, by_label=False)
    if np.count_nonzero(alike > copies) > 0.25 * np.count_nonzero(alike):
        return []
    return [
        f"{count:,} of the {total:,} held-out rows are duplicates of training rows, so the "
        "score may be too good. Remove the copies, or keep them together with --split-by."
    ]


def _copies(training: Rows, held_out: Rows, by_label: bool = True) -> Array:
    """Return, for each held-out row, how many training rows equal it."""
    has_identities = training.identities is not None and held_out.identities is not None

    def hash_rows(rows: Rows, x: Matrix, span: slice) -> Array:
        hashed = _row_hashes(x, rows.labels[span] if by_label else np.zeros(1))
        return mix(hashed, rows.columns["identities"][span]) if has_identities else hashed

    held_hashes = hash_rows(held_out, to_host(held_out.x), slice(None))
    hashes, owners = np.unique(held_hashes, return_inverse=True)
    # Few training rows get past this Bloom filter, which spares them the search.
    bloom, counts = np.zeros(2**_FILTER_BITS, bool), np.zeros(len(hashes), np.int64)
    shift = np.uint64(64 - _FILTER_BITS)
    bloom[hashes >> shift] = True
    for span, block in blocks(training.x):
        candidates = hash_rows(training, block, span)
        candidates = candidates[bloom[candidates >> shift]]
        slots = np.searchsorted(hashes, candidates) % len(hashes)
        counts += np.bincount(slots[hashes[slots] == candidates], minlength=len(hashes))
    training.workers.add_up(counts)
    return counts[owners]


def _shuffled(rows: Rows) -> Rows:
    x, numbers = to_dense(rows.x), np.arange(len(rows), dtype=np.uint64)
    shuffled = np.empty_like(x)
    for feature, values in enumerate(x.T):
        shuffled[:, feature] = values[np.argsort(mix(key_for(feature), numbers))]
    return Rows(shuffled, rows.labels, identities=rows.identities)


def rare_classes(validation: Validation, classes: Sequence[object], refitted: bool) -> list[str]:
    if not classes:
        return []
    learnt = exact_sums.class_counts(validation.training, len(classes))
    held = exact_sums.class_counts(validation.folds[0].held_out, len(classes))
    counts = learnt + held if validation.fold_ids is None else learnt
    rarest = np.flatnonzero((counts < 10) | (counts < 0.01 * counts.max())).tolist()
    rare = [f"{classes[i]!r} ({counted(counts[i], 'row')})" for i in rarest]
    unlearnt = [name for name, count in zip(classes, learnt, strict=True) if not count]
    warnings = []
    if rare:
        warnings.append(
            f"Very rare classes: {listed(rare, 5, str)}. The model will seldom predict them, and "
            "the score says little about them. Gather more rows, or merge them with other classes."
        )
    if unlearnt and not refitted:
        unseen = listed(unlearnt, 5, repr)
        warnings.append(f"All rows of {unseen} were held out, so the model never saw any.")
    return warnings


def _row_hashes(x: Matrix, labels: Array) -> Array:
    """Return a 64-bit hash of each row's features and label."""
    if isinstance(x, SparseRows):
        entries = mix(x.columns.astype(np.uint64) << np.uint64(32), x.values.view(np.uint32))
        sums = np.diff(np.concatenate([np.zeros(1, np.uint64), np.cumsum(entries)])[x.starts])
    else:
        factors = mix(key_for("prints"), np.arange(x.shape[1], dtype=np.uint64)) | np.uint64(1)
        sums = np.einsum("ij,j->i", x.view(np.uint32), factors)
    return mix(sums, labels.view(np.uint64))
