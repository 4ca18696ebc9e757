"""The warnings that a careful colleague would give about a training run."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gradwood.auto import totals
from gradwood.auto.rows import Rows, dense, feature_values
from gradwood.auto.validation import Fold, Validation
from gradwood.runtime.arrays import Array
from gradwood.runtime.keyed import key_for, mix
from gradwood.tables import Feature
from gradwood.tables.wording import counted, listed
from gradwood.trees.matrix import Matrix, SparseRows, blocks, whole

SAMPLE_ROWS = 10_000
SUSPECTS = 5
FEW_HELD_OUT = 30
_SIEVE_BITS = 21


def likely_leaks(
    training: Rows,
    held_out: Rows,
    features: Sequence[Feature],
    gains: Mapping[int, float],
    n_classes: int,
) -> list[str]:
    """Name the columns that predict the held-out labels almost alone.

    Trees seize on a leak, so only the features with the most gain are tried.
    """
    training, held_out = training.sample(SAMPLE_ROWS), held_out.sample(SAMPLE_ROWS // 2)
    if len(held_out) < 8:
        return []
    labels = np.concatenate([training.labels, held_out.labels])
    if n_classes:
        views = [(labels[:, None] == np.unique(labels), 0.8)]
    else:  # by rank too, since a few extreme values can hide a perfect match
        ranks = np.searchsorted(np.sort(labels), labels)
        views = [(labels[:, None], 0.9), (ranks[:, None], 0.97)]
    found = {}
    for index in sorted(gains, key=lambda index: -gains[index])[:SUSPECTS]:
        values = np.concatenate([feature_values(rows.x, index) for rows in (training, held_out)])
        cells = _cells(values, features[index].categorical)
        for outcomes, bar in views:
            if (share := _explained(cells, outcomes, len(training))) >= bar:
                found[features[index].column] = share
    return [
        f"Column {name!r} predicts the target almost alone ({share:.0%} of its variation): a "
        "likely leak. If it is not known at the time of prediction, leave it out with --drop."
        for name, share in found.items()
    ]


def shared_duplicates(folds: Sequence[Fold]) -> list[str]:
    """Warn if held-out rows repeat training rows more often than chance would have them do."""
    held_out = [fold.held_out for fold in folds]

    def repeats(parts: Iterable[Rows]) -> int:
        return sum(_repeats(fold.training, part) for fold, part in zip(folds, parts, strict=True))

    count, total = repeats(held_out), sum(map(len, held_out))
    if count < max(2, 0.01 * total):
        return []
    # A table of a few coarse columns repeats itself even when its columns are shuffled apart.
    if not isinstance(held_out[0].x, SparseRows) and count < 2 * repeats(map(_shuffled, held_out)):
        return []
    return [
        f"{count:,} of the {total:,} held-out rows are duplicates of training rows, so the "
        "score may be too good. Remove the copies, or keep them together with --split-by."
    ]


def _repeats(training: Rows, held_out: Rows) -> int:
    """Return how many held-out rows are also training rows."""
    prints, counts = np.unique(
        _fingerprints(whole(held_out.x), held_out.labels), return_counts=True
    )
    # Few training rows get past this sieve, which spares them the search.
    sieve, found = np.zeros(2**_SIEVE_BITS, bool), np.zeros(len(prints), np.int64)
    shift = np.uint64(64 - _SIEVE_BITS)
    sieve[prints >> shift] = True
    for span, block in blocks(training.x):
        own = _fingerprints(block, training.labels[span])
        own = own[sieve[own >> shift]]
        places = np.searchsorted(prints, own) % len(prints)
        found[places[prints[places] == own]] = 1
    training.workers.add_up(found)
    return int(counts[found > 0].sum())


def _shuffled(rows: Rows) -> Rows:
    x, numbers = dense(rows.x), np.arange(len(rows), dtype=np.uint64)
    shuffled = np.empty_like(x)
    for feature, values in enumerate(x.T):
        shuffled[:, feature] = values[np.argsort(mix(key_for(feature), numbers))]
    return Rows(shuffled, rows.labels)


def rare_classes(validation: Validation, classes: Sequence[object]) -> list[str]:
    if not classes:
        return []
    learnt, held = (
        totals.class_counts(rows, len(classes))
        for rows in (validation.training, validation.held_out)
    )
    counts = learnt + held if validation.parts is None else learnt
    is_rare = (counts < 10) | (counts < 0.01 * counts.max())
    rare = [f"{it!r} ({counted(counts[i], 'row')})" for i, it in enumerate(classes) if is_rare[i]]
    unlearnt = [repr(it) for it, count in zip(classes, learnt, strict=True) if not count]
    found = []
    if rare:
        found.append(
            f"Very rare classes: {listed(rare, 5, str)}. The model will seldom predict them, and "
            "the score says little about them. Gather more rows, or merge them with other classes."
        )
    if unlearnt:
        unseen = listed(unlearnt, 5, str)
        found.append(f"All rows of {unseen} were held out, so the model never saw any.")
    return found


def coarse_labels(training: Rows) -> list[str]:
    labels = training.without_features().sample(10 * SAMPLE_ROWS).labels
    size, spread = np.abs(labels).max(), labels.std()
    if not 0 < spread < 100 * np.spacing(np.float32(size)):
        return []
    return [
        f"The target is near {size:.3g} but varies by only {spread:.3g}, and models keep seven "
        "digits. Subtract a round number from it."
    ]


def few_held_out(held_out: Rows) -> list[str]:
    if len(held_out) >= FEW_HELD_OUT:
        return []
    return [f"The score rests on only {counted(len(held_out), 'held-out row')}, so it is rough."]


def _cells(values: Array, categorical: bool) -> Array:
    """Number the categories, or narrow ranges of the numbers. Missing has a cell of its own."""
    distinct, cells, counts = np.unique(values, return_inverse=True, return_counts=True)
    if categorical:
        return cells
    width = max(4, len(values) // 500)
    ranges = (np.cumsum(counts) - counts // 2) // width
    ranges[np.isnan(distinct)] = -1
    return np.unique(ranges, return_inverse=True)[1][cells]


def _explained(cells: Array, outcomes: Array, cut: int) -> float:
    """Return the share of variance after row `cut` that cell means from before it explain."""
    counts = np.bincount(cells[:cut], minlength=cells.max() + 1)
    left = total = 0.0
    for outcome in outcomes.T:
        centred = outcome - outcome[:cut].mean()
        means = np.bincount(cells[:cut], centred[:cut], len(counts)) / np.maximum(counts, 1)
        left += np.square(centred[cut:] - means[cells[cut:]]).sum()
        total += np.square(centred[cut:]).sum()
    return 1 - left / total if total else 0.0


def _fingerprints(x: Matrix, labels: Array) -> Array:
    """Return a 64-bit hash of each row's features and label."""
    if isinstance(x, SparseRows):
        entries = mix(x.columns.astype(np.uint64) << np.uint64(32), x.values.view(np.uint32))
        sums = np.diff(np.concatenate([np.zeros(1, np.uint64), np.cumsum(entries)])[x.starts])
    else:
        factors = mix(key_for("prints"), np.arange(x.shape[1], dtype=np.uint64)) | np.uint64(1)
        sums = np.einsum("ij,j->i", x.view(np.uint32), factors)
    return mix(sums, labels.view(np.uint64))
