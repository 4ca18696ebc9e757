"""Finds a column such as `customer_id`, whose values recur on both sides of a random split."""

import re
import shlex

import numpy as np

from gradwood.auto.data.dataset import Rows
from gradwood.runtime.arrays import Array
from gradwood.tables import ShardedTable, read_group_keys
from gradwood.tables.values.names import fold, words_in

_PERSON = re.compile(
    r"(?:account|acct|borrower|buyer|client|cust|customer|device|driver|employee|guest|household"
    r"|member|participant|patient|person|player|policy|respondent|session|speaker|student|subject"
    r"|subscriber|user|visitor)(?:code|id|key|name|nbr|no|nr|num|number|ref|uuid)?|u?u?id|email"
)
_MAX_COLUMNS, _SAMPLE_ROWS = 5, 20_000
_MIN_ENTITIES = 20
# The minimum intraclass correlation of the labels, and the maximum rows for each entity, for a
# column named like a person or just like an ID. With more rows it is a category, such as a store.
_PERSON_LIMITS, _ID_LIMITS = (0.1, 100), (0.3, 20)


def repeated_entities(table: ShardedTable, rows: Rows, target: str, n_classes: int) -> list[str]:
    """Warn if a model could score well by recognising who a row is about."""
    limits = {name: _PERSON_LIMITS for name in table.names if _PERSON.fullmatch(fold(name))}
    limits |= {name: limits.get(name, _ID_LIMITS) for name in table.names if "id" in words_in(name)}
    names = [col for col in limits if col != target and table.dtype_sample(col).form != "nested"]
    for name in names[:_MAX_COLUMNS]:
        keys = read_group_keys(table, name)
        # Entities are sampled whole, as queries are.
        sample = Rows(rows.without_features().x, rows.labels, queries=keys, shard=rows.shard)
        sample = sample.where(lambda span, keys=keys: keys[span] >= 0)  # type: ignore[misc]
        if not sample.total:
            continue
        sample = sample.sample(_SAMPLE_ROWS)
        _, entities, sizes = np.unique(sample.queries, return_inverse=True, return_counts=True)  # type: ignore[call-overload]
        repeating, (min_correlation, max_rows) = sizes[sizes > 1], limits[name]
        if len(repeating) < _MIN_ENTITIES or np.median(repeating) > max_rows:
            continue
        share, pairs = repeating.sum() / len(sample), (sizes - 1).sum()
        correlation = _intraclass(entities, sizes, _outcome(sample.labels, n_classes))
        if share >= 0.1 and correlation > max(min_correlation, 4 / np.sqrt(pairs)):
            return [
                f"Values of {name!r} repeat across the folds, in {share:.0%} of the rows, and "
                "rows that share one have similar labels. So the score is too good for new ones. "
                f"To score on those, give --split-by {shlex.quote(name)}."
            ]
    return []


def _outcome(labels: Array, n_classes: int) -> Array:
    if n_classes:
        return (labels == np.bincount(labels.astype(np.intp)).argmax()).astype(np.float64)
    return np.searchsorted(np.sort(labels), labels).astype(np.float64)


def _intraclass(entities: Array, sizes: Array, outcomes: Array) -> float:
    """Return the share of the variance that lies between entities."""
    means = np.bincount(entities, outcomes) / sizes
    within = np.square(outcomes - means[entities]).sum() / (sizes - 1).sum()
    return float(1 - within / outcomes.var()) if outcomes.var() else 0.0
