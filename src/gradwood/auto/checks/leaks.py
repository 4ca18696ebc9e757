"""Finds columns that leak the target."""

from collections.abc import Mapping

import numpy as np

from gradwood.auto.data.dataset import Rows, join
from gradwood.auto.data.encoder import Encoding
from gradwood.matrix.forms import feature_values, is_sparse
from gradwood.runtime.arrays import Array
from gradwood.tables import Feature

_SAMPLE_ROWS = 10_000
_SUSPECTS, _MISSING_SUSPECTS = 5, 50  # trees favour a leak, so try those with most gain
_FEW_VALUES = 10
_PLACEHOLDERS = ("-", "n/a", "na", "none", "not applicable", "null")
# The share of the variance that a column explains alone.
_CODE_THRESHOLD, _NUMBER_THRESHOLD, _RANK_THRESHOLD = 0.8, 0.95, 0.97
_ADVICE = "a likely leak. If it is not known at the time of prediction, leave it out with --drop."


def likely_leaks(
    training: Rows, held_out: Rows, encoding: Encoding, gains: Mapping[int, float]
) -> list[str]:
    """Name the columns that predict the held-out labels almost alone, or whose gaps do."""
    training, held_out = training.sample(_SAMPLE_ROWS), held_out.sample(_SAMPLE_ROWS // 2)
    if len(held_out) < 8:
        return []
    rows = join([Rows(part.x, part.labels) for part in (training, held_out)])
    classes = encoding.learnt_classes
    warnings: dict[str, str] = {}
    # A text may well give the label away: that is what it is read for.
    plain = [
        index for index in gains if encoding.schema.features[index].text_part in ("", "length")
    ]
    suspects = sorted(plain, key=lambda index: -gains[index])[:_MISSING_SUSPECTS]
    for rank, index in enumerate(suspects[: _SUSPECTS if is_sparse(rows.x) else None]):
        feature, values = encoding.schema.features[index], feature_values(rows.x, index)
        share, finding = 0.0, None
        if rank < _SUSPECTS and classes:
            share = _class_leak(values, feature.categorical, rows.labels, len(training))
        elif rank < _SUSPECTS and not feature.date_part:  # a trend is no leak
            share = _number_leak(values, feature.categorical, rows.labels, len(training))
        if share:
            finding = f"predicts the target almost alone ({share:.0%} of its variation)"
        elif not is_sparse(rows.x):  # where an absent entry is a 0, and no gap
            finding = _missing_leak(values, feature, rows.labels, encoding)
        if finding:
            warnings.setdefault(feature.column, f"Column {feature.column!r} {finding}: {_ADVICE}")
    return list(warnings.values())


def _class_leak(values: Array, categorical: bool, labels: Array, n_train: int) -> float:
    """A measurement may well tell species apart, so its threshold is above a code's."""
    cells = _bin_codes(values, categorical)
    share = _explained(cells, labels[:, None] == np.unique(labels), n_train)
    is_code = categorical or cells.max() < _FEW_VALUES
    return share if share >= (_CODE_THRESHOLD if is_code else _NUMBER_THRESHOLD) else 0.0


def _number_leak(values: Array, categorical: bool, labels: Array, n_train: int) -> float:
    """A leak is a function of the target. A store's number only sets the level of its sales."""
    cells, ranks = _bin_codes(values, categorical), _ranks(labels)
    # Clipped, so that one wild label decides nothing; and by rank, for a skewed target.
    clipped = np.clip(labels, *np.quantile(labels, [0.005, 0.995]))
    by_size, by_rank = (_explained(cells, y[:, None], n_train) for y in (clipped, ranks))
    known = ~np.isnan(values)
    n_values = len(np.unique(values[known]))
    is_as_fine = n_values > max(2, min(len(values) / 20, len(np.unique(labels)) / 5))
    if not categorical and is_as_fine and np.ptp(ranks[known]):
        is_monotone = abs(np.corrcoef(_ranks(values[known]), ranks[known])[0, 1]) > 0.9
        if is_monotone and (by_size >= _NUMBER_THRESHOLD or by_rank >= _RANK_THRESHOLD):
            return max(by_size, by_rank)
    return by_rank if by_rank > 0.6 and _are_bands(cells, labels) else 0.0


def _are_bands(cells: Array, labels: Array) -> bool:
    """Return whether the cells cut the labels into ranges that meet, or just rename them."""
    order = np.lexsort((cells, labels))
    cells, labels = cells[order], labels[order]
    ends = np.flatnonzero(np.diff(cells))
    if len(ends) > cells.max() + 0.01 * len(cells):  # the ranges overlap
        return False
    widths = labels[np.append(ends, -1)] - labels[np.append(0, ends + 1)]
    gaps = labels[ends + 1] - labels[ends]
    is_coarse = len(np.unique(labels)) <= 5 * (cells.max() + 1)
    return bool(is_coarse or np.median(gaps) < 0.2 * widths.mean())


def _missing_leak(values: Array, feature: Feature, labels: Array, encoding: Encoding) -> str | None:
    """Describe a column that is filled, or empty, in many rows of one class and in no others."""
    blanks = [code for code, name in enumerate(feature.categories) if name.lower() in _PLACEHOLDERS]
    gaps = np.isnan(values) | np.isin(values, blanks)
    masks = {"is filled": ~gaps, "is empty": gaps}
    if not feature.categorical and len(np.unique(values[~gaps])) > _FEW_VALUES:
        masks["is other than 0"] = ~gaps & (values != 0)
    if classes := encoding.learnt_classes:
        outcomes, names = labels.astype(np.intp), [f"is {name!r}" for name in classes]
    else:  # such as the amount of a claim, which is mostly 0
        outcomes, names = (labels + encoding.offset != 0).astype(np.intp), ["is 0", "is not 0"]
    sizes = np.bincount(outcomes, minlength=len(names))
    for state, mask in masks.items():
        counts = np.bincount(outcomes[mask], minlength=len(names))
        best = int(counts.argmax())
        share, others = counts[best] / max(sizes[best], 1), len(labels) - sizes[best]
        # Of the other rows, `share * others` would be in the mask too if it were independent.
        is_exclusive = counts.sum() - counts[best] <= 0.01 * share * others
        if is_exclusive and share >= 0.25 and min(counts[best], share * others) >= 15:
            return f"{state} only where the target {names[best]}, in {share:.0%} of those rows"
    return None


def _ranks(values: Array) -> Array:
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / 2


def _bin_codes(values: Array, categorical: bool) -> Array:
    """Number the categories, or narrow ranges of the numbers. Missing is a separate cell."""
    distinct, cells, counts = np.unique(values, return_inverse=True, return_counts=True)
    if categorical:
        return cells
    width = max(4, len(values) // 500)
    ranges = (np.cumsum(counts) - counts // 2) // width
    ranges[np.isnan(distinct)] = -1
    return np.unique(ranges, return_inverse=True)[1][cells]


def _explained(cells: Array, outcomes: Array, n_train: int) -> float:
    """Return the held-out R² of cell means, which are fitted to the first `n_train` rows."""
    counts = np.bincount(cells[:n_train], minlength=cells.max() + 1)
    left = total = 0.0
    for outcome in outcomes.T:
        centred = outcome - outcome[:n_train].mean()
        means = np.bincount(cells[:n_train], centred[:n_train], len(counts)) / np.maximum(counts, 1)
        left += np.square(centred[n_train:] - means[cells[n_train:]]).sum()
        total += centred[n_train:].var() * len(centred[n_train:])
    return 1 - left / total if total else 0.0
