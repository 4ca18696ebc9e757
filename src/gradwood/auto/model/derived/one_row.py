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
    """`starts` gives each feature's first column among the derived ones. A kind's lie together."""

    def __init__(self, starts: Sequence[tuple[Any, int]]) -> None:
        tables = [feature for feature, _ in starts if type(feature) is TargetEncoding]
        formulas = [feature for feature, _ in starts if type(feature) is Formula]
        self._others = [it for it in starts if type(it[0]) not in (TargetEncoding, Formula)]
        firsts = {type(feature): start for feature, start in reversed(starts)}
        self._firsts = firsts.get(TargetEncoding, 0), firsts.get(Formula, 0)
        # For each table: its first and any second feature, its number of keys, and its width.
        layouts = [(*(*it.features, -1)[:2], len(it.keys), it.width) for it in tables]
        self._arrays = (
            np.array(layouts, np.int64).reshape(-1, 4),
            np.concatenate([np.empty(0, np.int64), *(table.keys for table in tables)]),
            np.concatenate([np.empty(0, np.float32), *(table.values.ravel() for table in tables)]),
            Formula.to_arrays(formulas)["formulas"],
        )

    def fill(self, wide: Array, start: int) -> Array:
        """Fill the columns of a (1, n) matrix from `start` on, and return it."""
        _fill_row(wide[0], start + self._firsts[0], start + self._firsts[1], *self._arrays)
        for feature, first in self._others:
            wide[:, start + first :][:, : feature.width] = feature.compute(wide)
        return wide


@kernel
def _fill_row(
    row: Array,
    column: int,
    first_formula: int,
    layouts: Array,
    keys: Array,
    values: Array,
    terms: Array,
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
    column, value = first_formula - 1, np.float32(0)
    for term in range(len(terms)):
        operand, operator = row[int(terms[term, 0])], terms[term, 1]
        if operator == START:
            column, value = column + 1, operand
        elif operator == ADD:
            value = value + np.float32(terms[term, 2]) * operand
        else:
            value = value * operand if operator == TIMES else value / operand
        row[column] = value if abs(value) != np.inf else np.nan
