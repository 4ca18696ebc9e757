"""Derived features of a single row. NumPy would spend microseconds on each."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradwood.auto.model.derived.formula import ADD, START, TIMES, Formula
from gradwood.auto.model.derived.target_encoding import KEY_BASE, TargetEncoding
from gradwood.runtime.arrays import Array
from gradwood.runtime.kernels.intrinsics import last_not_above
from gradwood.runtime.kernels.jit import kernel


class RowFiller:
    """Tables of categories come first among the features, and formulas last."""

    def __init__(self, features: Sequence[Any]) -> None:
        tables = [feature for feature in features if type(feature) is TargetEncoding]
        formulas = [feature for feature in features if type(feature) is Formula]
        self._others = features[len(tables) : len(features) - len(formulas)]
        self._table_width = sum(table.width for table in tables)
        # For each table: its first and any second feature, its number of keys, and its width.
        layouts = [(*(*it.features, -1)[:2], len(it.keys), it.width) for it in tables]
        self._arrays = (
            np.array(layouts, np.int64).reshape(-1, 4),
            np.concatenate([np.empty(0, np.int64), *(table.keys for table in tables)]),
            np.concatenate([np.empty(0, np.float32), *(table.values.ravel() for table in tables)]),
            Formula.to_arrays(formulas)["formulas"],
        )
        self._other_width = sum(feature.width for feature in self._others)

    def fill(self, wide: Array, start: int) -> Array:
        """Fill the columns of a (1, n) matrix from `start` on, and return it."""
        _fill_row(wide[0], start, self._other_width, *self._arrays)
        start += self._table_width
        for feature in self._others:
            wide[:, start : (start := start + feature.width)] = feature.compute(wide)
        return wide


@kernel
def _fill_row(
    row: Array, column: int, skipped: int, layouts: Array, keys: Array, values: Array, terms: Array
) -> None:
    first_key = first_value = 0
    for table in range(len(layouts)):
        key, n_keys, width = 0, layouts[table, 2], layouts[table, 3]
        for feature in layouts[table, :2]:
            if feature >= 0:
                key = key * KEY_BASE + (int(row[feature]) + 1 if row[feature] >= 0 else 0)
        level = last_not_above(keys, first_key, n_keys, key)
        is_known, at = n_keys > 0 and keys[level] == key, first_value + (level - first_key) * width
        for k in range(width):
            row[column + k] = values[at + k] if is_known else 0
        column, first_key, first_value = (
            column + width,
            first_key + n_keys,
            first_value + n_keys * width,
        )
    column, value = column + skipped - 1, np.float32(0)
    for term in range(len(terms)):
        operand, operator = row[int(terms[term, 0])], terms[term, 1]
        if operator == START:
            column, value = column + 1, operand
        elif operator == ADD:
            value = value + np.float32(terms[term, 2]) * operand
        else:
            value = value * operand if operator == TIMES else value / operand
        row[column] = value if abs(value) != np.inf else np.nan
