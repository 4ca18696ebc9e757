"""The two forms of feature matrix that the tree code takes."""

from typing import NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array, read_only


class SparseRows(NamedTuple):
    """Compressed rows. An absent or NaN entry is missing; a stored zero is zero.

    starts   (n_rows + 1,) int64, ascending from 0
    columns  (n_entries,) int32, strictly ascending within a row, each < shape[1]
    values   (n_entries,) float32
    """

    starts: Array
    columns: Array
    values: Array
    shape: tuple[int, int]


#: Dense matrices are float32, contiguous by rows or by columns, with NaN for missing.
Matrix = Array | SparseRows


def flat_cells(x: Array) -> tuple[Array, int, int]:
    """Return (cells, row_step, column_step): x[i, j] is cells[i * row_step + j * column_step].

    One compiled kernel then serves both layouts.
    """
    if x.flags.f_contiguous and not x.flags.c_contiguous:
        return read_only(x.T, np.float32).reshape(-1), 1, x.shape[0]
    return read_only(x, np.float32).reshape(-1), x.shape[1], 1
