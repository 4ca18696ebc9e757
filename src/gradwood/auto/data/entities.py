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
# How alike an entity's labels must be, and the most rows that it may have: if it is named as a
# person is, or only as an identifier. With more rows it is a kind that recurs, as a store is.
_AS_PERSON, _AS_OTHER = (0.1, 100), (0.3, 20)


def repeated_entities(table: ShardedTable, rows: Rows, target: str, n_classes: int) -> list[str]:
    """Warn if a model could score well by recognising who a row is about."""
    bars = {name: _AS_PERSON for name in table.names if _PERSON.fullmatch(fold(name))}
    bars |= {it: _AS_OTHER for it in table.names if "id" in words_in(it) and it not in bars}
    names = [it for it in bars if it != target and table.dtype_sample(it).form != "nested"]
    for name in names[:_MAX_COLUMNS]:
        keys = read_group_keys(table, name)
        # Entities are sampled whole, as queries are.
        some = Rows(rows.without_features().x, rows.labels, queries=keys, shard=rows.shard)
        some = some.where(lambda span, keys=keys: keys[span] >= 0)  # type: ignore[misc]
        if not some.total:
            continue
        some = some.sample(_SAMPLE_ROWS)
        _, entities, sizes = np.unique(some.queries, return_inverse=True, return_counts=True)  # type: ignore[call-overload]
        repeating, (least_alike, most_rows) = sizes[sizes > 1], bars[name]
        if len(repeating) < _MIN_ENTITIES or np.median(repeating) > most_rows:
            continue
        share, pairs = repeating.sum() / len(some), (sizes - 1).sum()
        alike = _intraclass(entities, sizes, _outcome(some.labels, n_classes))
        if share >= 0.1 and alike > max(least_alike, 4 / np.sqrt(pairs)):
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
